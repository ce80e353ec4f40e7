"""The base class of on-policy algorithms."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from rlkit import logger
from rlkit.baselines.advantages import compute_advantages
from rlkit.baselines.shared import SharedBaseline
from rlkit.checks import InputError, check_bool, check_float
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.policies.per_agent import AgentPolicies
from rlkit.policies.q_policy import QPolicy
from rlkit.training.columns import merge_rows, record_episodes, recorded_apart
from rlkit.training.loop import DEFAULT_N_ITR, TrainingLoop
from rlkit.training.samples_data import build_samples_data, describe_batch
from rlkit.types import Path, SamplesData


class BatchPolopt(TrainingLoop):
    """Samples a batch, estimates advantages, and calls `optimize_policy`, which a subclass writes.

    gae_lambda: 1 gives discounted sums, 0 one-step differences.
    center_adv: give each batch's advantages mean 0 and deviation 1.
    positive_adv: then shift them so that all are positive.
    bootstrap_truncated: value what lies past a time limit by the baseline, instead of at 0.
    store_paths: put the batch's paths into each snapshot.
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
            batch_size=batch_size,
            max_path_length=max_path_length,
            discount=discount,
            whole_paths=whole_paths,
            n_envs=n_envs,
            sampler_cls=sampler_cls,
            sampler_args=sampler_args,
            eval_env=eval_env,
            eval_interval=eval_interval,
            eval_episodes=eval_episodes,
            target_return=target_return,
            log_infos=log_infos,
            reward_metric=reward_metric,
            seed=seed,
            device=device,
        )
        if isinstance(policy, QPolicy | AgentPolicies):
            raise InputError(
                f"{type(self).__name__} cannot train a {type(policy).__name__}; DQN can"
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
        self._refuse_stale_optimizers()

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
        rows: list[dict[str, Any]] = []
        with recorded_apart(rows):
            return rows[0], self._update(itr)

    def _update(self, itr: int) -> SamplesData:
        paths = self.obtain_samples(itr)
        self._count_steps(paths)
        start = perf_counter()
        samples_data = self.process_samples(itr, paths)
        self.log_diagnostics(paths)
        self.optimize_policy(itr, samples_data)
        self._update_obs_stats(paths)  # only now, so that the update saw the policy that acted
        logger.record_tabular("OptimizeTime", perf_counter() - start)
        return samples_data
