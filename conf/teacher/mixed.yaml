_target_: teacher/mixed
learning_rate: 0.08
leaves: null
max_trees: 2000
holdout: 0.1
