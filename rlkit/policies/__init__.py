"""Policies, and the actors that stand in for them where the envs are."""
