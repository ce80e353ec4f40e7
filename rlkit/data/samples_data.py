"""`samples_data`: the steps of a batch as tensors."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from rlkit.actors.base import STATE
from rlkit.arrays import all_finite, is_numeric
from rlkit.checks import InputError
from rlkit.data.edits import watch_of
from rlkit.data.paths import PathBatch
from rlkit.tracing.marks import refuse_tracing
from rlkit.types import Array, Columns, PlainData, SamplesData

NEXT_OBSERVATIONS = "next_observations"
_CPU = torch.device("cpu")


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Copy an array or a tensor to the device. Floats become float32."""
    if isinstance(array, np.ndarray):
        kind = "f" if array.dtype.kind == "f" else array.dtype
        if device == _CPU:
            return torch.from_numpy(array.astype(kind))
        return torch.from_numpy(np.require(array, kind, "CW")).to(device)
    dtype = torch.float32 if array.is_floating_point() else array.dtype
    return array.detach().to(device, dtype, copy=True)


def as_tensor(array: Array) -> Tensor:
    """A tensor that shares the array's memory, unless that is read-only."""
    is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    return torch.as_tensor(array.copy() if is_read_only else array)


def steps_as_tensors(steps: Mapping[str, Any], device: torch.device) -> SamplesData:
    """Copies of the numeric columns among the `steps` of a `PathBatch`."""
    tensors: SamplesData = {}
    for key in steps:
        if isinstance(column := steps[key], dict):
            column = without_partial_state(column) if key == "agent_infos" else column
            tensors[key] = steps_as_tensors(column, device)
        elif not isinstance(column, np.ndarray) or is_numeric(column):
            tensors[key] = to_tensor(column, device)
    return tensors


def without_partial_state(agent_infos: Columns) -> Columns:
    """Drop a recurrent state that only some paths have. Every path then starts from a blank one."""
    if STATE not in agent_infos or all_finite(agent_infos[STATE]):
        return agent_infos
    return {key: column for key, column in agent_infos.items() if key != STATE}


def make_samples_data(
    paths: PathBatch, device: torch.device, keys_read: set[str] | None = None
) -> SamplesData:
    """The steps as tensors (N, ...), with `path_index` and, once it is read, `next_observations`.

    The first read adds that key to `keys_read`. If it is there already, the tensor is made at once,
    so that it is an input of a traced loss like any other.
    """
    steps, keys_read = paths.steps, set() if keys_read is None else keys_read
    tensors = steps_as_tensors(steps, device) | {"path_index": to_tensor(paths.path_index, device)}
    if NEXT_OBSERVATIONS in tensors or "timesteps" not in tensors:
        return tensors
    if NEXT_OBSERVATIONS in keys_read:
        return tensors | {NEXT_OBSERVATIONS: to_tensor(paths.next_rows("observations"), device)}
    return LazySamples.of(tensors, NextObservations(paths, steps, keys_read))


def require_old_log_prob(samples_data: SamplesData) -> None:
    """Refuse a batch on which a probability ratio has no meaning."""
    if "old_log_prob" in samples_data and not samples_data["old_log_prob"].isfinite().all():
        raise InputError(
            "an action that was taken has no finite log-probability under the policy: that is "
            "deterministic, or the action lies on or past the edge of the distribution's support, "
            "as when a tanh saturates"
        )


class NextObservations:
    """Looks up the observation that follows a step of a batch, by its path and its time step.

    So it is right for any selection of the steps, in any order.
    """

    def __init__(self, paths: PathBatch, steps: Mapping[str, Any], keys_read: set[str]) -> None:
        self.keys_read, self.stops = keys_read, paths.stops
        self.observations, self.timesteps = steps["observations"], steps["timesteps"]
        try:
            self.last_observations = paths.last_observations
        except InputError:  # paths that a user has made need none, unless this is read
            self.last_observations = None
        self._table: tuple[Tensor, Tensor, Tensor] | None = None

    def after(self, steps: SamplesData) -> Tensor:
        """The next observations (n, obs_dim) of n steps, which must be as the batch had them."""
        obs = steps["observations"]
        codes, rows, next_rows = self._table = self._table or self._sorted_by_step(obs.device)
        wanted = _step_codes(steps["path_index"], steps["timesteps"]).to(codes.device)
        places = torch.searchsorted(codes, wanted).clamp(max=len(codes) - 1)
        is_found = (codes[places] == wanted).all() & (codes[1:] != codes[:-1]).all()
        found = rows[places].to(obs)
        if found.shape != obs.shape or not (is_found & (found == obs).all()):
            raise InputError(
                "next_observations is looked up by path_index, timesteps and observations, which "
                "no longer name one step of the batch each; read it before you change those"
            )
        return next_rows[places].to(obs.device)

    def _sorted_by_step(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        if self.last_observations is None:
            raise InputError("next_observations needs each path's 'last_observation'")
        steps, lengths = {"observations": self.observations}, np.diff(self.stops, prepend=0)
        paths = PathBatch.from_arrays(steps, lengths, {"last_observation": self.last_observations})
        codes = _step_codes(to_tensor(paths.path_index, device), to_tensor(self.timesteps, device))
        codes, order = codes.sort()
        rows, next_rows = self.observations, paths.next_rows("observations")
        return codes, to_tensor(rows, device)[order], to_tensor(next_rows, device)[order]


def _step_codes(path_index: Tensor, timesteps: Tensor) -> Tensor:
    return path_index.long() * 2**32 + timesteps.long()


class LazySamples(dict[str, Any], PlainData):
    """A `samples_data` or a minibatch that gains the key `next_observations` when that is read."""

    __slots__ = ("source",)  # the tracer would take an attribute for a part of the batch

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.source: NextObservations | None = None  # without one, this is an ordinary dict

    @classmethod
    def of(cls, entries: Mapping[str, Any], source: NextObservations | None) -> Self:
        samples = cls(entries)
        samples.source = source
        return samples

    def __missing__(self, key: str) -> Tensor:
        if key != NEXT_OBSERVATIONS or self.source is None:
            raise KeyError(key)
        # A replay would go on using this minibatch's rows.
        refuse_tracing("it is the first to read next_observations; later iterations are traced")
        self.source.keys_read.add(key)
        self[key] = self.source.after(self)
        if watch := watch_of(self):
            watch.note_tensors({key: self[key]})
        return self[key]

    def __contains__(self, key: object) -> bool:
        return (key == NEXT_OBSERVATIONS and self.source is not None) or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy(self) -> Self:
        return self.of(self, self.source)

    def __or__(self, other: dict[Any, Any]) -> dict[Any, Any]:
        return self.of({**self, **other}, self.source)

    def __ror__(self, other: dict[Any, Any]) -> dict[Any, Any]:
        return self.of({**other, **self}, self.source)

    def to_plain_data(self) -> dict[str, Any]:
        return {"entries": dict(self)}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        """A snapshot gives an ordinary dict, with the keys that had been made."""
        return plain["entries"]


# torch.func and tree_map look into exact dicts only, unless they are told of a subclass.
register_pytree_node(
    LazySamples,
    lambda samples: (list(samples.values()), list(samples)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)


def make_wanted_keys(samples_data: SamplesData) -> None:
    """Make `next_observations` for all the steps if a minibatch has read it, as others will."""
    source = getattr(samples_data, "source", None)
    if source is not None and NEXT_OBSERVATIONS in source.keys_read:
        with suppress(InputError):  # a minibatch that reads it is refused in its turn
            samples_data.get(NEXT_OBSERVATIONS)


def derived_from(samples_data: SamplesData, steps: SamplesData) -> SamplesData:
    """Let `steps`, which were picked from `samples_data`, give `next_observations` as it does."""
    if isinstance(samples_data, LazySamples):
        return LazySamples.of(steps, samples_data.source)
    return steps
