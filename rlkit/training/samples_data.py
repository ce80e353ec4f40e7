"""`samples_data`: the steps of a batch as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit.actors.random import RandomActor
from rlkit.checks import InputError
from rlkit.envs.masks import mask_columns
from rlkit.policies.modules import evaluation_mode, to_numpy
from rlkit.policies.random import RandomPolicy
from rlkit.policies.stochastic import StochasticPolicy
from rlkit.samplers.paths import source_of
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
    of_learner, start = to_numpy(log_prob).copy(), 0
    for path in samples_data["paths"]:
        steps = slice(start, start := start + len(path["observations"]))
        if (known := _log_prob_from_elsewhere(path, policy, params)) is not None:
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


def _log_prob_from_elsewhere(path: Path, learner: Policy, params: Any) -> Any:
    """(T,) if the path has its own, or if another policy with known probabilities drew it."""
    if "old_log_prob" in path:
        return path["old_log_prob"]
    other, other_params = source_of(path) or (learner, None)
    if isinstance(other, RandomPolicy):
        actor = RandomActor(other.action_space, mask_columns(other.env_spec))
        return actor.log_prob(path["observations"], path["actions"])
    is_learner = other is learner and (other_params is None or other_params is params)
    if is_learner or not isinstance(other, StochasticPolicy):
        return None
    with evaluation_mode(other):
        dist = other.distribution(path, other_params)
    return dist.log_prob(
        torch.as_tensor(path["actions"]).to(next(other.parameters(), torch.ones(0)))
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
