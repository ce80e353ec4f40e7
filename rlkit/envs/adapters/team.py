"""A PettingZoo parallel env as one gymnasium env, so that the one step loop can run it."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.arrays import as_array
from rlkit.checks import InputError, import_extra
from rlkit.envs.layers import HoldsEnvs, UserEnv, layers
from rlkit.envs.spaces import Space, env_actions
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import (
    Agent,
    BadValue,
    Options,
    Value,
    check_step,
    read_flag,
    read_info,
    read_reward,
    reset_env,
    shown,
    write_observation,
)
from rlkit.envs.wrappers.action_scaling import ActionScale, with_unit_actions
from rlkit.envs.wrappers.masks import masked_observation, read_mask, with_mask_entry

# The last column of an agent's row in the team's observation.
ABSENT, PRESENT, NEW = 0, 1, 2
# The columns of the info "outcomes". An agent's age is the number of its steps before this one.
# An agent that has left has only its reward there.
REWARD, TERMINATED, LEFT, AGE = range(4)


@dataclass(frozen=True)
class ParallelId:
    """An id in PettingZoo's registry, as a function that builds the env."""

    id: str

    def __call__(self, **kwargs: Any) -> UserEnv:
        pettingzoo = import_extra("pettingzoo")
        module, _, name = self.id.rpartition(":")
        if module or name.startswith("mpe"):
            import_extra(module or "mpe2")
        if name in pettingzoo.aec_registry and name not in pettingzoo.parallel_registry:
            raise InputError(f"{self.id} takes turns (AEC), and rlkit needs a parallel env")
        try:
            return pettingzoo.make("parallel", name, **kwargs)
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
            raise InputError(f"cannot make {self.id}: {error}") from None


def is_multi_agent(env: UserEnv) -> bool:
    return not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents")


def team_of(env: UserEnv) -> "Team | None":
    return base if isinstance(base := layers(env)[-1], Team) else None


def _common(kind: str, by_agent: dict[Agent, Space]) -> Space:
    (first, space), *others = by_agent.items()
    for agent, other in others:
        if other != space:
            raise InputError(
                f"all agents need the same {kind} space, but {first} has {space} and {agent} has "
                f"{other}; pad them in a wrapper"
            )
    return space


class Team(gymnasium.Env, HoldsEnvs):
    """Observations and actions have a flat row for each of the env's `possible_agents`.

    Observations that are vectors of different lengths are padded with zeros to the longest.
    """

    _unmasked: Space = None  # an agent's own observation space, if `add_masks` has changed it

    def __init__(self, env: UserEnv) -> None:
        if hasattr(env, "agent_iter"):
            raise InputError(
                "this PettingZoo env takes turns (AEC); pass its parallel form, such as the "
                "module's parallel_env"
            )
        self._env = env
        self._rows: np.ndarray
        listed = env.possible_agents  # the order of a set differs between processes
        listed = sorted(listed, key=str) if isinstance(listed, set | frozenset) else listed
        self.agents = tuple(dict.fromkeys(listed.tolist() if hasattr(listed, "tolist") else listed))
        if not self.agents:
            raise InputError("the env has no possible_agents")
        seen = {agent: env.observation_space(agent) for agent in self.agents}
        self._lengths = None
        if all(isinstance(space, spaces.Box) and len(space.shape) == 1 for space in seen.values()):
            lengths = [space.shape[0] for space in seen.values()]
            if any(space != seen[self.agents[0]] for space in seen.values()):
                self._lengths = lengths
                seen = {None: spaces.Box(-np.inf, np.inf, (max(lengths),))}
        actions = _common("action", {agent: env.action_space(agent) for agent in self.agents})
        base = getattr(env, "unwrapped", env)
        limits = (getattr(base, name, None) for name in ("max_path_length", "max_cycles"))
        self.max_path_length = next((n for n in limits if n and n < math.inf), None)
        self.agent_spec = EnvSpec(_common("observation", seen), actions, self.max_path_length)
        self._scale: Callable[[Any], Any] = lambda action: action
        self.metadata = getattr(env, "metadata", self.metadata)
        self.render_mode = getattr(env, "render_mode", None)
        self._set_spaces()

    def _set_spaces(self) -> None:
        flat, n = self.agent_spec.observation_space, len(self.agents)
        low, high = (0, 255) if flat.flat_dtype is np.uint8 else (-np.inf, np.inf)
        self.observation_space = spaces.Box(low, high, (n, flat.flat_dim + 1), flat.flat_dtype)
        self.action_space = spaces.Box(-np.inf, np.inf, (n, self.agent_spec.action_space.flat_dim))

    def normalize_actions(self) -> None:
        self._scale = ActionScale(self._env.action_space(self.agents[0]))
        self.agent_spec = with_unit_actions(self.agent_spec)

    def add_masks(self) -> None:
        """Put each agent's action mask into its observation."""
        self._unmasked = self.agent_spec.observation_space
        self.agent_spec = with_mask_entry(self.agent_spec)
        self._set_spaces()

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, dict]:
        observations, infos = reset_env(self._env, seed, options)
        space: Space = self.observation_space
        self._rows = np.zeros(space.shape, space.dtype)
        self._ages = np.zeros(len(self.agents))
        self._owed = np.zeros(len(self.agents))  # rewards that wait for an agent's first step
        observations = _given(observations)
        self._admit(observations, infos, self._listed(observations))
        if not self._rows[:, -1].any():
            raise InputError("the env has no agents after its reset")
        return self._rows.copy(), {"agents": infos}

    def step(self, action: Value) -> tuple[Value, float, bool, bool, dict[str, Any]]:
        acting = np.flatnonzero(self._rows[:, -1]).tolist()
        chosen = env_actions(self.agent_spec.action_space, action[acting])
        actions = {self.agents[i]: self._scale(a) for i, a in zip(acting, chosen, strict=True)}
        seen, rewards, terminations, truncations, infos = check_step(self._env.step(actions))
        observations = _given(seen)
        rewards, infos = _by_agent("rewards", rewards), read_info(infos)
        terminated_agents = self._flagged("terminated", terminations)
        truncated_agents = self._flagged("truncated", truncations)
        listed = self._listed(observations)

        outcomes, agent_infos = np.zeros((len(self.agents), 4)), {}
        for index, agent in enumerate(self.agents):
            if agent not in actions:
                if (reward := rewards.get(agent)) is not None:
                    account = outcomes[:, REWARD] if self._ages[index] else self._owed
                    account[index] += _for(agent, read_reward, reward, "")
                continue
            truncated = agent in truncated_agents
            terminated = agent in terminated_agents or not (truncated or agent in listed)
            reward = _for(agent, read_reward, rewards.get(agent, 0), "") + self._owed[index]
            self._owed[index] = 0
            outcomes[index] = reward, terminated, terminated or truncated, self._ages[index]
            self._ages[index] += 1
            if not terminated and agent not in observations:
                raise BadValue("result", f"{agent} got no observation, but has not terminated")
            if entry := _for(agent, read_info, infos.get(agent)):
                agent_infos[index] = entry
        if self._unmasked is not None:  # no action follows a termination, so its mask is not read
            infos = {agent: infos[agent] for agent in infos.keys() - terminated_agents}
        # Many envs go on listing an agent that is done, and its flag then says so.
        self._admit(observations, infos, listed - terminated_agents - truncated_agents)
        info = {"outcomes": outcomes, "agents": agent_infos}
        over = not self._rows[:, -1].any()
        for index in np.flatnonzero(self._owed).tolist() if over else ():
            cause = f"{self.agents[index]} was paid, but took no step that could count the reward"
            raise BadValue("reward", f"{cause}; pay only the agents that take part")
        return self._rows.copy(), float(outcomes[:, REWARD].sum()), over, False, info

    def _listed(self, observations: Mapping[Agent, Any]) -> set[Agent]:
        """The env's `agents`; if it keeps no such list, those that it gave observations to."""
        if (agents := getattr(self._env, "agents", None)) is None:
            return observations.keys() & self.agents
        if unknown := (listed := set(agents)).difference(self.agents):
            cause = f"{min(unknown, key=str)!r} is not among the possible_agents"
            raise BadValue("list of agents", f"{cause} {shown(list(self.agents))}")
        return listed

    def _flagged(self, name: str, flags: Any) -> set[Agent]:
        """The agents whose flag is true. One flag alone, or one under "__all__", is everyone's."""
        if not isinstance(flags, Mapping):
            flags = {"__all__": flags}
        if read_flag(name, flags.get("__all__")):
            return set(self.agents)
        return {
            agent
            for agent in self.agents
            if (flag := flags.get(agent, False)) is not False and _for(agent, read_flag, name, flag)
        }

    def _admit(
        self, observations: Mapping[Agent, Any], infos: Any, playing: Container[Agent]
    ) -> None:
        """Write each agent's observation to its row, and its presence to the last column."""
        for index, (agent, row) in enumerate(zip(self.agents, self._rows, strict=True)):
            stays = agent in observations and agent in playing
            if agent in observations and (stays or row[-1]):
                _for(agent, self._write, index, observations[agent], infos, stays)
            row[-1] = ABSENT if not stays else PRESENT if row[-1] else NEW
            if row[-1] == NEW:
                self._ages[index] = 0

    def _write(self, index: int, observation: Value, infos: Any, stays: bool) -> None:
        if self._lengths is not None:
            observation, length = as_array(observation), self._lengths[index]
            if observation.shape != (length,):
                raise BadValue("observation", f"shape {observation.shape} does not fit ({length},)")
            observation = np.pad(observation, (0, max(self._lengths) - length))
        if self._unmasked is not None:
            agent, actions = self.agents[index], self.agent_spec.action_space
            mask = read_mask(self if stays else None, actions, infos.get(agent), agent)
            observation = masked_observation(self._unmasked, observation, mask)
        write_observation(self.agent_spec.observation_space, self._rows[index, :-1], observation)

    def inner_envs(self) -> list[UserEnv]:
        """The PettingZoo env, and the one within its wrappers."""
        base = getattr(self._env, "unwrapped", self._env)
        return [self._env] if base is self._env else [self._env, base]

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()

    def __getattr__(self, name: str) -> Any:
        """Pass on the env's own attributes, so that `sampler.call` reaches its methods."""
        if name.startswith("_"):
            raise AttributeError(name)
        owner = self._env if hasattr(self._env, name) else getattr(self._env, "unwrapped", None)
        return getattr(owner, name)


def _by_agent(what: str, values: Any) -> Mapping[Agent, Any]:
    if not isinstance(values, Mapping):
        raise BadValue(what, f"{shown(values)} is not a dict by agent")
    return values


def _given(observations: Value) -> Mapping[Agent, Any]:
    """Drop the observations that are None, as some envs give to an agent that is not playing."""
    pairs = _by_agent("observations", observations).items()
    return {agent: observation for agent, observation in pairs if observation is not None}


def _for(agent: Agent, read: Callable[..., Any], *args: Any) -> Any:
    """Call `read(*args)`, and name the agent if a value is bad."""
    try:
        return read(*args)
    except BadValue as error:
        raise error.for_agent(agent) from None
