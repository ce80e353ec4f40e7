"""From a batch of paths to the `samples_data` of a policy gradient, and to new statistics."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit import logger
from rlkit.actors.base import STATE
from rlkit.arrays import all_finite, as_array, on_host
from rlkit.baselines.base import advantages_and_returns
from rlkit.checks import InputError
from rlkit.data.advantages import discounted_sums, one_per_step, standardized
from rlkit.data.edits import ESTIMATES, checksums_of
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
from rlkit.types import Array, Baseline, Policy, SamplesData

_POLICY_INPUTS = ("observations", "actions", "timesteps", "agent_infos")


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
        self, paths: PathBatch, rewards: Array, baseline: Baseline, device: torch.device
    ) -> SamplesData:
        """Make `samples_data` anew for watched paths. Only outdated estimates are replaced."""
        assert paths.watch is not None
        now = checksums_of(paths)
        outdated = {key: paths.watch.outdated(now, key) for key in ESTIMATES}
        if any(map(any, outdated.values())):
            for key, new in zip(ESTIMATES, self._estimate(paths, rewards, baseline), strict=True):
                parts = np.split(on_host(new), paths.stops[:-1])
                for path, part in compress(zip(paths, parts, strict=True), outdated[key]):
                    path[key] = part
        advantages = paths.steps.get("advantages", ())
        advantages = one_per_step(advantages, paths.n_steps, "the paths' advantages")
        return self._samples_data(paths, advantages, rewards, device)

    def process_task(
        self, paths: PathBatch, rewards: Array, baseline: Baseline, device: torch.device
    ) -> SamplesData:
        """Process the paths of a task that the baseline has never seen, with a fitted copy."""
        rewards = one_per_step(rewards, paths.n_steps, "the rewards")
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
        estimates = {"advantages": self._normalized(advantages), "returns": returns}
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
        samples_data["advantages"] = to_tensor(self._normalized(advantages), device)
        samples_data["rewards"] = to_tensor(rewards, device).float().reshape(-1)
        samples_data["paths"] = paths
        return samples_data

    def _estimate(
        self, paths: PathBatch, rewards: Array, baseline: Baseline
    ) -> tuple[Array, Array]:
        return advantages_and_returns(
            paths, rewards, baseline, self.discount, self.gae_lambda, self.bootstrap_truncated
        )

    def _normalized(self, advantages: Array) -> Array:
        advantages = standardized(advantages) if self.center_adv else advantages
        return advantages - advantages.min() + 1e-8 if self.positive_adv else advantages


@torch.no_grad()
def add_old_log_prob(
    samples_data: SamplesData, policy: Policy, params: Weights | None = None
) -> Distribution | None:
    """Add each action's log-probability under the policy that drew it, where the steps have none.

    Returns the distribution of `policy` at the steps, with `params` as its weights, if it has one.
    """
    if not isinstance(policy, StochasticPolicy):
        return None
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
    paths.start_watch(watch)
    if watch:
        watch.note_tensors({"old_log_prob": log_prob})
    return dist


def follow_edits(
    samples_data: SamplesData, process: Callable[[PathBatch, int, list[Any]], SamplesData]
) -> set[str]:
    """Bring `samples_data` up to date with its watched paths. Returns the keys that have changed.

    `process` makes new tensors from the paths, their iteration and each one's shaped rewards, which
    are None if it has changed. An entry that a hook has edited in `samples_data` itself stays.
    """
    paths = samples_data.get("paths")
    watch = paths.watch if isinstance(paths, PathBatch) and "path_index" in samples_data else None
    if paths is None or watch is None or watch.checksums is None:
        return set()
    if not paths:
        raise InputError("a hook has dropped all the paths, so there is nothing to learn from")
    if not (edited := watch.edited_keys(checksums_of(paths), paths.steps)):
        return set()
    before, own = copy.copy(watch), watch.edited_tensors(samples_data)
    have_moved = bool(edited & {"timesteps", "path_id"}) or paths.n_steps != watch.n_steps
    changed = edited & watch.keys  # as against those that were added
    if "path_index" in own and (  # a hook has picked the rows itself
        not changed or (have_moved and len(samples_data["path_index"]) == paths.n_steps)
    ):
        return set()
    if "path_index" in own or (own and have_moved):
        raise InputError(
            f"hooks have edited both the paths and {min(own)!r} in samples_data, whose rows no "
            "longer match; drop, add or reorder paths before the base class's process_samples"
        )
    keeps_rewards = changed <= {*ESTIMATES, "old_log_prob"} and "rewards" in samples_data
    rewards: list[Any] = [None] * len(paths)
    if "rewards" in samples_data:
        lengths = np.bincount(on_host(samples_data["path_index"]))
        parts = np.split(on_host(samples_data["rewards"]), lengths.cumsum()[:-1])
        rewards = watch.of_intact_paths(checksums_of(paths), parts)
    new = process(paths, watch.itr, rewards)
    edited |= before.edited_keys(checksums_of(paths), paths.steps)  # with the new estimates
    if not keeps_rewards:
        edited.add("rewards")
    if have_moved or edited & {"observations", "last_observation"}:
        edited.add(NEXT_OBSERVATIONS)
    if have_moved:
        edited |= new.keys()
        watch.n_steps = paths.n_steps
    new = {key: new[key] for key in sorted(edited - own) if key in new}
    samples_data.update(new)
    watch.note_tensors(new)
    paths.start_watch(watch)
    return edited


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
        steps, device = paths.steps, next(iter(old_tensors.values())).device
        inputs = {key: steps[key] for key in _POLICY_INPUTS if key in steps}
        inputs = steps_as_tensors(inputs | {"path_index": paths.path_index}, device)
        with torch.no_grad(), evaluation_mode(old), evaluation_mode(new):
            before, after = old.distribution(inputs, old_tensors), new.distribution(inputs)
            logger.record_tabular(
                "TotalMeanKL", kl_between(before, after, inputs["actions"]).mean()
            )
