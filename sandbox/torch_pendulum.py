"""A simulator written in torch, which steps all its envs at once, and PPO on it."""

import math

import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit import PPO, GaussianMLPPolicy, MLPBaseline, make_vec_env, normalize, run_experiment


class Pendulums(VectorEnv):
    """gymnasium's Pendulum-v1, `num_envs` times over. It takes and returns tensors.

    It has no autoreset and no clock: the sampler resets a row after `max_episode_steps`.
    """

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    single_observation_space = Box(-8, 8, (3,))
    single_action_space = Box(-2, 2, (1,))
    max_episode_steps = 200

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generator = torch.Generator(device)  # its own, so that workers change nothing
        self.state = torch.zeros(
            num_envs, 2, device=device
        )  # the angle from upright, and its speed

    def observe(self):
        angle, speed = self.state.T
        return torch.stack([angle.cos(), angle.sin(), speed], 1)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        starts = torch.empty_like(self.state).uniform_(-1, 1, generator=self.generator)
        starts[:, 0] *= math.pi
        rows = (options or {}).get("reset_mask", slice(None))
        self.state[rows] = starts[rows]
        return self.observe(), {}

    def step(self, actions):
        (angle, speed), torque = self.state.T, actions[:, 0]
        off_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        rewards = -(off_upright**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state = torch.stack([angle + 0.05 * speed, speed], 1)
        never = torch.zeros_like(rewards, dtype=torch.bool)
        return self.observe(), rewards, never, never, {}

    # With these two, a resume goes on in mid-episode. rlkit saves the generator itself.

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"].to(self.device)


def experiment(variant):
    env = normalize(make_vec_env(Pendulums))
    policy, baseline = (
        GaussianMLPPolicy(env.spec, (64, 64), normalize_obs=True),
        MLPBaseline(env.spec),
    )
    sizes = {"n_envs": 128, "batch_size": 128 * 50, "minibatch_size": 256, "whole_paths": False}
    PPO(env, policy, baseline, discount=0.95, learning_rate=1e-3, **sizes | variant).train()


if __name__ == "__main__":
    run_experiment(experiment, {"n_itr": 40}, "torch_pendulum", seed=1)
