"""Rollouts that begin at given states and times, such as those along a recorded motion."""

import gymnasium
import numpy as np

from rlkit import RandomPolicy, VectorizedSampler, make_env


class StartAnywhere(gymnasium.Wrapper):
    """A MuJoCo env whose reset takes the options `qpos`, `qvel` and `time`.

    Episodes are truncated when the clock reaches `horizon`, so a late start is a short episode.
    Each step's info has the state and the time after it, which can be a later episode's start.
    """

    def __init__(self, env, horizon):
        super().__init__(env)
        self.horizon = horizon

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed)
        self.time = 0
        if options:
            if not 0 <= options["time"] < self.horizon:
                raise ValueError(f"the start time must be from 0 to {self.horizon - 1}")
            self.unwrapped.set_state(options["qpos"], options["qvel"])
            observation, self.time = self.unwrapped._get_obs(), options["time"]
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.time += 1
        data = self.unwrapped.data
        info = info | {"qpos": data.qpos, "qvel": data.qvel, "time": self.time}
        return observation, reward, terminated, truncated or self.time >= self.horizon, info


def starts_along(path):
    """The states that a path went through, but for its last."""
    infos = path["env_infos"]
    steps = range(len(path["rewards"]) - 1)
    return [{key: infos[key][step] for key in ("qpos", "qvel", "time")} for step in steps]


def rollouts_from(sampler, starts):
    """One episode from each start, in their order."""
    return [
        sampler.obtain_samples(n_paths=1, reset_options=start, log=False)[0] for start in starts
    ]


def batch_from(sampler, starts):
    """A training batch in which each episode begins at a start drawn at random."""
    return sampler.obtain_samples(reset_options=lambda rng: starts[rng.integers(len(starts))])


def cheetah(horizon=50):
    return make_env(lambda: StartAnywhere(gymnasium.make("HalfCheetah-v5"), horizon))


if __name__ == "__main__":
    env = cheetah()
    with VectorizedSampler(
        env, RandomPolicy(env.spec), batch_size=500, n_envs=4, seed=1
    ) as sampler:
        starts = starts_along(sampler.obtain_samples(n_paths=1)[0])
        for start, path in zip(starts[::10], rollouts_from(sampler, starts[::10]), strict=True):
            print(f"from time {start['time']}: {len(path['rewards'])} steps")
        lengths = [len(path["rewards"]) for path in batch_from(sampler, starts)]
        print(f"a batch of {len(lengths)} episodes, {np.mean(lengths):.1f} steps long on average")
