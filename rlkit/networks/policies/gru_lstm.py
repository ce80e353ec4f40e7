"""GRU and LSTM policies."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.checks import check_int
from rlkit.networks.encoders.custom import Encoder, EncoderNet
from rlkit.networks.encoders.mlp import MLP
from rlkit.networks.encoders.recurrent import recurrent_layer, run_layer
from rlkit.networks.encoders.sequences import AnySequences
from rlkit.networks.modules import Params, call_with_weights
from rlkit.networks.policies.built_in import DISCRETE, REAL, BuiltInPolicy
from rlkit.networks.policies.recurrent import RecurrentPolicy
from rlkit.networks.policies.stochastic import seen_spec
from rlkit.tracing.units import traceable
from rlkit.types import EnvLike


class RecurrentLayerPolicy(RecurrentPolicy, BuiltInPolicy):
    """One recurrent layer, `rnn`, and a linear one after it.

    `network` is that linear layer. With an encoder it is an `EncoderNet`, and `rnn` lies between
    its features and its head. torch's layers run a whole sequence faster than a loop over its
    steps, so this `forward` takes sequences.
    """

    _layer: ClassVar[type[nn.GRU] | type[nn.LSTM]]
    network: MLP | EncoderNet

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_dim: int = 32,
        state_include_action: bool = True,
        *,
        learn_std: bool = True,
        init_std: float = 1.0,
        min_std: float = 1e-6,
        normalize_obs: bool = False,
        normalize_actions: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        hidden_dim = check_int("hidden_dim", hidden_dim)
        super().__init__(
            env_spec,
            hidden_dim * (2 if self._layer is nn.LSTM else 1),
            state_include_action,
            normalize_obs=normalize_obs,
            observation_keys=observation_keys,
        )
        spec = seen_spec(self)
        network = None if encoder is None else EncoderNet(encoder, spec)
        n_features = spec.observation_space.flat_dim if network is None else network.n_features
        self.rnn = recurrent_layer(self._layer, n_features + self._n_action, hidden_dim)
        head = MLP([hidden_dim, self.action_space.flat_dim], "tanh", output_gain=0.01)
        if network is not None:
            network.head = head
        self.network = head if network is None else network
        self._built_with(
            hidden_dim=hidden_dim,
            state_include_action=bool(state_include_action),
            normalize_obs=bool(normalize_obs),
            **({} if encoder is None else {"encoder": encoder}),
            **self._add_log_std(learn_std, init_std, min_std),
            **self._add_action_scale(normalize_actions),
        )

    @traceable
    def forward(self, inputs: Tensor, state: Tensor, sequences: AnySequences) -> Distribution:  # type: ignore[override]
        """The distribution at each step. `inputs` has a row per step, `state` per sequence."""
        return self._distribution_head(self._outputs(inputs, state, sequences))

    def _outputs(self, inputs: Tensor, state: Tensor, sequences: AnySequences) -> Tensor:
        outputs, _ = run_layer(self.rnn, self._encoded(inputs), state, sequences)
        head = self.network.head if isinstance(self.network, EncoderNet) else self.network
        return head(outputs)

    def _encoded(self, inputs: Tensor) -> Tensor:
        """The encoder's features of the observation, followed by the last action as it is."""
        if not isinstance(self.network, EncoderNet):
            return inputs
        obs, last_action = inputs.split([inputs.shape[1] - self._n_action, self._n_action], 1)
        return torch.cat([self.network.features(obs), last_action], 1)

    def _over_sequences(
        self, inputs: Tensor, state: Tensor, sequences: AnySequences, params: Params | None
    ) -> Distribution:
        return call_with_weights(self, params, inputs, state, sequences)

    def _next_state(self, inputs: Tensor, state: Tensor, sequences: AnySequences) -> Tensor:
        return run_layer(self.rnn, self._encoded(inputs), state, sequences)[1]

    def _actions_as_inputs(self, actions: Tensor) -> Tensor:
        return self._in_network_units(actions)


class _CategoricalRecurrentPolicy(RecurrentLayerPolicy):
    _kinds = DISCRETE

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_dim: int = 32,
        state_include_action: bool = True,
        *,
        normalize_obs: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            env_spec,
            hidden_dim,
            state_include_action,
            normalize_obs=normalize_obs,
            encoder=encoder,
            observation_keys=observation_keys,
        )


class GaussianGRUPolicy(RecurrentLayerPolicy):
    """A GRU, for Box actions."""

    _kinds, _layer = REAL, nn.GRU


class GaussianLSTMPolicy(RecurrentLayerPolicy):
    """An LSTM, for Box actions."""

    _kinds, _layer = REAL, nn.LSTM


class CategoricalGRUPolicy(_CategoricalRecurrentPolicy):
    """A GRU, for discrete actions."""

    _layer = nn.GRU


class CategoricalLSTMPolicy(_CategoricalRecurrentPolicy):
    """An LSTM, for discrete actions."""

    _layer = nn.LSTM
