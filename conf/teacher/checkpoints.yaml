_target_: teacher/checkpoints
paths: null
module: null
transform: null
kind: logits
