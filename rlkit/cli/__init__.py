"""The rlkit command."""
