_target_: end2_lightning.hydra_app.hydra_compat.GridSweeper
max_batch_size: null
params: null
