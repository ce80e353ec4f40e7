"""Finding the sequences in a batch of steps, for recurrent policies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rlkit.data.minibatches import begins_sequence
from rlkit.tracing.marks import refuse_tracing

SINGLE_STEPS = "_single_steps"  # a key that says that each step of a batch is a sequence


def beside(steps: Tensor, indices: Tensor) -> Tensor:
    """Indices from the CPU on the device of the steps. The host does not wait for that copy."""
    return indices.to(steps.device, non_blocking=True)


class Sequences(NamedTuple):
    """Runs of consecutive steps of one path, on the CPU. Packing them needs no padding."""

    is_first: Tensor  # for each step, whether a sequence begins with it
    order: Tensor  # the steps in packed order: by position, and then longest sequence first
    batch_sizes: Tensor

    @property
    def firsts(self) -> Tensor:
        """The first step of each sequence, longest first."""
        return self.order[: int(self.batch_sizes[0])]

    def pack(self, steps: Tensor) -> PackedSequence:
        return PackedSequence(steps[beside(steps, self.order)], self.batch_sizes)

    def unpack(self, packed: PackedSequence) -> Tensor:
        return packed.data[beside(packed.data, self.order.argsort())]

    def to_blocks(self, steps: Tensor) -> list[Tensor]:
        """The steps (N, dim) as blocks (positions, sequences, dim) that follow each other in time.

        Zeros follow a sequence's end. A new block begins whenever half of the sequences have ended,
        so there are few blocks, and most of each is steps.
        """
        shapes, places = self._layout()
        sizes = [length * width for length, width in shapes]
        padded = steps.new_zeros(sum(sizes), steps.shape[1])
        blocks = padded.index_copy(0, beside(steps, places), steps).split(sizes)
        return [block.unflatten(0, shape) for block, shape in zip(blocks, shapes, strict=True)]

    def from_blocks(self, blocks: list[Tensor]) -> Tensor:
        padded = torch.cat([block.flatten(0, 1) for block in blocks])
        return padded.index_select(0, beside(padded, self._layout()[1]))

    def _layout(self) -> tuple[list[tuple[int, int]], Tensor]:
        """Each block's positions and sequences, and each step's row (N,) in the joined blocks."""
        counts = self.batch_sizes
        halvings = (counts[0] // counts).double().log2().floor()
        lengths = halvings.unique_consecutive(return_counts=True)[1]
        widths = counts[lengths.cumsum(0) - lengths]
        padding = widths.repeat_interleave(lengths) - counts
        places = torch.empty_like(self.order)
        padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts)
        places[self.order] = torch.arange(len(places)) + padding_before
        return list(zip(lengths.tolist(), widths.tolist(), strict=True)), places


class SingleSteps:
    """Stands for `Sequences` in which each has one step. It has no shape that depends on values."""

    def to_blocks(self, steps: Tensor) -> list[Tensor]:
        return [steps[None]]

    def from_blocks(self, blocks: list[Tensor]) -> Tensor:
        return blocks[0][0]


AnySequences = Sequences | SingleSteps


def find_sequences(samples_data: Mapping[str, Any]) -> Sequences:
    """The sequences that the steps of a batch form, and the order in which to pack them."""
    refuse_tracing("the lengths of a recurrent policy's sequences differ from batch to batch")
    is_first = begins_sequence(samples_data)
    n = len(is_first)
    sequence = is_first.cumsum(0) - 1
    position = torch.arange(n) - is_first.nonzero()[sequence, 0]
    rank = sequence.bincount().argsort(descending=True, stable=True).argsort()
    return Sequences(
        is_first, (position * len(rank) + rank[sequence]).argsort(), position.bincount()
    )
