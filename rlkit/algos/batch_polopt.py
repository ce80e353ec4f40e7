"""The base class of on-policy algorithms. `run_iteration` shows what an iteration does."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ClassVar

from rlkit import logger
from rlkit.actors.base import state_dim_of
from rlkit.algos.networks import check_own_networks, prepare_baseline, request_states
from rlkit.arrays import as_array
from rlkit.baselines.base import join_rewards
from rlkit.baselines.critic import is_critic
from rlkit.checks import InputError, check_bool, check_float, check_int
from rlkit.data.edits import Edits, end_watch, follow_edits, start_watch
from rlkit.data.minibatches import count_rows
from rlkit.data.paths import PathBatch
from rlkit.networks.modules import Weights, evaluation_mode
from rlkit.networks.policies.per_agent import AgentPolicies, policies_in
from rlkit.networks.policies.q_policy import QPolicy
from rlkit.training.columns import MergedRow, batch_columns, record_episodes, timed
from rlkit.training.devices import on_device
from rlkit.training.loop import TrainingLoop
from rlkit.training.processing import (
    AdvantageEstimator,
    add_old_log_prob,
    fill_recurrent_states,
    updating_obs_stats,
)
from rlkit.training.settings import setting
from rlkit.types import Array, Baseline, Path, Policy, SamplesData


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
    trains_agent_policies: ClassVar[bool] = False  # whether a built-in loss takes `AgentPolicies`
    _trains_critic: ClassVar[bool] = False  # whether a `Critic` learns in `optimize_policy`
    # With dropout or batch statistics, a probability ratio would differ from 1 before any step.
    _has_probability_ratio: ClassVar[bool] = True

    def __init__(
        self,
        env: Any,
        policy: Policy,
        baseline: Baseline,
        *,
        gae_lambda: float = 1.0,
        center_adv: bool = True,
        positive_adv: bool = False,
        bootstrap_truncated: bool = True,
        baseline_prefits: int = 0,
        store_paths: bool = False,
        **kwargs: Any,
    ) -> None:
        if type(self).optimize_policy is BatchPolopt.optimize_policy:
            raise TypeError(f"{type(self).__name__} must define optimize_policy(itr, samples_data)")
        self.gae_lambda = check_float("gae_lambda", gae_lambda, 0, 1)
        self.center_adv = check_bool("center_adv", center_adv)
        self.positive_adv = check_bool("positive_adv", positive_adv)
        self.bootstrap_truncated = check_bool("bootstrap_truncated", bootstrap_truncated)
        self.baseline_prefits = check_int("baseline_prefits", baseline_prefits, at_least=0)
        self.store_paths = check_bool("store_paths", store_paths)
        super().__init__(env, policy, **kwargs)
        self.baseline = on_device(baseline, self.device)
        prepare_baseline(baseline, policy, self.env.spec, type(self), self._trains_critic)
        if self.baseline_prefits and self._trains_critic and is_critic(baseline):
            raise InputError(
                f"{type(self).__name__} trains this baseline in the policy's steps and never fits "
                "it, so baseline_prefits does not apply; PPO has recompute_advantages for that"
            )
        check_own_networks(policy, baseline)
        request_states(baseline, self.sampler)
        self._keys_read: set[str] = set()  # of those that `samples_data` makes on demand

    def run_iteration(self, itr: int) -> SamplesData:
        """Sample paths, process them, and learn from them. Returns the last `samples_data`."""
        with MergedRow(self.log_infos, is_needed=self.updates_per_itr > 1) as row:
            for _ in row.repeat(self.updates_per_itr):
                paths = PathBatch.from_paths(self.obtain_samples(itr))
                self._count_steps(paths)
                with (
                    timed("OptimizeTime"),
                    updating_obs_stats(lambda: self.policy, paths, self.env.agents),
                ):
                    with evaluation_mode(self.policy):
                        samples_data = self.process_samples(itr, paths)
                        self.log_diagnostics(paths)
                    self.optimize_policy(itr, samples_data)
                row.episodes.append(samples_data.get("episodes", ()))
        return samples_data

    def process_samples(self, itr: int, paths: list[Path]) -> SamplesData:
        """Log the episodes, estimate the advantages, and make the tensors to learn from.

        The paths gain `advantages`, `returns` and `old_log_prob`. The baseline is fitted, unless it
        is a critic that learns in `optimize_policy`.
        """
        end_watch(paths := PathBatch.from_paths(paths))
        episodes = self._episodes.add(paths, self.discount, self.env)
        record_episodes(episodes, self.log_infos, self.env.tasks)
        fill_recurrent_states(paths, state_dim_of(self.policy))
        rewards = self._scaled(paths, self._shaped_rewards(itr, paths, paths.steps["rewards"]))
        samples_data = self._advantage_estimator().process(
            paths, rewards, self.baseline, self.device, self._keys_read
        )
        dist = add_old_log_prob(samples_data, self.policy)
        for name, value in batch_columns(samples_data, dist).items():
            logger.record_tabular(name, value)
        if self._fits_baseline():
            self.baseline.fit(paths)
        elif is_critic(self.baseline):
            self.baseline.update_running_stats(paths)  # its weights learn in `optimize_policy`
        start_watch(itr, samples_data)
        return samples_data | {"episodes": episodes}

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        """Update the policy from the batch.

        On entry to any override, `samples_data` takes up what hooks have done to its paths since
        `process_samples`.
        """
        raise NotImplementedError

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Let `optimize_policy` begin with `_follow_edits`, whoever wrote it and calls it."""
        super().__init_subclass__(**kwargs)
        method, is_own = cls.optimize_policy, "optimize_policy" in vars(cls)
        if method is BatchPolopt.optimize_policy or hasattr(method, "follows_edits"):
            return

        @wraps(method)
        def optimize_policy(self: BatchPolopt, *args: Any, **kwargs: Any) -> None:
            for argument in *args, *kwargs.values():
                if isinstance(argument, dict):
                    self._follow_edits(argument)
                    self.learners.batch_rows = count_rows(argument)
            if is_own:
                return method(self, *args, **kwargs)
            inherited: Any = super(cls, self)  # from a mixin, and a subclass may put others first
            return inherited.optimize_policy(*args, **kwargs)

        vars(optimize_policy)["follows_edits"] = True
        cls.optimize_policy = optimize_policy  # type: ignore[method-assign]

    def _follow_edits(self, samples_data: SamplesData, params: Weights | None = None) -> None:
        """Repeat those parts of `process_samples` that later edits of the paths have outdated."""

        def process(edits: Edits) -> SamplesData:
            paths, parts = edits.paths, []
            fill_recurrent_states(paths, state_dim_of(self.policy))
            with evaluation_mode(self.policy):
                for path, shaped in zip(paths, edits.shaped_rewards(), strict=True):
                    if shaped is None:
                        own, alone = as_array(path["rewards"]), PathBatch([path])
                        shaped = self._shaped_rewards(edits.watch.itr, alone, own)
                        shaped = self._scaled(alone, shaped, are_new=False)
                    parts.append(shaped)
                rewards = join_rewards(paths, parts)
                get_baseline = partial(self._baseline_for, paths, rewards)
                estimator = self._advantage_estimator()
                new = estimator.process_edited(edits, rewards, get_baseline, self.device)
            add_old_log_prob(new, self.policy, params)
            return new

        edits = follow_edits(samples_data, process)
        if (
            edits is not None
            and self._fits_baseline()
            and self.learners.any(edits.change_returns())
        ):
            self.baseline.fit(edits.paths)

    def _baseline_for(self, paths: PathBatch, rewards: Array) -> Baseline:
        return self.baseline

    def _fits_baseline(self) -> bool:
        return not (self._trains_critic and is_critic(self.baseline))

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        paths = {"paths": samples_data["paths"]} if self.store_paths else {}
        return super().get_itr_snapshot(itr, samples_data) | {"baseline": self.baseline} | paths

    @contextmanager
    def _around_iteration(self) -> Iterator[None]:
        """Keep a policy that learns from a probability ratio in evaluation mode, as it acts."""
        if isinstance(self.policy, AgentPolicies):
            self.policy.env_agents = self.env.agents
        policies = policies_in(self.policy) if self._has_probability_ratio else []
        with_ratio = [each for each in policies if not isinstance(each, QPolicy)]
        with super()._around_iteration(), evaluation_mode(*with_ratio):
            yield

    def _advantage_estimator(self) -> AdvantageEstimator:
        return AdvantageEstimator(
            self.discount,
            self.gae_lambda,
            self.bootstrap_truncated,
            self.center_adv,
            self.positive_adv,
            self.baseline_prefits,
            self._reward_scales.columns if self._reward_scales else None,
        )

    def _pass_on_baseline(self, baseline: Baseline) -> Baseline:
        self._note_replacement("baseline")
        return baseline

    baseline: Baseline = setting(_pass_on_baseline)
