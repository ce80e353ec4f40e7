"""Policies that act on the values of their actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Distribution

from rlkit.actors.exploring import EpsilonActor
from rlkit.actors.random import RandomActor, trial_observations
from rlkit.checks import InputError, check_bool, check_float
from rlkit.envs.wrappers.masks import MASKED_LOGIT
from rlkit.networks.distributions import deterministic_action
from rlkit.networks.encoders.custom import Encoder
from rlkit.networks.encoders.mlp import MLP, Nonlinearity
from rlkit.networks.encoders.networks import (
    Feedforward,
    conv_network,
    features_and_head,
    mlp_network,
    second_head,
)
from rlkit.networks.heads import dueling_head, epsilon_greedy_head
from rlkit.networks.modules import Params, call_with_weights, has_shape
from rlkit.networks.policies.acting import Choose, actor_of
from rlkit.networks.policies.built_in import BuiltInPolicy
from rlkit.networks.policies.stochastic import StochasticPolicy, seen_spec
from rlkit.networks.statistics import stats_beside_images
from rlkit.tracing.units import traceable
from rlkit.types import Actor, ActorRows, Array, EnvLike


class QPolicy(StochasticPolicy):
    """Takes the allowed action of the highest value, or with probability `epsilon` a random one.

    Subclass this and write `forward`.
    """

    _epsilon: Tensor

    def __init__(
        self,
        env_spec: EnvLike,
        normalize_obs: bool = False,
        *,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(env_spec, normalize_obs, observation_keys=observation_keys)
        if not isinstance(self.action_space, spaces.Discrete):
            other = "SAC or PPO" if isinstance(self.action_space, spaces.Box) else "PPO"
            raise InputError(
                f"action values need Discrete actions, not {self.action_space}; use {other}"
            )
        self.register_buffer("_epsilon", torch.tensor(0.05, dtype=torch.float64))

    @property
    def epsilon(self) -> float:
        return float(self._epsilon)

    @epsilon.setter
    def epsilon(self, epsilon: float) -> None:
        self._epsilon.fill_(check_float("epsilon", epsilon, 0, 1))

    def forward(self, obs: Tensor) -> Tensor:  # type: ignore[override]
        """Each action's value, (N, n_actions), for flat and normalised observations."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(obs)")

    def q_values(self, observations: Array, params: Params | None = None) -> Tensor:
        """Each action's value, (N, n_actions), for flat observations as paths hold them.

        A masked action has the value -1e9.
        """
        obs = self._inputs(observations, params)
        values = call_with_weights(self, params, obs)
        if not has_shape(values, (obs.shape[0], self.action_space.flat_dim)):
            raise InputError(
                f"{type(self).__name__}.forward must return a tensor with a row for each "
                f"observation, and a column for each of the {self.action_space.flat_dim} actions"
            )
        return self._masked(values, observations)

    def q_values_of_steps(
        self, samples_data: Mapping[str, Any], params: Params | None = None
    ) -> Tensor:
        """`q_values` at each step of `samples_data` or of a path, with any recurrent state."""
        return self.q_values(samples_data["observations"], params)

    def _masked(self, values: Tensor, observations: Array) -> Tensor:
        if self._mask is None:
            return values
        return values.where(self._allowed_actions(observations, values.device), MASKED_LOGIT)

    def distribution(
        self, samples_data: Mapping[str, Any], params: Params | None = None
    ) -> Distribution:
        return epsilon_greedy_head(self.q_values_of_steps(samples_data, params), self._epsilon)

    def trial_outputs(self, rows: list[int]) -> Tensor:
        return self.q_values(trial_observations(self.observation_space, rows))

    def acting_step(
        self, choose: Choose, obs: Tensor, *state: Tensor, params: Params | None = None
    ) -> dict[str, Tensor]:
        """One greedy step in each of several envs. The actor adds the exploration."""
        dist = self.distribution({"observations": obs}, params)
        return {"actions": deterministic_action(dist).float()}

    def make_actor(
        self, deterministic: bool = False, params: Any = None, rows: ActorRows = "apart"
    ) -> Actor:
        greedy, random = (
            actor_of(self, True, params, rows),
            RandomActor(self.action_space, self._mask),
        )
        return EpsilonActor(greedy, random, 0 if deterministic else self.epsilon)


class _BuiltInQPolicy(QPolicy, BuiltInPolicy):
    """`network` gives the action values; or if there is a `value` network, their advantages."""

    network: Feedforward
    value: MLP | None

    def _add_value_network(self, dueling: bool, **arguments: Any) -> None:
        """Add the dueling head, and end the constructor, whose other arguments these are."""
        self.value = None
        if check_bool("dueling", dueling):
            self.value = second_head(self.network, 1)
        self._add_empty_log_std()
        self._built_with(dueling=bool(dueling), **arguments)

    @traceable
    def forward(self, obs: Tensor) -> Tensor:  # type: ignore[override]
        if self.value is None:
            return self.network(obs)
        features, head = features_and_head(self.network, obs)
        return dueling_head(head(features), self.value(features))


class MLPQPolicy(_BuiltInQPolicy):
    """Action values from a multilayer perceptron. `dueling` adds a second for the state's value.

    layer_norm: give each row of a hidden layer mean 0 and variance 1, as PQN needs.
    """

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_sizes: Sequence[int] = (128, 128),
        hidden_nonlinearity: Nonlinearity = torch.relu,
        *,
        dueling: bool = False,
        normalize_obs: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(env_spec, normalize_obs, observation_keys=observation_keys)
        spec, n_outputs = seen_spec(self), self.action_space.flat_dim
        self.network, arguments = mlp_network(
            spec, n_outputs, hidden_sizes, hidden_nonlinearity, encoder, layer_norm=layer_norm
        )
        self._add_value_network(dueling, **arguments, normalize_obs=bool(normalize_obs))


class ConvQPolicy(_BuiltInQPolicy):
    """Action values from images, with the convolutions of `CategoricalConvPolicy`. `dueling` adds
    a second head on them for the state's value.

    layer_norm: normalise each row of the convolutions' and the hidden layers' outputs, for PQN.
    """

    def __init__(
        self,
        env_spec: EnvLike,
        conv_filters: Sequence[int] | None = None,
        conv_filter_sizes: Sequence[int] | None = None,
        conv_strides: Sequence[int] | None = None,
        conv_pads: Sequence[int] | None = None,
        hidden_sizes: Sequence[int] = (128,),
        hidden_nonlinearity: Nonlinearity = torch.relu,
        *,
        dueling: bool = False,
        normalize_obs: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(env_spec, observation_keys=observation_keys)
        convs = conv_filters, conv_filter_sizes, conv_strides, conv_pads
        spec, n_outputs = seen_spec(self), self.action_space.flat_dim
        self.network, arguments = conv_network(
            spec, n_outputs, convs, hidden_sizes, hidden_nonlinearity, encoder, layer_norm
        )
        self.obs_stats = stats_beside_images(spec, normalize_obs, self.observation_selection)
        normalizing = {"normalize_obs": True} if normalize_obs else {}
        self._add_value_network(dueling, **arguments, **normalizing)
