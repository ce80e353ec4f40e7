"""Wrappers of a user's own, which tests name as `tests.toy_wrappers:Name`."""

import gymnasium


class Affine(gymnasium.RewardWrapper):
    def __init__(self, env, times=1, plus=0):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return self.times * reward + self.plus


def paid_team(env):
    """Every agent of a parallel env gets 1 in every step."""
    step = env.step

    def paid_step(actions):
        observations, rewards, *rest = step(actions)
        return observations, dict.fromkeys(rewards, 1.0), *rest

    env.step = paid_step
    return env


def forgets_to_return(env):
    pass
