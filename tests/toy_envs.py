"""Envs small enough to work out by hand. No torch here, so that workers start quickly."""

import copy
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Count(gymnasium.Env):
    """Observes 0 at reset and t after step t, pays 1 a step, and terminates on step `end`."""

    def __init__(self, end=3, limit=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.end, self.limit = end, limit
        self.pay = 1

    def set_pay(self, pay):
        self.pay = pay

    def raise_pay(self):
        self.pay += 1
        return self.pay

    def set_task(self, task):
        self.pay = task

    def observe(self):
        return np.array([self.t], np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = (options or {}).get("start", 0)
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.pay, self.t == self.end, self.t == self.limit, {}


class Scripted(Count):
    """Count, with entries of its step's result replaced: {step: {field: value}}."""

    def __init__(self, script, end=3):
        super().__init__(end)
        self.script = script

    def step(self, action):
        fields = ("observation", "reward", "terminated", "truncated", "info")
        result = dict(zip(fields, super().step(action), strict=True))
        return tuple((result | self.script.get(self.t, {})).values())


class Walk(gymnasium.Env):
    """A noisy walk whose episodes have random lengths. Its state is the sum of all that it met."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, offset=0.0, stop_chance=0.1):
        self.offset, self.stop_chance, self.wind = offset, stop_chance, 0.0

    def sample_tasks(self, n):
        return self.np_random.uniform(-0.3, 0.3, n).tolist()

    def set_task(self, task):
        self.wind = task

    def add_wind(self, wind):
        self.wind += wind * self.np_random.random()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=2) + (options or {}).get("shift", 0)
        return self.x + self.offset, {}

    def step(self, action):
        self.x = self.x + 0.3 * action + self.wind + 0.05 * self.np_random.normal(size=2)
        done = self.np_random.random() < self.stop_chance
        info = {"x": self.x[0]} | ({"rare": 1} if self.np_random.random() < 0.02 else {})
        return self.x + self.offset, -np.square(self.x).sum(), done, False, info


class Growing(Walk):
    """Each episode starts further out."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed, options={"shift": self.episodes})


class Forgetful(Walk):
    """As `Growing`, but it counts in a generator, which nothing can save."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.shifts = (n for n in range(1, 10**6))

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed, options={"shift": next(self.shifts)})


class Remembering(Growing):
    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class Bandit(gymnasium.Env):
    """One pull of three arms. The task is the arm that pays 1."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)
    max_path_length = 1
    arm = 0

    def sample_tasks(self, n):
        return self.np_random.integers(3, size=n).tolist()

    def set_task(self, task):
        self.arm = task

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action == self.arm), True, False, {}


class Memory(gymnasium.Env):
    """Shows a cue of -1 or 1 at its first step alone, and pays 1 for naming it at its last."""

    observation_space = spaces.Box(-1, 1, (2,))
    max_path_length = 6

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(2)
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.t += 1
        done, right = self.t == self.max_path_length, np.all((action > 0) == self.cue)
        return np.float32([0, self.t == 5]), float(done and right), done, False, {}


class Catch(gymnasium.Env):
    """A ball falls through an 8x8 picture. The paddle in the last row earns 1 by meeting it."""

    observation_space = spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = spaces.Discrete(3, start=-1)
    max_path_length = 7

    def picture(self):
        picture = np.zeros((8, 8, 1), np.uint8)
        picture[self.row, self.ball] = picture[7, self.paddle] = 255
        return picture

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, self.np_random.integers(8), 4
        return self.picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), 7)
        done = self.row == 7
        return self.picture(), float(done and self.ball == self.paddle), done, False, {}


class Masked(gymnasium.Env):
    """Higher actions pay more, but a random few are barred at each step: taking one is an error."""

    observation_space = spaces.Dict(x=spaces.Box(0, 1, (6, 6)), action_mask=spaces.Box(0, 1, (5,)))
    action_space = spaces.Discrete(5)
    max_path_length = 5

    def observe(self):
        self.mask = np.float32(self.np_random.random(5) < 0.5)
        self.mask[self.np_random.integers(5)] = 1
        return {"x": np.zeros((6, 6), np.float32), "action_mask": self.mask}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.mask[action]
        return self.observe(), float(action), False, False, {}


class Echo(gymnasium.Env):
    """Shows random observations, refuses an action outside its space, and reports both."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        observation = self.observation_space.sample()
        info = {
            "action": spaces.flatten(self.action_space, action),
            "observation": spaces.flatten(self.observation_space, observation),
        }
        return observation, float(info["action"][0]), self.t == 5, False, info


class Faulty(Count):
    """Misbehaves in any process but the one whose id it is given."""

    def __init__(self, fault, safe_pid):
        super().__init__()
        self.fault = None if os.getpid() == safe_pid else fault
        self.fail_in("constructor")

    def fail_in(self, place):
        if self.fault == place:
            raise KeyError(f"broken {place}")

    def reset(self, seed=None, options=None):
        self.fail_in("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.fail_in("step")
        if self.fault == "exit":
            os._exit(3)
        if self.fault == "sleep":
            time.sleep(3600)
        return super().step(action)


class Inspector(Count):
    def look(self):
        import sys

        from threadpoolctl import threadpool_info

        threads = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        return {"pid": os.getpid(), "threads": threads, "torch": "torch" in sys.modules}


BOX = spaces.Box(-2, 2, (2, 2), np.float64)
SPACES = {
    "box": BOX,
    "scalar box": spaces.Box(-1, 1, ()),
    "integer box": spaces.Box(-3, 3, (2,), np.int64),
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 0]]),
    "multi-binary": spaces.MultiBinary([2, 2]),
    "nested": spaces.Dict(
        [
            ("z", spaces.Tuple([spaces.Discrete(2), BOX, spaces.MultiBinary(2)])),
            ("a", spaces.Dict({"b": spaces.Box(0, 1, (1,)), "c": spaces.MultiDiscrete([2, 3])})),
        ]
    ),
}


class Glide(gymnasium.Env):
    """A move is 10 times the action, and the aim is the position 1000. The second column is 7."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    max_path_length = 10

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.uniform(950, 1050), 7])
        return self.obs, {}

    def step(self, action):
        self.obs = self.obs + np.float32([10 * action[0], 0])
        return self.obs, float(self.reward(None, None, self.obs[None])[0]), False, False, {}

    def reward(self, observations, actions, next_observations):
        return -abs(next_observations[:, 0] - 1000) / 50


class Aim(gymnasium.Env):
    """The best action is half the observation, and it is paid for one step later."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.uniform(-1, 1), 0])
        return self.obs, {}

    def step(self, action):
        if self.obs[1]:
            return self.obs, -float(self.obs[0]), True, False, {}
        self.obs = np.float32([2 * abs(action[0] - self.obs[0] / 2), 1])
        return self.obs, 0.0, False, False, {}
