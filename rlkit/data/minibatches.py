"""Picking steps out of a batch."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from rlkit.actors.base import STATE
from rlkit.checks import check_int
from rlkit.data.samples_data import derived_from
from rlkit.types import SamplesData

_BLOCK_NUMBERS = 2**18  # of observations that are copied at once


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

    return derived_from(samples_data, take(samples_data))


def minibatches(
    samples_data: SamplesData, size: int, whole_paths: bool = False
) -> Iterator[SamplesData]:
    """One shuffled epoch over the steps, `size` at a time. The last minibatch may be smaller.

    With `whole_paths`, or if a recurrent policy drew the steps, a minibatch is as many whole paths
    as it takes to reach `size`.
    """
    groups = minibatch_rows(samples_data, size, whole_paths)
    # Picking rows costs far more than slicing them, so several minibatches are picked at once.
    n = max(1, _BLOCK_NUMBERS // max(1, samples_data["observations"][:size].numel()))
    return (
        derived_from(samples_data, batch)
        for block in (groups[start : start + n] for start in range(0, len(groups), n))
        for batch in _split(take_steps(samples_data, torch.cat(block)), list(map(len, block)))
    )


def minibatch_rows(samples_data: SamplesData, size: int, whole_paths: bool = False) -> list[Tensor]:
    """The row numbers of each minibatch of one shuffled epoch."""
    size, n = check_int("size", size), len(samples_data["observations"])
    if whole_paths or STATE in samples_data.get("agent_infos", ()):
        return _whole_sequences(samples_data, size)
    return list(torch.randperm(n).split(size))


def _split(steps: SamplesData, sizes: list[int]) -> list[SamplesData]:
    parts = [
        _split(value, sizes) if isinstance(value, dict) else value.unsafe_split_with_sizes(sizes)
        for value in steps.values()
    ]
    entries = zip(*parts, strict=True) if parts else repeat((), len(sizes))
    return [dict(zip(steps, values, strict=True)) for values in entries]


def begins_sequence(samples_data: Mapping[str, Any]) -> Tensor:
    """Whether each step begins a run of consecutive steps of one path, (N,).

    Steps with neither `timesteps` nor `path_index` are taken as one sequence.
    """
    is_first = torch.arange(len(samples_data["observations"])) == 0
    for key, increment in ("timesteps", 1), ("path_index", 0):
        if key in samples_data:
            is_first[1:] |= torch.as_tensor(samples_data[key]).cpu().diff() != increment
    return is_first


def _whole_sequences(samples_data: SamplesData, size: int) -> list[Tensor]:
    is_first = begins_sequence(samples_data)
    sequences = torch.arange(len(is_first)).tensor_split(is_first.nonzero()[1:, 0])
    groups: list[list[Tensor]] = []
    filled = size
    for index in torch.randperm(len(sequences)).tolist():
        if filled >= size:
            groups.append([])
            filled = 0
        groups[-1].append(sequences[index])
        filled += len(sequences[index])
    return [torch.cat(group) for group in groups]
