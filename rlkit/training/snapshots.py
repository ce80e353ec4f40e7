"""Saving all that an algorithm holds, and resuming from that."""

import pickle
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from rlkit import logger
from rlkit.checks import InputError
from rlkit.logger.saving import files_due, write_snapshot
from rlkit.logger.text import warn
from rlkit.run.arguments import Changes, describe_changes, summarize
from rlkit.run.context import current
from rlkit.run.crawl import Crawl
from rlkit.run.directory import RunDirectory
from rlkit.run.migrations.crawls import saved_roots
from rlkit.run.object_contents import is_users
from rlkit.run.plain_data import Decoder, EncodedElsewhere, Encoder
from rlkit.run.seeds import compact_global_states, set_global_states
from rlkit.run.snapshot_files import NEWEST, OTHER_LEARNERS, reporting_damage
from rlkit.run.stable_names import is_ours
from rlkit.run.state import capture, describe, restore
from rlkit.run.trust import trusting
from rlkit.training.progress import Callback, Counters
from rlkit.types import SamplesData

STATE_ENTRIES = ("attributes", "generators", "seeds_taken", "torch_threads")


class Saved(Counters, Protocol):
    """What snapshots and a resume need of the algorithm."""

    def get_policy_snapshot(self) -> dict[str, Any]: ...

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def _settle_length(self) -> None: ...

    def _is_finished(self) -> bool: ...


class TrainingState:
    """The state of an algorithm, of its callbacks, and of the process's global generators.

    Make it once the algorithm has built all its parts: a resume restores those in place.
    """

    def __init__(self, algo: Saved) -> None:
        self._crawl = Crawl()
        self._crawl.add("self", algo, "object")
        self._reported: set[str] = set()
        self.after_saving: list[Callable[[], None]] = []  # called once a snapshot is on disk

    def save_if_due(self, algo: Saved, itr: int, samples_data: SamplesData, is_last: bool) -> None:
        """Write the iteration's snapshot, if the snapshot mode and the gap call for one."""
        if names := files_due(itr, is_last):
            entries = algo.get_policy_snapshot() | algo.get_itr_snapshot(itr, samples_data)
            write_snapshot(names, itr, entries, **_states_of_all(algo.state_dict()))
            current().learners.broadcast(None, "the end of a snapshot")
            for function in self.after_saving:
                function()

    def add(self, callbacks: Sequence[Callback]) -> None:
        """Save these callbacks too, each under the name of its function, method or class."""
        names: list[str] = []
        for callback in callbacks:
            name = f"callback {_name_of(callback)}"
            names.append(name := f"{name} {len(names)}" if name in names else name)
            self._crawl.add(name, callback)
            held = [a.value for a in self._crawl.objects.values() if a.path[0] == name]
            for cls in dict.fromkeys(x if isinstance(x, type) else type(x) for x in held):
                if is_users(cls.__module__):
                    self._crawl.add_class(cls)

    def networks(self) -> dict[str, object]:
        """The algorithm's modules and tensors, by their paths."""
        found = (each for each in self._crawl.objects.values() if each.path[0] == "self")
        return {"".join(t.path): t.value for t in found if t.kind in ("module", "tensor")}

    def capture(self, device: torch.device) -> dict[str, Any]:
        attributes = capture(self._crawl, device)
        unsaved = (describe(anchor.path, anchor.value) for anchor in self._crawl.unsaved())
        if news := sorted({*attributes["lost"], *unsaved} - self._reported):
            self._reported.update(news)
            warn(
                f"snapshots cannot hold {', '.join(news)}: a resume will start that afresh. If it "
                "affects training, keep it in an attribute that can be pickled, or override "
                "state_dict and load_state_dict; if not, list an attribute in `not_saved`"
            )
        return {
            "attributes": attributes,
            "generators": compact_global_states(),
            "seeds_taken": dict(current().seeds_taken),
            "torch_threads": torch.get_num_threads(),
        }

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        run, attributes = current().directory, state["attributes"]
        removed = self._removed_callbacks(saved_roots(attributes))
        may_change = run is not None and (run.allow_changes or run.has_changed)
        edited = restore(self._crawl, attributes, device, removed, only_changes=may_change)
        if run is not None:
            _note_edits(run, edited)
        set_global_states(state["generators"])
        current().seeds_taken.update(state["seeds_taken"])
        torch.set_num_threads(state["torch_threads"])

    def _removed_callbacks(self, saved: Collection[str]) -> list[str]:
        """Name the saved callbacks that `train` no longer gets.

        Taking one off the list is the way to go on with a run that it stopped. But if another with
        state has come instead, it may be the same one under a new name, which is refused.
        """
        removed = sorted(set(saved) - self._crawl.roots.keys())
        added = [
            name
            for name, root in self._crawl.roots.items()
            if name not in saved
            and not isinstance(root, type)
            and getattr(root, "__closure__", True)
        ]
        if removed and added:
            raise InputError(
                f"cannot resume: the snapshot holds the state of {removed[0]}, but the launcher "
                f"now has {added[0]}. If it is the same, give it its old name; if not, resume "
                "for an iteration with neither, and then add the new one"
            )
        for name in removed:
            warn(f"{name} is no longer passed to train(), so its saved state is not used")
        return removed


def _states_of_all(state: dict[str, Any]) -> dict[str, Any]:
    """Bring every learner's state to learner 0, so that one file holds all of them or none."""
    learners = current().learners
    if learners.link is None:
        return {"state": state}
    messages = [b""] * learners.count
    if learners.rank:
        messages[0] = pickle.dumps(Encoder().encode(state))
    _, *others = learners.link.swap("a snapshot", messages)
    decoded = [EncodedElsewhere(pickle.loads(message)) for message in others if message]
    return {"state": state, OTHER_LEARNERS: decoded}


def _replays_of_all(run: RunDirectory) -> list[Any]:
    """The `replay` in each state of the snapshot, by rank. Only learner 0 has read them all."""
    learners, replays = current().learners, []
    if not learners.rank:
        assert run.snapshot is not None
        states = run.snapshot["resume"]["state"], *run.snapshot["resume"].get(OTHER_LEARNERS, ())
        with reporting_damage(run.path / NEWEST):
            replays = [Decoder(run.trusted).decode(state)["replay"] for state in states]
    return learners.broadcast(replays, "the replay buffers")


def _note_edits(run: RunDirectory, edited: Changes) -> None:
    """Log or record the attributes that the launcher has changed. One may be a mere timestamp."""
    known = {name.rpartition(".")[2] for name in run.changes}
    edited = {name: pair for name, pair in edited.items() if name.rpartition(".")[2] not in known}
    if run.allow_changes:
        run.note_changes(
            {name: (summarize(old), summarize(new)) for name, (old, new) in edited.items()}
        )
    elif edited and not run.has_changed:
        logger.log(
            f"As the launcher builds it, {describe_changes(edited)}. The run goes on with what was "
            "saved; allow_changes=True would take what is new"
        )


def _name_of(callback: Callback) -> str:
    if isinstance(callback, partial):
        return f"partial({_name_of(callback.func)})"
    return getattr(callback, "__name__", type(callback).__name__)


def start_or_resume(run: RunDirectory, algo: Saved, known_entries: Collection[str]) -> None:
    """Load the run's snapshot into the algorithm if there is one, and only then write to the run.

    `known_entries` are those of a state that the built-in `load_state_dict` restores.
    """
    if run.snapshot is not None:
        if "state" not in run.snapshot["resume"]:
            raise InputError(f"{run.path} holds a run that was not made by train()")
        with reporting_damage(run.path / NEWEST):
            state = Decoder(run.trusted).decode(run.snapshot["resume"]["state"])
        unknown = sorted(state.keys() - set(known_entries))
        if unknown and is_ours(algo.load_state_dict):
            raise InputError(
                f"cannot resume: the snapshot holds {unknown[0]!r} from an override of "
                f"state_dict, but {type(algo).__name__} has no load_state_dict to take it"
            )
        if run.n_saved_learners != current().learners.count and "replay" in state:
            state["replay"] = _replays_of_all(run)
        with trusting(run.trusted):
            algo.load_state_dict(state)
        algo._settle_length()  # noqa: SLF001
        if run.changes and algo._is_finished():  # noqa: SLF001
            raise InputError(
                f"{run.path} has finished, so no iteration is left to have the change: "
                f"{describe_changes(run.changes)}. Make the run longer too, or start another"
            )
        run.skip_to_snapshot()
        logger.log(f"Loaded the snapshot of iteration {run.snapshot['itr']}")
    run.start()
    run.update()
