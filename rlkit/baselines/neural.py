"""The base class of neural value functions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.random import trial_observations
from rlkit.baselines.base import Steps
from rlkit.baselines.critic import Critic, value_targets
from rlkit.baselines.inputs import check_inputs
from rlkit.checks import InputError, check_bool, check_int, check_positive
from rlkit.data.paths import PathBatch
from rlkit.data.samples_data import as_tensor
from rlkit.envs.recipe import EnvRecipe, as_spec
from rlkit.envs.spec import EnvSpec
from rlkit.networks.layers import prepare_layers
from rlkit.networks.modules import evaluation_mode, like_weights, trainable_weights
from rlkit.networks.statistics import ObservationStats
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import traceable
from rlkit.types import Array, HasDistribution, Path

_CHUNK_NUMBERS = 2**22  # of inputs in one forward pass, so that images fit in memory


def in_chunks(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """`forward(inputs)` for inputs (N, input_dim), a few rows at a time."""
    chunks = inputs.split(max(1, _CHUNK_NUMBERS // inputs.shape[1]))
    return torch.cat(list(map(forward, chunks)))


class NeuralBaseline(Critic):
    """A value function that learns by gradients. Subclass this and write `forward`.

    While `trains_with_policy`, PPO, A2C, ACKTR and A3C train it in the policy's steps. Any other
    algorithm calls `fit`, to which `learning_rate`, `n_epochs` and `minibatch_size` apply.

    normalize_obs: standardise the real inputs by running statistics.
    observation_keys: the entries of a Dict observation that it sees.
    inputs: "observations"; "states", for the env's `state()`; or a list of both.
    """

    _not_saved: tuple[str, ...] = ("_gradient_step",)
    _gradient_step: GradientStep | None = None
    optimizer: Any

    def __init__(
        self,
        env_spec: EnvSpec | EnvRecipe,
        *,
        learning_rate: float = 1e-3,
        n_epochs: int = 10,
        minibatch_size: int = 256,
        normalize_obs: bool = True,
        observation_keys: Sequence[str] | None = None,
        inputs: str | Sequence[str] = "observations",
    ) -> None:
        super().__init__()
        self.env_spec = as_spec(env_spec)
        self.value_inputs = check_inputs(self.env_spec, inputs, observation_keys)
        self.n_epochs = check_int("n_epochs", n_epochs)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        self._first_rate = check_positive("learning_rate", learning_rate)
        self.optimizer = None  # until the subclass has made its layers
        self.obs_stats: ObservationStats | None = None
        if check_bool("normalize_obs", normalize_obs):
            self.obs_stats = ObservationStats(self._seen_spec().observation_space)

    def forward(self, obs: Tensor) -> Tensor:
        """The values, (N,) or (N, 1), of flat and normalised inputs (N, input_dim).

        They are in units of the returns' running standard deviation, around their running mean.
        Mark it `traceable`, and it learns as fast as the built-in baselines.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(obs)")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_gradient_step": None}

    def fit(self, paths: list[Path]) -> None:
        """Take `n_epochs` epochs of Adam on the squared error of the values."""
        self.prepare_layers()
        self.update_running_stats(paths := PathBatch.from_paths(paths))
        steps = paths.steps
        targets = value_targets(self, as_tensor(steps["returns"]))
        inputs = as_tensor(self.value_inputs.of(steps)).to(targets.device)
        batch = {"observations": inputs, "targets": targets}
        if self._gradient_step is None or self._gradient_step.optimizer is not self.optimizer:
            self._gradient_step = GradientStep(self._squared_error, self.optimizer, name=None)
        for _ in range(self.n_epochs):
            self._gradient_step.take_epoch(batch, self.minibatch_size)

    def update_running_stats(self, paths: list[Path]) -> None:
        super().update_running_stats(paths)
        if self.obs_stats is not None:
            self.obs_stats.update(self.value_inputs.of(PathBatch.from_paths(paths).steps))

    @traceable
    def _squared_error(self, batch: dict[str, Tensor]) -> Tensor:
        return nn.functional.mse_loss(self._scaled_values(batch["observations"]), batch["targets"])

    def distribution_and_values(
        self, policy: HasDistribution, samples_data: Mapping[str, Any]
    ) -> tuple[Distribution, Tensor]:
        inputs = self.value_inputs.of(samples_data)
        return policy.distribution(samples_data), self._scaled_values(inputs)

    @torch.no_grad()
    def predict_steps(self, steps: Steps) -> Tensor:
        inputs = as_tensor(self.value_inputs.of(steps))
        with evaluation_mode(self):
            return self._in_reward_units(in_chunks(self._scaled_values, inputs))

    def _scaled_values(self, inputs: Array) -> Tensor:
        """The standardised values (N,), for inputs (N, input_dim) as paths hold them."""
        n = inputs.shape[0]
        # An epoch may end in a minibatch of one step, which has no batch statistics.
        with evaluation_mode(self) if n == 1 else nullcontext():
            values = self(self._normalized(inputs))
        if (shape := getattr(values, "shape", None)) not in ((n,), (n, 1)):
            raise InputError(
                f"{type(self).__name__}.forward must return a tensor with one value for each of "
                f"{n} rows, not {type(values).__name__ if shape is None else tuple(shape)}"
            )
        return values if values.ndim == 1 else values[:, 0]

    def _normalized(self, inputs: Array) -> Tensor:
        """The inputs as `forward` gets them: normalised, with the weights' dtype and device."""
        obs = like_weights(self, torch.as_tensor(inputs))
        return obs if self.obs_stats is None else self.obs_stats(obs)

    def _seen_spec(self) -> EnvSpec:
        return self.value_inputs.spec(self.env_spec)

    def trial_outputs(self, rows: list[int]) -> Tensor:
        return self._scaled_values(trial_observations(self._seen_spec().observation_space, rows))

    def prepare_layers(self) -> None:
        """Give lazy layers their weights, and make the optimizer if there is none yet."""
        prepare_layers(self)
        if self.optimizer is None:
            if not trainable_weights(self):
                raise InputError(f"{type(self).__name__} has no trainable weights")
            self.optimizer = Adam(self.parameters(), self._first_rate, fused=True)
