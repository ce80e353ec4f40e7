"""From a batch of paths to the `samples_data` of a policy gradient, and to new statistics."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit import logger
from rlkit.actors.base import STATE, state_dim_of
from rlkit.arrays import all_finite, as_array, like, map_leaves, on_host, take
from rlkit.baselines.base import advantages_and_returns
from rlkit.data.advantages import discounted_sums, one_per_step, standardized
from rlkit.data.edits import ESTIMATES, Edits, EditWatch
from rlkit.data.paths import PathBatch
from rlkit.data.samples_data import (
    NEXT_OBSERVATIONS,
    make_samples_data,
    steps_as_tensors,
    to_tensor,
)
from rlkit.logger.state import state as logger_state
from rlkit.networks.divergence import kl_between
from rlkit.networks.modules import Weights, copy_network, evaluation_mode, frozen_tensors
from rlkit.networks.policies.per_agent import AgentPolicies, observations_for, policies_in
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.statistics import ObservationStats
from rlkit.run.context import current
from rlkit.types import Array, Baseline, Policy, SamplesData

_POLICY_INPUTS = ("observations", "actions", "timesteps", "agent_infos")
_MAX_KL_STEPS = 16_381  # a prime, so that evenly spread steps do not all lie alike in their paths


@dataclass(frozen=True)
class AdvantageEstimator:
    """Generalised advantage estimation, with the settings that `BatchPolopt` describes.

    Its methods learn from `rewards`, (N,), in place of the paths' own. A loss with a probability
    ratio also needs `add_old_log_prob` on the result.
    """

    discount: float = 0.99
    gae_lambda: float = 1.0
    bootstrap_truncated: bool = True
    center_adv: bool = True
    positive_adv: bool = False
    baseline_prefits: int = 0
    task_columns: slice | None = None  # of a one-hot task, to centre each one's advantages apart

    def process(
        self,
        paths: PathBatch,
        rewards: Array,
        baseline: Baseline,
        device: torch.device,
        keys_read: set[str] | None = None,
    ) -> SamplesData:
        """Add `advantages` and `returns` to the paths, and make their `samples_data`."""
        for n_fits in range(self.baseline_prefits + 1):
            if n_fits:
                baseline.fit(paths)
            advantages, returns = self._estimate(paths, rewards, baseline)
            paths.add_steps(advantages=advantages, returns=returns)
        return self._samples_data(paths, advantages, rewards, device, keys_read)

    def process_edited(
        self,
        edits: Edits,
        rewards: Array,
        get_baseline: Callable[[], Baseline],
        device: torch.device,
    ) -> SamplesData:
        """Make `samples_data` anew for edited paths. Only outdated estimates are replaced."""
        paths, outdated = edits.paths, {key: edits.outdated(key) for key in ESTIMATES}
        if any(map(any, outdated.values())):
            estimates = self._estimate(paths, rewards, get_baseline())
            for key, new in zip(ESTIMATES, estimates, strict=True):
                parts = np.split(on_host(new), paths.stops[:-1])
                for path, part in compress(zip(paths, parts, strict=True), outdated[key]):
                    path[key] = part
        advantages = paths.steps.get("advantages", ())
        advantages = one_per_step(advantages, paths.n_steps, "the paths' advantages")
        return self._samples_data(paths, advantages, rewards, device, {NEXT_OBSERVATIONS})

    def process_task(
        self, paths: PathBatch, rewards: Array, baseline: Baseline, device: torch.device
    ) -> SamplesData:
        """Process the paths of a task that the baseline has never seen, with a fitted copy."""
        rewards = one_per_step(rewards, paths.n_steps, "the rewards")
        with current().learners.alone():
            baseline = self.fitted_copy(baseline, paths, rewards)
            # Tasks are stacked for vmap, under which no key can be made on demand.
            return self.process(paths, rewards, baseline, device, {NEXT_OBSERVATIONS})

    def fitted_copy(self, baseline: Baseline, paths: PathBatch, rewards: Array) -> Baseline:
        """A copy of the baseline, fitted to the discounted sums of these rewards."""
        baseline = copy_network(baseline)
        baseline.fit(paths.with_steps(returns=discounted_sums(rewards, paths.stops, self.discount)))
        return baseline

    def estimate_again(self, samples_data: SamplesData, baseline: Baseline) -> SamplesData:
        """Return new `advantages` and `returns`, (N,), under the baseline as it is now."""
        paths, rewards = PathBatch.from_paths(samples_data["paths"]), samples_data["rewards"]
        advantages, returns = self._estimate(paths, rewards, baseline)
        estimates = {"advantages": self._normalized(advantages, paths), "returns": returns}
        return {key: torch.as_tensor(new).to(samples_data[key]) for key, new in estimates.items()}

    def _samples_data(
        self,
        paths: PathBatch,
        advantages: Array,
        rewards: Array,
        device: torch.device,
        keys_read: set[str] | None = None,
    ) -> SamplesData:
        samples_data = make_samples_data(paths, device, keys_read)
        samples_data["advantages"] = to_tensor(self._normalized(advantages, paths), device)
        samples_data["rewards"] = to_tensor(rewards, device).float().reshape(-1)
        samples_data["paths"] = paths
        return samples_data

    def _estimate(
        self, paths: PathBatch, rewards: Array, baseline: Baseline
    ) -> tuple[Array, Array]:
        return advantages_and_returns(
            paths, rewards, baseline, self.discount, self.gae_lambda, self.bootstrap_truncated
        )

    def _normalized(self, advantages: Array, paths: PathBatch) -> Array:
        if self.center_adv and self.task_columns:
            advantages = on_host(advantages).copy()
            for is_its in on_host(paths.steps["observations"][:, self.task_columns]).T != 0:
                if current().learners.any(is_its.any()):
                    advantages[is_its] = standardized(advantages[is_its])
        elif self.center_adv:
            advantages = standardized(advantages)
        if self.positive_adv:
            return advantages + current().learners.max(-advantages.min()) + 1e-8
        return advantages


@torch.no_grad()
def add_old_log_prob(
    samples_data: SamplesData, policy: Policy, params: Weights | None = None
) -> Distribution | None:
    """Add each action's log-probability under the policy that drew it, where the steps have none.

    Returns the distribution of `policy` at the steps, with `params` as its weights, if it has one.
    """
    if not all(isinstance(member, StochasticPolicy) for member in policies_in(policy)):
        return None
    assert isinstance(policy, StochasticPolicy | AgentPolicies)
    with evaluation_mode(policy):
        dist = policy.distribution(samples_data, params)
    paths, known = PathBatch.from_paths(samples_data["paths"]), samples_data.get("old_log_prob")
    if known is not None and not known.isnan().any():
        return dist
    # From torch, not from the actor: the two differ in the last bit, and the ratio must start at 1.
    log_prob = dist.log_prob(samples_data["actions"])
    if known is not None:
        log_prob = log_prob.where(known.isnan(), known.to(log_prob))
    samples_data["old_log_prob"] = log_prob
    # The paths keep them, in case they are learnt from again after the policy has moved.
    watch, paths.watch = paths.watch, None
    paths.add_steps(old_log_prob=log_prob.clone())
    if isinstance(watch, EditWatch):
        watch.note_paths(paths)
        watch.note_tensors({"old_log_prob": log_prob})
    return dist


def fill_recurrent_states(paths: PathBatch, state_dim: int) -> None:
    """Let a recurrent learner start from a blank state in each path that has none of its size."""
    infos = paths.steps.get("agent_infos", {}) if state_dim else None
    if infos is None or (
        STATE in infos and infos[STATE].shape[1:] == (state_dim,) and all_finite(infos[STATE])
    ):
        return
    for path in paths:
        blank = np.zeros((len(path["observations"]), state_dim), np.float32)
        state = as_array(path.get("agent_infos", {}).get(STATE, ()))
        if state.shape != blank.shape or not all_finite(state):
            path["agent_infos"] = path.get("agent_infos", {}) | {STATE: blank}


def update_obs_stats(policy: Policy, paths: PathBatch, agents: Sequence[Hashable] = ()) -> None:
    """Show the paths' observations to a policy that normalises them."""
    if isinstance(policy, AgentPolicies):
        for member in policies_in(policy):
            if (stats := _obs_stats_of(member)) is not None and paths:
                stats.update(observations_for(member, policy, paths.steps, agents))
    elif (stats := _obs_stats_of(policy)) is not None and paths:
        stats.update(paths.steps["observations"])


def _obs_stats_of(policy: Policy) -> ObservationStats | None:
    return policy.obs_stats if isinstance(policy, StochasticPolicy) else None


@contextmanager
def updating_obs_stats(
    get_policy: Callable[[], Policy], paths: PathBatch, agents: Sequence[Hashable] = ()
) -> Iterator[None]:
    """Update the statistics after the block, so that its update sees the very policy that acted.

    New statistics move the policy too. So where the block records MeanKL, this adds TotalMeanKL:
    the mean KL divergence from the policy before the block to the one that will act next. The
    block may replace the policy, so `get_policy` is called before it and after.
    """
    old, old_tensors = get_policy(), None
    if isinstance(old, StochasticPolicy) and old.obs_stats is not None:
        old_tensors = frozen_tensors(old)
    yield
    update_obs_stats(new := get_policy(), paths, agents)
    if old_tensors and "MeanKL" in logger_state().row:
        assert isinstance(old, StochasticPolicy) and isinstance(new, StochasticPolicy)
        logger.record_tabular("TotalMeanKL", _mean_kl(old, old_tensors, new, paths))


@torch.no_grad()
def _mean_kl(
    old: StochasticPolicy, old_tensors: Weights, new: StochasticPolicy, paths: PathBatch
) -> torch.Tensor:
    """The mean KL divergence at the paths' steps, or at an even spread of a large batch's."""
    steps, device, n = paths.steps, next(iter(old_tensors.values())).device, paths.n_steps
    inputs = {key: steps[key] for key in _POLICY_INPUTS if key in steps}
    inputs["path_index"] = paths.path_index
    if n > _MAX_KL_STEPS and not state_dim_of(new):
        rows = like(inputs["path_index"], np.arange(_MAX_KL_STEPS) * n // _MAX_KL_STEPS)
        inputs = map_leaves(lambda column: take(column, rows), inputs)
    inputs = steps_as_tensors(inputs, device)
    with evaluation_mode(old), evaluation_mode(new):
        before, after = old.distribution(inputs, old_tensors), new.distribution(inputs)
    return kl_between(before, after, inputs["actions"]).mean()
