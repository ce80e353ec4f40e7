"""What ME-TRPO and MB-MPO share. `run_iteration` shows what an iteration does."""

import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from rlkit import logger
from rlkit.algos.model_based.dynamics import DynamicsEnsemble
from rlkit.algos.model_based.rules import TaskRules, blown_up, never_done, transitions_of
from rlkit.algos.trpo import TRPO
from rlkit.arrays import on_host, take
from rlkit.baselines.base import reads_states
from rlkit.checks import InputError, check_bool, check_int, check_optional_int
from rlkit.data.paths import PathBatch
from rlkit.envs.spec import check_fit
from rlkit.networks.modules import Weights, evaluation_mode
from rlkit.networks.policies.random import RandomPolicy
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.run.seeds import derive_seed
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.columns import MergedRow, batch_columns, timed
from rlkit.training.devices import on_device
from rlkit.training.processing import add_old_log_prob, update_obs_stats
from rlkit.types import Baseline, Path, SamplesData

_N_ROWS_FOR_DISAGREEMENT = 500


class ModelBasedPolopt(TRPO):
    """Fits `dynamics` to all real steps so far, and then improves the policy in those models.

    A subclass writes `improve_policy`, which gives imagined batches to TRPO's `optimize_policy`.

    batch_size: real env steps in an iteration. Those of the first are random.
    reward_fn: the rewards of a batch of imagined steps, unless the env or rlkit has them.
    done_fn: their endings, likewise.
    policy_steps: the most trust-region steps in an iteration, each on new imagined paths.
    imagined_batch_size: imagined steps in a batch.
    horizon: the longest imagined path. The default is an episode's time limit.
    start_from_data: start imagined paths from any real observation, not only from resets.
    """

    allows_several_learners = False
    _not_saved = ("_rules",)

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        dynamics: DynamicsEnsemble,
        *,
        reward_fn: Any = None,
        done_fn: Any = None,
        batch_size: int = 4000,
        policy_steps: int = 30,
        imagined_batch_size: int = 20_000,
        horizon: int | None = None,
        start_from_data: bool = False,
        **kwargs: Any,
    ) -> None:
        self.policy_steps = check_int("policy_steps", policy_steps)
        self.imagined_batch_size = check_int("imagined_batch_size", imagined_batch_size)
        self.horizon = check_optional_int("horizon", horizon)
        self.start_from_data = check_bool("start_from_data", start_from_data)
        if not isinstance(dynamics, DynamicsEnsemble):
            raise InputError(f"dynamics must be a DynamicsEnsemble, not {dynamics!r}")
        if reads_states(baseline):
            raise InputError("the models predict no state(), so the baseline cannot read it")
        super().__init__(env, policy, baseline, batch_size=batch_size, **kwargs)
        if self.env.tasks:
            raise InputError("learned models stand in for one env, not for several tasks")
        check_fit("ensemble", dynamics.env_spec, self.env.spec)
        if not (self.horizon or self.max_path_length):
            raise InputError("the env has no time limit, so imagined paths need a horizon")
        self.dynamics = on_device(dynamics, self.device)
        self._rules = TaskRules(self.env, reward_fn, done_fn)
        if self.env.origin.is_vector_instance and not self.start_from_data:
            raise InputError(
                "a vector env that is already made has no copy to reset; pass start_from_data=True"
            )
        self.real_paths: list[Path] = []  # plain dicts, which a snapshot holds as data
        self.total_imagined_steps = 0

    def run_iteration(self, itr: int) -> SamplesData:
        """Sample real paths, fit the models to them, and let the policy learn in the models."""
        paths = PathBatch.from_paths(self.obtain_samples(itr))
        self._count_steps(paths)
        self._rules.check_rewards(paths, self.real_paths)
        self._rules.check_endings([*self.real_paths, *transitions_of(paths)], self.max_path_length)
        with evaluation_mode(self.policy):
            self.log_diagnostics(paths)
        self.real_paths.extend(transitions_of(paths))
        update_obs_stats(self.policy, paths)

        with timed("ModelFitTime"):
            fit = self.dynamics.fit(self.real_paths)
        logger.record_tabular("ModelHoldoutError", fit["holdout_errors"].mean())
        logger.record_tabular("ModelEpochs", fit["n_epochs"])

        steps_before = self.total_imagined_steps
        with timed("OptimizeTime"), MergedRow(self.log_infos) as row, evaluation_mode(self.policy):
            row.episodes.append(self._episodes.add(paths, self.discount, self.env))
            self.improve_policy(itr, row.repeat(self.policy_steps))
        logger.record_tabular("PolicySteps", len(row.rows))
        logger.record_tabular("ImaginedSteps", self.total_imagined_steps - steps_before)
        logger.record_tabular("TotalImaginedSteps", self.total_imagined_steps)
        return {"paths": paths}

    def obtain_samples(self, itr: int) -> list[Path]:
        """The iteration's real paths."""
        if self.real_paths:
            return super().obtain_samples(itr)
        return self.sampler.obtain_samples(itr, policy=RandomPolicy(self.env.spec))

    def improve_policy(self, itr: int, steps: Iterator[int]) -> None:
        """Call `optimize_policy` on imagined paths, once for each of `steps` or until it stops.

        A column that is recorded in that loop holds the mean over its steps.
        """
        raise NotImplementedError

    @property
    def _longest_path(self) -> int:
        return min(filter(None, (self.horizon, self.max_path_length)))

    def model_sampler(self, *name: int | str) -> VectorizedSampler:
        """A new sampler of imagined paths in this process. Those of one `name` draw alike."""
        horizon, starts = self._longest_path, None
        if self.start_from_data:
            keys = "observations", "timesteps"
            starts = [PathBatch.from_paths(self.real_paths).steps[key] for key in keys]
        functions = self._rules.reward_fn, self._rules.done_fn or never_done
        env = self.dynamics.as_env(self.env, *functions, starts=starts, horizon=horizon)
        n_models = self.dynamics.n_models
        return VectorizedSampler(
            env,
            self.policy,
            self.imagined_batch_size,
            self.max_path_length,
            n_envs=n_models * math.ceil(self.imagined_batch_size / horizon / n_models),
            n_parallel=1,
            backend="process",
            seed=derive_seed(self.seed, "imagination", *name),
        )

    def process_imagined(
        self, itr: int, by_task: Sequence[list[Path]], weights: Sequence[Weights] | None = None
    ) -> list[SamplesData]:
        """The `samples_data` of each task's imagined paths, which were drawn under its `weights`.

        The baseline is then fitted to all of them, and their columns are recorded.
        """
        estimator, batches = self._advantage_estimator(), []
        tasks = list(map(PathBatch.from_paths, by_task))
        for paths, task_weights in zip(tasks, weights or repeat(None), strict=False):
            rewards = self._shaped_rewards(itr, paths, paths.steps["rewards"])
            batches.append(estimator.process(paths, rewards, self.baseline, self.device))
            dist = add_old_log_prob(batches[-1], self.policy, task_weights)
            for name, value in batch_columns(batches[-1], dist).items():
                logger.record_mean(name, value)
        paths = PathBatch.join(tasks)
        self.baseline.fit(paths)
        self._record_imagined(paths)
        return batches

    def _record_imagined(self, paths: PathBatch) -> None:
        steps, n_steps = paths.steps, paths.n_steps
        self.total_imagined_steps += n_steps
        rows = np.linspace(0, n_steps - 1, _N_ROWS_FOR_DISAGREEMENT).astype(int)
        obs, actions = (on_host(take(steps[key], rows)) for key in ("observations", "actions"))
        logger.record_tabular("ImaginedReturn", steps["rewards"].sum() / len(paths))
        logger.record_tabular("ImaginedPathLength", n_steps / len(paths))
        logger.record_mean("ImaginedBlowUps", blown_up(paths).mean())
        logger.record_mean("ModelDisagreement", self.dynamics.disagreement(obs, actions).mean())

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        return super().get_itr_snapshot(itr, samples_data) | {"dynamics": self.dynamics}
