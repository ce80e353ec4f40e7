"""Multi-agent envs with PettingZoo's parallel interface. No torch here."""

import numpy as np
from gymnasium import spaces


class Shifts:
    """Agent i observes [i, t], and gets i + 1 a step. "early" terminates on step 2, "late" joins
    after step 1, and the env truncates all on step 4."""

    possible_agents = ("early", "steady", "late")
    max_cycles = 4

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agents):
        return {a: np.float32([self.possible_agents.index(a), self.t]) for a in agents}

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early", "steady"]
        return self.observe(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        shown = self.agents + ["late"] * (self.t == 1)
        ended = {agent: agent == "early" and self.t == 2 for agent in shown}
        truncated = dict.fromkeys(shown, self.t == 4)
        rewards = {agent: self.possible_agents.index(agent) + 1 for agent in actions}
        self.agents = [agent for agent in shown if not (ended[agent] or truncated[agent])]
        return self.observe(shown), rewards, ended, truncated, {a: {"t": self.t} for a in actions}


class Signals:
    """Each agent sees a number, and is paid for naming it; with `shifted`, agent i for naming it
    plus i. Each leaves at a random step, and then no action is allowed to it."""

    possible_agents = ("a", "b")
    max_cycles = 6

    def __init__(self, shifted=False):
        self.shifted = shifted

    def observation_space(self, agent):
        return spaces.Dict(signal=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agents):
        self.signals = {agent: int(self.rng.integers(3)) for agent in agents}
        return {
            agent: {"signal": signal, "action_mask": np.full(3, agent in self.agents)}
            for agent, signal in self.signals.items()
        }

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        return self.observe(self.agents), {}

    def step(self, actions):
        rewards = {
            agent: float(action == (self.signals[agent] + self.shifted * (agent == "b")) % 3)
            for agent, action in actions.items()
        }
        ended = {agent: self.rng.random() < 0.15 for agent in actions}
        self.agents = [agent for agent in actions if not ended[agent]]
        return self.observe(actions), rewards, ended, dict.fromkeys(actions, False), {}
