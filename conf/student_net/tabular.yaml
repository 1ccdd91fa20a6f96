_target_: tabular
