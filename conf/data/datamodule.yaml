name: datamodule
_target_: data/datamodule
scaling: none
