"""Neural value functions."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.baselines.base import StateBaseline
from rlkit.baselines.critic import ValueModule, joined, update_statistics, value_targets
from rlkit.checks import check_bool, check_int, check_positive
from rlkit.envs.recipe import as_spec
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.policies.encoders.conv import ConvNet
from rlkit.policies.encoders.mlp import MLP, check_nonlinearity, check_sizes
from rlkit.policies.statistics import ObservationStats, stats_beside_images
from rlkit.policies.stock import StockModule
from rlkit.run.keys import Keys
from rlkit.tracing.marks import traceable
from rlkit.types import HasDistribution, Path

_CHUNK_NUMBERS = 2**22  # of observations in one forward pass, so that images fit in memory


class _NetworkBaseline(StateBaseline, ValueModule, StockModule):
    __rlkit_keys__ = Keys(transient=("_gradient_step",))
    _gradient_step: GradientStep | None = None
    network: Any
    obs_stats: ObservationStats | None

    def _set_up_fitting(
        self, learning_rate: float, n_epochs: int, minibatch_size: int
    ) -> dict[str, Any]:
        self.n_epochs = check_int("n_epochs", n_epochs)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        learning_rate = check_positive("learning_rate", learning_rate)
        self.optimizer = Adam(self.network.parameters(), learning_rate, fused=True)
        return {
            "learning_rate": learning_rate,
            "n_epochs": self.n_epochs,
            "minibatch_size": self.minibatch_size,
        }

    @traceable
    def forward(self, observations: Any) -> Tensor:
        """The standardised values (N,) of flat observations (N, obs_dim)."""
        obs = torch.as_tensor(observations).to(next(self.parameters()))
        return self.network(obs if self.obs_stats is None else self.obs_stats(obs))[:, 0]

    def __rlkit_with_policy__(
        self, policy: HasDistribution, samples_data: Mapping[str, Any]
    ) -> tuple[Distribution, Tensor]:
        return policy.distribution(samples_data), self(samples_data["observations"])

    @torch.no_grad()
    def _values(self, observations: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        chunks = torch.as_tensor(observations).split(
            max(1, _CHUNK_NUMBERS // observations.shape[1])
        )
        return self._in_reward_units(torch.cat([self(chunk) for chunk in chunks]))

    def fit(self, paths: list[Path]) -> None:
        """`n_epochs` epochs of Adam on the squared error of the values."""
        update_statistics(self, paths)
        batch = {
            "observations": torch.as_tensor(joined(paths, "observations")),
            "targets": value_targets(self, torch.as_tensor(joined(paths, "returns"))),
        }
        if self._gradient_step is None or self._gradient_step.optimizer is not self.optimizer:
            self._gradient_step = GradientStep(self._squared_error, self.optimizer, name=None)
        for _ in range(self.n_epochs):
            self._gradient_step.epoch(batch, self.minibatch_size)

    @traceable
    def _squared_error(self, batch: dict[str, Tensor]) -> Tensor:
        return nn.functional.mse_loss(self(batch["observations"]), batch["targets"])

    def __rlkit_to_plain__(self) -> dict[str, Any] | None:
        plain = super().__rlkit_to_plain__()
        return plain and plain | {"optimizer": self.optimizer.state_dict()}

    @classmethod
    def __rlkit_from_plain__(cls, plain: dict[str, Any]) -> Self:
        baseline = super().__rlkit_from_plain__(plain)
        baseline.optimizer.load_state_dict(plain["optimizer"])
        return baseline


class MLPBaseline(_NetworkBaseline):
    """An MLP on the observation."""

    def __init__(
        self,
        env_spec: Any,
        hidden_sizes: Sequence[int] = (64, 64),
        hidden_nonlinearity: Any = torch.tanh,
        *,
        learning_rate: float = 1e-3,
        n_epochs: int = 10,
        minibatch_size: int = 256,
        normalize_obs: bool = True,
    ) -> None:
        super().__init__()
        self.env_spec = as_spec(env_spec)
        space = self.env_spec.observation_space
        hidden_sizes = check_sizes("hidden_sizes", hidden_sizes)
        nonlinearity = check_nonlinearity(hidden_nonlinearity)
        self.network = MLP([space.flat_dim, *hidden_sizes, 1], nonlinearity, output_gain=0.01)
        normalize_obs = check_bool("normalize_obs", normalize_obs)
        self.obs_stats = ObservationStats(space) if normalize_obs else None
        self._built_with(
            hidden_sizes=hidden_sizes,
            hidden_nonlinearity=nonlinearity,
            normalize_obs=normalize_obs,
            **self._set_up_fitting(learning_rate, n_epochs, minibatch_size),
        )


class ConvBaseline(_NetworkBaseline):
    """The network of `ConvPolicy`, as a value function."""

    def __init__(
        self,
        env_spec: Any,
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
    ) -> None:
        super().__init__()
        self.env_spec = as_spec(env_spec)
        convs = conv_filters, conv_filter_sizes, conv_strides, conv_pads
        self.network = ConvNet(self.env_spec, 1, *convs, hidden_sizes, hidden_nonlinearity)
        self.obs_stats = stats_beside_images(self.env_spec, normalize_obs)
        self._built_with(
            **self.network.arguments,
            **({"normalize_obs": True} if normalize_obs else {}),
            **self._set_up_fitting(learning_rate, n_epochs, minibatch_size),
        )
