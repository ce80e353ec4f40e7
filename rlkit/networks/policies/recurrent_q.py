"""Q policies with a memory, which PQN trains."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from rlkit.networks.encoders.custom import Encoder, EncoderNet
from rlkit.networks.encoders.mlp import check_sizes
from rlkit.networks.encoders.networks import mlp_class
from rlkit.networks.encoders.sequences import AnySequences
from rlkit.networks.modules import Params
from rlkit.networks.policies.gru_lstm import RecurrentLayerPolicy
from rlkit.networks.policies.q_policy import QPolicy
from rlkit.tracing.units import traceable
from rlkit.types import Array, EnvLike


class _RecurrentQPolicy(RecurrentLayerPolicy, QPolicy):
    """A recurrent layer, and then an MLP with ReLUs that gives the action values.

    It draws from its epsilon-greedy distribution, so its state follows the action that was taken.
    """

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_dim: int = 64,
        state_include_action: bool = True,
        hidden_sizes: Sequence[int] = (64,),
        *,
        layer_norm: bool = True,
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
        sizes = check_sizes("hidden_sizes", hidden_sizes)
        mlp, _ = mlp_class(sizes, layer_norm)
        head = mlp([hidden_dim, *sizes, self.action_space.flat_dim], "relu", output_gain=0.01)
        if isinstance(self.network, EncoderNet):
            self.network.head = head
        else:
            self.network = head
        self._built_with(**self._arguments, hidden_sizes=sizes, layer_norm=bool(layer_norm))

    @traceable
    def forward(self, inputs: Tensor, state: Tensor, sequences: AnySequences) -> Tensor:  # type: ignore[override]
        """Each action's value at each step. `inputs` has a row per step, `state` per sequence."""
        return self._outputs(inputs, state, sequences)

    def q_values_of_steps(
        self, samples_data: Mapping[str, Any], params: Params | None = None
    ) -> Tensor:
        observations = samples_data["observations"]
        values = self._run_forward(self._inputs(observations, params), samples_data, params)
        return self._masked(values, observations)

    def q_values(self, observations: Array, params: Params | None = None) -> Tensor:
        """The values, (N, n_actions), of observations that each begin an episode."""
        steps = {"observations": observations, "timesteps": [0] * len(observations)}
        return self.q_values_of_steps(steps, params)


class GRUQPolicy(_RecurrentQPolicy):
    """Action values from a GRU of `hidden_dim` units, followed by layers of `hidden_sizes`."""

    _layer = nn.GRU


class LSTMQPolicy(_RecurrentQPolicy):
    """Action values from an LSTM of `hidden_dim` units, followed by layers of `hidden_sizes`."""

    _layer = nn.LSTM
