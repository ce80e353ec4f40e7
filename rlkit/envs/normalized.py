"""The wrapper behind `normalize`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from rlkit.envs.bounds import centre_and_radius, finite_bounds


def unit_actions(space: Any) -> tuple[Any, Any]:
    """The space with its finite bounds at -1 and 1, and the map from there to `space`."""
    if isinstance(space, spaces.Dict):
        members = {key: unit_actions(member) for key, member in space.items()}
        unit = spaces.Dict([(key, member) for key, (member, _) in members.items()])
        return unit, lambda action: {key: to(action[key]) for key, (_, to) in members.items()}
    if isinstance(space, spaces.Tuple):
        units, maps = zip(*map(unit_actions, space), strict=True)
        return spaces.Tuple(units), lambda action: tuple(
            to(item) for to, item in zip(maps, action, strict=True)
        )
    if not isinstance(space, spaces.Box):
        return space, lambda action: action

    low, high = finite_bounds(space)
    bounded, (centre, radius) = np.isfinite(low) & np.isfinite(high), centre_and_radius(space)
    whole = space.low.dtype.kind != "f"

    def scale(action: Any) -> np.ndarray:
        scaled = centre + np.asarray(action) * radius
        scaled = np.clip(np.rint(scaled) if whole else scaled, space.low, space.high)
        return np.asarray(scaled, space.dtype)

    unit_low = np.where(bounded, -1.0, low).astype(np.float32)
    unit_high = np.where(bounded, 1.0, high).astype(np.float32)
    return spaces.Box(unit_low, unit_high), scale


class NormalizedActions(gymnasium.ActionWrapper, RecordConstructorArgs):
    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.action_space, self._scale = unit_actions(env.action_space)

    def action(self, action: Any) -> Any:
        return self._scale(action)
