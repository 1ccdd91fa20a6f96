"""Prediction and export with a saved model. The predictors import neither Lightning nor Hydra."""
