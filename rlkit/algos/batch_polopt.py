"""The base class of on-policy algorithms. `_run_iteration` shows what an iteration does."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from rlkit import logger
from rlkit.algos.gradient_descent import GradientDescent
from rlkit.algos.networks import check_own_networks, prepare_baseline, request_states
from rlkit.baselines.critic import is_critic, update_statistics
from rlkit.checks import InputError, check_bool, check_float, check_int
from rlkit.networks.modules import evaluation_mode
from rlkit.networks.policies.per_agent import policies_in
from rlkit.networks.policies.q_policy import QPolicy
from rlkit.training.advantages import AdvantageEstimator
from rlkit.training.columns import batch_columns, record_episodes
from rlkit.training.devices import on_device
from rlkit.training.length import DEFAULT_N_ITR
from rlkit.training.loop import TrainingLoop
from rlkit.training.obs_stats import updating_obs_stats
from rlkit.training.row import MergedRow, timed
from rlkit.training.samples_data import add_old_log_prob
from rlkit.types import Baseline, Path, Policy, SamplesData


class BatchPolopt(TrainingLoop):
    """Samples a batch, estimates advantages, and calls `optimize_policy`, which a subclass writes.

    gae_lambda: 1 gives discounted sums, 0 one-step differences.
    center_adv: give each batch's advantages mean 0 and standard deviation 1.
    positive_adv: then shift them so that all are positive.
    bootstrap_truncated: value what lies past a time limit by the baseline, instead of at 0.
    baseline_prefits: before the advantages are final, fit the baseline and estimate them anew this
        many times. It then keeps up better with a policy that changes quickly.
    store_paths: put the batch's paths into each snapshot.
    """

    updates_per_itr = 1
    baseline_prefits = 0
    _trains_critic = False

    def __init__(
        self,
        env: Any,
        policy: Policy,
        baseline: Baseline,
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
        baseline_prefits: int = 0,
        store_paths: bool = False,
        n_envs: int | None = None,
        sampler_cls: type | None = None,
        sampler_args: dict[str, Any] | None = None,
        eval_env: Any = None,
        eval_env_args: dict[str, Any] | None = None,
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
        self.baseline_prefits = check_int("baseline_prefits", baseline_prefits, at_least=0)
        self.store_paths = check_bool("store_paths", store_paths)
        super().__init__(
            env,
            policy,
            n_itr=n_itr,
            n_timesteps=n_timesteps,
            batch_size=batch_size,
            max_path_length=max_path_length,
            discount=discount,
            whole_paths=whole_paths,
            n_envs=n_envs,
            sampler_cls=sampler_cls,
            sampler_args=sampler_args,
            eval_env=eval_env,
            eval_env_args=eval_env_args,
            eval_interval=eval_interval,
            eval_episodes=eval_episodes,
            target_return=target_return,
            log_infos=log_infos,
            reward_metric=reward_metric,
            seed=seed,
            device=device,
        )
        self.baseline = on_device(baseline, self.device)
        prepare_baseline(baseline, policy, self.env.spec, type(self), self._trains_critic)
        if self.baseline_prefits and self._trains_critic and is_critic(baseline):
            raise InputError(
                f"{type(self).__name__} trains this baseline in the policy's steps and never fits "
                "it, so baseline_prefits does not apply; PPO has recompute_advantages for that"
            )
        check_own_networks(policy, baseline)
        request_states(baseline, self.sampler)
        self._change_watch.refuse_stale_optimizers(self)

    def _run_iteration(self, itr: int) -> SamplesData:
        """Paths are sampled, processed, and learned from. The loop then logs the row."""
        with MergedRow(self.log_infos, is_needed=self.updates_per_itr > 1) as row:
            for _ in row.repeat(self.updates_per_itr):
                paths = self.obtain_samples(itr)
                self._count_steps(paths)
                with timed("OptimizeTime"), updating_obs_stats(self, paths):
                    with evaluation_mode(self.policy):
                        samples_data = self.process_samples(itr, paths)
                        self.log_diagnostics(paths)
                    with evaluation_mode(*self._policies_that_learn_as_they_act()):
                        self.optimize_policy(itr, samples_data)
                row.episodes += samples_data.get("episodes", ())
        return samples_data

    def process_samples(self, itr: int, paths: list[Path]) -> SamplesData:
        """Add `advantages` and `returns` to the paths, fit the baseline, and join the steps."""
        episodes = self._episodes.add(paths, self.discount, self.env)
        record_episodes(episodes, self.log_infos)
        rewards = [self._rewards_to_learn(itr, path, path["rewards"]) for path in paths]
        estimator = self._advantage_estimator()
        samples_data = estimator.process(paths, rewards, self.baseline, self.device)
        dist = add_old_log_prob(samples_data, self.policy)
        for name, value in batch_columns(samples_data, dist).items():
            logger.record_tabular(name, value)
        if self._trains_critic and is_critic(self.baseline):
            update_statistics(self.baseline, paths)  # its weights learn in `optimize_policy`
        else:
            self.baseline.fit(paths)
        return samples_data | {"episodes": episodes}

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        """Update the policy from the batch."""
        raise NotImplementedError

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        paths = {"paths": samples_data["paths"]} if self.store_paths else {}
        return super().get_itr_snapshot(itr, samples_data) | {"baseline": self.baseline} | paths

    def _policies_that_learn_as_they_act(self) -> list[Policy]:
        """Those that stay in evaluation mode in the update. With dropout or batch statistics, a
        probability ratio would differ from 1 before any step. A Q policy's loss has no ratio."""
        return [each for each in policies_in(self.policy) if not isinstance(each, QPolicy)]

    def _before_iteration(self) -> None:
        super()._before_iteration()
        for part in self._scheduled_parts():
            part.before_iteration(self)

    def _after_iteration(self) -> None:
        for part in self._scheduled_parts():
            part.after_iteration(self)
        super()._after_iteration()

    def _scheduled_parts(self) -> list[Any]:
        return [part for part in vars(self).values() if isinstance(part, GradientDescent)]

    def _advantage_estimator(self) -> AdvantageEstimator:
        names = (field.name for field in fields(AdvantageEstimator))
        return AdvantageEstimator(**{name: getattr(self, name) for name in names})
