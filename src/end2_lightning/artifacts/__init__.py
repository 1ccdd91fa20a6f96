"""The files that runs and sweeps store: bundles, run directories, manifests and their migrations."""
