_target_: teacher/networks
