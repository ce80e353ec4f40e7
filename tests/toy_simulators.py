"""Stand-ins for the four kinds of simulator, each with its library's habits.

They share one physics. A row shows (row, episode, step, last action), and a step pays
-(action - 1)^2. An odd row fails at its third step, and an even one reaches the time limit of 5.
Like the real ones, they reuse their tensors, and reset every row whatever options they are given.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

LIMIT, FAILS_AT = 5, 3
SEEN, PRIVILEGED = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-np.inf, np.inf, (2,))


class Physics:
    max_episode_length = LIMIT

    def __init__(self, num_envs=4, device="cpu", **cfg):
        self.num_envs, self.device, self.n_resets = num_envs, device, 0
        self.cfg, self.extras = SimpleNamespace(**cfg), {}
        self.rows = torch.arange(num_envs, device=device)
        self.episode_length_buf, self.episodes = self.rows * 0, self.rows * 0
        self.seen, self.rewards = torch.zeros(num_envs, 4, device=device), self.rows * 0.0
        self.failed, self.late, self.actions = self.rows < 0, self.rows < 0, self.rows * 0.0

    def observe(self):
        columns = self.rows, self.episodes, self.episode_length_buf, self.actions
        return self.seen.copy_(torch.stack([column.float() for column in columns], 1))

    def groups(self, policy="policy", critic="critic"):
        return {policy: self.observe(), critic: self.seen[:, 2:] * 2}

    def restart(self, mask):
        self.episodes += mask
        self.episode_length_buf *= ~mask
        self.actions *= ~mask

    def restart_all(self):
        self.n_resets += 1
        self.restart(self.rows >= 0)

    def move(self, actions):
        assert actions.shape == (self.num_envs, 1) and actions.device == self.rows.device
        self.episode_length_buf += 1
        self.actions.copy_(actions[:, 0])
        self.rewards.copy_(-((self.actions - 1) ** 2))
        self.failed.copy_((self.rows % 2 == 1) & (self.episode_length_buf >= FAILS_AT))
        self.late.copy_(self.episode_length_buf >= LIMIT)
        return self.failed | self.late

    def render(self):
        return np.full((16, 16, 3), 40 * int(self.episode_length_buf[0]), np.uint8)


def cloned(groups):
    return {name: rows.clone() for name, rows in groups.items()}


class IsaacLab(Physics, gymnasium.Env):
    """A Direct env. Its log and its last observations go stale between resets."""

    is_vector_env = True
    observation_space = SEEN
    single_observation_space = spaces.Dict({"policy": SEEN, "critic": PRIVILEGED})
    single_action_space = spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        self.restart_all()
        self.extras["log"] = {"Episode/ended": torch.zeros((), device=self.device), "level": 0}
        return self.groups(), self.extras

    def step(self, actions):
        if (ended := self.move(actions)).any():
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = cloned(self.groups())
            self.extras["log"] = {"Episode/ended": ended.sum(), "level": 7}
            self.restart(ended)
        return self.groups(), self.rewards, self.failed, self.late, self.extras


@dataclass
class MjlabBox:
    shape: tuple
    low: float = -np.inf
    high: float = np.inf


@dataclass
class MjlabDict:
    spaces: dict = field(default_factory=dict)


class Mjlab(Physics):
    is_vector_env = True
    metadata = {"render_fps": 20.0}  # noqa: RUF012
    single_observation_space = MjlabDict({"actor": MjlabBox((4,)), "critic": MjlabBox((2,))})
    single_action_space = MjlabBox((1,))

    def reset(self, *, seed=None, env_ids=None, options=None):
        if seed is not None:
            np.random.seed(seed)
            torch.manual_seed(seed)
        self.restart_all()
        self.extras["log"] = {"Episode/ended": 0}
        return self.groups("actor"), self.extras

    def step(self, actions):
        self.extras["log"] = {}
        if (ended := self.move(actions)).any():
            self.extras["log"]["Episode/ended"] = ended.sum()
            self.restart(ended)
        return self.groups("actor"), self.rewards, self.failed, self.late, self.extras


class ManiSkill(Physics, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    auto_reset, ignore_terminations = True, False
    single_observation_space = spaces.Dict({"state": SEEN, "extra": PRIVILEGED})
    single_action_space = spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        self.restart_all()
        return self.groups("state", "extra"), {"success": self.rows < 0}

    def step(self, actions):
        ended, infos = self.move(actions), {"success": self.failed.clone()}
        if ended.any():
            episode = {"episode_len": self.episode_length_buf.clone()}
            last = cloned(self.groups("state", "extra"))
            finals = {"final_observation": last, "final_info": infos | {"episode": episode}}
            infos = {"success": self.rows < 0} | finals | {f"_{key}": ended for key in finals}
            self.restart(ended)
        return self.groups("state", "extra"), self.rewards, self.failed, self.late, infos

    def render(self):
        return torch.as_tensor(super().render()).expand(self.num_envs, -1, -1, -1)


class TensorDict:
    """Like the real one, it has `items`, and iterates over its rows."""

    def __init__(self, groups):
        self.items = groups.items

    def __iter__(self):
        raise AssertionError("a TensorDict was iterated over")


class RslRl(Physics):
    """With the groups of MuJoCo Playground. It has no spaces and no `reset`."""

    num_actions = 1

    def get_observations(self):
        return TensorDict(self.groups("state", "privileged_state"))

    def step(self, actions):
        ended = self.move(actions)
        extras = {"time_outs": self.late.clone(), "log": {}}
        if ended.any():
            extras["log"]["Episode/ended"] = ended.sum()
        self.restart(ended)
        return self.get_observations(), self.rewards, ended.long(), extras


KINDS = [IsaacLab, Mjlab, ManiSkill, RslRl]
