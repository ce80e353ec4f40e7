"""The wrapper behind `normalize`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.run.keys import Keys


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

    bounded = np.isfinite(space.low) & np.isfinite(space.high)
    low = np.where(bounded, space.low.astype(float), -1.0)
    high = np.where(bounded, space.high.astype(float), 1.0)
    whole = space.low.dtype.kind != "f"

    def scale(action: Any) -> np.ndarray:
        scaled = (high + low) / 2 + np.asarray(action) * (high - low) / 2
        scaled = np.clip(np.rint(scaled) if whole else scaled, space.low, space.high)
        return np.asarray(scaled, space.dtype)

    unit_low = np.where(bounded, -1.0, space.low).astype(np.float32)
    unit_high = np.where(bounded, 1.0, space.high).astype(np.float32)
    return spaces.Box(unit_low, unit_high), scale


class NormalizedActions(gymnasium.ActionWrapper):
    __rlkit_keys__ = Keys(fixed={"scale": "_scale"})

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.action_space, self._scale = unit_actions(env.action_space)

    def action(self, action: Any) -> Any:
        return self._scale(action)
