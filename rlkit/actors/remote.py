"""Acting in the learner's process for the envs of its workers.

A worker gets a `RemoteActor` in place of the actor that stays with the learner. At each step that
sends the arguments of `act` to the learner, and waits for its rows of the result. Noise, recurrent
states and exploration stay with the envs, so the learner remembers nothing between two steps.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from rlkit.actors.traced import DistributionActor
from rlkit.types import Infos

Actions = tuple[np.ndarray, Infos]  # what `act` returns


class Question(NamedTuple):
    """A worker's call of `act`. Each argument has a row for each of the envs that it asks for."""

    actor_id: int
    arguments: tuple[np.ndarray, ...]


ask_learner: ContextVar[Callable[[Question], Actions]] = ContextVar("ask_learner")  # in a worker
asked_actors: WeakValueDictionary[int, DistributionActor] = WeakValueDictionary()  # in the learner


class RemoteActor(DistributionActor):
    def __init__(self, actor_id: int, *settings: Any) -> None:
        super().__init__(*settings)
        self._actor_id = actor_id

    def act(
        self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray, *state: np.ndarray
    ) -> Actions:
        return ask_learner.get()(Question(self._actor_id, (obs, noise, envs, *state)))


def as_remote(actor: DistributionActor) -> tuple[Any, ...]:
    """The `__reduce__` of an actor that stays with the learner."""
    asked_actors[id(actor)] = actor
    return RemoteActor, (id(actor), actor.parts, actor.mask, actor.deterministic)


def act_together(questions: Sequence[Question]) -> list[Actions]:
    """The answer to each question, from one call of each actor that is asked."""
    answers: dict[int, Actions] = {}
    for actor_id in dict.fromkeys(question.actor_id for question in questions):
        calls = {i: each.arguments for i, each in enumerate(questions) if each.actor_id == actor_id}
        joined = map(np.concatenate, zip(*calls.values(), strict=True))
        (actions, infos), start = asked_actors[actor_id].act(*joined), 0
        for i, (obs, *_) in calls.items():
            rows = slice(start, start := start + len(obs))
            answers[i] = actions[rows], {key: column[rows] for key, column in infos.items()}
    return [answers[i] for i in range(len(questions))]
