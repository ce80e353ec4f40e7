"""What a run's replay buffer begins with: a dataset, or what a snapshot has kept of it."""

import copy
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.checks import (
    InputError,
)
from rlkit.data.datasets import Dataset
from rlkit.data.replay.buffer import ReplayBuffer
from rlkit.data.replay.journal import Journal
from rlkit.run.context import current
from rlkit.run.directory import RunDirectory
from rlkit.training.loop import TrainingLoop
from rlkit.training.snapshots import STATE_ENTRIES, TrainingState
from rlkit.types import Path

REPLAY = "replay"  # the folder in a run directory. Learner N above 0 has replay_N.


class LoopWithReplay(TrainingLoop):
    """Fills `replay` from the dataset, and saves and restores it. `OffPolicyPolopt` sets these."""

    replay: ReplayBuffer
    dataset: str | None
    save_replay: bool
    warmup_steps: int
    _learns_from: int  # in env steps
    _n_described: int  # rows of the buffer that the observation statistics have seen

    _not_saved: tuple[str, ...] = ("replay", "save_replay", "_journal", "_dataset_mark")
    _dataset_mark: Sequence[int] = ()  # its checksum and its rows, once it has been stored
    _journal: Journal | None = None
    _state_entries = (*STATE_ENTRIES, "replay", "dataset")

    def _store_given(self, path: Path) -> None:
        """Store a path of the dataset, as a sampled one would be."""
        raise NotImplementedError

    def _own_part(self, total: int) -> range:
        """This learner's part of `range(total)`, which is as large as its part of the envs."""
        if self.learners.count == 1:
            return range(total)
        envs, n_envs = self.sampler.own_envs, self.n_envs
        return range(total * envs.start // n_envs, total * envs.stop // n_envs)

    # The dataset

    def _set_up(self) -> TrainingState:
        state = super()._set_up()
        if self.dataset is not None and not self._dataset_mark:
            added = copy.copy(self.replay)  # the launcher's own steps, which go after the dataset
            self._store_dataset()
            self.replay.merge(added)
        return state

    def _store_dataset(self) -> None:
        """Make the dataset all that the buffer holds. Its paths go through the usual hooks."""
        assert self.dataset is not None
        self.replay.clear()
        checksum = 0
        for path in Dataset(self.dataset, self.env):
            for key in "observations", "last_observation", "actions", "rewards", "terminals":
                checksum = zlib.crc32(np.ascontiguousarray(path[key]).data, checksum)
            self._store_given(path)
        if (ring := self.replay.stored_contents().ring).first:
            raise InputError(
                f"the dataset {self.dataset} fills {ring.stop:,} rows, and the replay buffer has "
                f"{ring.capacity:,}; raise its capacity"
            )
        ring.n_given = ring.stop
        self._dataset_mark = [checksum, ring.stop]

    # The replay buffer in snapshots

    def _journal_in_run(self) -> Journal | None:
        run = current().directory
        if run is not None and self._journal is None:
            self._journal = _journal_of(run, self.learners.rank)
            # The files that only earlier snapshots needed may then go.
            self._set_up().after_saving.append(self._journal.tidy)
        return self._journal if run else None

    def state_dict(self) -> dict[str, Any]:
        self._set_up()
        replay, journal = None, self._journal_in_run()
        if self.save_replay or (self.dataset and journal and not self.total_env_steps):
            replay = journal.save(self.replay) if journal else self.replay.state_dict()
        state = super().state_dict() | {"replay": replay}
        return state | {"dataset": self._dataset_mark} if self.dataset else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_up()
        if self._dataset_mark and self.replay.stored_contents().ring.stop != self._dataset_mark[1]:
            self._store_dataset()
        if state.get("dataset", ()) != self._dataset_mark:
            raise InputError(
                f"cannot resume: the dataset {self.dataset} does not have the steps that this run "
                "began with. Put those back, or start a new run from this one with init_from"
            )
        super().load_state_dict(state)
        replay, journal = state["replay"], self._journal_in_run()
        is_kept = True
        if isinstance(replay, list):
            is_kept = self._share_out(replay)
        elif replay is not None and "rows" in replay:
            self.replay.load_state_dict(replay)
        elif replay is not None and journal and (journal.folder.is_dir() or not replay["files"]):
            journal.load(self.replay, replay)
        else:
            is_kept = False
        if self.learners.any(not is_kept) and not self._is_finished():
            self._learns_from = self.total_env_steps + self.warmup_steps
            warnings.warn(
                "the replay buffer was not kept, so this resume is not exact: the policy fills it "
                f"for {self.warmup_steps} steps, and then learning goes on",
                stacklevel=2,
            )

    def _share_out(self, replays: list[Any]) -> bool:
        """Take a part of each buffer that another number of learners saved, if all were kept."""
        run = current().directory
        assert run is not None
        journals = [_journal_of(run, rank) for rank in range(len(replays))]
        if None in replays or not all(journal.folder.is_dir() for journal in journals):
            return False
        self.replay.clear()
        for journal, replay in zip(journals, replays, strict=True):
            journal.add_part(self.replay, replay, self._own_part)
        self._n_described, _ = self.replay.steps_since(0)  # the statistics have seen them all
        return True


def _journal_of(run: RunDirectory, rank: int) -> Journal:
    return Journal(run.path / (f"{REPLAY}_{rank}" if rank else REPLAY))
