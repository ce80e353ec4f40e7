"""PPO against a pool of its earlier selves, so that it must go on beating what it once played."""

import copy

import numpy as np

from rlkit import PPO, AgentPolicies, MLPBaseline, MLPPolicy, logger, make_env, run_experiment


class PoolPPO(PPO):
    """Plays an equal part of each batch in each seat, and learns only from its own moves.

    Each part has its own opponent: the present policy with the chance `self_play`, and otherwise
    one from the pool. The policy joins that every `pool_interval` iterations, and the oldest
    member leaves once there are `pool_size`. Games are finished, so none changes its players.
    """

    def __init__(self, *args, pool_interval=5, pool_size=20, self_play=0.3, **kwargs):
        super().__init__(*args, whole_paths=True, **kwargs)
        self.pool_interval, self.pool_size, self.self_play = pool_interval, pool_size, self_play
        self.opponent = copy.deepcopy(self.policy).requires_grad_(False)
        self.pool = []

    def obtain_samples(self, itr):
        if itr % self.pool_interval == 0:
            self.pool = [*self.pool, copy.deepcopy(self.policy.state_dict())][-self.pool_size :]
        logger.record_tabular("PoolSize", len(self.pool))
        paths, share = [], self.batch_size // len(self.env.agents)
        for seat in self.env.agents:
            earlier = self.pool[np.random.randint(len(self.pool))]
            is_self = np.random.random() < self.self_play
            self.opponent.load_state_dict(self.policy.state_dict() if is_self else earlier)
            players = dict.fromkeys(self.env.agents, self.opponent) | {seat: self.policy}
            games = self.sampler.obtain_samples(
                itr, batch_size=share, policy=AgentPolicies(players), log=False
            )
            paths += [path for path in games if path["agent_id"] == seat]
        return paths


def build(env_id="classic/tictactoe-v3", **arguments):
    env = make_env(env_id)
    networks = (kind(env.spec, (128, 128), "relu") for kind in (MLPPolicy, MLPBaseline))
    settings = {"n_timesteps": 300_000, "batch_size": 4096, "n_envs": 16, "minibatch_size": 256}
    settings |= {"n_epochs": 4, "learning_rate": 1e-3, "entropy_coeff": 0.1}
    settings |= {"eval_interval": 10, "eval_episodes": 200}
    return PoolPPO(env, *networks, **settings | arguments)


if __name__ == "__main__":
    run_experiment(lambda variant: build().train(), exp_prefix="opponent_pool", seed=1)
