"""Each kind of env as an `EnvBatch`: a list of envs, a team, a vector env, and a user's batch."""
