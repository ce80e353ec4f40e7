"""Batches of envs, as the step loop sees them: a list of envs, a team, and a vector env."""
