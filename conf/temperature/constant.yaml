schedule: constant
initial: 1.0
