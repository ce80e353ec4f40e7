"""A PettingZoo env that takes turns (AEC) as a team, of which one agent acts in each step."""

from typing import Any

import numpy as np

from rlkit.envs.adapters.team import (
    ABSENT,
    AGE,
    LEFT,
    NEW,
    PRESENT,
    REWARD,
    TERMINATED,
    Team,
    for_agent,
)
from rlkit.envs.layers import UserEnv
from rlkit.envs.values import Agent, BadValue, Options, Value, read_flag, read_info, read_reward
from rlkit.envs.wrappers.masks import mask_columns

# rlkit keeps to what these wrappers check, and they slow down every look at the env.
_CHECKS = {
    ("pettingzoo.utils.wrappers.order_enforcing", "OrderEnforcingWrapper"),
    ("pettingzoo.utils.wrappers.assert_out_of_bounds", "AssertOutOfBoundsWrapper"),
}


def team_for(env: UserEnv) -> Team:
    """Adapt a PettingZoo env of either kind."""
    return Turns(env) if hasattr(env, "agent_iter") else Team(env)


class Turns(Team):
    """Only the agent that moves next is present. The others' rows show what they see meanwhile.

    In the info "outcomes", an agent's reward is all that it has got since its latest move, and its
    age is that move's, or -1 before the first. The first move also counts what came before it.

    Many games give no mask to an agent that waits. It then keeps its latest, since a time limit may
    end its path there, and an empty mask would say that nothing can follow.
    """

    _limit_names = ("max_path_length",)  # `max_cycles` counts rounds, and the env heeds it itself

    def __init__(self, env: UserEnv) -> None:
        while (type(env).__module__, type(env).__name__) in _CHECKS:
            env = env.env
        super().__init__(env)

    def _set_spaces(self) -> None:
        super()._set_spaces()
        specs = self.own_specs or [self.agent_spec] * len(self.agents)
        self._mask_columns = list(map(mask_columns, specs))

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, dict]:
        self._env.reset(seed=seed, options=options)
        self._clear()
        _, infos = self._pass_turn()
        if not self._rows[:, -1].any():
            raise BadValue("list of agents", "the env has no agents after its reset")
        return self._rows.copy(), {"agents": infos}

    def step(self, action: Value) -> tuple[Value, float, bool, bool, dict[str, Any]]:
        env, mover, total = self._env, int(self._rows[:, -1].argmax()), 0.0
        env.step(*self._env_actions(action, [mover]))
        if self._ages[mover]:
            self._owed[mover] = 0
        self._ages[mover] += 1
        for agent, given in env.rewards.items():
            if reward := for_agent(agent, read_reward, given, ""):
                index = self._index_of(agent)
                if not (self._ages[index] or agent in env.agents):
                    raise BadValue("reward", f"{agent} was paid, but is not among the env's agents")
                self._owed[index] += reward
                total += reward
        outcomes, infos = self._pass_turn()
        info = {"outcomes": outcomes, "agents": infos}
        return self._rows.copy(), total, not self._rows[:, -1].any(), False, info

    def _pass_turn(self) -> tuple[np.ndarray, dict[int, Any]]:
        """Let the agents that are done leave, and observe the others.

        Returns the outcomes, (agents, 4), and the agents' infos by their indices.
        """
        env, outcomes, infos = self._env, np.zeros((len(self.agents), 4)), dict[int, Any]()
        outcomes[:, REWARD], outcomes[:, AGE] = self._owed, self._ages - 1
        self._rows[:, -1] = ABSENT
        truncated = set()
        while playing := list(env.agents):
            index = self._index_of(agent := env.agent_selection)
            terminated = for_agent(agent, read_flag, "terminated", env.terminations[agent])
            if not (terminated or for_agent(agent, read_flag, "truncated", env.truncations[agent])):
                self._rows[index, -1] = PRESENT if self._ages[index] else NEW
                break
            self._observe(index, infos, is_needed=not terminated)
            truncated |= set() if terminated else {agent}
            env.step(None)
            if agent in env.agents:
                cause = f"{agent} is done, but step(None) did not remove it"
                raise BadValue("list of agents", f"{cause}; call _was_dead_step there")
        for index, agent in enumerate(self.agents):
            if self._rows[index, -1]:
                self._observe(index, infos, is_needed=True)
            elif agent in playing:  # a time limit may end the episode before its next turn
                self._observe_waiting(index, infos)
                is_out = for_agent(agent, read_flag, "terminated", env.terminations[agent])
                outcomes[index, TERMINATED] = is_out
            elif self._ages[index]:
                outcomes[index, LEFT], outcomes[index, TERMINATED] = True, agent not in truncated
                self._ages[index] = self._owed[index] = 0
        return outcomes, infos

    def _observe_waiting(self, index: int, infos: dict[int, Any]) -> None:
        mask = self._rows[index, self._mask_columns[index] or slice(0)]
        latest = mask.copy()
        self._observe(index, infos, is_needed=False)
        if self._unmasked is not None or not mask.any():
            mask[:] = latest

    def _observe(self, index: int, infos: dict[int, Any], is_needed: bool) -> None:
        """Write the agent's observation to its row, and add its info to `infos`."""
        agent = self.agents[index]
        observation = self._env.observe(agent)
        if info := for_agent(agent, read_info, self._env.infos.get(agent)):
            infos[index] = dict(info)
        if observation is not None:
            given, moves = {agent: info} if is_needed else {}, bool(self._rows[index, -1])
            for_agent(agent, self._write, index, observation, given, moves)
        elif is_needed:
            raise BadValue("result", f"{agent} got no observation, but has not terminated")

    def _index_of(self, agent: Agent) -> int:
        if agent not in self.agents:
            raise BadValue("list of agents", f"{agent!r} is not among the possible_agents")
        return self.agents.index(agent)
