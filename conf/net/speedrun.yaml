_target_: speedrun
widths: [64, 256, 256]
residual: false
