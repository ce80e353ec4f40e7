"""Learning a policy in learned models of the env."""
