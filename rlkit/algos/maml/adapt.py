"""Measuring how fast a policy adapts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.algos.maml.inner import PAPER_ESTIMATES, InnerLoop, default_n_envs
from rlkit.algos.networks import request_states
from rlkit.baselines.linear import LinearFeatureBaseline
from rlkit.checks import InputError, check_float, check_int, check_limit
from rlkit.envs.makers import env_for
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.run.context import resolve_seed
from rlkit.run.seeds import isolated_globals
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.processing import AdvantageEstimator
from rlkit.types import Baseline


def adapt(
    policy: StochasticPolicy,
    env: Any,
    n_tasks: int = 40,
    inner_lrs: Sequence[float] = (0.5, 0.25, 0.25),
    paths_per_task: int = 40,
    seed: int | None = None,
    *,
    tasks: Sequence[Any] | None = None,
    baseline: Baseline | None = None,
    discount: float | None = None,
    gae_lambda: float | None = None,
    max_path_length: int | None = None,
    n_parallel: int | None = None,
) -> np.ndarray:
    """The mean return on new tasks, before adapting and after each step: (tasks, steps + 1).

    Each task takes one policy gradient step for each of `inner_lrs`, on episodes of its own, with
    a `LinearFeatureBaseline` unless another is given. `tasks` replaces the `n_tasks` drawn ones.
    Advantages are estimated as they were when MAML trained the policy, or else as in the paper,
    unless `discount` or `gae_lambda` says otherwise. The policy is left as it is.
    """
    if not isinstance(policy, StochasticPolicy):
        raise InputError(f"adapt needs a StochasticPolicy, not a {type(policy).__name__}")
    n_tasks = check_int("n_tasks", n_tasks if tasks is None else len(tasks))
    paths_per_task = check_int("paths_per_task", paths_per_task)
    check_limit("n_tasks times paths_per_task", n_tasks * paths_per_task, "n_paths")
    if np.ndim(inner_lrs) != 1:
        raise InputError(f"inner_lrs must list a rate for each step, not be {inner_lrs!r}")
    rates = [check_float("each of inner_lrs", rate, at_least=0) for rate in inner_lrs]
    env, seed = env_for(policy, env), resolve_seed(seed, "evaluation")
    policy.prepare_layers()
    inner = InnerLoop(policy, "log_likelihood")
    n_envs = default_n_envs(env, n_tasks, paths_per_task)
    settings: dict[str, Any] = dict(policy.adaptation_settings or PAPER_ESTIMATES)
    if discount is not None:
        settings["discount"] = check_float("discount", discount, 0, 1)
    if gae_lambda is not None:
        settings["gae_lambda"] = check_float("gae_lambda", gae_lambda, 0, 1)
    estimator, device = AdvantageEstimator(**settings), next(policy.parameters()).device
    baseline = LinearFeatureBaseline(env) if baseline is None else baseline
    sampler = VectorizedSampler(
        env, policy, 1, max_path_length, n_envs, True, n_parallel, seed=seed
    )
    sampler.is_for_evaluation = True
    request_states(baseline, sampler)
    with sampler, isolated_globals(seed):
        tasks = sampler.sample_tasks(n_tasks) if tasks is None else tasks
        weights = inner.start(n_tasks)
        returns: list[list[float]] = []
        for rate in [*rates, None]:
            by_task = sampler.obtain_samples(
                len(returns),
                n_paths=n_tasks * paths_per_task,
                reset_args=tasks,
                params=weights,
                return_dict=True,
                log=False,
            )
            pairs = [(paths, paths.steps["rewards"]) for paths in by_task.values()]
            returns.append([float(rewards.sum()) / len(paths) for paths, rewards in pairs])
            if rate is not None:
                batches = [estimator.process_task(*pair, baseline, device) for pair in pairs]
                weights = inner.advance(weights, batches, rate)
    return np.array(returns).T
