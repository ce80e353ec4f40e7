"""Running statistics that are saved with the module that uses them."""

import math
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.checks import InputError, check_bool
from rlkit.data.samples_data import as_tensor
from rlkit.envs.observation_layout import for_convolutions
from rlkit.envs.spaces import FlatSpace
from rlkit.envs.spec import EnvSpec
from rlkit.envs.wrappers.masks import mask_columns
from rlkit.networks.selection import Selection
from rlkit.run.context import current
from rlkit.types import Array

OBS_CLIP = 10.0
# So many numbers are held in float64 at once. On a CPU they then stay in the cache.
_CPU_CHUNK_NUMBERS, _GPU_CHUNK_NUMBERS = 2**16, 2**23


class RunningStats(nn.Module):
    """The `count`, `mean` and `var` of all rows seen. While `frozen`, `update` does nothing."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.frozen = False
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.ones(size, dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        return (self.var + 1e-8).sqrt()

    @torch.no_grad()
    def update(self, rows: Array) -> None:
        """Add the rows of an array or a tensor, (N, size), to the statistics.

        With several learners, all must call this, and the rows of each are added in all.
        """
        if self.frozen:
            return
        parts: list[tuple[Any, ...]] = []  # each a count, a mean and a variance
        if len(rows):
            rows = as_tensor(rows).reshape(-1, len(self.mean))
            parts = [(len(rows), *self._moments(rows))]
        if (learners := current().learners).are_pooling:
            own = [(n, torch.stack(moments).cpu().numpy()) for n, *moments in parts]
            of_all = chain(*learners.gather(own, "running statistics"))
            parts = [(n, *torch.from_numpy(moments).to(self.mean)) for n, moments in of_all]
        for part in parts:
            self._add(*part)

    def _add(self, n_rows: int, mean: Tensor, var: Tensor) -> None:
        if not math.isfinite((mean + var).sum()):
            raise InputError("statistics cannot be updated with nan or infinite values")
        old_count = self.count.to(mean.dtype)
        count = self.count.add_(n_rows)
        share, shift = 1 - old_count / count, mean - self.mean
        self.var.addcmul_(share * shift, shift).lerp_(var, share)
        self.mean.lerp_(mean, share)

    def _moments(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the rows, in one pass and with the statistics' dtype."""
        if rows.numel() <= 4096:  # torch's own function takes fewer calls, but long for each number
            var, mean = torch.var_mean(rows.to(self.mean), dim=0, correction=0)
            return mean, var
        numbers = _CPU_CHUNK_NUMBERS if self.mean.is_cpu else _GPU_CHUNK_NUMBERS
        origin = rows[0].to(self.mean)  # sums around a row lose no digits to a large mean
        sums, squares = torch.zeros_like(origin), torch.zeros_like(origin)
        for chunk in rows.split(max(16, numbers // len(origin))):
            offsets = chunk.to(origin.device).to(origin.dtype, copy=True).sub_(origin)
            sums += offsets.sum(0)
            squares += offsets.square_().sum(0)
        mean = sums / len(rows)
        return origin + mean, (squares / len(rows) - mean**2).clamp(min=0)


class ObservationStats(RunningStats):
    """Standardises and clips the real columns of flat observations; one-hots and masks pass.

    With a `selection`, `space` has only the chosen entries, and `update` also takes whole rows.
    """

    real: Tensor

    def __init__(
        self, space: FlatSpace, mask: slice | None = None, selection: Selection | None = None
    ) -> None:
        super().__init__(space.flat_dim)
        self._selection = selection
        self.register_buffer("real", torch.zeros(space.flat_dim, dtype=torch.bool), False)
        for kind, columns in space.parts():
            self.real[columns] = kind == "real"
        if mask is not None:
            self.real[mask] = False

    def update(self, rows: Array) -> None:
        if self._selection and len(rows) and np.shape(rows)[-1] != len(self.mean):
            rows = self._selection(torch.atleast_2d(as_tensor(rows)))
        super().update(rows)

    def affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The shift and the scale that standardise an observation, each (obs_dim,)."""
        shift, scale = self.mean.where(self.real, 0), self.std.reciprocal().where(self.real, 1)
        return shift.to(dtype), scale.to(dtype)

    def forward(self, obs: Tensor) -> Tensor:
        shift, scale = self.affine(obs.dtype)
        return ((obs - shift) * scale).clamp(-OBS_CLIP, OBS_CLIP)


class StatsBesideImages(ObservationStats):
    """Statistics that leave pixels alone, since a convolutional network scales those itself."""

    def __init__(self, spec: EnvSpec, selection: Selection | None = None) -> None:
        super().__init__(spec.observation_space, mask_columns(spec), selection)
        for entry in for_convolutions(spec.observation_entries()):
            if entry.is_scaled_by_bounds:
                self.real[entry.columns] = False

    def forward(self, obs: Tensor) -> Tensor:
        return super().forward(obs).where(self.real, obs)


def stats_beside_images(
    spec: EnvSpec, normalize_obs: bool, selection: Selection | None = None
) -> StatsBesideImages | None:
    """Make the statistics if they are asked for, and if there is more than pixels to scale."""
    stats = (
        StatsBesideImages(spec, selection) if check_bool("normalize_obs", normalize_obs) else None
    )
    return stats if stats is not None and stats.real.any() else None
