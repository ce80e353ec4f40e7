"""Evaluating the policy during training, and keeping the best one."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Protocol

from rlkit import logger
from rlkit.checks import InputError
from rlkit.envs.copies.env_set import rows_of_instance
from rlkit.envs.eval_env import INHERITED, env_like, with_env_args
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.logger.csv_output import Row
from rlkit.logger.saving import write_snapshot
from rlkit.run.context import current
from rlkit.run.seeds import derive_seed, isolated_globals
from rlkit.run.snapshot_files import BEST
from rlkit.samplers.evaluation import MAX_ENVS
from rlkit.samplers.teams import check_opponent
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.columns import record_episodes
from rlkit.types import Policy

_SHARED_OPTIONS = ("max_path_length", "n_parallel", "backend", "timeout", "max_restarts")


class Evaluated(Protocol):
    """What an evaluation reads of the algorithm. A callback may change any of it."""

    eval_env: EnvRecipe
    eval_interval: int | None
    eval_episodes: int
    eval_opponent: Policy | str | None
    target_return: float | None
    discount: float
    log_infos: Sequence[str]
    seed: int

    def get_policy_snapshot(self) -> dict[str, Any]: ...

    def _is_evaluation_due(self, itr: int) -> bool: ...


class Evaluator:
    """The callback that evaluates the policy, writes best.pt, and stops at `target_return`.

    It has envs and random streams of its own, so the training is not affected.
    """

    def __init__(self) -> None:
        self.sampler: VectorizedSampler | None = None  # it stays None in a run without evaluation
        self.best_return = -math.inf

    def __call__(self, algo: Evaluated, itr: int, row: Row) -> bool:
        if not algo._is_evaluation_due(itr):  # noqa: SLF001
            return False
        if (mean_return := self.evaluate(algo, itr)) > self.best_return:
            self.best_return = mean_return
            write_snapshot([BEST], itr, algo.get_policy_snapshot() | {"eval_return": mean_return})
        return algo.target_return is not None and mean_return >= algo.target_return

    def evaluate(self, algo: Evaluated, itr: int) -> float:
        """Record the Eval columns, and return the deterministic policy's mean return."""
        if self.sampler is None:
            raise InputError("to evaluate, the algorithm must be built with an eval_interval")
        start, play = perf_counter(), self.sampler.play_episodes
        with isolated_globals(derive_seed(algo.seed, "evaluation", itr)):
            options = self.sampling_options(algo, self.sampler, itr)
            deterministic = play(itr, algo.eval_episodes, True, algo.discount, **options)
            stochastic = play(itr, algo.eval_episodes, False, algo.discount, **options)
        for prefix, episodes in ("Eval", deterministic), ("EvalStochastic", stochastic):
            with logger.tabular_prefix(prefix):
                record_episodes(episodes, algo.log_infos)
        logger.record_tabular("EvalTime", perf_counter() - start)
        return float(deterministic.totals["return"].mean())

    def make_sampler(self, algo: Evaluated, policy: Policy, options: dict[str, Any]) -> None:
        """Build a sampler that runs where the training's does, which was given `options`."""
        self.sampler = VectorizedSampler(
            algo.eval_env,
            policy,
            batch_size=1,
            n_envs=self.n_envs(algo),
            whole_paths=False,
            seed=derive_seed(algo.seed, "evaluation"),
            **{name: options[name] for name in _SHARED_OPTIONS if name in options},
        )

    def n_envs(self, algo: Evaluated) -> int:
        return rows_of_instance(algo.eval_env) or min(algo.eval_episodes, MAX_ENVS)

    def sampling_options(
        self, algo: Evaluated, sampler: VectorizedSampler, itr: int
    ) -> dict[str, Any]:
        """Further arguments of `play_episodes`. MAML adapts the policy here."""
        return {"opponent": check_opponent(algo.eval_opponent, sampler.env)}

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
