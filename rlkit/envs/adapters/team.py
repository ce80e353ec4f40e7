"""A PettingZoo parallel env as one gymnasium env, so that the one step loop can run it."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.arrays import as_array
from rlkit.checks import InputError, import_extra
from rlkit.envs.layers import HoldsEnvs, UserEnv, layers
from rlkit.envs.spaces import Space, env_actions
from rlkit.envs.spec import EnvSpec, padded_spec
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
from rlkit.envs.wrappers.masks import MASK, masked_observation, read_mask, with_mask_entry

# The last column of an agent's row in the team's observation.
ABSENT, PRESENT, NEW = 0, 1, 2
# The columns of the info "outcomes". An agent's age is the number of its steps before this one.
# An agent that has left has only its reward there.
REWARD, TERMINATED, LEFT, AGE = range(4)


@dataclass(frozen=True)
class ParallelId:
    """An id in PettingZoo's registry, as a function that builds the env: in parallel form, if the
    env has one."""

    id: str

    def __call__(self, **kwargs: Any) -> UserEnv:
        pettingzoo = import_extra("pettingzoo")
        module, _, name = self.id.rpartition(":")
        if module or name.startswith("mpe"):
            import_extra(module or "mpe2")
        errors = pettingzoo.env_registry.exceptions
        try:
            try:
                return pettingzoo.make("parallel", pettingzoo.spec("parallel", name), **kwargs)
            except (errors.NameNotFound, errors.NamespaceNotFound):
                return pettingzoo.make("aec", name, **kwargs)
        except errors.PettingZooRegistryError as error:
            raise InputError(f"cannot make {self.id}: {error}") from None


def is_multi_agent(env: UserEnv) -> bool:
    return not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents")


def team_of(env: UserEnv) -> "Team | None":
    return base if isinstance(base := layers(env)[-1], Team) else None


class Team(gymnasium.Env, HoldsEnvs):
    """Observations and actions have a flat row for each of the env's `possible_agents`.

    Observations that are vectors of different lengths are padded with zeros to the longest. If the
    agents differ in any other way, each has one of `own_specs`, and uses the start of its rows.
    """

    _own_specs: tuple[EnvSpec, ...] = ()
    _limit_names: tuple[str, ...] = ("max_path_length", "max_cycles")
    _own_scales: tuple[ActionScale, ...] = ()
    _unmasked: Space = None  # an agent's own observation space, if `add_masks` has changed it

    def __init__(self, env: UserEnv) -> None:
        self._env = env
        self._rows: np.ndarray
        listed = env.possible_agents  # the order of a set differs between processes
        listed = sorted(listed, key=str) if isinstance(listed, set | frozenset) else listed
        self.agents = tuple(dict.fromkeys(listed.tolist() if hasattr(listed, "tolist") else listed))
        if not self.agents:
            raise InputError("the env has no possible_agents")
        base = getattr(env, "unwrapped", env)
        limits = (getattr(base, name, None) for name in self._limit_names)
        self.max_path_length = limit = next((n for n in limits if n and n < math.inf), None)
        seen = [env.observation_space(agent) for agent in self.agents]
        actions = [env.action_space(agent) for agent in self.agents]
        sees_alike, acts_alike = (all(x == each[0] for x in each[1:]) for each in (seen, actions))
        self._lengths = None
        if acts_alike and sees_alike:
            self.agent_spec = EnvSpec(seen[0], actions[0], limit)
        elif acts_alike and all(isinstance(x, spaces.Box) and len(x.shape) == 1 for x in seen):
            self._lengths = [space.shape[0] for space in seen]
            longest = spaces.Box(-np.inf, np.inf, (max(self._lengths),))
            self.agent_spec = EnvSpec(longest, actions[0], limit)
        else:
            self._own_specs = tuple(map(EnvSpec, seen, actions, repeat(limit)))
            self.agent_spec = padded_spec(self._own_specs)
        self._scale: Callable[[Any], Any] = lambda action: action
        self.metadata = getattr(env, "metadata", self.metadata)
        self.render_mode = getattr(env, "render_mode", None)
        self._set_spaces()

    @property
    def own_specs(self) -> tuple[EnvSpec, ...]:
        """A resume compares the public attributes, and stored runs have no such one."""
        return self._own_specs

    def _set_spaces(self) -> None:
        flat, n = self.agent_spec.observation_space, len(self.agents)
        low, high = (0, 255) if flat.flat_dtype is np.uint8 else (-np.inf, np.inf)
        self.observation_space = spaces.Box(low, high, (n, flat.flat_dim + 1), flat.flat_dtype)
        self.action_space = spaces.Box(-np.inf, np.inf, (n, self.agent_spec.action_space.flat_dim))

    def _change_specs(self, change: Callable[[EnvSpec], EnvSpec]) -> None:
        if self._own_specs:
            self._own_specs = tuple(map(change, self._own_specs))
        self.agent_spec = (
            padded_spec(self._own_specs) if self._own_specs else change(self.agent_spec)
        )
        self._set_spaces()

    def normalize_actions(self) -> None:
        if self._own_specs:
            self._own_scales = tuple(ActionScale(self._env.action_space(a)) for a in self.agents)
        else:
            self._scale = ActionScale(self._env.action_space(self.agents[0]))
        self._change_specs(with_unit_actions)

    def add_masks(self) -> None:
        """Put each agent's action mask into its observation."""
        self._unmasked = self.agent_spec.observation_space
        self._change_specs(with_mask_entry)

    def _clear(self) -> None:
        space: Space = self.observation_space
        self._rows = np.zeros(space.shape, space.dtype)
        self._ages = np.zeros(len(self.agents))
        self._owed = np.zeros(len(self.agents))  # rewards that wait for an agent's first step

    def _env_actions(self, rows: np.ndarray, acting: list[int]) -> list[Value]:
        """The actions of the agents with these indices, as the env takes them."""
        if not self._own_specs:
            return list(map(self._scale, env_actions(self.agent_spec.action_space, rows[acting])))
        actions = []
        for index in acting:
            space = self._own_specs[index].action_space
            action = env_actions(space, rows[index : index + 1, : space.flat_dim])[0]
            actions.append(self._own_scales[index](action) if self._own_scales else action)
        return actions

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, dict]:
        observations, infos = reset_env(self._env, seed, options)
        self._clear()
        observations = _given(observations)
        self._admit(observations, infos, self._listed(observations))
        if not self._rows[:, -1].any():
            raise InputError("the env has no agents after its reset")
        return self._rows.copy(), {"agents": infos}

    def step(self, action: Value) -> tuple[Value, float, bool, bool, dict[str, Any]]:
        acting = np.flatnonzero(self._rows[:, -1]).tolist()
        chosen = self._env_actions(action, acting)
        actions = {self.agents[index]: each for index, each in zip(acting, chosen, strict=True)}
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
                    account[index] += for_agent(agent, read_reward, reward, "")
                continue
            truncated = agent in truncated_agents
            terminated = agent in terminated_agents or not (truncated or agent in listed)
            reward = for_agent(agent, read_reward, rewards.get(agent, 0), "") + self._owed[index]
            self._owed[index] = 0
            outcomes[index] = reward, terminated, terminated or truncated, self._ages[index]
            self._ages[index] += 1
            if not terminated and agent not in observations:
                raise BadValue("result", f"{agent} got no observation, but has not terminated")
            if entry := for_agent(agent, read_info, infos.get(agent)):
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
            if (flag := flags.get(agent, False)) is not False
            and for_agent(agent, read_flag, name, flag)
        }

    def _admit(
        self, observations: Mapping[Agent, Any], infos: Any, playing: Container[Agent]
    ) -> None:
        """Write each agent's observation to its row, and its presence to the last column."""
        for index, (agent, row) in enumerate(zip(self.agents, self._rows, strict=True)):
            stays = agent in observations and agent in playing
            if agent in observations and (stays or row[-1]):
                for_agent(agent, self._write, index, observations[agent], infos, stays)
            row[-1] = ABSENT if not stays else PRESENT if row[-1] else NEW
            if row[-1] == NEW:
                self._ages[index] = 0

    def _write(self, index: int, observation: Value, infos: Any, stays: bool) -> None:
        if self._lengths is not None:
            observation, length = as_array(observation), self._lengths[index]
            if observation.shape != (length,):
                raise BadValue("observation", f"shape {observation.shape} does not fit ({length},)")
            observation = np.pad(observation, (0, max(self._lengths) - length))
        spec = self._own_specs[index] if self._own_specs else self.agent_spec
        space = spec.observation_space
        if self._unmasked is not None and isinstance(space, spaces.Dict) and MASK in space.spaces:
            agent = self.agents[index]
            mask = read_mask(self if stays else None, spec.action_space, infos.get(agent), agent)
            unmasked = self._env.observation_space(agent) if self._own_specs else self._unmasked
            observation = masked_observation(unmasked, observation, mask)
        write_observation(space, self._rows[index, : space.flat_dim], observation)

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


def for_agent(agent: Agent, read: Callable[..., Any], *args: Any) -> Any:
    """Call `read(*args)`, and name the agent if a value is bad."""
    try:
        return read(*args)
    except BadValue as error:
        raise error.for_agent(agent) from None
