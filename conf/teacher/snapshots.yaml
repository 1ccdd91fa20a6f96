_target_: teacher/snapshots
cycle_share: 0.25
