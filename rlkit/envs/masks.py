"""Action masks: an entry of the observation, with 0 for what may not be done."""

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.spaces import Part
from rlkit.envs.spec import EnvSpec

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


def masked(scores: np.ndarray, mask: np.ndarray, parts: list[Part]) -> np.ndarray:
    """`scores` with MASKED_LOGIT in the discrete columns where `mask` is 0."""
    check_mask(mask, parts)
    scores = scores.copy()
    for kind, columns in parts:
        if kind != "real":
            scores[:, columns][mask[:, columns] == 0] = MASKED_LOGIT
    return scores
