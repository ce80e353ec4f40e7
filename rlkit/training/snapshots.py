"""Saving all that an algorithm holds, and resuming from that."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from rlkit import logger
from rlkit.checks import InputError
from rlkit.logger.text import warn
from rlkit.run.context import current
from rlkit.run.directory import RunDirectory
from rlkit.run.names import is_ours
from rlkit.run.plain import Decoder
from rlkit.run.seeds import compact_global_states, set_global_states
from rlkit.run.snapshot import NEWEST, reporting_damage
from rlkit.run.state import LiveState, callback_key
from rlkit.training.row import Callback

STATE_ENTRIES = ("attributes", "generators", "seeds_taken", "torch_threads")


class TrainingState:
    """The state of an algorithm, of its callbacks, and of the process's global generators.

    Make it once the algorithm has built all its parts: a resume restores those in place.
    """

    def __init__(self, algo: Any, callbacks: Sequence[Callback]) -> None:
        by_key: dict[str, Callback] = {}
        for callback in callbacks:
            key = f"callback {callback_key(callback)}"
            by_key[f"{key} {len(by_key)}" if key in by_key else key] = callback
        self._attributes = LiveState(algo, by_key, warn)

    def capture(self, device: torch.device) -> dict[str, Any]:
        return {
            "attributes": self._attributes.capture(device),
            "generators": compact_global_states(),
            "seeds_taken": dict(current().seeds_taken),
            "torch_threads": torch.get_num_threads(),
        }

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        self._attributes.restore(state["attributes"], device)
        set_global_states(state["generators"])
        current().seeds_taken.update(state["seeds_taken"])
        torch.set_num_threads(state["torch_threads"])


def start_or_resume(
    run: RunDirectory, algo: Any, callbacks: Sequence[Callback], known_entries: Collection[str]
) -> None:
    """Load the run's snapshot into the algorithm if there is one, and only then write to the run.

    `known_entries` are those of a state that the built-in `load_state_dict` restores.
    """
    if run.snapshot is not None:
        if "state" not in run.snapshot["resume"]:
            raise InputError(f"{run.path} holds a run that was not made by train()")
        with reporting_damage(run.path / NEWEST):
            state = Decoder(trusted=True).decode(run.snapshot["resume"]["state"])
        unknown = sorted(state.keys() - set(known_entries))
        if unknown and is_ours(algo.load_state_dict):
            raise InputError(
                f"cannot resume: the snapshot holds {unknown[0]!r} from an override of "
                f"state_dict, but {type(algo).__name__} has no load_state_dict to take it"
            )
        algo.load_state_dict(state)
        run.skip_to_snapshot()
        logger.log(f"Loaded the snapshot of iteration {run.snapshot['itr']}")
    run.start()
    run.update()
