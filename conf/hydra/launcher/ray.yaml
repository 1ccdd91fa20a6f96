_target_: end2_lightning.sweeps.launchers.RayLauncher
ray:
  init: {address: null}  # the arguments of ray.init
  remote: {}  # the arguments of ray.remote
