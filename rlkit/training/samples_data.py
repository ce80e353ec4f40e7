"""`samples_data`: the steps of a batch as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rlkit.checks import InputError
from rlkit.policies.distributions import entropy, gaussian_std
from rlkit.policies.networks import evaluation_mode
from rlkit.policies.stochastic import StochasticPolicy
from rlkit.training.columns import explained_variance
from rlkit.types import SamplesData


def concatenate_paths(paths: Sequence[dict[str, Any]], device: Any) -> SamplesData:
    """Every numeric key that has an entry for each step of each path. Floats become float32."""
    lengths = [len(path["observations"]) for path in paths]

    def join(dicts: Sequence[dict[str, Any]]) -> SamplesData:
        joined: SamplesData = {}
        for key in dicts[0]:
            parts = [entries.get(key) for entries in dicts]
            if key == "last_observation":
                continue
            if all(isinstance(part, dict) for part in parts):
                joined[key] = join(parts)  # type: ignore[arg-type]
            elif (array := _joined_steps(parts, lengths)) is not None:
                dtype = torch.float32 if array.dtype.kind == "f" else None
                joined[key] = torch.as_tensor(array, dtype=dtype, device=device)
        return joined

    index = torch.arange(len(paths)).repeat_interleave(torch.tensor(lengths))
    return join(paths) | {"path_index": index.to(device)}


def standardized(advantages: np.ndarray, center: bool, positive: bool) -> np.ndarray:
    if center:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return advantages - advantages.min() + 1e-8 if positive else advantages


def build_samples_data(
    paths: list[dict[str, Any]],
    rewards: list[np.ndarray],
    center: bool,
    positive: bool,
    device: Any,
) -> SamplesData:
    """For paths that have their advantages. `rewards` are those that are learnt from."""
    advantages = np.concatenate([path["advantages"] for path in paths])
    advantages = standardized(advantages, center, positive)
    samples_data = concatenate_paths(paths, device)
    for key, values in ("advantages", advantages), ("rewards", np.concatenate(rewards).ravel()):
        samples_data[key] = torch.as_tensor(values, dtype=torch.float32, device=device)
    return samples_data | {"paths": paths}


@torch.no_grad()
def describe_batch(policy: Any, samples_data: SamplesData, params: Any = None) -> dict[str, float]:
    """Add `old_log_prob` to the batch, and return the columns on its baseline and its policy."""
    targets, advantages = (
        np.concatenate([path[key] for path in samples_data["paths"]])
        for key in ("returns", "advantages")
    )
    columns = {"ExplainedVariance": explained_variance(targets - advantages, targets)}
    if not isinstance(policy, StochasticPolicy):
        return columns
    with evaluation_mode(policy):
        dist = policy.distribution(samples_data, params)
    # From torch, not from the actor: the two differ in the last bit.
    samples_data["old_log_prob"] = dist.log_prob(samples_data["actions"])
    if not samples_data["old_log_prob"].isfinite().all():
        raise InputError(
            "an action that was taken has no finite log-probability under the policy: it lies on "
            "or past the edge of the distribution's support, as when a tanh saturates"
        )
    mean_entropy = entropy(dist, samples_data["actions"]).mean()
    columns.update(Entropy=float(mean_entropy), Perplexity=float(mean_entropy.double().exp()))
    if (std := gaussian_std(dist)) is not None:
        columns["AveragePolicyStd"] = float(std.mean())
    return columns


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
