"""`normalize`: mapping actions from [-1, 1] to the env's bounds, where those are finite."""

from dataclasses import replace

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from rlkit.arrays import constant_like
from rlkit.envs.bounds import centre_and_radius, finite_bounds
from rlkit.envs.spaces import env_actions, flat_space
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import Value
from rlkit.types import Array, Unchanging


def unit_space(space: gymnasium.Space) -> gymnasium.Space:
    """The space with its finite bounds at -1 and 1."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, unit_space(member)) for key, member in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(unit_space, space))
    if not isinstance(space, spaces.Box):
        return space
    low, high = finite_bounds(space)
    bounded = np.isfinite(low) & np.isfinite(high)
    low, high = np.where(bounded, -1.0, low), np.where(bounded, 1.0, high)
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def with_unit_actions(spec: EnvSpec) -> EnvSpec:
    unit = unit_space(spec.action_space)
    raw = spec.raw_action_space if unit == spec.action_space else spec.action_space
    return replace(spec, action_space=unit, raw_action_space=raw, stored_layout=None)


class ActionScale(Unchanging):
    """The map from `unit_space(space)` to `space`. Called on one action, it gives the env's."""

    def __init__(self, space: gymnasium.Space) -> None:
        self._unit, self._space = flat_space(unit_space(space)), flat_space(space)
        self._centre, self._radius = centre_and_radius(self._space)

    def of_rows(self, flats: Array) -> Array:
        """Flat actions (n, action_dim) in the env's units, in float64 and not yet clipped."""
        return constant_like(flats, self._centre) + flats * constant_like(flats, self._radius)

    def __call__(self, action: Value) -> Value:
        return env_actions(self._space, self.of_rows(self._unit.flatten_n([action])))[0]


class NormalizedActions(gymnasium.ActionWrapper, RecordConstructorArgs):
    """An env that takes the actions of `unit_space`."""

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.action_space = unit_space(env.action_space)
        self._scale = ActionScale(env.action_space)

    def action(self, action: Value) -> Value:
        return self._scale(action)
