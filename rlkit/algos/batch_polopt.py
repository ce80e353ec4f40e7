"""The base class of on-policy algorithms."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rlkit import logger
from rlkit._checks import InputError, check_bool, check_float
from rlkit.algos.columns import merge_rows, record_episodes
from rlkit.algos.loop import DEFAULT_N_ITR, TrainingLoop
from rlkit.algos.samples import SamplesData, build_samples_data, describe_batch
from rlkit.baselines.advantages import compute_advantages
from rlkit.baselines.shared import SharedBaseline
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.logger._state import state as logger_state
from rlkit.samplers.paths import Path


class BatchPolopt(TrainingLoop):
    """Samples a batch, estimates advantages, and calls `optimize_policy`, which a subclass writes.

    n_itr: iterations to run. The default does not apply when n_timesteps is given.
    n_timesteps: stop after the iteration in which this many env steps are reached.
    batch_size: env steps in an iteration.
    max_path_length: a time limit for episodes, besides the env's own.
    discount: the discount factor.
    gae_lambda: 1 gives discounted sums, 0 one-step differences.
    center_adv: give each batch's advantages mean 0 and deviation 1.
    positive_adv: then shift them so that all are positive.
    whole_paths: finish episodes at the end of a batch, instead of going on in the next.
    bootstrap_truncated: value what lies past a time limit by the baseline, instead of at 0.
    store_paths: put the batch's paths into each snapshot.
    n_envs: copies of the env that are stepped together.
    sampler_cls: a class to use instead of VectorizedSampler.
    sampler_args: further arguments of the sampler, such as timeout.
    eval_env: evaluate on this env instead of the training env.
    eval_interval: evaluate after every so many iterations.
    eval_episodes: episodes of an evaluation, without noise and again with it.
    target_return: stop once the evaluation without noise reaches this mean return.
    log_infos: keys of the env's infos whose sums over each episode are logged.
    reward_metric: mean, sum, min, max or a function, over a team's returns or a vector reward.
    seed: seeds sampling and updates, instead of the run's seed.
    device: where the policy and the baseline learn: cpu, cuda or cuda:N.
    """

    updates_per_itr = 1
    _trains_baseline = False

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
        *,
        n_itr: int = DEFAULT_N_ITR,
        n_timesteps: int | None = None,
        batch_size: int = 5000,
        max_path_length: int | None = None,
        discount: float = 0.99,
        gae_lambda: float = 1.0,
        center_adv: bool = True,
        positive_adv: bool = False,
        whole_paths: bool = True,
        bootstrap_truncated: bool = True,
        store_paths: bool = False,
        n_envs: int | None = None,
        sampler_cls: type | None = None,
        sampler_args: dict[str, Any] | None = None,
        eval_env: Any = None,
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        target_return: float | None = None,
        log_infos: Sequence[str] = (),
        reward_metric: Any = None,
        seed: int | None = None,
        device: str = "cpu",
    ) -> None:
        if type(self).optimize_policy is BatchPolopt.optimize_policy:
            raise TypeError(f"{type(self).__name__} must define optimize_policy(itr, samples_data)")
        self.gae_lambda = check_float("gae_lambda", gae_lambda, 0, 1)
        self.center_adv = check_bool("center_adv", center_adv)
        self.positive_adv = check_bool("positive_adv", positive_adv)
        self.bootstrap_truncated = check_bool("bootstrap_truncated", bootstrap_truncated)
        self.store_paths = check_bool("store_paths", store_paths)
        super().__init__(
            env,
            policy,
            n_itr=n_itr,
            n_timesteps=n_timesteps,
            discount=discount,
            sampler_cls=sampler_cls,
            sampler_args=sampler_args,
            sampling={
                "batch_size": batch_size,
                "max_path_length": max_path_length,
                "n_envs": n_envs,
                "whole_paths": whole_paths,
            },
            eval_env=eval_env,
            eval_interval=eval_interval,
            eval_episodes=eval_episodes,
            target_return=target_return,
            log_infos=log_infos,
            reward_metric=reward_metric,
            seed=seed,
            device=device,
        )
        if isinstance(baseline, type) or not all(hasattr(baseline, m) for m in ("fit", "predict")):
            raise InputError(
                f"a baseline is an object with fit(paths) and predict(path), not {baseline!r}; "
                "for none, pass ZeroBaseline(env.spec)"
            )
        if isinstance(spec := getattr(baseline, "env_spec", None), EnvSpec):
            check_fit("baseline", spec, self.env.spec, actions=False)
        if isinstance(baseline, SharedBaseline) and not self._trains_baseline:
            raise InputError(
                f"{type(self).__name__} cannot train a SharedBaseline; PPO, A2C, A3C and ACKTR can"
            )
        if isinstance(baseline, SharedBaseline) and baseline.policy is not policy:
            raise InputError("the SharedBaseline was made for another policy")
        self.baseline = self._on_device(baseline)

    def obtain_samples(self, itr: int) -> list[Path]:
        self.sampler.batch_size = self.batch_size  # a callback may have changed it
        return self.sampler.obtain_samples(itr)

    def shape_rewards(self, itr: int, path: Path) -> Any:
        """The rewards to learn from, one for each step. What is logged stays the env's own."""
        return path["rewards"]

    def process_samples(self, itr: int, paths: list[Path]) -> SamplesData:
        """Add `advantages` and `returns` to the paths, fit the baseline, and join the steps."""
        episodes = self._episodes.add(paths, self.discount, self.env)
        record_episodes(episodes, self.log_infos)
        rewards = [self._shaped(itr, path) for path in paths]
        estimates = compute_advantages(
            paths, self.baseline, self.discount, self.gae_lambda, rewards, self.bootstrap_truncated
        )
        for path, advantages, returns in zip(paths, *estimates, strict=True):
            path.update(advantages=advantages, returns=returns)
        samples_data = build_samples_data(
            paths, rewards, self.center_adv, self.positive_adv, self.device
        )
        for name, value in describe_batch(self.policy, samples_data).items():
            logger.record_tabular(name, value)
        self._fit_baseline(paths)
        return samples_data | {"episodes": episodes}

    def log_diagnostics(self, paths: list[Path]) -> None:
        """Record columns of your own."""

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        """Update the policy from the batch."""
        raise NotImplementedError

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        paths = {"paths": samples_data["paths"]} if self.store_paths else {}
        return super().get_itr_snapshot(itr, samples_data) | {"baseline": self.baseline} | paths

    def _fit_baseline(self, paths: list[Path]) -> None:
        self.baseline.fit(paths)

    def _iterate(self, itr: int) -> SamplesData:
        if self.updates_per_itr == 1:
            return self._update(itr)
        rows, episodes = [], []
        for _ in range(self.updates_per_itr):
            row, samples_data = self._update_apart(itr)
            rows.append(row)
            episodes += samples_data["episodes"]
        merge_rows(rows, episodes, self.log_infos)
        return samples_data

    def _update_apart(self, itr: int) -> tuple[dict[str, Any], SamplesData]:
        """An update, and the columns that it would have recorded."""
        outer, logger_state().row = logger_state().row, {}
        samples_data = self._update(itr)
        row, logger_state().row = logger_state().row, outer
        return row, samples_data

    def _update(self, itr: int) -> SamplesData:
        paths = self.obtain_samples(itr)
        self._count_steps(paths)
        start = perf_counter()
        samples_data = self.process_samples(itr, paths)
        self.log_diagnostics(paths)
        self.optimize_policy(itr, samples_data)
        self._update_obs_stats(paths)
        logger.record_tabular("OptimizeTime", perf_counter() - start)
        return samples_data

    def _shaped(self, itr: int, path: Path) -> np.ndarray:
        paid = path["rewards"]
        path["rewards"] = paid.copy()  # the hook may write into it
        shaped = self.shape_rewards(itr, path)
        path["rewards"] = paid
        if shaped is None:
            raise InputError("shape_rewards must return the rewards to learn from")
        return np.asarray(shaped.detach().cpu() if torch.is_tensor(shaped) else shaped, float)

    def _update_obs_stats(self, paths: list[Path]) -> None:
        """Called after the update, so that the update sees the very policy that drew the batch."""
        if (stats := getattr(self.policy, "obs_stats", None)) is not None:
            stats.update(np.concatenate([path["observations"] for path in paths]))
