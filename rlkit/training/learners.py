"""What the loop does to keep several learners together: one row, and one set of weights."""

import math
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlkit.arrays import on_host
from rlkit.checks import InputError
from rlkit.data.episodes import Episodes, EpisodeTracker, count_env_steps
from rlkit.data.paths import PathBatch
from rlkit.data.replay.journal import Journal
from rlkit.envs.recipe import EnvRecipe
from rlkit.logger.saving import by_iteration
from rlkit.logger.state import Cell, Row
from rlkit.logger.state import state as logger_state
from rlkit.logger.table import Statistic, read_cells
from rlkit.logger.text import warn
from rlkit.networks.policies.per_agent import policies_in
from rlkit.run.arguments import changes_between
from rlkit.run.context import current
from rlkit.run.directory import RunDirectory
from rlkit.run.learners import Learners
from rlkit.run.object_contents import not_saved
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.identity import without_chance
from rlkit.training.progress import Callback, call_back
from rlkit.training.snapshots import TrainingState
from rlkit.types import Path, Policy

_OWN_SETTINGS = ("device", "seed", "rank", "port")  # the last words of names that may differ


class Pooled(Protocol):
    """What the learners compare of their algorithms."""

    policy: Policy
    total_env_steps: int


def refuse_unpooled(algo_class: Any, sampler_cls: type | None, learners: Learners) -> None:
    if learners.count > 1 and not algo_class.allows_several_learners:
        raise InputError(
            f"{algo_class.__name__} cannot be trained by several learners; use n_learners=1"
        )
    is_vectorized = isinstance(sampler_cls, type) and issubclass(sampler_cls, VectorizedSampler)
    if learners.count > 1 and not (sampler_cls is None or is_vectorized):
        raise InputError(
            "only a sampler_cls that subclasses VectorizedSampler can share its envs out; use "
            "n_learners=1"
        )


def refuse_other_identities(
    run: RunDirectory, identity: dict[str, Any], arguments: dict[str, Any], learners: Learners
) -> None:
    """Refuse in all learners, unless each has built the algorithm and the env of learner 0."""
    live = tuple(
        f"{name}.built."
        for name, value in arguments.items()
        if isinstance(value, EnvRecipe) and value.origin.is_vector_instance
    )
    first, folder = learners.broadcast(identity, "the identity"), run.folder_of(learners.rank).name
    changes = {
        name: (old, new)
        for name, (old, new) in changes_between(first, identity).items()
        if name.replace("_", ".").rpartition(".")[2] not in _OWN_SETTINGS
        and not name.startswith(live)
        and folder not in str(new)
    }
    for rank, found in enumerate(learners.gather(without_chance(changes, arguments), "changes")):
        for name, (old, new) in found.items():
            raise InputError(
                f"{name} is {old!r} in learner 0, but {new!r} in learner {rank}. A launcher's "
                "top-level code runs only in learner 0, so set it inside the experiment function; "
                "or list an env's attribute that may differ in its `not_saved`"
            )


def own_device(device: torch.device, learners: Learners) -> torch.device:
    """The device of this learner: with several, "cuda" is the GPU of its rank on this machine."""
    if learners.count == 1 or device.type != "cuda":
        return device
    if device.index is not None:
        raise InputError(
            f"each learner takes its own GPU, so device must be 'cuda', not '{device}'; choose "
            "the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if learners.local_count > (n_gpus := torch.cuda.device_count()):
        raise InputError(
            f"each of this machine's {learners.local_count} learners needs a GPU of its own, but "
            f"torch sees {n_gpus}; lower n_learners"
        )
    return torch.device("cuda", learners.local_rank)


def forget_envs(sampler: object, episodes: EpisodeTracker, n_before: int, n_now: int) -> None:
    """Drop what a snapshot held of the envs, which another number of learners had shared out."""
    if isinstance(sampler, VectorizedSampler):
        sampler.load_state_dict(sampler.state_dict() | {"envs": None})
    episodes.load_state_dict(EpisodeTracker().state_dict())
    warn(
        f"n_learners was {n_before} and is now {n_now}, so this resume is not exact: the envs are "
        "built anew, and every learner goes on from the state of learner 0"
    )


def tidy_replays_of_former_learners(run: RunDirectory, state: TrainingState, count: int) -> None:
    """After each snapshot, delete what no kept one needs of `replay_N`, for N from `count` on."""
    journals = [
        Journal(path) for n, path in by_iteration(run.path, "replay_*").items() if n >= count
    ]

    def tidy() -> None:
        for journal in journals:
            journal.tidy()
            with suppress(OSError):  # it is not empty yet
                journal.folder.rmdir()

    state.after_saving.append(tidy)


# The batch


def count_steps_of_all(
    paths: PathBatch, env: EnvRecipe, torch_seed: int | None, learners: Learners
) -> int:
    """The env steps of all learners' batches, each of which must have paths of its own.

    `torch_seed` is given with a run's first batch. It is the one that the launcher had.
    """
    origin = starts = None
    if paths and (ids := paths.path_ids).min() >= 0:  # an id tells the sampler's seed and batch
        origin = zlib.crc32(ids.tobytes() + on_host(paths.env_indices).tobytes())
    if paths and torch_seed is not None and env.origin.is_vector_instance:
        _, firsts = np.unique(on_host(paths.env_indices), return_index=True)
        rows = on_host(paths.steps["observations"][np.r_[0, paths.stops][firsts]])
        if (rows != rows[0]).any():  # a fixed start is rightly the same everywhere
            starts = zlib.crc32(rows.tobytes() + str(torch_seed).encode())
    own = count_env_steps(paths, env), origin, starts
    steps, origins, all_starts = zip(*learners.gather(own, "a batch's steps"), strict=True)
    if 0 in steps and any(steps):
        raise InputError(
            f"learner {steps.index(0)} has no paths in this batch; sample from the envs of every "
            "learner, as with an n_paths of at least n_envs"
        )
    if _has_repeats(origins):
        raise InputError(
            "two learners have sampled the same paths; build your sampler with shared=True, or "
            "without a seed"
        )
    if _has_repeats(all_starts):
        raise InputError(
            "two learners' simulators have the same first observations; before you make "
            "yours, call `torch.manual_seed(torch.initial_seed() + 1000 * int(os.getenv('RANK', "
            "0)))`, and seed any other generator that it uses in that way"
        )
    return sum(steps)


def _has_repeats(checksums: Sequence[int | None]) -> bool:
    known = [checksum for checksum in checksums if checksum is not None]
    return len(set(known)) < len(known)


# The row


class PooledEpisodes(EpisodeTracker):
    """Gives the episodes that have ended in any learner, in the learners' order."""

    def add(self, paths: Sequence[Path], discount: float, env: EnvRecipe) -> Episodes:
        own = super().add(paths, discount, env)
        all_totals = current().learners.gather(own.totals, "a batch's episodes")
        return Episodes.join(map(Episodes.from_totals, all_totals))


def pool_iteration(algo: Pooled, state: TrainingState, own_steps: int, learners: Learners) -> None:
    """Pool the row and the networks' buffers, and refuse to go on if weights have drifted apart."""
    read_cells((logged := logger_state()).row)
    averaged = _averaged_buffers(algo, state)
    tensors = _weights(algo, state) | averaged
    checksums = {name: zlib.crc32(_raw(tensor).data) for name, tensor in tensors.items()}
    own = logged.row, own_steps, algo.total_env_steps, checksums, logged.warned
    rows, steps, totals, all_checksums, warned = zip(
        *learners.gather(own, "the end of an iteration"), strict=True
    )
    if len(set(totals)) > 1:
        raise InputError(
            f"the learners' total_env_steps are {totals}; add `self.learners.sum(n_steps)` to it"
        )
    for name, buffer in averaged.items():
        if len({each.pop(name, None) for each in all_checksums}) > 1:
            buffer.copy_(learners.mean(buffer, own_steps or 1))
    _refuse_drift(type(algo).__name__, all_checksums)
    for name in dict.fromkeys(name for row in rows for name in row):
        pairs = [(row[name], n) for row, n in zip(rows, steps, strict=True) if name in row]
        logged.row[name] = _pooled_cell(name, pairs)
    for message in sorted(set().union(*warned) - logged.warned):
        warn(message)


def _pooled_cell(name: str, pairs: list[tuple[Cell, int]]) -> Cell:
    """The mean of the learners' cells, each with its steps. A time is their plain mean."""
    known = [(cell, n) for cell, n in pairs if cell == cell]
    cells = [cell for cell, _ in known]
    statistics = [cell for cell in cells if isinstance(cell, Statistic)]
    if statistics and len(statistics) == len(cells):
        return float(statistics[0].function(np.concatenate([each.values for each in statistics])))
    if len(set(cells)) <= 1 or any(isinstance(cell, str) for cell in cells):
        return cells[0] if cells else math.nan
    weights = [n for _, n in known]
    is_plain = name.endswith("Time") or not any(weights)
    return float(np.average(np.array(cells, float), weights=None if is_plain else weights))


def in_learner_0(callbacks: Sequence[Callback]) -> Callback:
    """One callback that runs these in learner 0 alone, and gives all learners its row."""

    def call(algo: object, itr: int, row: Row) -> bool:
        learners = current().learners
        with learners.alone():
            stop = learners.rank == 0 and call_back(callbacks, algo, itr)
        stop, row = learners.broadcast((stop, logger_state().row), "the evaluation")
        logger_state().row = row
        return stop

    return call


# The weights


def copy_weights_of_learner_0(algo: Pooled, state: TrainingState, learners: Learners) -> None:
    """A launcher may have drawn its first weights before the run, and so without its seed."""
    weights = _weights(algo, state) | _averaged_buffers(algo, state)
    own = {name: _raw(weight) for name, weight in weights.items()}
    first = learners.broadcast(own, "the first weights")
    for name in {**first, **own}:
        if name not in first or name not in own or len(first[name]) != len(own[name]):
            raise InputError(f"learners 0 and {learners.rank} have not built the same {name}")
        if not np.array_equal(first[name], own[name]):
            weight = weights[name].detach()
            weight.copy_(torch.from_numpy(first[name]).view(weight.dtype).reshape(weight.shape))


def _refuse_drift(algo_name: str, checksums: Sequence[dict[str, int]]) -> None:
    first = checksums[0]
    for rank, other in enumerate(checksums):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise InputError(
                f"{names[0]} differs between learners 0 and {rank}, so {algo_name} has moved it by "
                "what only one of them knows. Step through a GradientStep; or pool each gradient "
                "before the step, as in `weight.grad = self.learners.mean(weight.grad, n_rows)`, "
                "and share what is drawn at random by `self.learners.broadcast`"
            )


def _weights(algo: Pooled, state: TrainingState) -> dict[str, Tensor]:
    """Every weight of the algorithm, and the buffers of its policy."""
    named: list[tuple[str, Tensor]] = []
    for path, holder in _holders(algo, state).items():
        if isinstance(holder, nn.Module):
            named += holder.named_parameters(path)
            named += holder.named_buffers(path) if holder in policies_in(algo.policy) else ()
        elif isinstance(holder, Tensor) and holder.requires_grad and holder.is_leaf:
            named.append((path, holder))
    return _each_once(named)


def _averaged_buffers(algo: Pooled, state: TrainingState) -> dict[str, Tensor]:
    """The networks' real-valued buffers, such as batch norm's, and its count of minibatches.

    A running mean is linear, so to average it after an iteration is as good as after each step.
    """
    return _each_once(
        (name, buffer)
        for path, holder in _holders(algo, state).items()
        if isinstance(holder, nn.Module) and list(holder.parameters())
        for name, buffer in holder.named_buffers(path)
        if buffer.is_floating_point() or name.endswith(".num_batches_tracked")
    )


def _holders(algo: Pooled, state: TrainingState) -> dict[str, object]:
    skipped = not_saved(algo)
    own = {f"self.{name}": value for name, value in vars(algo).items() if name not in skipped}
    return own | state.networks()


def _each_once(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Each tensor under the first of its names."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named:
        found.setdefault(id(tensor), (name, tensor))
    return {name: tensor for name, tensor in found.values() if not is_lazy(tensor)}


def _raw(weight: Tensor) -> np.ndarray:
    return torch.cat([weight.detach().cpu().reshape(-1)]).view(torch.uint8).numpy()
