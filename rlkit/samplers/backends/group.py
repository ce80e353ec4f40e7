"""The envs that one process holds, and the requests that a back end passes to them."""

import random
import sys
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import unwrapped
from rlkit.logger.text import warn
from rlkit.run.context import one_blas_thread
from rlkit.run.seeds import derive_seed, isolated_globals
from rlkit.samplers.calls import CallHistory, Message
from rlkit.samplers.loop import Job, Report, Share, StepLoop
from rlkit.samplers.slot import EnvSlot


def _global_positions() -> dict[str, Any]:
    """Where each global generator stands, by the name under which an env would call it."""
    state: Any = np.random.get_state()
    positions = {"np.random": (state[1][0], state[2]), "random": random.getstate()}
    if torch := sys.modules.get("torch"):
        positions["torch"] = torch.get_rng_state().numpy().tobytes()
    return positions


def warn_of_lost_episodes(envs: list[int], occasion: str) -> None:
    if envs:
        warn(
            f"envs {envs} did not replay to their saved observations, so they go on from new "
            f"episodes and this {occasion} is not exact. An env that remembers across episodes "
            "needs state_dict() and load_state_dict()"
        )


class EnvGroup:
    def __init__(self, indices: range) -> None:
        self.indices = indices
        self.slots: list[EnvSlot] = []

    def handle(self, name: str, seed: int, args: tuple[Any, ...], report: Report) -> Any:
        """Code that draws from a global generator gets the same numbers as in a worker of the
        same share, and leaves the learner's alone."""
        with isolated_globals(derive_seed(seed, "globals", self.indices[0])), one_blas_thread():
            return getattr(self, name)(report, *args)

    def build(
        self, report: Report, recipe: EnvRecipe, seed: int, states: Any, calls: CallHistory
    ) -> list[int]:
        """Make the envs and restore them. Returns those whose episode did not replay."""
        lost, seen = [], {}
        for index in self.indices:
            slot = EnvSlot(recipe, index, seed)
            self.slots.append(slot)
            seen[id(unwrapped(slot.env))] = slot  # kept, so that no later env gets its id
            if len(seen) < len(self.slots):
                raise InputError("the env function must build a new env each time it is called")
            state = states and states[index]
            try:
                replayed = slot.restore(state, calls.messages)
            except Exception:
                if not (state and state["record"]):
                    raise
                # An env that has left its record may refuse the old actions, as a masked one does.
                _close(self.slots.pop())
                self.slots.append(EnvSlot(recipe, index, seed))
                self.slots[-1].restore(state | {"record": None}, calls.messages)
                replayed = False
            if not replayed:
                lost.append(index)
            report(0)
        return lost

    def collect(self, report: Report, job: Job) -> Share:
        before = _global_positions()
        share = StepLoop(self.slots, job).run(report)
        after = _global_positions()
        drawn = {name for name in before if after[name] != before[name]}
        return share._replace(drew_globals=bool(drawn - job.actor.global_generators))

    def call(self, report: Report, message: Message, attribute: str | None) -> list[Any]:
        """`attribute` says what the message sets, for whoever keeps a history of the requests."""
        return [slot.call(message) for slot in self.slots]

    def sample_tasks(self, report: Report, n: int, seed: int) -> list[Any]:
        return self.slots[0].sample_tasks(n, seed) if self.indices[0] == 0 else []

    def get_states(self, report: Report) -> list[dict[str, Any]]:
        return [slot.get_state() for slot in self.slots]

    def close(self) -> None:
        while self.slots:
            _close(self.slots.pop())


def _close(slot: EnvSlot) -> None:
    if close := getattr(slot.env, "close", None):
        close()


class InProcess:
    """The back end with no workers."""

    def __init__(self, n_envs: int) -> None:
        self._group = EnvGroup(range(n_envs))

    def request(self, name: str, seed: int, *args: Any, report: Report | None = None) -> list[Any]:
        return [self._group.handle(name, seed, args, report or (lambda steps: None))]

    def close(self, wait: bool = True) -> None:
        self._group.close()
