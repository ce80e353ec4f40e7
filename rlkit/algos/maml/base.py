"""The base class of MAML algorithms."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from rlkit import logger
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.maml.groups import TaskGroup, Weights, task_mean
from rlkit.algos.maml.inner import (
    INNER_LOSSES,
    PAPER_ESTIMATES,
    InnerLoop,
    default_n_envs,
    task_samples,
)
from rlkit.checks import InputError, check_bool, check_choice, check_float, check_int, check_limit
from rlkit.envs.tasks.contract import require_tasks
from rlkit.policies.divergence import require_stochastic
from rlkit.policies.networks import evaluation_mode
from rlkit.policies.recurrent import RecurrentPolicy
from rlkit.run.keys import Keys
from rlkit.samplers.episodes import EpisodeTracker
from rlkit.training.columns import record_task_episodes
from rlkit.training.samples_data import describe_batch
from rlkit.types import Episode, Path, SamplesData

_OLD_NAMES = {
    "batch_size": "MAML counts episodes for each task: maml_rl's batch_size is paths_per_task",
    "grad_step_size": "maml_rl's grad_step_size is inner_lr",
    "whole_paths": "MAML always samples whole episodes, so it has no whole_paths",
}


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

    _keys = Keys(saved={"inner": "_inner"})
    _not_arguments = tuple(_OLD_NAMES)
    _settings_of_parts = (*BatchPolopt._settings_of_parts, "inner_loss", "first_order")

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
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
        for name in _OLD_NAMES.keys() & kwargs.keys():
            raise TypeError(f"unexpected keyword argument {name!r}: {_OLD_NAMES[name]}")
        self.meta_batch_size = check_int("meta_batch_size", meta_batch_size)
        self.paths_per_task = check_int("paths_per_task", paths_per_task)
        check_limit(
            "meta_batch_size times paths_per_task", meta_batch_size * paths_per_task, "n_paths"
        )
        self.num_grad_updates = check_int("num_grad_updates", num_grad_updates, least=0)
        self.inner_lr = check_float("inner_lr", inner_lr, least=0)
        self.first_order = check_bool("first_order", first_order)
        self.inner_loss = check_choice("inner_loss", inner_loss, INNER_LOSSES)
        if kwargs.get("n_envs") is None:
            kwargs["n_envs"] = default_n_envs(self.meta_batch_size, self.paths_per_task)
        if check_int("n_envs", kwargs["n_envs"]) % self.meta_batch_size:
            raise InputError(f"n_envs must be a multiple of meta_batch_size, {meta_batch_size}")
        super().__init__(env, policy, baseline, bootstrap_truncated=bootstrap_truncated, **kwargs)
        require_stochastic(self)
        if isinstance(policy, RecurrentPolicy):
            raise InputError(f"MAML cannot adapt {type(policy).__name__}, which is recurrent")
        for recipe in dict.fromkeys([self.env, self.eval_env]):
            with recipe.build() as probe:
                require_tasks(probe)
        self._inner = InnerLoop(self.policy, self.inner_loss, self.first_order)

    def _apply_setting(self, name: str) -> bool:
        if name == "inner_loss":
            self._inner.loss_kind = check_choice(name, self.inner_loss, INNER_LOSSES)
        elif name == "first_order":
            self._inner.first_order = check_bool(name, self.first_order)
        return name in ("inner_loss", "first_order") or super()._apply_setting(name)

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

    def _over_tasks(self, samples_data: SamplesData, function: Callable[..., Tensor]) -> Tensor:
        """The mean over tasks of `function(weights, batches, weights that drew the batches)`.

        Each argument has an entry from before each inner step, and one from after the last.
        """

        def of_task(batches: list[SamplesData], old_weights: list[Weights]) -> Tensor:
            return function(
                self._inner.trajectory(batches[:-1], self.inner_lr), batches, old_weights
            )

        values = []
        with evaluation_mode(self.policy):
            for group in self._groups(samples_data):
                value = group.map(of_task, group.batches, group.weights)
                values.append(value if group.size > 1 else value[None])
        return torch.cat(values).mean(0)

    def _groups(self, samples_data: SamplesData) -> list[TaskGroup]:
        """Made on first use, so that a subclass may edit the steps before."""
        if "_groups" not in samples_data:
            samples_data["_groups"] = self._inner.groups(
                samples_data["steps"], samples_data["params"]
            )
        return samples_data["_groups"]

    def obtain_samples(  # type: ignore[override]
        self, itr: int, tasks: list[Any], params: list[Weights] | None, log_prefix: str
    ) -> dict[int, list[Path]]:
        """The paths of every task, each under its own weights."""
        self._pass_on_settings()
        return self.sampler.obtain_samples(
            itr,
            n_paths=len(tasks) * self.paths_per_task,
            reset_args=tasks,
            params=params,
            return_dict=True,
            log_prefix=log_prefix,
        )

    def process_samples(self, itr: int, paths: list[Path]) -> SamplesData:
        """The samples_data of one task at one step, with a baseline and centring of its own."""
        episodes = EpisodeTracker().add(paths, self.discount)
        return task_samples(
            paths,
            [self._shaped(itr, path) for path in paths],
            self.baseline,
            discount=self.discount,
            gae_lambda=self.gae_lambda,
            bootstrap_truncated=self.bootstrap_truncated,
            center=self.center_adv,
            positive=self.positive_adv,
            device=self.device,
        ) | {"episodes": episodes}

    def _iterate(self, itr: int) -> SamplesData:
        start, sampling = perf_counter(), 0.0
        self.policy._adaptation = {name: getattr(self, name) for name in PAPER_ESTIMATES}
        tasks = self.sampler.sample_tasks(self.meta_batch_size)
        weights, steps = [self._inner.start(len(tasks))], []
        for step in range(self.num_grad_updates + 1):
            before = perf_counter()
            by_task = self.obtain_samples(itr, tasks, weights[-1] if step else None, str(step))
            sampling += perf_counter() - before
            batches, columns = self._process_tasks(itr, by_task, weights[-1])
            paths = [path for batch in batches for path in batch["paths"]]
            self._count_steps(paths)
            with logger.tabular_prefix(str(step)):
                score = record_task_episodes(
                    [batch["episodes"] for batch in batches], self.log_infos
                )
                for name in columns[0]:
                    logger.record_tabular(name, np.mean([own[name] for own in columns]))
                self.log_diagnostics(paths)
            steps.append(batches)
            if step < self.num_grad_updates:
                weights.append(self._inner.advance(weights[-1], batches, self.inner_lr))
        logger.record_tabular("AverageReturn", score)

        samples_data = {"tasks": tasks, "steps": steps, "params": weights, "paths": paths}
        self.optimize_policy(itr, dict(samples_data))
        self._update_obs_stats([path for step in steps for b in step for path in b["paths"]])
        logger.record_tabular("OptimizeTime", perf_counter() - start - sampling)
        return samples_data

    def _process_tasks(
        self, itr: int, by_task: dict[int, list[Path]], weights: list[Weights]
    ) -> tuple[list[SamplesData], list[dict[str, float]]]:
        batches = [self.process_samples(itr, paths) for paths in by_task.values()]
        pairs = zip(batches, weights, strict=True)
        return batches, [describe_batch(self.policy, batch, own) for batch, own in pairs]

    def _n_eval_envs(self) -> int:
        return default_n_envs(self.eval_episodes, self.paths_per_task)

    def _evaluation_episodes(self, sampler: Any) -> Iterator[list[Episode]]:
        itr, n = self.current_itr, self.eval_episodes
        tasks, weights = sampler.sample_tasks(n), self._inner.start(n)

        def sample(n_paths: int, **keywords: Any) -> Any:
            shared = {"reset_args": tasks, "params": weights, "log": False}
            return sampler.obtain_samples(itr, n_paths=n_paths, **shared, **keywords)

        for _ in range(self.num_grad_updates):
            by_task = sample(n * self.paths_per_task, return_dict=True)
            batches, _ = self._process_tasks(itr, by_task, weights)
            weights = self._inner.advance(weights, batches, self.inner_lr)
        for deterministic in (True, False):
            yield EpisodeTracker().add(sample(n, deterministic=deterministic), self.discount)

    def _standing_entries(self) -> dict[str, Any]:
        return super()._standing_entries() | {"inner_lr": self.inner_lr, "baseline": self.baseline}
