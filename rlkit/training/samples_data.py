"""`samples_data`: the steps of a batch as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit.actors.base import ActsThroughActor
from rlkit.checks import InputError
from rlkit.networks.modules import evaluation_mode, to_numpy
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.types import Path, Policy, SamplesData


def concatenate_paths(paths: Sequence[Path], device: Any) -> SamplesData:
    """Every numeric key that has an entry for each step of each path. Floats become float32."""
    lengths = [len(path["observations"]) for path in paths]

    def join(dicts: Sequence[dict[str, Any]]) -> SamplesData:
        joined: SamplesData = {}
        for key in dicts[0]:
            parts = [entries.get(key) for entries in dicts]
            if key in ("last_observation", "last_state"):
                continue
            if all(isinstance(part, dict) for part in parts):
                joined[key] = join(parts)  # type: ignore[arg-type]
            elif (array := _joined_steps(parts, lengths)) is not None:
                dtype = torch.float32 if array.dtype.kind == "f" else None
                joined[key] = torch.as_tensor(array, dtype=dtype, device=device)
        return joined

    index = torch.arange(len(paths)).repeat_interleave(torch.tensor(lengths))
    return join(paths) | {"path_index": index.to(device)}


@torch.no_grad()
def add_old_log_prob(
    samples_data: SamplesData, policy: Policy, params: Any = None
) -> Distribution | None:
    """Add each action's log-probability under the policy that drew it, unless the key is there.

    Returns the distribution of `policy` at the steps, with `params` as its weights, if it has one.
    """
    if not isinstance(policy, StochasticPolicy):
        return None
    with evaluation_mode(policy):
        dist = policy.distribution(samples_data, params)
    if "old_log_prob" in samples_data:
        return dist
    # From torch, not from the actor: the two differ in the last bit, and the ratio must start at 1.
    samples_data["old_log_prob"] = log_prob = dist.log_prob(samples_data["actions"])
    other = getattr(samples_data["paths"], "drawn_by", None)
    if other is not policy and isinstance(other, ActsThroughActor):  # noqa: SIM102
        if (others := other.log_prob_of_steps(samples_data["paths"])) is not None:
            log_prob[:] = torch.as_tensor(others)
    of_learner, start = to_numpy(log_prob).copy(), 0
    for path in samples_data["paths"]:
        steps = slice(start, start := start + len(path["observations"]))
        if (known := path.get("old_log_prob")) is not None:
            log_prob[steps] = known = torch.as_tensor(known).to(log_prob)
        # The path keeps them, in case it is learnt from again after the policy has moved.
        path["old_log_prob"] = of_learner[steps] if known is None else to_numpy(known)
    return dist


def require_old_log_prob(samples_data: SamplesData) -> None:
    """Refuse a batch on which a probability ratio has no meaning."""
    if "old_log_prob" in samples_data and not samples_data["old_log_prob"].isfinite().all():
        raise InputError(
            "an action that was taken has no finite log-probability under the policy: it lies on "
            "or past the edge of the distribution's support, as when a tanh saturates"
        )


def _joined_steps(parts: list[Any], lengths: list[int]) -> np.ndarray | None:
    parts = [part.detach().cpu().numpy() if torch.is_tensor(part) else part for part in parts]
    for part, n in zip(parts, lengths, strict=True):
        if not (isinstance(part, list) or getattr(part, "shape", None)) or len(part) != n:
            return None
    try:
        array = np.concatenate(parts)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None
