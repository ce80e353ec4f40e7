"""The env specs and env recipes of older formats.

Formats 1 and 2 stored the number of the rules by which observations were read, and today a spec
stores the layout that came of them. Rules 1 are written out here. Rules 2 are still those of
envs/observation_layout.py, so their specs get no layout. Copy them here before you change them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

_SPEC_DEFAULTS = {
    "raw_actions": None,
    "read_as": None,
    "episodes_per_trial": 0,
    "state_space": None,
}
_RECIPE_DEFAULTS = {
    "agents": (),
    "reward_metric": None,
    "n_shards": 0,
    "masked": False,
    "read_as": None,
    "episodes_per_trial": 0,
    "wrappers": (),
    "inner_id": None,
    "learned": None,
}


def upgrade_part(name: str, data: Any, version: int) -> Any:
    """The encoded data of a "part" node of this name. Each part within it needs its own call."""
    if version >= 3:
        return data
    if name == "EnvSpec":
        data = _SPEC_DEFAULTS | data
        is_first = data.pop("reading_rules", 1) == 1
        return data | {
            "layout": _first_layout(_space(data["observation_space"])) if is_first else None
        }
    if name == "EnvRecipe":
        data = _RECIPE_DEFAULTS | data | {"atari": bool(data.get("atari"))}
        raw_actions = data["spec"]["data"].get("raw_actions") if data["spec"] else None
        return data | {"is_inspected": _is_complete(data, raw_actions)}
    return data


def upgrade_pickled(name: str | None, attributes: dict[str, Any], version: int) -> dict[str, Any]:
    """The attributes, by their names, of a pickled object whose class has this stable name."""
    if version < 3 and name == "EnvSpec":
        attributes = dict(attributes)
        if attributes.pop("_reading_rules", 1) == 1:
            attributes["stored_layout"] = _first_layout(attributes["observation_space"])
    if version < 3 and name == "EnvRecipe":
        origin = _RECIPE_DEFAULTS | vars(attributes["origin"])
        raw_actions = attributes["spec"].raw_action_space
        return attributes | {"is_inspected": _is_complete(origin, raw_actions)}
    return attributes


def _is_complete(origin: dict[str, Any], raw_actions: Any) -> bool:
    """Format 1 lacks the action space from before `normalize`, which only the env can tell."""
    return raw_actions is not None or not origin["normalized"] or origin["n_shards"] > 0


def unrecorded_layout(metadata: dict[str, Any], space: Any) -> dict[str, Any] | None:
    """The layout that a run gave to these observations without recording it; None for today's."""
    return _first_layout(space) if metadata.get("reading_rules") == 1 else None


def _first_layout(space: Any) -> dict[str, Any]:
    """Under rules 1, only the entry `action_mask` is a mask, and nothing is an image by itself. A
    convolutional network takes the first Box with 2 to 4 axes."""
    layout = {}
    for name, member in _entries(space):
        is_box = isinstance(member, spaces.Box)
        kind = ("table" if len(member.shape) > 1 else "vector") if is_box else "discrete"
        image = _first_image(member) if is_box and len(member.shape) in (2, 3, 4) else None
        kind = "mask" if name == "action_mask" else kind
        layout[name] = {"kind": kind, "is_one_hot": False, "image": image}
    return layout


def _first_image(box: Any) -> dict[str, Any]:
    """The channels are the shorter outer axis, and only uint8 is scaled."""
    *frames, a, b, c = box.shape if len(box.shape) > 2 else (*box.shape, 1)
    return {
        "shape": [a, b, c],
        "channels_first": a < c,
        "frames": frames[0] if frames else 1,
        "scale": 1 / max(1, int(box.high.max())) if box.dtype == np.uint8 else 1.0,
        "offset": 0.0,
    }


def _entries(space: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if name == "action_mask" or not isinstance(space, spaces.Dict | spaces.Tuple):
        yield name or "observation", space
        return
    pairs: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    for key, member in pairs:
        yield from _entries(member, f"{name}.{key}" if name else str(key))


def _space(encoded: dict[str, Any]) -> Any:
    """As much of an encoded space as its layout depends on: its nesting and its Boxes."""
    if encoded["kind"] == "Dict":
        return spaces.Dict([(key, _space(member)) for key, member in encoded["spaces"]])
    if encoded["kind"] == "Tuple":
        return spaces.Tuple(map(_space, encoded["spaces"]))
    if encoded["kind"] != "Box":
        return spaces.Discrete(1)
    low, high = (encoded[side]["data"].numpy() for side in ("low", "high"))
    return spaces.Box(low, high, dtype=encoded["dtype"])
