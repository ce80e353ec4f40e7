"""Multi-agent envs with PettingZoo's interfaces. No torch here."""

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


class Muted:
    """mpe2's speaker and listener, with zeros in place of the message that the listener hears."""

    def __init__(self, env):
        self.env, self.unwrapped, self.possible_agents = env, env.unwrapped, env.possible_agents
        self.observation_space, self.action_space = env.observation_space, env.action_space

    @property
    def agents(self):
        return self.env.agents

    def mute(self, observations, *rest):
        observations["listener_0"][-3:] = 0
        return observations, *rest

    def reset(self, seed=None, options=None):
        return self.mute(*self.env.reset(seed=seed, options=options))

    def step(self, actions):
        return self.mute(*self.env.step(actions))


class Script:
    """Takes turns (AEC) as `moves` says: who moves, who is then paid what, and who is then out.

    Agent i observes [i, the moves so far]. After the last move, all that remain are truncated.
    """

    possible_agents = ("a", "b", "c", "idle")
    moves = (
        ("a", {"a": 1, "c": 2}, ()),
        ("b", {"a": 10}, ()),
        ("b", {"a": 100, "b": 3}, ()),
        ("c", {"b": 30, "idle": 7}, ()),
        ("a", {"b": 300, "c": 20}, ("b",)),
        ("c", {"a": 4, "c": 5}, ()),
        ("a", {"a": 6, "c": 50}, ("a",)),
    )

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def agent_iter(self):
        raise NotImplementedError

    def observe(self, agent):
        return np.float32([self.possible_agents.index(agent), self.t])

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.rewards, self.out = 0, list(self.possible_agents), {}, ()
        self.select()

    def step(self, action):
        if action is None:
            self.agents.remove(self.agent_selection)
        else:
            _, self.rewards, self.out = self.moves[self.t]
            self.t += 1
        self.select()

    def select(self):
        is_over = self.t == len(self.moves)
        self.terminations = {agent: agent in self.out for agent in self.agents}
        self.truncations = dict.fromkeys(self.agents, is_over)
        self.infos = {agent: {"t": self.t} for agent in self.agents}
        done = [agent for agent in self.agents if is_over or agent in self.out]
        self.agent_selection = done[0] if done else None if is_over else self.moves[self.t][0]


class Unlike:
    """Each agent is paid for naming the number that it sees, in spaces of its own, for 3 steps.

    "picky" has a mask in its info that forbids its last action, and "dial" has a real action.
    """

    max_cycles = 3

    def __init__(self, agents=("few", "picky", "dial")):
        self.possible_agents = agents

    def observation_space(self, agent):
        picky = spaces.Dict(signal=spaces.Discrete(3), noise=spaces.Box(0, 1, (2,)))
        return {"few": spaces.Discrete(2), "picky": picky, "dial": spaces.Box(0, 1, (1,))}[agent]

    def action_space(self, agent):
        dial = spaces.Box(-1, 3, (1,))
        return {"few": spaces.Discrete(2), "picky": spaces.Discrete(4), "dial": dial}[agent]

    def observe(self):
        few, picky, dial = self.rng.integers([2, 3, 2]).tolist()
        self.signals = {"few": few, "picky": picky, "dial": dial}
        seen = {"few": few, "picky": {"signal": picky, "noise": [0, 1]}, "dial": [dial]}
        return {agent: seen[agent] for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        return self.observe(), {"picky": {"action_mask": [1, 1, 1, 0]}}

    def step(self, actions):
        assert all(self.action_space(agent).contains(a) for agent, a in actions.items())
        misses = {agent: abs(np.sum(a) - self.signals[agent]) for agent, a in actions.items()}
        rewards = {agent: 1 - min(miss, 1) for agent, miss in misses.items()}
        infos = {agent: {"taken": float(np.sum(a))} for agent, a in actions.items()}
        infos["picky"]["action_mask"] = [1, 1, 1, 0]
        return self.observe(), rewards, {}, {}, infos
