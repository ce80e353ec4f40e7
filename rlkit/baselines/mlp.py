"""A neural value function."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rlkit._checks import check_bool, check_int, check_positive
from rlkit.baselines.base import Path, StateBaseline
from rlkit.envs.recipe import as_spec
from rlkit.policies.networks import MLP, check_nonlinearity, check_sizes, to_numpy
from rlkit.policies.statistics import ObservationStats, RunningStats
from rlkit.policies.stock import StockModule


class MLPBaseline(StateBaseline, StockModule):
    """An MLP on the observation, fitted by `n_epochs` passes of Adam over each batch.

    The network learns returns in units of their running deviation, so the same settings suit any
    scale of reward. `predict` gives values in the rewards' own units.
    """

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
        self.n_epochs = check_int("n_epochs", n_epochs)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        self.network = MLP([space.flat_dim, *hidden_sizes, 1], nonlinearity, output_gain=0.01)
        normalize_obs = check_bool("normalize_obs", normalize_obs)
        self.obs_stats = ObservationStats(space) if normalize_obs else None
        self.return_stats = RunningStats(1)
        learning_rate = check_positive("learning_rate", learning_rate)
        self.optimizer = torch.optim.Adam(self.network.parameters(), learning_rate, fused=True)
        self._built_with(
            hidden_sizes=hidden_sizes,
            hidden_nonlinearity=nonlinearity,
            learning_rate=learning_rate,
            n_epochs=self.n_epochs,
            minibatch_size=self.minibatch_size,
            normalize_obs=normalize_obs,
        )

    def _inputs(self, observations: np.ndarray) -> Tensor:
        obs = torch.as_tensor(observations).to(next(self.parameters()))
        return obs if self.obs_stats is None else self.obs_stats(obs)

    @torch.no_grad()
    def _values(self, observations: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        scaled = self.network(self._inputs(observations))[:, 0]
        return to_numpy(scaled * self.return_stats.std + self.return_stats.mean)

    @torch.enable_grad()
    def fit(self, paths: list[Path]) -> None:
        observations = np.concatenate([path["observations"] for path in paths])
        returns = torch.as_tensor(np.concatenate([path["returns"] for path in paths]))
        if self.obs_stats is not None:
            self.obs_stats.update(observations)
        self.return_stats.update(returns)
        inputs, stats = self._inputs(observations), self.return_stats
        targets = ((returns.to(stats.mean) - stats.mean) / stats.std).to(inputs)[:, None]
        for _ in range(self.n_epochs):
            for rows in torch.randperm(len(inputs)).split(self.minibatch_size):
                loss = torch.nn.functional.mse_loss(self.network(inputs[rows]), targets[rows])
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()

    def _to_plain(self) -> dict[str, Any] | None:
        plain = super()._to_plain()
        return plain and plain | {"optimizer": self.optimizer.state_dict()}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        baseline = super()._from_plain(plain)
        baseline.optimizer.load_state_dict(plain["optimizer"])
        return baseline
