"""A GRU or an LSTM over the sequences of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from rlkit.networks.encoders.mlp import check_weights
from rlkit.networks.encoders.sequences import AnySequences

Layer = nn.GRU | nn.LSTM


def recurrent_layer(kind: type[Layer], n_inputs: int, hidden_dim: int) -> Layer:
    """A new GRU or LSTM, with orthogonal weights for each gate."""
    check_weights((4 if kind is nn.LSTM else 3) * hidden_dim * (n_inputs + hidden_dim))
    layer = kind(n_inputs, hidden_dim)
    for name, weight in layer.named_parameters():
        for gate in weight.detach().split(hidden_dim):
            nn.init.orthogonal_(gate) if "weight" in name else nn.init.zeros_(gate)
    # The second gate is an LSTM's forget gate and a GRU's update gate. A positive bias there makes
    # the layer remember from the start.
    layer.get_parameter("bias_hh_l0").detach()[hidden_dim : 2 * hidden_dim] = 1
    return layer


def run_layer(
    layer: Layer, inputs: Tensor, state: Tensor, sequences: AnySequences
) -> tuple[Tensor, Tensor]:
    """The outputs (N, hidden_dim) for `inputs` (N, n_inputs), and for `SingleSteps` the next state.

    `state` has a row for each sequence, longest first: h, and for an LSTM then c.

    The layer gets dense blocks. With a `PackedSequence`, torch's backward pass on a CPU takes time
    in proportion to the square of the length, and an LSTM is fused only if all lengths are equal.
    """
    parts = state[None].split(layer.hidden_size, -1)
    outputs: list[Tensor] = []
    with _without_cudnn() if inputs.is_cuda else nullcontext():
        for block in sequences.to_blocks(inputs):
            if outputs:  # some sequences have ended
                parts = tuple(part[:, : block.shape[1]] for part in parts)
            parts = tuple(part.contiguous() for part in parts)
            output, last = layer(block, parts if len(parts) > 1 else parts[0])
            parts = last if len(parts) > 1 else (last,)
            outputs.append(output)
    return sequences.from_blocks(outputs), (torch.cat(parts, -1) if len(parts) > 1 else last)[0]


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Switch cuDNN off, since TRPO differentiates twice, which its kernels do not offer.

    `torch.backends.cudnn.flags` would also reset the flags that it is not given.
    """
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
