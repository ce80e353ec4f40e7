"""Wrappers of envs and batches: masks, action scaling, reward reduction, and those of the user."""
