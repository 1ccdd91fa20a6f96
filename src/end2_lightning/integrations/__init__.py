"""Adapters for a user's ensemble: scikit-learn, transformers, LightGBM or XGBoost models, or precomputed outputs."""
