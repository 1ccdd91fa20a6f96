_target_: speedrun
