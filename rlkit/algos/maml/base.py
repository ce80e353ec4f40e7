"""Model-agnostic meta-learning (Finn et al., 2017): the base class.

weights_task = weights - inner_lr * gradient of L_task(weights)
minimise  the mean over tasks of L_task(weights_task), on new episodes under weights_task
"""

from collections.abc import Callable, Iterable
from itertools import chain
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from rlkit import logger
from rlkit.actors.base import state_dim_of
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.maml.groups import TaskGroup, task_mean
from rlkit.algos.maml.inner import INNER_LOSSES, PAPER_ESTIMATES, InnerLoop, OfTask, default_n_envs
from rlkit.algos.maml.scratch_copy import scratch_copy
from rlkit.algos.networks import request_states, require_policy_gradient, require_second_derivative
from rlkit.checks import InputError, check_bool, check_choice, check_float, check_int, check_limit
from rlkit.data.edits import end_watch, start_watch
from rlkit.data.episodes import EpisodeTracker
from rlkit.data.paths import PathBatch
from rlkit.envs.copies.spares import borrowed
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.envs.tasks.contract import require_tasks
from rlkit.networks.layers import second_derivatives
from rlkit.networks.modules import Weights, evaluation_mode
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.columns import batch_columns, record_task_episodes, recorded_apart
from rlkit.training.evaluation import Evaluated, Evaluator
from rlkit.training.processing import add_old_log_prob, updating_obs_stats
from rlkit.training.signature import refuse_arguments
from rlkit.types import Array, Baseline, Path, SamplesData


class AdaptingEvaluator(Evaluator):
    """Adapts the policy to new tasks as training does, and evaluates the adapted weights."""

    def n_envs(self, algo: Evaluated, env: EnvRecipe) -> int:
        assert isinstance(algo, BatchMAMLPolopt)
        return default_n_envs(env, algo.eval_episodes, algo.paths_per_task)

    def sampling_options(
        self, algo: Evaluated, sampler: VectorizedSampler, itr: int
    ) -> dict[str, Any]:
        assert isinstance(algo, BatchMAMLPolopt)
        inner_loop = algo._inner_loop()  # noqa: SLF001
        tasks = sampler.sample_tasks(algo.eval_episodes)
        weights, n_paths = inner_loop.start(len(tasks)), len(tasks) * algo.paths_per_task
        # A subclass's hooks may count or learn as they run, which must not reach the training.
        scratch = scratch_copy(algo)
        for _ in range(algo.num_grad_updates):
            by_task = sampler.obtain_samples(
                itr, n_paths=n_paths, reset_args=tasks, params=weights, return_dict=True, log=False
            )
            with recorded_apart(), evaluation_mode(algo.policy):
                batches = [scratch.process_samples(itr, paths) for paths in by_task.values()]
            for batch, task_weights in zip(batches, weights, strict=True):
                scratch._follow_edits(batch, task_weights)  # noqa: SLF001
                add_old_log_prob(batch, algo.policy, task_weights)
            weights = inner_loop.advance(weights, batches, algo.inner_lr)
        return {"reset_args": tasks, "params": weights}


def paths_of(batches: Iterable[SamplesData]) -> PathBatch:
    """Join the paths of several tasks' batches."""
    return PathBatch.join_shared([PathBatch.from_paths(batch["paths"]) for batch in batches])


def _among_all(weights: list[Weights], own: range, n_tasks: int) -> list[Weights]:
    """This learner's weights at its tasks' places. The sampler does not read the other entries."""
    return weights[:1] * own.start + weights + weights[:1] * (n_tasks - own.stop)


class BatchMAMLPolopt(BatchPolopt):
    """Adapts the policy to each of a batch of tasks, and calls `optimize_policy` with all steps.

    A subclass writes that, and gets its loss from `meta_mean`.

    meta_batch_size: tasks in an iteration.
    paths_per_task: episodes of each task, before each inner step and after the last.
    num_grad_updates: inner steps.
    inner_lr: the size of an inner step.
    first_order: treat the inner gradients as constants.
    inner_loss: ratio, or log_likelihood as in the paper, whose meta-gradient is more biased.
    eval_episodes: new tasks in an evaluation, each played once after adapting to it.
    """

    _not_saved: tuple[str, ...] = ("_last_inner_loop",)
    _evaluator_class = AdaptingEvaluator
    _last_inner_loop: InnerLoop | None = None
    refused_arguments: ClassVar = {
        "baseline_prefits": "MAML always fits the baseline first, so it has no baseline_prefits",
        "batch_size": "MAML counts episodes for each task, in paths_per_task",
        "whole_paths": "MAML always samples whole episodes, so it has no whole_paths",
    }
    policy: StochasticPolicy

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        meta_batch_size: int = 20,
        paths_per_task: int = 20,
        num_grad_updates: int = 1,
        inner_lr: float = 0.1,
        first_order: bool = False,
        inner_loss: str = "ratio",
        bootstrap_truncated: bool = False,
        **kwargs: Any,
    ) -> None:
        refuse_arguments(self.refused_arguments, kwargs)
        self.meta_batch_size = check_int("meta_batch_size", meta_batch_size)
        self.paths_per_task = check_int("paths_per_task", paths_per_task)
        check_limit(
            "meta_batch_size times paths_per_task", meta_batch_size * paths_per_task, "n_paths"
        )
        self.num_grad_updates = check_int("num_grad_updates", num_grad_updates, at_least=0)
        self.inner_lr = check_float("inner_lr", inner_lr, at_least=0)
        self.first_order = check_bool("first_order", first_order)
        self.inner_loss = check_choice("inner_loss", inner_loss, INNER_LOSSES)
        n_learners = self.learners.count
        if kwargs.get("n_envs") is None:
            env = make_env(env)
            kwargs["n_envs"] = default_n_envs(env, meta_batch_size, paths_per_task, n_learners)
        if check_int("n_envs", kwargs["n_envs"]) % self.meta_batch_size:
            raise InputError(f"n_envs must be a multiple of meta_batch_size, {meta_batch_size}")
        super().__init__(env, policy, baseline, bootstrap_truncated=bootstrap_truncated, **kwargs)
        if n_learners > 1:
            self._share_tasks_out(n_learners)
        require_policy_gradient(policy, type(self))
        if state_dim_of(policy):
            raise InputError(f"MAML cannot adapt {type(policy).__name__}, which is recurrent")
        if not self.first_order:
            require_second_derivative(policy, type(self))
        for sampler in (evaluating := self._run_evaluator.samplers):
            request_states(baseline, sampler)  # an evaluation adapts too
        for recipe in dict.fromkeys([self.env, *(sampler.env for sampler in evaluating)]):
            with borrowed(recipe.origin) as copy:
                require_tasks(copy)

    def _share_tasks_out(self, n_learners: int) -> None:
        n_tasks = self.meta_batch_size
        if n_tasks < n_learners or (self.env.origin.is_vector_instance and n_tasks % n_learners):
            raise InputError(
                f"meta_batch_size is {n_tasks}; make it a multiple of n_learners, {n_learners}"
            )
        self.sampler._share_out(n_tasks)  # noqa: SLF001

    def run_iteration(self, itr: int) -> SamplesData:
        """Sample and adapt to each task in turns, sample once more, and take the outer step.

        Each of several learners does so for its share of the tasks, and they pool the outer step.
        """
        start, sampling_time = perf_counter(), 0.0
        self.policy.adaptation_settings = {name: getattr(self, name) for name in PAPER_ESTIMATES}
        tasks = self.sampler.sample_tasks(self.meta_batch_size)
        own = self.learners.share(len(tasks))
        self.learners.batch_rows = len(own)
        weights, steps = [self._inner_loop().start(len(own))], []  # both are [step][task]
        for step in range(self.num_grad_updates + 1):
            before = perf_counter()
            params = _among_all(weights[-1], own, len(tasks)) if step else None
            by_task = self.obtain_samples(itr, tasks, params, str(step))
            sampling_time += perf_counter() - before
            with evaluation_mode(self.policy), self.learners.alone():
                batches = [self.process_samples(itr, paths) for paths in by_task.values()]
            with logger.tabular_prefix(str(step)), evaluation_mode(self.policy):
                mean_return = self._complete_and_record(batches, weights[-1])
                self._count_steps(paths := paths_of(batches))
                self.log_diagnostics(paths)
                self._pass_on_edits(paths, batches, weights[-1])
            steps.append(batches)
            if step < self.num_grad_updates:
                weights.append(self._inner_loop().advance(weights[-1], batches, self.inner_lr))
        logger.record_tabular("AverageReturn", mean_return)

        tasks = tasks[own.start : own.stop]
        samples_data = {"tasks": tasks, "steps": steps, "params": weights, "paths": paths}
        with (
            updating_obs_stats(lambda: self.policy, paths_of(chain(*steps))),
            evaluation_mode(self.policy),
            second_derivatives(),
        ):
            self.optimize_policy(itr, dict(samples_data))
        logger.record_tabular("OptimizeTime", perf_counter() - start - sampling_time)
        return samples_data

    def obtain_samples(  # type: ignore[override]
        self, itr: int, tasks: list[Any], params: list[Weights] | None, log_prefix: str
    ) -> dict[int, list[Path]]:
        """Return the paths of this learner's tasks, each drawn under that task's weights."""
        return self.sampler.obtain_samples(
            itr,
            n_paths=len(tasks) * self.paths_per_task,
            reset_args=tasks,
            params=params,
            return_dict=True,
            log_prefix=log_prefix,
        )

    def process_samples(self, itr: int, paths: list[Path]) -> SamplesData:
        """Make one task's `samples_data` at one step, with a baseline and centring of its own."""
        end_watch(paths := PathBatch.from_paths(paths))
        episodes = EpisodeTracker().add(paths, self.discount, self.env)
        rewards = self._shaped_rewards(itr, paths, paths.steps["rewards"])
        estimator = self._advantage_estimator()
        samples_data = estimator.process_task(paths, rewards, self.baseline, self.device)
        start_watch(itr, samples_data)
        return samples_data | {"episodes": episodes}

    def _pass_on_edits(
        self, paths: PathBatch, batches: list[SamplesData], weights: list[Weights]
    ) -> None:
        """Let the tasks' batches take up what a hook has done to `paths`, which joins theirs."""
        has_no_hook = getattr(self.log_diagnostics, "__func__", None) is BatchPolopt.log_diagnostics
        if has_no_hook or paths.held_arrays is not None:
            return
        kept, parts = set(map(id, paths)), [batch["paths"] for batch in batches]
        if kept - set(map(id, chain(*parts))):
            raise InputError("a new path belongs to no task; add it in process_samples instead")
        for part, batch, task_weights in zip(parts, batches, weights, strict=True):
            part[:] = [path for path in part if id(path) in kept]
            self._follow_edits(batch, task_weights)

    def _follow_edits(self, samples_data: SamplesData, params: Weights | None = None) -> None:
        with self.learners.alone():  # a task has a baseline and a centring of its own
            super()._follow_edits(samples_data, params)

    def _baseline_for(self, paths: PathBatch, rewards: Array) -> Baseline:
        return self._advantage_estimator().fitted_copy(self.baseline, paths, rewards)

    def _fits_baseline(self) -> bool:
        return False  # each task fits a copy

    def meta_mean(
        self, samples_data: SamplesData, function: Callable[[Distribution, SamplesData], Tensor]
    ) -> Tensor:
        """The mean over tasks of the mean over steps of `function(distribution, batch)`.

        `batch` is one task's steps after adaptation, and `distribution` the adapted policy's on
        them. Gradients reach the policy's weights through the inner steps. `function` gives a
        value for each step, and may run under `torch.func.vmap`.
        """

        def of_task(weights: list[Weights], batches: list[SamplesData], _: Any) -> Tensor:
            values = function(self.policy.distribution(batches[-1], weights[-1]), batches[-1])
            if values.shape != batches[-1]["advantages"].shape:
                raise InputError("meta_mean's function must give one value for each step")
            return task_mean(values, batches[-1])

        return self._over_tasks(samples_data, of_task)

    def _over_tasks(self, samples_data: SamplesData, function: OfTask) -> Tensor:
        groups = self._task_groups(samples_data)
        return self._inner_loop().mean_over_tasks(groups, self.inner_lr, function)

    def _adapted_kl(self, samples_data: SamplesData) -> Tensor:
        return self._inner_loop().mean_kl(self._task_groups(samples_data), self.inner_lr)

    def _task_groups(self, samples_data: SamplesData) -> list[TaskGroup]:
        """The tasks' batches, stacked on first use, so that a subclass may edit them before."""
        if "_groups" not in samples_data:
            steps, weights = samples_data["steps"], samples_data["params"]
            for batch, task_weights in zip(chain(*steps), chain(*weights), strict=False):
                self._follow_edits(batch, task_weights)
            samples_data["_groups"] = self._inner_loop().groups(steps, weights)
        return samples_data["_groups"]

    def _inner_loop(self) -> InnerLoop:
        """The inner loop for the policy and the settings that the algorithm has now."""
        loss_kind = check_choice("inner_loss", self.inner_loss, INNER_LOSSES)
        inner_loop = InnerLoop(self.policy, loss_kind, check_bool("first_order", self.first_order))
        if self._last_inner_loop is None or self._last_inner_loop != inner_loop:
            self._last_inner_loop = inner_loop
        return self._last_inner_loop

    def _complete_and_record(self, batches: list[SamplesData], weights: list[Weights]) -> float:
        """Add `old_log_prob` to each task's batch, record the columns, and give the mean return."""
        mean_return = record_task_episodes([batch["episodes"] for batch in batches], self.log_infos)
        for batch, task_weights in zip(batches, weights, strict=True):
            self._follow_edits(batch, task_weights)
        with self.learners.alone():
            own = [
                batch_columns(batch, add_old_log_prob(batch, self.policy, task_weights))
                for batch, task_weights in zip(batches, weights, strict=True)
            ]
        columns = list(chain(*self.learners.gather(own, "the tasks' columns")))
        for name in columns[0]:
            logger.record_tabular(name, np.mean([of_task[name] for of_task in columns]))
        return mean_return

    def get_policy_snapshot(self) -> dict[str, Any]:
        entries = {"inner_lr": self.inner_lr, "baseline": self.baseline}
        return super().get_policy_snapshot() | entries
