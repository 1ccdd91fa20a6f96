"""The Python entry points that run an experiment: `distill` and the scikit-learn estimators."""
