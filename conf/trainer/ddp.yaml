accelerator: auto
devices: 2
jobs_per_device: auto
strategy: ddp_spawn
precision: auto
compile: auto
cuda_graphs: auto
