"""A PettingZoo parallel env as one gymnasium env, so that the one step loop can run it."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.checks import InputError, import_extra
from rlkit.envs.masked import agent_mask, flat_mask, mask_method, masked_observation, masked_space
from rlkit.envs.normalized import unit_actions
from rlkit.envs.spaces import env_actions
from rlkit.envs.spec import EnvSpec, unwrapped
from rlkit.run.keys import Keys

# The last column of an agent's row in the team's observation.
ABSENT, PRESENT, NEW = 0, 1, 2
# The columns of the info "outcomes". An agent's age is the number of its steps before this one.
REWARD, TERMINATED, LEFT, AGE = range(4)


@dataclass(frozen=True)
class ParallelId:
    """An id in PettingZoo's registry, as a function that builds the env."""

    __rlkit_keys__ = Keys(fixed={"id": "id"})
    id: str

    def __call__(self, **kwargs: Any) -> Any:
        pettingzoo = import_extra("pettingzoo")
        module, _, name = self.id.rpartition(":")
        if module or name.startswith("mpe"):
            import_extra(module or "mpe2")
        try:
            return pettingzoo.make("parallel", name, **kwargs)
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
            raise InputError(f"cannot make {self.id}: {error}") from None


def is_multi_agent(env: Any) -> bool:
    return not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents")


def team_of(env: Any) -> "Team | None":
    return base if isinstance(base := unwrapped(env), Team) else None


def _common(kind: str, by_agent: dict[Any, Any]) -> Any:
    (first, space), *others = by_agent.items()
    for agent, other in others:
        if other != space:
            raise InputError(
                f"all agents need the same {kind} space, but {first} has {space} and {agent} has "
                f"{other}; pad them in a wrapper"
            )
    return space


class Team(gymnasium.Env):
    """Observations and actions have a flat row for each of the env's `possible_agents`.

    Observations that are vectors of different lengths are padded with zeros to the longest.
    """

    __rlkit_keys__ = Keys(
        saved={"env": "_env", "rows": "_rows", "ages": "_ages"},
        fixed={
            "lengths": "_lengths",
            "scale": "_scale",
            "agent_spec": "agent_spec",
            "unmasked": "_unmasked",
        },
    )
    _unmasked: Any = None  # an agent's own observation space, if `add_masks` has changed it

    def __init__(self, env: Any) -> None:
        if hasattr(env, "agent_iter"):
            raise InputError(
                "this PettingZoo env takes turns (AEC); pass its parallel form, such as the "
                "module's parallel_env"
            )
        self._env = env
        self._rows: np.ndarray
        self.agents = tuple(env.possible_agents)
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
        self._scale = lambda action: action
        self.metadata = getattr(env, "metadata", self.metadata)
        self.render_mode = getattr(env, "render_mode", None)
        self._set_spaces()

    def _set_spaces(self) -> None:
        flat, n = self.agent_spec.observation_space, len(self.agents)
        low, high = (0, 255) if flat.flat_dtype is np.uint8 else (-np.inf, np.inf)
        self.observation_space = spaces.Box(low, high, (n, flat.flat_dim + 1), flat.flat_dtype)
        self.action_space = spaces.Box(-np.inf, np.inf, (n, self.agent_spec.action_space.flat_dim))

    def normalize_actions(self) -> None:
        unit, self._scale = unit_actions(raw := self._env.action_space(self.agents[0]))
        self.agent_spec = EnvSpec(self.agent_spec.observation_space, unit, self.max_path_length)
        self.agent_spec.__rlkit_set_raw_actions__(raw)

    def add_masks(self) -> None:
        """Put each agent's action mask into its observation."""
        spec, self._unmasked = self.agent_spec, self.agent_spec.observation_space
        seen = masked_space(self._unmasked, spec.action_space)
        self.agent_spec = EnvSpec(seen, spec.action_space, self.max_path_length)
        self.agent_spec.__rlkit_set_raw_actions__(self._env.action_space(self.agents[0]))
        self._set_spaces()

    def first_infos(self) -> list[Any]:
        """Reset the env, and give the agents' infos."""
        return list((self._env.reset(seed=0)[1] or {}).values())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self._env.reset(seed=seed, options=options)
        space: Any = self.observation_space
        self._rows = np.zeros(space.shape, space.dtype)
        self._ages = np.zeros(len(self.agents))
        self._admit(observations, infos, ())
        if not self._rows[:, -1].any():
            raise InputError("the env has no agents after its reset")
        return self._rows.copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acting = np.flatnonzero(self._rows[:, -1]).tolist()
        chosen = env_actions(self.agent_spec.action_space, action[acting])
        actions = {self.agents[i]: self._scale(a) for i, a in zip(acting, chosen, strict=True)}
        observations, rewards, terminations, truncations, infos = self._env.step(actions)

        outcomes, left = np.zeros((len(self.agents), 4)), []
        for index, agent in zip(acting, actions, strict=True):
            truncated = bool(truncations.get(agent))
            gone = agent not in self._env.agents
            terminated = bool(terminations.get(agent)) or (gone and not truncated)
            reward = _number(rewards.get(agent, 0), agent)
            outcomes[index] = reward, terminated, terminated or truncated, self._ages[index]
            self._ages[index] += 1
            if terminated or truncated:
                left.append(agent)
            if not terminated and agent not in observations:
                raise InputError(f"{agent} got no observation, though it has not terminated")
        self._admit(observations, infos, left)
        by_index = {index: infos.get(self.agents[index]) or {} for index in acting}
        info = {
            "outcomes": outcomes,
            "agents": {i: entry for i, entry in by_index.items() if entry},
        }
        over = not self._rows[:, -1].any()
        return self._rows.copy(), float(outcomes[:, REWARD].sum()), over, False, info

    def _admit(self, observations: dict[Any, Any], infos: Any, left: Any) -> None:
        """Write each agent's observation to its row, and its presence to the last column."""
        for index, (agent, row) in enumerate(zip(self.agents, self._rows, strict=True)):
            stays = agent in observations and agent in self._env.agents and agent not in left
            if agent in observations and (stays or row[-1]):
                self._write(index, observations[agent], infos, stays)
            row[-1] = ABSENT if not stays else PRESENT if row[-1] else NEW
            if row[-1] == NEW:
                self._ages[index] = 0

    def _write(self, index: int, observation: Any, infos: Any, stays: bool) -> None:
        space = self.agent_spec.observation_space
        try:
            if self._lengths is not None:
                observation = np.pad(observation, (0, max(self._lengths) - self._lengths[index]))
            if self._unmasked is not None:
                mask = agent_mask(mask_method(self) if stays else None, infos, self.agents[index])
                mask = flat_mask(self.agent_spec.action_space, mask)
                observation = masked_observation(self._unmasked, observation, mask)
            space.write_flat(self._rows[index, :-1], observation)
        except InputError as error:
            raise InputError(f"bad observation for {self.agents[index]}: {error}") from None

    def state_dict(self) -> Any:
        return getattr(self._env, "state_dict", lambda: None)()

    def load_state_dict(self, state: Any) -> None:
        if state is not None:
            self._env.load_state_dict(state)

    def inner_envs(self) -> list[Any]:
        """The PettingZoo env, and the one within its wrappers."""
        base = getattr(self._env, "unwrapped", self._env)
        return [self._env] if base is self._env else [self._env, base]

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()

    def __getattr__(self, name: str) -> Any:
        """So that `sampler.call` reaches the env's own methods."""
        if name.startswith("_"):
            raise AttributeError(name)
        owner = self._env if hasattr(self._env, name) else getattr(self._env, "unwrapped", None)
        return getattr(owner, name)


def _number(reward: Any, agent: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InputError(f"bad reward for {agent}: {reward!r} is not one number") from None
