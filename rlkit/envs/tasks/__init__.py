"""Envs that have tasks, for meta-learning."""
