"""Action masks: an entry of the observation, with 0 for what may not be done.

The wrappers behind `with_action_mask` move a mask from an info or a method into the observation,
where policies heed it and replay keeps it. `flat_mask` is the one rule by which masks are read.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from rlkit.arrays import as_array, is_numeric, map_leaves
from rlkit.checks import InputError
from rlkit.envs.layers import UserEnv, attribute_holders, env_method
from rlkit.envs.observation_layout import MASK_NAMES
from rlkit.envs.spaces import FlatSpace, Part, Space, flat_space
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import (
    Agent,
    BadValue,
    Options,
    StepResult,
    Value,
    check_step,
    read_flag,
    read_reset,
    shown,
)
from rlkit.envs.vector import is_by_row, rows_have

MASK, METHOD = MASK_NAMES
MASKED_LOGIT = -1e9  # its probability is exactly 0, and unlike -inf it keeps 0 * logit at 0


def mask_columns(spec: EnvSpec) -> slice | None:
    """Where flat observations hold the mask, which has a column for each of the flat action's."""
    mask = spec.mask_entry()
    return None if mask is None else mask.columns


def check_mask(mask: np.ndarray, parts: list[Part]) -> None:
    if mask.min(initial=0) < 0:
        raise InputError(
            f"an observation's action_mask holds {mask.min():g}, but a mask is not added to the "
            "logits: it has 1 for an action that is allowed, and 0 for one that is not"
        )
    if not all(mask[:, columns].any(1).all() for kind, columns in parts if kind == "categorical"):
        raise InputError("an observation's action_mask allows no action at all")


def masked_space(space: spaces.Space, action_space: spaces.Space) -> spaces.Dict:
    """A Dict gains the entry `action_mask`. Any other space becomes the entry `observation`."""
    entries = space.items() if isinstance(space, spaces.Dict) else [("observation", space)]
    return spaces.Dict([*entries, (MASK, spaces.MultiBinary(flat_space(action_space).flat_dim))])


def with_mask_entry(spec: EnvSpec) -> EnvSpec:
    """The spec with a mask, unless it is that of a team's agent with no discrete action."""
    if all(part.kind == "real" for part in spec.action_space.parts()):
        return spec
    seen = masked_space(spec.observation_space, spec.action_space)
    return replace(spec, observation_space=seen, stored_layout=None)


def masked_observation(space: spaces.Space, observation: Value, mask: Any) -> dict[Any, Any]:
    """Join an observation and its mask into a value of `masked_space(space)`."""
    entries = observation if isinstance(space, spaces.Dict) else {"observation": observation}
    if not hasattr(entries, "keys"):
        raise BadValue("observation", f"{shown(observation)} is not a dict")
    return {**entries, MASK: mask}


def mask_in(info: object) -> Any:
    """The mask that an info holds, or None."""
    found = (info.get(name) for name in MASK_NAMES) if isinstance(info, Mapping) else ()
    return next((mask for mask in found if mask is not None), None)


def flat_mask(space: FlatSpace, mask: Any) -> np.ndarray:
    """Read a mask as a 0 or 1 for each column of the flat action. None allows everything.

    The mask is flat already, or is nested as the action space is, as `Space.sample` takes it.
    """
    if (flat := _flags(space, mask)) is None or ((flat != 0) & (flat != 1)).any():
        raise BadValue(
            "action mask",
            f"{shown(mask)} does not fit {space}: it needs a 0 or a 1 for each of the "
            f"{space.flat_dim} columns of the flat action, flat or nested as the action is",
        )
    return flat.astype(np.int8)


def _flags(space: Space, mask: Any) -> np.ndarray | None:
    """The mask's flat flags, or None if a part of it has another size than the action's."""
    if mask is None:
        return np.ones(space.flat_dim)
    members: list[Space] = []
    if isinstance(mask, Mapping):
        if isinstance(space, spaces.Dict) and mask.keys() <= space.keys():
            members, mask = list(space.values()), [mask.get(key) for key in space]
    elif is_numeric(array := as_array(mask)) and array.size == space.flat_dim:
        return array.ravel()
    elif isinstance(mask, tuple | list | np.ndarray) and array.ndim:
        members = _members(space)
    if not members or len(members) != len(mask):
        return None
    parts = [part for part in map(_flags, members, mask) if part is not None]
    return np.concatenate(parts) if len(parts) == len(members) else None


def _members(space: FlatSpace) -> list[FlatSpace]:
    """The spaces that the entries of a sequence of masks are for."""
    if isinstance(space, spaces.MultiDiscrete) and space.shape:
        return [
            flat_space(spaces.MultiDiscrete(n) if n.ndim else spaces.Discrete(n))
            for n in space.nvec
        ]
    return [member for _, member, _ in space.members]


def mask_method(env: UserEnv) -> Callable[..., Any] | None:
    """A function for the env's `action_masks`, or None. For a team it gives the masks by agent."""
    for layer in (holders := attribute_holders(env)):
        if isinstance(getattr(type(layer), METHOD, None), property):
            return lambda: getattr(layer, METHOD)  # not now, as it may fail before a reset
    if callable(method := env_method(env, METHOD)):
        return method
    base = holders[-1]
    is_sync = isinstance(base, SyncVectorEnv)
    in_rows = mask_method(base.envs[0]) if is_sync else rows_have(base, METHOD)
    return (lambda: base.call(METHOD)) if in_rows else None


def read_mask(env: UserEnv, actions: FlatSpace, info: Any, agent: Agent = None) -> np.ndarray:
    """The flat mask of an env or of one agent: from the info, or else from the env's method.

    With None for the env, no method is asked.
    """
    if (mask := mask_in(info)) is None and env is not None and (method := mask_method(env)):
        takes_agent = agent is not None and inspect.signature(method).parameters
        mask = method(agent) if takes_agent else method()
        mask = mask[agent] if isinstance(mask, Mapping) and agent in mask else mask
    return flat_mask(actions, mask)


class MaskInObservation(gymnasium.Wrapper, RecordConstructorArgs):
    """This moves the mask of a single env into its observations."""

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._actions = flat_space(env.action_space)
        self.observation_space = masked_space(env.observation_space, env.action_space)

    def _observe(self, observation: Value, info: Any, terminated: bool = False) -> dict[Any, Any]:
        # No action follows a termination, so no mask is asked for.
        actions = self._actions
        mask = flat_mask(actions, None) if terminated else read_mask(self.env, actions, info)
        return masked_observation(self.env.observation_space, observation, mask)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, Any]:
        observation, info = read_reset(self.env.reset(seed=seed, options=options))
        return self._observe(observation, info), info

    def step(self, action: Value) -> StepResult:
        observation, reward, terminated, truncated, info = check_step(self.env.step(action))
        terminated = read_flag("terminated", terminated)
        return self._observe(observation, info, terminated), reward, terminated, truncated, info


class MasksInObservations(VectorWrapper):
    """This moves a vector env's masks into its observations. A row without one allows all."""

    def __init__(self, env: gymnasium.vector.VectorEnv) -> None:
        super().__init__(env)
        self._actions, self._method = flat_space(env.single_action_space), mask_method(env)
        self.single_observation_space = masked_space(env.single_observation_space, self._actions)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def _masks(self, infos: Mapping[Any, Any], method: Callable[[], Any] | None) -> np.ndarray:
        """The flat masks of all rows, (num_envs, action_dim)."""
        name = next((name for name in MASK_NAMES if name in infos), None)
        masks = infos[name] if name else method() if method else None
        is_given = infos.get(f"_{name}", np.full(self.num_envs, masks is not None))
        shape = self.num_envs, self._actions.flat_dim
        if masks is None:
            return np.ones(shape, np.int8)
        # Flat masks are read at once. Nested or faulty ones are read row by row.
        flags = as_array(None if isinstance(masks, Mapping) else masks)
        if flags.shape == shape and is_numeric(flags) and ((flags == 0) | (flags == 1)).all():
            return np.where(as_array(is_given)[:, None], flags, 1).astype(np.int8)
        rows = (_row(masks, row) if given else None for row, given in enumerate(is_given))
        return np.array([flat_mask(self._actions, mask) for mask in rows])

    def _observe(self, observations: Value, masks: Any) -> dict[Any, Any]:
        return masked_observation(self.env.single_observation_space, observations, masks)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, dict]:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._observe(observations, self._masks(infos, self._method)), infos

    def step(self, actions: Value) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        if (final := infos.get("final_obs")) is not None:
            final_infos = given if isinstance(given := infos.get("final_info"), dict) else {}
            is_lost = self._method and not any(name in final_infos for name in MASK_NAMES)
            if is_lost and (as_array(truncated) > as_array(terminated)).any():
                raise InputError(
                    f"under SAME_STEP, {METHOD}() comes after the reset, so a truncated episode "
                    "loses its last mask; put the mask in the info, or use NEXT_STEP"
                )
            masks = self._masks(final_infos, None)
            if is_by_row(final):
                pairs = zip(final, masks, strict=True)
                final = [None if last is None else self._observe(last, m) for last, m in pairs]
            else:
                final = self._observe(final, masks)
            infos = infos | {"final_obs": final}
        observations = self._observe(observations, self._masks(infos, self._method))
        return observations, rewards, terminated, truncated, infos


def _row(masks: Any, row: int) -> Any:
    return map_leaves(itemgetter(row), masks) if isinstance(masks, Mapping) else masks[row]
