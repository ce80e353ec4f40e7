"""One env of a sampler, with what another process needs to restore it.

An env that the crawl sees whole is saved as it is. A simulator cannot be, but a seeded reset and
the same actions lead it to the same state. So such an env is stored as what the crawl saw before
its last seeded reset, that seed and the actions since, and these are replayed.
"""

import copy
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate, chain
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from rlkit.envs.copies.generators import seed_generators, seed_spaces
from rlkit.envs.copies.held import Job, Message, SavedEnv, Unit
from rlkit.envs.copies.spares import open_copies
from rlkit.envs.layers import layers, spec_of
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spaces import env_actions
from rlkit.envs.values import Task, Value, read_flag, reset_env
from rlkit.envs.wrappers.learned import Learned
from rlkit.run.crawl import standing_still
from rlkit.run.seeds import derive_seed, isolated_globals
from rlkit.run.sparse import dense_blocks, join_rows, sparse_rows

_NO_SWAP = nullcontext()
_MAX_DENSE_STEPS = 256  # of recent actions, before they join the record in a compact form


class EnvCopy(Unit):
    """One copy of a single env or a team. Even what it draws before its first reset is seeded."""

    def __init__(self, recipe: EnvRecipe, index: int, seed: int) -> None:
        self.index, self._origin = index, recipe.origin
        self._seed = seed = derive_seed(seed, "build", index)
        with isolated_globals(seed):
            self.env = env = recipe.of_copy(index).build_untrained()
        open_copies[self] = recipe.origin.name
        for layer in layers(env)[::-1]:  # the sampler makes these two checks, and more quickly
            if type(layer) in (OrderEnforcing, PassiveEnvChecker):
                layer.step = layer.env.step
        seed_generators(env, derive_seed(seed, "env"))
        with standing_still():
            self._track(crawl := seed_spaces(env, seed), seed)
        self.spec = spec_of(env) if recipe.agents else recipe.spec
        self.learners.take(Learned(), is_frozen=False)  # so that a replay knows their inputs
        # A layer that needs a `state_dict` may have state that its attributes do not show.
        saves_itself = any(hasattr(type(layer), "state_dict") for layer in crawl.layers)
        is_hidden = saves_itself or self.globals.may_hide_state or not crawl.is_whole()
        self.is_replayed = is_hidden or None  # the first episode shows if it makes a simulator
        self._task: tuple[int, Task, int] | None = None  # the calls before it, the task, its seed
        self._timestep: int | None = None  # where a batch cut the running episode
        self._record: dict[str, Any] = {}  # all since the last seeded reset
        self._recent_actions: list[np.ndarray] = []  # those that the record still lacks
        self._n_recent = 0

    def begin(self, job: Job, goes_on: bool) -> None:
        """Take part in a batch. With `goes_on`, the episode of an earlier one continues."""
        self._claim(goes_on)
        self.learners.take(job.learned, job.is_evaluation)
        if job.tasks is not None:
            self._set_task(job.tasks[self.index], job.seed)
        self._timestep = None
        is_saved_whole = goes_on and not self.is_replayed  # with its generators, which can go on
        self._batch_seed = None if is_saved_whole else job.seed
        self._resets: list[int] = []  # the steps of this batch before which the env was reset

    def reset(self, options: Mapping[str, Any] | None, step: int | None) -> Value:
        """Begin an episode. `step` counts the batch's steps, if the batch may cut the episode.

        Seeding is slow, so at most an env's first reset in each batch has a seed.
        """
        seed, self._batch_seed = self._batch_seed, None
        seed = None if seed is None else derive_seed(seed, "reset", self.index) % 2**31
        if step is not None:
            self._resets.append(step)
        return self._reset(seed, options, is_recorded=step is not None)

    def _reset(
        self, seed: int | None, options: Mapping[str, Any] | None, is_recorded: bool
    ) -> Value:
        if is_recorded and self.is_replayed is not False:
            if seed is not None:
                self._record = {"seed": seed, "first_call": self._n_calls, "call_steps": []}
                self._record.update(start=self._crawl.save(), options=[], actions=[])
                self._recent_actions, self._n_recent = [], 0
            self._record["options"].append(options and copy.deepcopy(options))
        with self.globals if self.globals.may_draw else _NO_SWAP:
            return reset_env(self.env, seed, options)[0]

    def cut(self, timestep: int, actions: np.ndarray) -> None:
        """Keep a batch's actions, (T, action_dim), for the episode that it left running."""
        self._timestep = timestep
        if self.is_replayed is None:
            self.is_replayed = not self._crawl.can_copy_episode()
        if not self.is_replayed:
            self._record = {}
            return
        if self._resets:
            self._record["lengths"] = np.diff(self._resets).tolist()  # of the earlier episodes
            actions = actions[self._resets[0] :]
        self._recent_actions.append(actions)
        self._n_recent += len(actions)
        if self._n_recent >= _MAX_DENSE_STEPS:
            self._record_actions()

    def _record_actions(self) -> None:
        if self._recent_actions:
            self._record["actions"].append(sparse_rows(np.concatenate(self._recent_actions)))
        self._recent_actions, self._n_recent = [], 0

    def _set_task(self, task: Task, seed: int) -> None:
        self._give_tasks("set_task", task, seed, self.index)
        self._task = self._n_calls, task, seed

    def receive(self, message: Message) -> list[Any]:
        if self._timestep is not None and self._record:
            self._record["call_steps"].append(self._timestep)
        return super().receive(message)

    def save(self) -> SavedEnv:
        """The env's state, in which `now` is what the crawl sees. A replay makes that anew, apart
        from a normaliser's output, since its statistics have moved with the other envs' steps."""
        state: SavedEnv = {"task": self._task, "record": None, "now": None}
        if self._timestep is not None and self._record:
            self._record_actions()
            self._record["actions"] = [actions := join_rows(self._record["actions"])]
            lists = {key: copy.copy(value) for key, value in self._record.items()}
            state["record"] = lists | {"actions": actions, "raw": self.learners.last_input()}
        if state["record"] is None or self.learners.normalizers:
            state["now"] = self._crawl.save()
        return state

    def restore(self, state: SavedEnv | None, calls: Sequence[Message]) -> bool:
        """Bring a new env to `state`. False if its episode could not go on and was given up."""
        self._claim(goes_on=False)
        state = state or {"task": None, "episodes": None, "record": None, "now": None}
        record, now, episode = state["record"], state["now"], state["episodes"]
        first = record["start"] if record else now
        if state["task"] is not None:
            self._catch_up(calls, state["task"][0])
            self._set_task(*state["task"][1:])
        self._catch_up(calls, record["first_call"] if record else len(calls))
        if first is not None:
            if first["lost"]:  # it had made a simulator, which only a reset makes again
                self._reset(0, None, is_recorded=False)
            self._crawl.load(first)
        self.is_replayed = True if record else self.is_replayed
        goes_on = not (first and first["lost"])
        if record:
            goes_on = self._replay(record, episode["observations"][0], calls)
        self._catch_up(calls, len(calls))
        if episode and goes_on:
            self._timestep = int(episode["timesteps"][0])
            if record is None:
                self.is_replayed = False
            elif now is not None:
                self._crawl.load(now)
        return goes_on or not episode

    def _catch_up(self, calls: Sequence[Message], stop: int) -> None:
        for message in calls[self._n_calls : stop]:
            self.receive(message)

    def _replay(self, record: dict[str, Any], saved: np.ndarray, calls: Sequence[Message]) -> bool:
        """Take the recorded steps again. True if they lead to the `saved` observation."""
        resets = list(accumulate(record["lengths"], initial=0))
        options = dict(zip(resets, record["options"], strict=True))
        call_steps = [resets[-1] + step for step in record["call_steps"]]
        ended = False
        blocks = (env_actions(self.spec.action_space, b) for b in dense_blocks(record["actions"]))
        for step, action in enumerate(chain.from_iterable(blocks)):
            if step in options:
                self._reset(None if step else record["seed"], copy.deepcopy(options[step]), True)
            elif ended:
                return False
            self._catch_up(calls, record["first_call"] + bisect_right(call_steps, step))
            with self.globals:
                observation, _, terminated, truncated, _ = self.env.step(action)
            ended = read_flag("terminated", terminated) or read_flag("truncated", truncated)
        seen = self.spec.observation_space.flatten(observation)
        if record["raw"] is not None:
            seen, saved = self.learners.last_input(), record["raw"]
        self._record.update(call_steps=list(record["call_steps"]), lengths=list(record["lengths"]))
        self._record["actions"] = [record["actions"]]
        return not ended and np.array_equal(seen, saved)
