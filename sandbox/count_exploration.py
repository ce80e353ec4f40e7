"""Count-based exploration on a learnt binary code (after Tang et al., 2017).

An embedding is pretrained on random experience to tell the action from two successive
observations, so it keeps what the agent controls and drops the noise. Its rounded units are
hashed, and DQN gets a bonus that falls with the number of visits to that code.
"""

from collections import Counter

import gymnasium
import numpy as np
import torch
from torch import nn

from rlkit import (
    DQN,
    GradientStep,
    MLPQPolicy,
    RandomPolicy,
    VectorizedSampler,
    evaluate,
    load_policy,
    logger,
    make_env,
    run_experiment,
    traceable,
)

PRETRAINING_STEPS = 4000


class Corridor(gymnasium.Env):
    """A reward of 1 at the far end, 0.01 in the first cell, and 0 between (Osband et al., 2016).

    In each cell one of three actions leads on, one stays, and one leads back to the start. The
    observation is the cell, one-hot, and four columns of noise.
    """

    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, length=16):
        self.length, self.max_path_length = length, length + 10
        self.observation_space = gymnasium.spaces.Box(-1, 1, (length + 4,))
        self.moves = np.random.default_rng(0).permuted([[-length, 0, 1]] * length, axis=1)

    def observe(self):
        noise = self.np_random.uniform(-0.5, 0.5, 4)
        return np.float32([*(np.arange(self.length) == self.cell), *noise])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self.observe(), {}

    def step(self, action):
        self.cell = max(self.cell + self.moves[self.cell, action], 0)
        arrived = bool(self.cell == self.length - 1)
        return self.observe(), arrived + 0.01 * (self.cell == 0), arrived, False, {}


class Embedding(nn.Module):
    def __init__(self, spec, n_bits=16):
        super().__init__()
        self.encoder = nn.Linear(spec.observation_space.flat_dim, n_bits, bias=False)
        # Wide first weights and no bias give cells that pretraining never saw codes of their own.
        nn.init.normal_(self.encoder.weight, std=2.0)
        self.inverse = nn.Sequential(
            nn.Linear(2 * n_bits, 64), nn.ReLU(), nn.Linear(64, spec.action_space.flat_dim)
        )

    @traceable
    def forward(self, observations):
        return self.encoder(observations).sigmoid()

    @traceable
    def loss(self, batch, penalty=10.0):
        before, actions, after = batch
        units = torch.cat([self(before), self(after)], 1)
        undecided = torch.minimum(units, 1 - units).square().mean()
        return nn.functional.cross_entropy(self.inverse(units), actions) + penalty * undecided

    @torch.no_grad()
    def accuracy(self, before, actions, after):
        """Of the action that the rounded code gives."""
        bits = torch.cat([self(before), self(after)], 1).round()
        return (self.inverse(bits).argmax(1) == actions.argmax(1)).float().mean().item()

    @torch.no_grad()
    def codes(self, observations):
        bits = self(torch.as_tensor(observations)).numpy() > 0.5
        return [row.tobytes() for row in np.packbits(bits, 1)]


def successors(path):
    return np.concatenate([path["observations"][1:], [path["last_observation"]]])


def transitions(paths):
    parts = ([path["observations"], path["actions"], successors(path)] for path in paths)
    return [torch.as_tensor(np.concatenate(part)) for part in zip(*parts, strict=True)]


def pretrain(env, n_updates=500):
    """The embedding, and its accuracy on episodes that it was not trained on."""
    with VectorizedSampler(env, RandomPolicy(env), PRETRAINING_STEPS, whole_paths=False) as sampler:
        paths = sampler.obtain_samples(log=False)
    held_out, training = (
        transitions(paths[: len(paths) // 5]),
        transitions(paths[len(paths) // 5 :]),
    )
    embedding = Embedding(env.spec)
    optimizer = torch.optim.Adam(embedding.parameters(), lr=2e-2)
    step = GradientStep(embedding.loss, optimizer, name=None)
    for _ in range(n_updates):
        rows = torch.randint(len(training[0]), (128,))
        step([part[rows] for part in training])
    return embedding, embedding.accuracy(*held_out)


class CountDQN(DQN):
    """The bonus is added when a step is replayed, so that it is never out of date."""

    def __init__(self, env, policy, embedding, bonus=0.2, **kwargs):
        super().__init__(env, policy, **kwargs)
        self.embedding, self.bonus, self.counts = embedding, bonus, Counter()

    def process_paths(self, itr, paths):
        own = [code for path in paths for code in self.embedding.codes(successors(path))]
        for codes in self.learners.gather(own):
            self.counts.update(codes)
        logger.record_tabular("Codes", len(self.counts))
        return paths

    def targets(self, samples_data):
        codes = self.embedding.codes(samples_data["next_observations"])
        counts = torch.tensor([self.counts[code] for code in codes]).clamp(min=1)
        return super().targets(samples_data) + self.bonus / counts.sqrt()


def experiment(variant):
    """Both methods get the same number of env steps, pretraining included."""
    env, budget = make_env(Corridor, length=variant["length"]), variant["n_timesteps"]
    policy = MLPQPolicy(env.spec, (64,))
    settings = {"batch_size": 100, "batches_per_itr": 10, "n_envs": 4, "warmup_steps": 200}
    settings |= {
        "discount": 0.95,
        "learning_rate": (3e-3, 1e-4),
        "target_interval": 10,
        "double": True,
    }
    settings |= {"updates_per_step": 0.2, "epsilon": (1.0, 0.1, 0.1)}
    if not variant["bonus"]:
        DQN(env, policy, n_timesteps=budget, **settings).train()
        return
    embedding, accuracy = pretrain(env)
    logger.log(f"Held-out accuracy of the predicted action: {accuracy:.3f}")
    CountDQN(env, policy, embedding, n_timesteps=budget - PRETRAINING_STEPS, **settings).train()


if __name__ == "__main__":
    for seed in (7, 8, 9):
        for bonus in (False, True):
            variant = {"bonus": bonus, "length": 16, "n_timesteps": 20_000}
            run_dir = run_experiment(experiment, variant, exp_prefix="count", seed=seed)
            solved = evaluate(load_policy(run_dir), Corridor, 100)["returns"] >= 1
            logger.log(f"Seed {seed}, bonus {bonus}: {solved.mean():.0%} of episodes reach the end")
