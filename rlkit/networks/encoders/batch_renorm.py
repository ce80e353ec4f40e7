"""Batch renormalisation (Ioffe, 2017), with the settings of CrossQ.

In training mode, with the batch's mean m and standard deviation s, and running averages of both:

    y = weight * (r * (x - m) / s + d) + bias
    r = clip(s / running_std, 1/3, 3),  d = clip((m - running_mean) / running_std, -5, 5)

No gradient passes through r and d. Where neither is clipped, y is what evaluation mode gives.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlkit.networks.encoders.mlp import MLP, Activation

MOMENTUM, EPS, MAX_R, MAX_D = 0.01, 1e-3, 3.0, 5.0
PLAIN_BATCHES = 100_000  # r is 1 and d is 0 for so many, while the running averages still lag


class BatchRenorm(nn.Module):
    """Normalises each column of (N, size)."""

    running_mean: Tensor
    running_var: Tensor
    n_batches: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("n_batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        running_std = (self.running_var + EPS).sqrt()
        if not self.training:
            return (x - self.running_mean) * (self.weight / running_std) + self.bias
        x = x.to(self.weight.dtype)  # statistics need more digits than bfloat16 has
        normal, mean, inverse_std = torch.native_batch_norm(x, None, None, None, None, True, 0, EPS)
        with torch.no_grad():
            std, is_corrected = inverse_std.reciprocal(), self.n_batches >= PLAIN_BATCHES
            r = (std / running_std).clamp(1 / MAX_R, MAX_R).where(is_corrected, 1)
            d = ((mean - self.running_mean) / running_std).clamp(-MAX_D, MAX_D) * is_corrected
            self.running_mean.lerp_(mean, MOMENTUM)
            self.running_var.lerp_(std.square() - EPS, MOMENTUM)
            self.n_batches.add_(1)
        return normal * (self.weight * r) + (self.weight * d + self.bias)


class BatchRenormMLP(MLP):
    """An MLP that renormalises the input of each of its linear layers."""

    def __init__(self, sizes: Sequence[int], nonlinearity: Activation, output_gain: float) -> None:
        super().__init__(sizes, nonlinearity, output_gain)
        self.norms = nn.ModuleList(map(BatchRenorm, sizes[:-1]))

    def forward(self, x: Tensor) -> Tensor:
        return self._through_layers(x)  # in blocks, each would have statistics of its own

    def _through_hidden(self, x: Tensor, hidden: list[nn.Module]) -> Tensor:
        first, *others = self.norms
        x = first(x)
        for layer, norm in zip(hidden, others, strict=True):
            x = norm(self.activate(layer(x)))
        return x
