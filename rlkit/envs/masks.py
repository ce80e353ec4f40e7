"""Action masks: the entry `action_mask` of a Dict observation, with 0 for what may not be done."""

from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.spaces import Dict, Part
from rlkit.envs.spec import EnvSpec

MASKED_LOGIT = -1e9  # its probability is exactly 0, and unlike -inf it keeps 0 * logit at 0


def mask_columns(spec: EnvSpec) -> slice | None:
    """Where flat observations hold the mask, which has a column for each of the flat action's."""
    space: Any = spec.observation_space
    if not isinstance(space, Dict) or "action_mask" not in space.spaces:
        return None
    mask: Any = space["action_mask"]
    if all(part.kind == "real" for part in spec.action_space.parts()):
        raise InputError(
            "the observations have an action_mask, but only discrete actions can be masked"
        )
    if mask.flat_dim != spec.action_space.flat_dim:
        raise InputError(
            f"action_mask has {mask.flat_dim} entries, but needs one for each of the "
            f"{spec.action_space.flat_dim} columns of the flat action"
        )
    return space.columns_of("action_mask")


def check_mask(mask: np.ndarray, parts: list[Part]) -> None:
    if not all(mask[:, columns].any(1).all() for kind, columns in parts if kind == "categorical"):
        raise InputError("an observation's action_mask allows no action at all")


def masked(scores: np.ndarray, mask: np.ndarray, parts: list[Part]) -> np.ndarray:
    """`scores` with MASKED_LOGIT in the discrete columns where `mask` is 0."""
    check_mask(mask, parts)
    scores = scores.copy()
    for kind, columns in parts:
        if kind != "real":
            scores[:, columns][mask[:, columns] == 0] = MASKED_LOGIT
    return scores
