accelerator: cuda
devices: 1
jobs_per_device: auto
strategy: auto
precision: auto
compile: auto
cuda_graphs: auto
