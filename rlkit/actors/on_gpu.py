"""Acting on a GPU for envs on the host."""

from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np

from rlkit.actors.remote import as_remote
from rlkit.actors.traced import DistributionActor
from rlkit.arrays import concatenate, library_of, like, on_host
from rlkit.envs.wrappers.masks import MASK
from rlkit.types import Array, Infos

# While a sampler makes an actor: the number of envs, or of their agents, that it will act for.
sampler_rows = ContextVar("sampler_rows", default=0)
_ALIGNMENT = 256  # bytes


class GpuActor(DistributionActor):
    """Takes NumPy's arrays to `inner`, which acts on the device of `weight`, in one copy each way.

    The last bits of a row depend on the size of its batch and on its place there. So `inner` always
    gets `n_rows` rows, with env i in row i, and the envs act the same on any number of workers. The
    rows of the envs that are not asked for keep earlier values.
    """

    inner: Any  # its `act` takes any recurrent state too

    def __init__(self, inner: DistributionActor, weight: Array, n_rows: int) -> None:
        super().__init__(inner.parts, inner.mask, inner.deterministic)
        self.inner, self._weight, self._all_envs = inner, weight, np.arange(n_rows)
        self._inputs: list[np.ndarray] = []  # each (n_rows, columns), within `_bytes`

    def __reduce__(self) -> tuple[Any, ...]:
        return as_remote(self)

    def act(
        self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray, *state: np.ndarray
    ) -> tuple[np.ndarray, Infos]:
        self.check_mask(obs)
        if not self._inputs:
            self._lay_out([obs, noise, *state])
        for all_rows, rows in zip(self._inputs, (obs, noise, *state), strict=True):
            all_rows[envs] = rows
        seen, drawn, *states = self._uploaded()
        actions, infos = self.inner.act(seen, drawn, self._all_envs, *states)
        infos.pop(MASK, None)
        results = _downloaded({"actions": actions} | infos, envs)
        return results.pop("actions"), results

    def _lay_out(self, inputs: list[np.ndarray]) -> None:
        """Fill every row from the first env's, as a policy may not be able to take zeros."""
        sizes = [len(self._all_envs) * array[0].nbytes for array in inputs]
        starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
        self._bytes = np.zeros(starts[-1], np.uint8)
        self._places = [slice(at, at + size) for at, size in zip(starts, sizes, strict=False)]
        for array, place in zip(inputs, self._places, strict=True):
            self._inputs.append(self._bytes[place].view(array.dtype).reshape(-1, array.shape[1]))
            self._inputs[-1][:] = array[0]

    def _uploaded(self) -> list[Array]:
        torch, uploaded = library_of(self._weight), like(self._weight, self._bytes)
        return [
            uploaded[place].view(getattr(torch, array.dtype.name)).view(array.shape)
            for array, place in zip(self._inputs, self._places, strict=True)
        ]


def _downloaded(tensors: Infos, rows: np.ndarray) -> Infos:
    """These rows of each tensor (n_rows, columns), as float32 arrays."""
    joined = on_host(concatenate(list(tensors.values()), 1).float())
    stops = accumulate(tensor.shape[1] for tensor in tensors.values())
    pairs = zip(tensors.items(), stops, strict=True)
    return {key: joined[rows, stop - tensor.shape[1] : stop] for (key, tensor), stop in pairs}
