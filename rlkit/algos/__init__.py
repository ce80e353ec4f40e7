"""The training loop and the algorithms on it."""
