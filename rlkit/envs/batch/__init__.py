"""Envs that stand for several: a team of agents."""
