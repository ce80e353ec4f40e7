"""Acting where the envs are. Nothing here imports torch, so that a worker need not."""
