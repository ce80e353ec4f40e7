"""Vector envs for the tests, and the single envs that they are held to. No torch here."""

import copy
import threading
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from rlkit import make_vec_env

MODES = list(AutoresetMode)
NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
DISABLED = AutoresetMode.DISABLED


class Clock(gymnasium.Env):
    """Shows the step of its episode and the last action. An action above `edge` ends the episode.

    It draws nothing, so its paths depend only on the policy's noise, which differs among the rows.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-2, 4, (1,), np.float32)
    max_path_length = 6

    def __init__(self, edge=0.6):
        self.edge, self.pay = edge, 1.0

    def raise_pay(self):
        self.pay += self.np_random.random()
        return self.pay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = (options or {}).get("start", 0)
        return np.float32([self.t, 0]), {"at_reset": 1}

    def step(self, action):
        self.t += 1
        info = {"t": self.t, "pair": np.float32([self.t, action[0]]), "inner": {"name": "clock"}}
        info |= {"even": 0.5} if self.t % 2 == 0 else {}
        ends = bool(action[0] > self.edge), self.t == self.max_path_length
        return np.float32([self.t, action[0]]), self.pay * self.t, *ends, info


class Menu(Clock):
    """Action t % 3 is barred at step t, and action 2 ends the episode, after which all are."""

    observation_space = spaces.Dict(
        t=spaces.Discrete(7),
        last=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (2,))]),
        action_mask=spaces.MultiBinary(3),
    )
    action_space = spaces.Discrete(3)

    def observe(self, action):
        mask = np.int8((np.arange(3) != self.t % 3) & (action != 2))
        return {"t": self.t, "last": (action, np.float32([self.t, action])), "action_mask": mask}

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        assert action != self.t % 3
        self.t += 1
        return self.observe(action), float(action), action == 2, self.t == 6, {}


def sync(num_envs, single=Clock, mode=NEXT_STEP):
    return SyncVectorEnv([single] * num_envs, copy=False, autoreset_mode=mode)


def vector_of(single=Clock, mode=NEXT_STEP, n_shards=1):
    return make_vec_env(partial(sync, single=single, mode=mode), n_shards)


class Reusing(VectorWrapper):
    """Writes every step's results into the same arrays, and gives a dense final_obs as ALE does."""

    def __init__(self, env):
        super().__init__(env)
        self.arrays = {}

    def reuse(self, key, value):
        if isinstance(value, dict):
            return {name: self.reuse((key, name), entry) for name, entry in value.items()}
        array = self.arrays.setdefault(key, value.copy())
        array[:] = value
        return array

    def step(self, actions):
        *arrays, infos = self.env.step(actions)
        if "final_obs" in infos:
            infos["final_obs"] = np.array(
                [-np.ones(2) if o is None else o for o in infos["final_obs"]]
            )
        return tuple(self.reuse(place, value) for place, value in enumerate([*arrays, infos]))


class Drift(VectorEnv):
    """Noisy walks that start at random and reset themselves in the next step."""

    metadata = {"autoreset_mode": NEXT_STEP}  # noqa: RUF012
    single_observation_space = spaces.Box(-np.inf, np.inf, (1,))
    single_action_space = spaces.Box(-3, 1, (1,))
    max_episode_steps = 7

    def __init__(self, num_envs):
        self.num_envs, self.wind = num_envs, 0.0

    def add_wind(self, wind):
        self.wind += wind * self.np_random.random()
        return self.wind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=(self.num_envs, 1))
        self.t, self.ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self.x, {}

    def step(self, actions):
        noise = self.np_random.normal(size=self.x.shape)
        self.x = np.where(self.ended[:, None], 0, self.x + actions + self.wind) + noise
        self.t = np.where(self.ended, 0, self.t + 1)
        terminated, truncated = (abs(self.x[:, 0]) > 3) & (self.t > 0), self.t == 7
        self.ended = terminated | truncated
        return self.x, -abs(self.x[:, 0]) * (self.t > 0), terminated, truncated, {}


class Locked(Drift):
    """It cannot be pickled, like a simulator behind a handle."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.handle = threading.Lock()


class Saving(Locked):
    def state_dict(self):
        return {"x": self.x, "t": self.t, "ended": self.ended}

    def load_state_dict(self, state):
        vars(self).update(state)


class Pool(Locked):
    """Like EnvPool, it takes a seed only when it is made."""

    def __init__(self, num_envs, seed):
        super().__init__(num_envs)
        self.rng = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self.np_random = self.rng
        return super().reset()


class Broken(VectorWrapper):
    """Clocks that never terminate, whose result at step `at` goes through `fault`."""

    def __init__(self, num_envs, fault, at=3, mode=NEXT_STEP, single=None):
        super().__init__(sync(num_envs, single or partial(Clock, edge=9), mode))
        self.fault, self.at, self.n_steps = fault, at, 0

    def step(self, actions):
        self.n_steps += 1
        result = list(copy.deepcopy(self.env.step(actions)))
        return (self.fault(result) or result) if self.n_steps == self.at else result
