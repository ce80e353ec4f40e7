"""A search over settings, on Optuna."""
