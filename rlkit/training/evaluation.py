"""Evaluating the policy during training, and keeping the best one."""

import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from types import MappingProxyType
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

UNNAMED = ""  # stands for the name of an `eval_env` that is not a dict
_SHARED_OPTIONS = ("max_path_length", "n_parallel", "backend", "timeout", "max_restarts")


class Evaluated(Protocol):
    """What an evaluation reads of the algorithm. A callback may change any of it."""

    env: EnvRecipe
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

    # The samplers of named envs. The first is also `sampler`.
    named: Mapping[str, VectorizedSampler] = MappingProxyType({})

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

    @property
    def samplers(self) -> list[VectorizedSampler]:
        return list(self.named.values()) or ([self.sampler] if self.sampler else [])

    def evaluate(self, algo: Evaluated, itr: int) -> float:
        """Record the Eval columns, and return the first env's mean deterministic return."""
        if self.sampler is None:
            raise InputError("to evaluate, the algorithm must be built with an eval_interval")
        start = perf_counter()
        by_prefix = {f"{name}/": each for name, each in self.named.items()} or {"": self.sampler}
        first, *_ = [self._play(algo, each, itr, prefix) for prefix, each in by_prefix.items()]
        logger.record_tabular("EvalAverageReturn", first)
        logger.record_tabular("EvalTime", perf_counter() - start)
        return first

    def _play(self, algo: Evaluated, sampler: VectorizedSampler, itr: int, prefix: str) -> float:
        play = sampler.play_episodes
        with isolated_globals(derive_seed(algo.seed, "evaluation", itr)):
            options = self.sampling_options(algo, sampler, itr)
            deterministic = play(itr, algo.eval_episodes, True, algo.discount, **options)
            stochastic = play(itr, algo.eval_episodes, False, algo.discount, **options)
        for kind, episodes in ("Eval", deterministic), ("EvalStochastic", stochastic):
            with logger.tabular_prefix(prefix + kind):
                record_episodes(episodes, algo.log_infos)
        return float(deterministic.totals["return"].mean())

    def make_samplers(
        self, algo: Evaluated, envs: dict[str, EnvRecipe], policy: Policy, options: dict[str, Any]
    ) -> None:
        """Build samplers that run where the training's does, which was given `options`.

        They have one seed, so an env's columns do not depend on which others there are.
        """
        samplers = {}
        for name, env in envs.items():
            if env.origin.is_vector_instance and env.origin.source is algo.env.origin.source:
                raise InputError("evaluation cannot share the vector env; pass another as eval_env")
            samplers[name] = VectorizedSampler(
                env,
                policy,
                batch_size=1,
                n_envs=self.n_envs(algo, env),
                whole_paths=False,
                seed=derive_seed(algo.seed, "evaluation"),
                **{key: options[key] for key in _SHARED_OPTIONS if key in options},
            )
        self.sampler = next(iter(samplers.values()))
        if UNNAMED not in samplers:
            self.named = samplers

    def named_arguments(self) -> dict[str, object]:
        """What stands for named envs among the arguments that a resume compares."""
        envs = {f"eval_env.{name}": sampler.env for name, sampler in self.named.items()}
        return {"eval_env": list(self.named), **envs} if envs else {}

    def n_envs(self, algo: Evaluated, env: EnvRecipe) -> int:
        return rows_of_instance(env) or min(algo.eval_episodes, MAX_ENVS)

    def sampling_options(
        self, algo: Evaluated, sampler: VectorizedSampler, itr: int
    ) -> dict[str, Any]:
        """Further arguments of `play_episodes`. MAML adapts the policy here."""
        return {"opponent": check_opponent(algo.eval_opponent, sampler.env)}

    def state_dict(self) -> dict[str, Any]:
        if named := {name: sampler.state_dict() for name, sampler in self.named.items()}:
            return {"best_return": self.best_return, "sampler": None, "named": named}
        return {
            "best_return": self.best_return,
            "sampler": self.sampler and self.sampler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        named = state.get("named", {})
        if list(named)[:1] == list(self.named)[:1]:  # or an allowed change has put another first
            self.best_return = state["best_return"]
        if self.sampler and state["sampler"] and not self.named:
            self.sampler.load_state_dict(state["sampler"])
        for name, sampler in self.named.items():
            if name in named:
                sampler.load_state_dict(named[name])


def evaluation_envs(
    env: EnvRecipe, eval_env: Any, arguments: dict[str, Any] | None
) -> dict[str, EnvRecipe]:
    """The envs to evaluate on, by name. If `eval_env` has names, the `arguments` have them too."""
    if not isinstance(eval_env, Mapping):
        return {UNNAMED: _evaluation_env(env, eval_env, arguments)}
    if not eval_env or not all(isinstance(name, str) and name.strip() for name in eval_env):
        raise InputError(f"eval_env must have a name for each of its envs, not {list(eval_env)}")
    if not isinstance(arguments, dict | None) or (arguments or {}).keys() - eval_env.keys():
        raise InputError(
            f"with named envs, eval_env_args holds each one's arguments under its name "
            f"({', '.join(eval_env)}), and not {arguments!r}"
        )
    envs = {}
    for name, each in eval_env.items():
        try:
            envs[name] = _evaluation_env(env, each, arguments and arguments.get(name))
        except InputError as error:
            raise InputError(f"in eval_env {name!r}, {error}") from error
    return envs


def _evaluation_env(env: EnvRecipe, eval_env: Any, arguments: dict[str, Any] | None) -> EnvRecipe:
    """The env to evaluate on. An id is made as `env` was, and anything else is taken as it is."""
    if not isinstance(eval_env, str):
        return with_env_args(make_env(env if eval_env is None else eval_env), arguments)
    run = current().directory
    inherited = run.metadata.get("eval_env_inherits", INHERITED) if run else INHERITED
    return env_like(env, eval_env, arguments, inherited)
