"""The built-in neural value functions. Each is a policy's network with one output."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlkit.baselines.neural import NeuralBaseline
from rlkit.checks import check_bool
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec
from rlkit.networks.encoders.networks import conv_network, mlp_network
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.networks.statistics import ObservationStats, stats_beside_images
from rlkit.tracing.units import traceable


class _NetworkBaseline(NeuralBaseline, BuiltInModule):
    network: nn.Module

    @traceable
    def forward(self, obs: Tensor) -> Tensor:
        return self.network(obs)[:, 0]

    def _built_with(self, **arguments: Any) -> None:
        self.prepare_layers()
        super()._built_with(
            **arguments,
            learning_rate=self._first_rate,
            n_epochs=self.n_epochs,
            minibatch_size=self.minibatch_size,
            **self.value_inputs.arguments(),
        )

    def to_plain_data(self) -> dict[str, Any] | None:
        plain = super().to_plain_data()
        chosen = {key: value for key, value in vars(self).items() if key == "trains_with_policy"}
        return plain and plain | {"optimizer": self.optimizer.state_dict()} | chosen

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        baseline = super().from_plain_data(plain)
        baseline.optimizer.load_state_dict(plain["optimizer"])
        if "trains_with_policy" in plain:
            baseline.trains_with_policy = plain["trains_with_policy"]
        return baseline


class MLPBaseline(_NetworkBaseline):
    """An MLP on the observation, on the env's state, or on what `encoder` makes of those.

    layer_norm: give each hidden layer mean 0 and variance 1 before its nonlinearity.
    """

    def __init__(
        self,
        env_spec: EnvSpec | EnvRecipe,
        hidden_sizes: Sequence[int] = (64, 64),
        hidden_nonlinearity: Any = torch.tanh,
        *,
        learning_rate: float = 1e-3,
        n_epochs: int = 10,
        minibatch_size: int = 256,
        normalize_obs: bool = True,
        layer_norm: bool = False,
        encoder: Any = None,
        observation_keys: Sequence[str] | None = None,
        inputs: str | Sequence[str] = "observations",
    ) -> None:
        super().__init__(
            env_spec,
            learning_rate=learning_rate,
            n_epochs=n_epochs,
            minibatch_size=minibatch_size,
            normalize_obs=False,
            observation_keys=observation_keys,
            inputs=inputs,
        )
        spec, normalize_obs = self._seen_spec(), check_bool("normalize_obs", normalize_obs)
        self.network, arguments = mlp_network(
            spec, 1, hidden_sizes, hidden_nonlinearity, encoder, layer_norm=layer_norm
        )
        self.obs_stats = ObservationStats(spec.observation_space) if normalize_obs else None
        self._built_with(**arguments, normalize_obs=normalize_obs)


class ConvBaseline(_NetworkBaseline):
    """The network of `ConvPolicy`, as a value function."""

    def __init__(
        self,
        env_spec: EnvSpec | EnvRecipe,
        conv_filters: Sequence[int] | None = None,
        conv_filter_sizes: Sequence[int] | None = None,
        conv_strides: Sequence[int] | None = None,
        conv_pads: Sequence[int] | None = None,
        hidden_sizes: Sequence[int] = (128,),
        hidden_nonlinearity: Any = torch.relu,
        *,
        learning_rate: float = 1e-3,
        n_epochs: int = 4,
        minibatch_size: int = 256,
        normalize_obs: bool = False,
        encoder: Any = None,
        observation_keys: Sequence[str] | None = None,
        inputs: str | Sequence[str] = "observations",
    ) -> None:
        super().__init__(
            env_spec,
            learning_rate=learning_rate,
            n_epochs=n_epochs,
            minibatch_size=minibatch_size,
            normalize_obs=False,
            observation_keys=observation_keys,
            inputs=inputs,
        )
        spec, convs = self._seen_spec(), (conv_filters, conv_filter_sizes, conv_strides, conv_pads)
        self.network, arguments = conv_network(
            spec, 1, convs, hidden_sizes, hidden_nonlinearity, encoder
        )
        self.obs_stats = stats_beside_images(spec, normalize_obs)
        self._built_with(**arguments, **({"normalize_obs": True} if normalize_obs else {}))
