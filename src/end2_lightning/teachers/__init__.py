"""The ensembles that a student learns from. `base.py` defines `Teacher`, and `ensemble.py` caches their outputs."""
