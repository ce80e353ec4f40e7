"""Picking steps out of a batch."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rlkit.actors.base import STATE
from rlkit.arrays import is_on_gpu, like, repeated
from rlkit.checks import InputError, check_int
from rlkit.data.samples_data import derived_from, make_wanted_keys
from rlkit.run.context import current
from rlkit.types import SamplesData

_BLOCK_NUMBERS = 2**18  # of observations that are copied at once
_INCREMENTS = {"timesteps": 1, "path_index": 0}  # from one step of a sequence to the next
# What `begins_sequence` gives for steps on a GPU, so that the host need not wait to learn it again.
# It is kept under their `timesteps`, or under the row numbers of a minibatch.
_known_beginnings = WeakIdKeyDictionary()


def take_steps(samples_data: SamplesData, rows: Tensor | slice) -> SamplesData:
    """Pick `rows` from each tensor that has a row for every step. Other entries are left out."""
    n = len(samples_data["observations"])

    def take_rows(tensor: Tensor) -> Tensor:
        if isinstance(rows, slice):
            return tensor[rows]
        return tensor.index_select(0, rows.to(tensor.device))

    def take(entries: SamplesData) -> SamplesData:
        return {
            key: take(value) if isinstance(value, dict) else take_rows(value)
            for key, value in entries.items()
            if isinstance(value, dict) or (torch.is_tensor(value) and value.shape[:1] == (n,))
        }

    if is_on_gpu(rows):
        make_wanted_keys(samples_data)
    steps = take(samples_data)
    if is_on_gpu(rows) and (is_first := _recall([rows])) is not None:
        _remember(_clocks(steps), is_first)
    return derived_from(samples_data, steps)


def minibatches(
    samples_data: SamplesData, size: int, whole_paths: bool = False
) -> Iterator[SamplesData]:
    """One shuffled epoch over the steps, `size` at a time. The last minibatch may be smaller.

    With `whole_paths`, or if a recurrent policy drew the steps, a minibatch is as many whole paths
    as it takes to reach `size`. With several learners, `size` is a total: each gets its part of
    every minibatch, which may have no rows.
    """
    groups = minibatch_rows(samples_data, size, whole_paths)
    if is_on_gpu(samples_data["observations"]):
        return (take_steps(samples_data, rows) for rows in groups)
    # Picking rows costs far more than slicing them, so several minibatches are picked at once.
    n = max(1, _BLOCK_NUMBERS // max(1, samples_data["observations"][:size].numel()))
    return (
        derived_from(samples_data, batch)
        for block in (groups[start : start + n] for start in range(0, len(groups), n))
        for batch in _split(take_steps(samples_data, torch.cat(block)), list(map(len, block)))
    )


def minibatch_rows(samples_data: SamplesData, size: int, whole_paths: bool = False) -> list[Tensor]:
    """The row numbers of each minibatch of one shuffled epoch, on the batch's device."""
    size, obs = check_int("size", size), samples_data["observations"]
    whole_paths = whole_paths or STATE in samples_data.get("agent_infos", ())
    if current().learners.are_pooling:
        return _own_parts(samples_data, size, whole_paths)
    if whole_paths:
        return _whole_sequences(samples_data, size)
    return list(torch.randperm(len(obs), device=obs.device).split(size))


def _own_parts(samples_data: SamplesData, size: int, whole_paths: bool) -> list[Tensor]:
    """This learner's rows of each minibatch, in proportion to its part of all the steps."""
    learners, obs = current().learners, samples_data["observations"]
    if size < learners.count:
        raise InputError(f"the minibatch size is {size}; raise it to n_learners, {learners.count}")
    n, total = len(obs), learners.sum(len(obs))
    if not whole_paths:
        cuts = [start * n // total for start in range(size, total, size)]
        return list(torch.randperm(n, device=obs.device).tensor_split(cuts))
    groups = _whole_sequences(samples_data, -(-size * n // total)) if n else []
    n_missing = int(learners.max(len(groups))) - len(groups)
    return groups + [torch.arange(0, device=obs.device)] * n_missing


def count_rows(batch: Any) -> int:
    """The rows of a batch's observations, or else of its first tensor, or else `batch_rows`."""
    if isinstance(batch, Mapping):
        batch = [batch.get("observations"), *batch.values()]
    entries = batch if isinstance(batch, list | tuple) else [batch]
    lengths = (len(entry) for entry in entries if isinstance(entry, Tensor) and entry.ndim)
    return next(lengths, current().learners.batch_rows)


def _split(steps: SamplesData, sizes: list[int]) -> list[SamplesData]:
    parts = [
        _split(value, sizes) if isinstance(value, dict) else value.unsafe_split_with_sizes(sizes)
        for value in steps.values()
    ]
    entries = zip(*parts, strict=True) if parts else repeat((), len(sizes))
    return [dict(zip(steps, values, strict=True)) for values in entries]


def begins_sequence(samples_data: Mapping[str, Any]) -> Tensor:
    """Whether each step begins a run of consecutive steps of one path, (N,), on the CPU.

    Steps with neither `timesteps` nor `path_index` are taken as one sequence.
    """
    clocks = _clocks(samples_data)
    if (is_first := _recall(clocks)) is None:
        increments = [step for key, step in _INCREMENTS.items() if key in samples_data]
        jumps = [
            torch.as_tensor(c).diff() != step for c, step in zip(clocks, increments, strict=True)
        ]
        is_first = torch.arange(len(samples_data["observations"])) == 0
        if jumps:
            is_first[1:] = (jumps[0] | like(jumps[0], jumps[-1])).cpu()
        _remember(clocks, is_first)
    return is_first


def _whole_sequences(samples_data: SamplesData, size: int) -> list[Tensor]:
    """Shuffle the sequences, and end a minibatch whenever it has `size` steps or more."""
    n, device = len(samples_data["observations"]), samples_data["observations"].device
    edges = np.append(begins_sequence(samples_data).numpy().nonzero()[0], n)
    order = torch.randperm(len(edges) - 1).numpy()
    lengths = np.diff(edges)[order]
    stops, cuts = lengths.cumsum(), [0]
    while cuts[-1] < n:
        cuts.append(stops[stops.searchsorted(min(cuts[-1] + size, n))])
    shifts = torch.as_tensor(edges[order + 1] - stops, device=device)
    rows = torch.arange(n, device=device) + repeated(shifts, lengths)
    is_first = torch.zeros(n, dtype=torch.bool)
    is_first[stops - lengths] = True
    sizes = np.diff(cuts).tolist()
    groups = list(rows.split(sizes))
    for group, beginnings in zip(groups, is_first.split(sizes), strict=True):
        _remember([group], beginnings)
    return groups


def _clocks(steps: Mapping[str, Any]) -> list[Any]:
    return [steps[key] for key in _INCREMENTS if key in steps]


def _remember(tensors: list[Any], is_first: Tensor) -> None:
    if tensors and all(map(is_on_gpu, tensors)):
        # Holding the other tensors keeps their ids from being used again.
        _known_beginnings[tensors[0]] = _stamps(tensors), is_first, tensors[1:]


def _recall(tensors: list[Any]) -> Tensor | None:
    """What was remembered for these very tensors, unless one has been written to since."""
    known = tensors and all(map(is_on_gpu, tensors)) and _known_beginnings.get(tensors[0])
    return known[1] if known and known[0] == _stamps(tensors) else None


def _stamps(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), tensor._version) for tensor in tensors]  # noqa: SLF001
