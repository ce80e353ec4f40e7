"""Sending a run to W&B or MLflow."""
