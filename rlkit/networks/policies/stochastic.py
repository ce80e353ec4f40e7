"""The base class of policies that learn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from rlkit.actors.random import trial_observations
from rlkit.arrays import copied, map_leaves
from rlkit.checks import InputError, check_bool
from rlkit.data.paths import PathBatch
from rlkit.envs.recipe import as_spec
from rlkit.envs.spec import EnvSpec
from rlkit.envs.wrappers.masks import mask_columns
from rlkit.networks.distributions import PointMass, conform, parameters_of, with_mask
from rlkit.networks.layers import prepare_layers, refuse_batch_statistics
from rlkit.networks.modules import (
    Params,
    call_with_weights,
    evaluation_mode,
    flat_weights,
    like_weights,
    set_weights,
    trainable_weights,
)
from rlkit.networks.policies.acting import ActingNetwork, Choose, actor_of
from rlkit.networks.selection import Selection, entries_within, keys_for, needed_to_act, select
from rlkit.networks.statistics import ObservationStats
from rlkit.run.seeds import isolated_globals
from rlkit.types import Actor, ActorRows, Array, EnvLike, Policy

_BLOCK_NUMBERS = 2**22  # of observations that are scored at once


class StochasticPolicy(ActingNetwork):
    """A network from observations to a distribution of actions. A subclass writes `forward`.

    With `normalize_obs`, `obs_stats` holds the `count`, `mean` and `var` of the observations, and
    has `update(observations)` and a `frozen` switch; without it, `obs_stats` is None.

    `observation_keys` picks the entries of a Dict observation that `forward` gets, in the space's
    order. An action mask applies whether or not it is listed.
    """

    observation_selection: Selection | None = None  # None if it sees the whole observation
    # How MAML estimated advantages for this policy. It adapts well only to gradients of that kind.
    adaptation_settings: dict[str, Any] | None = None

    def __init__(
        self,
        env_spec: EnvLike,
        normalize_obs: bool = False,
        *,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.env_spec = as_spec(env_spec)
        self._parts = self.action_space.parts()
        self._mask = mask_columns(self.env_spec)
        keys = keys_for("policy", self.env_spec, observation_keys)
        self.observation_selection = selection = select(self.env_spec, keys)
        self.obs_stats: ObservationStats | None = None
        if check_bool("normalize_obs", normalize_obs):
            seen = seen_spec(self)
            self.obs_stats = ObservationStats(seen.observation_space, mask_columns(seen), selection)

    def forward(self, obs: Tensor) -> Distribution:
        """The distribution of flat actions, for flat and normalised observations (N, obs_dim).

        A `Categorical` is taken as a distribution of one-hot rows, and one of batch shape
        (N, action_dim), such as a `Normal`, as independent columns. Mark it `traceable`, and it
        learns and acts as the built-in policies do.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(obs)")

    def distribution(
        self, samples_data: Mapping[str, Any], params: Params | None = None
    ) -> Distribution:
        """The distribution at each step of `samples_data` or of a path, with batch shape (N,).

        `params` replaces the weights for this call: a flat vector, or a dict of tensors by name.
        """
        obs = self._inputs(samples_data["observations"], params)
        dist = conform(self._run_forward(obs, samples_data, params), self._parts, obs.shape[0])
        if self._mask is None:
            return dist
        return with_mask(dist, self._allowed_actions(samples_data["observations"], obs.device))

    @torch.no_grad()
    def log_prob_of_steps(self, paths: PathBatch, params: Params | None = None) -> Tensor:
        """The log-probability of each action in the batch, (N,), or -inf where it has none."""
        keys, all_steps = ("observations", "actions", "timesteps", "agent_infos"), paths.steps
        steps = {key: all_steps[key] for key in keys} | {"path_index": paths.path_index}
        weights, parts = next(self.parameters(), torch.empty(0)), []
        size = max(1, _BLOCK_NUMBERS // self.observation_space.flat_dim)
        with evaluation_mode(self):
            for rows in (slice(start, start + size) for start in range(0, paths.n_steps, size)):
                block = map_leaves(lambda column, rows=rows: copied(column[rows]), steps)
                dist, actions = self.distribution(block, params), torch.as_tensor(block["actions"])
                try:
                    parts.append(dist.log_prob(actions.to(weights)))
                except (ValueError, NotImplementedError):  # it can be sampled without a density
                    parts.append(torch.full((len(actions),), -torch.inf).to(weights))
        return torch.cat(parts)

    def get_param_values(self) -> np.ndarray:
        """A copy of the trainable weights, as one vector."""
        return flat_weights(self)

    def set_param_values(self, values: Params) -> None:
        """Take weights from a vector like that of `get_param_values`, or from a dict by name."""
        set_weights(self, values)

    def _inputs(self, observations: Array, params: Params | None = None) -> Tensor:
        """The columns that `forward` gets, normalised, and with the weights' dtype and device."""
        obs = torch.as_tensor(observations)
        if self.observation_selection:
            obs = self.observation_selection(obs)
        obs = like_weights(self, obs)
        if self.obs_stats is None:
            return obs
        named = params.items() if isinstance(params, Mapping) else ()
        stats = {n.partition(".")[2]: value for n, value in named if n.startswith("obs_stats.")}
        return call_with_weights(self.obs_stats, stats or None, obs)

    def _allowed_actions(self, observations: Array, device: torch.device) -> Tensor:
        """The action mask, (N, action_dim), from whole flat observations."""
        return (torch.as_tensor(observations)[:, self._mask] != 0).to(device)

    def _run_forward(
        self, obs: Tensor, samples_data: Mapping[str, Any], params: Params | None
    ) -> Any:
        return call_with_weights(self, params, obs)

    def _flat_observations(self, observations: Any) -> np.ndarray:
        """Flatten observations, which may lack the entries that the policy does not see."""
        if (needed := needed_to_act(self.env_spec, self.observation_selection)) is None:
            return super()._flat_observations(observations)
        space, seen = self.observation_space, needed.spec.observation_space
        obs = np.zeros((len(observations), space.flat_dim), space.flat_dtype)
        obs[:, needed.indices] = seen.flatten_n([entries_within(seen, x) for x in observations])
        return obs

    def trial_outputs(self, rows: list[int]) -> Tensor:
        """An action and its log-probability for each made-up observation, to check the layers."""
        obs = trial_observations(self.observation_space, rows)
        if self._mask is not None:
            obs[:, self._mask] = 1
        dist = self.distribution({"observations": obs, "timesteps": np.zeros(len(obs), int)})
        with isolated_globals(0):
            actions = dist.sample()
        if isinstance(dist, PointMass):
            return actions
        # A Gaussian sample's log-probability alone would not show a change of the mean.
        return torch.column_stack([actions, dist.log_prob(actions)])

    def prepare_layers(self) -> None:
        """Give lazy layers their weights, and refuse layers that mix the rows of a batch.

        rlkit calls this before it copies the policy or gives its weights to an optimizer.
        """
        prepare_layers(self)
        refuse_batch_statistics(self)

    def acting_step(
        self, choose: Choose, obs: Tensor, *state: Tensor, params: Params | None = None
    ) -> dict[str, Tensor]:
        """One step in each of several envs: `actions`, and the distribution's parameters.

        Actors and exported policies are made from this. A recurrent policy also takes its state,
        (N, state_dim), and gives the next as `state`.
        """
        dist = self.distribution({"observations": obs}, params)
        return {"actions": choose(dist).float()} | parameters_of(dist)

    def make_actor(
        self, deterministic: bool = False, params: Any = None, rows: ActorRows = "apart"
    ) -> Actor:
        return actor_of(self, deterministic, params, rows)


def seen_spec(policy: StochasticPolicy) -> EnvSpec:
    """The env's spec, as if the observation had only the entries that the policy sees."""
    return policy.observation_selection.spec if policy.observation_selection else policy.env_spec


def require_stochastic(policy: Policy, algorithm: type) -> None:
    name = algorithm.__name__
    if not isinstance(policy, StochasticPolicy):
        raise InputError(f"{name} needs a StochasticPolicy, not a {type(policy).__name__}")
    if not trainable_weights(policy):
        raise InputError(f"{name} needs a policy with trainable weights")


def require_reparameterized(policy: StochasticPolicy, algorithm: type) -> None:
    """Refuse a policy whose draws let no gradient pass."""
    obs = trial_observations(policy.observation_space, [0, 1, 2])
    with torch.no_grad(), evaluation_mode(policy):
        dist = policy.distribution({"observations": obs})
    if not dist.has_rsample:
        raise InputError(
            f"{algorithm.__name__} needs a policy whose distribution has rsample(), such as "
            f"TanhGaussianMLPPolicy, but {type(policy).__name__} gives a {type(dist).__name__}"
        )
