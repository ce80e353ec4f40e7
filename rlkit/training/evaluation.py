"""Evaluating the policy during training, and keeping the best one."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from rlkit import logger
from rlkit.envs.derived import INHERITED, env_like, with_env_args
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.logger.saving import write_snapshot
from rlkit.run.context import current
from rlkit.run.seeds import isolated_globals
from rlkit.run.snapshot_files import BEST
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.columns import record_episodes
from rlkit.training.snapshots import TrainingState
from rlkit.types import Policy

_Algorithm = TypeVar("_Algorithm")
_SHARED_OPTIONS = ("max_path_length", "n_parallel", "backend", "timeout", "max_restarts")


class Evaluator:
    """Evaluates on envs and random streams of its own, so that the training is not affected."""

    def __init__(self, sampler: VectorizedSampler | None) -> None:
        self.sampler: Any = sampler  # None in a run without evaluation
        self.best_return = -math.inf

    def evaluate(
        self,
        prepare: Callable[[VectorizedSampler], dict[str, Any]],
        itr: int,
        n_episodes: int,
        discount: float,
        log_infos: Sequence[str],
        seed: int,
    ) -> float:
        """Record the Eval columns, and return the deterministic policy's mean return.

        `prepare(sampler)` may adapt the policy, and gives any `reset_args` and `params`.
        """
        start = perf_counter()
        with isolated_globals(seed):
            options = prepare(self.sampler)
            deterministic = self.sampler.play_episodes(itr, n_episodes, True, discount, **options)
            stochastic = self.sampler.play_episodes(itr, n_episodes, False, discount, **options)
        for prefix, episodes in ("Eval", deterministic), ("EvalStochastic", stochastic):
            with logger.tabular_prefix(prefix):
                record_episodes(episodes, log_infos)
        logger.record_tabular("EvalTime", perf_counter() - start)
        return sum(episode["return"] for episode in deterministic) / len(deterministic)

    def keep_if_best(self, mean_return: float, itr: int, entries: dict[str, Any]) -> None:
        if mean_return > self.best_return:
            self.best_return = mean_return
            write_snapshot([BEST], itr, entries | {"eval_return": mean_return})

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_return": self.best_return,
            "sampler": self.sampler and self.sampler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_return = state["best_return"]
        if self.sampler and state["sampler"]:
            self.sampler.load_state_dict(state["sampler"])


def evaluation_env(env: EnvRecipe, eval_env: Any, arguments: dict[str, Any] | None) -> EnvRecipe:
    """The env to evaluate on. An id is made as `env` was, and anything else is taken as it is."""
    if not isinstance(eval_env, str):
        return with_env_args(make_env(env if eval_env is None else eval_env), arguments)
    run = current().directory
    inherited = run.metadata.get("eval_env_inherits", INHERITED) if run else INHERITED
    return env_like(env, eval_env, arguments, inherited)


def evaluation_sampler(
    env: EnvRecipe, policy: Policy, n_envs: int, seed: int, training_options: dict[str, Any]
) -> VectorizedSampler:
    """A sampler that runs where the training sampler does, which has `training_options`."""
    options = {name: training_options[name] for name in _SHARED_OPTIONS if name in training_options}
    return VectorizedSampler(
        env, policy, batch_size=1, n_envs=n_envs, whole_paths=False, seed=seed, **options
    )


def scratch_copy(algo: _Algorithm) -> _Algorithm:
    """A copy of an algorithm whose hooks can run without changing the original.

    It shares the policy, the envs, the samplers, the run's saved state, and whatever cannot be
    copied. A subclass's own models and statistics are copied, even if their class is rlkit's.
    """
    scratch = object.__new__(type(algo))
    attributes = vars(algo)
    kinds = EnvRecipe, VectorizedSampler, Evaluator, TrainingState
    shared = [
        v for k, v in attributes.items() if isinstance(v, kinds) or k in ("policy", "sampler")
    ]
    copies: dict[int, Any] = {id(algo): scratch} | {id(part): part for part in shared}
    for name, value in attributes.items():
        vars(scratch)[name] = _copied(value, copies)
    return scratch


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy. Where that fails, as for a file, a container's other items are still copied."""
    finished = dict(copies)
    with suppress(Exception):
        return copy.deepcopy(value, copies)
    copies.clear()  # a failed copy leaves unfinished ones there
    copies.update(finished)
    if type(value) is dict:
        return {key: _copied(item, copies) for key, item in value.items()}
    return [_copied(item, copies) for item in value] if type(value) is list else value
