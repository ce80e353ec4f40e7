"""Policies that never act outside the bounds of a Box, as SAC, TD3 and DDPG need them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributions as td

from rlkit.checks import InputError
from rlkit.envs.bounds import require_finite_box
from rlkit.envs.spaces import FlatSpace
from rlkit.networks.distributions import DiagonalGaussian, PointMass
from rlkit.networks.encoders.custom import Encoder
from rlkit.networks.encoders.mlp import Nonlinearity
from rlkit.networks.encoders.networks import mlp_network
from rlkit.networks.modules import Params, call_with_weights, has_shape
from rlkit.networks.policies.built_in import RebuildablePolicy
from rlkit.networks.policies.stochastic import StochasticPolicy, seen_spec
from rlkit.tracing.units import traceable
from rlkit.types import EnvLike

MIN_LOG_STD, MAX_LOG_STD = -20.0, 2.0


class ActionBounds(nn.Module):
    """Maps flat actions (N, action_dim) between the env's units and [-1, 1].

    `user` names what needs the bounds, for the error that an action space without them gets.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: FlatSpace, user: str) -> None:
        super().__init__()
        low, high = require_finite_box(space, user)
        vectors = {
            "low": _rounded_towards(low, high),
            "high": _rounded_towards(high, low),
            "centre": (low + high) / 2,
            "radius": np.where(high > low, (high - low) / 2, 1.0),
        }
        for name, vector in vectors.items():
            self.register_buffer(name, torch.tensor(vector).float(), persistent=False)

    def clip(self, actions: Tensor) -> Tensor:
        return actions.clamp(self.low, self.high)

    def from_unit(self, actions: Tensor) -> Tensor:
        return self.clip(self.centre + self.radius * actions)

    def to_unit(self, actions: Tensor) -> Tensor:
        return (actions - self.centre) / self.radius


def _rounded_towards(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A bound in float32, rounded inwards, as the nearest number may lie outside a float64 Box."""
    rounded = bound.astype(np.float32)
    is_outside = (rounded - bound) * (other - bound) < 0
    return np.where(is_outside, np.nextafter(rounded, other.astype(np.float32)), rounded)


class _Squash(td.Transform):
    """u -> centre + radius * tanh(u), in each column."""

    domain = codomain = td.constraints.real
    bijective = True

    def __init__(self, bounds: ActionBounds) -> None:
        super().__init__()
        self.bounds = bounds

    def _call(self, u: Tensor) -> Tensor:
        return self.bounds.from_unit(u.tanh())

    def _inverse(self, actions: Tensor) -> Tensor:
        """The u of each action. An action on a bound counts as the nearest one inside it."""
        limit = 1 - torch.finfo(actions.dtype).eps
        return self.bounds.to_unit(actions).clamp(-limit, limit).atanh()

    def log_abs_det_jacobian(self, u: Tensor, actions: Tensor) -> Tensor:
        """log(radius * (1 - tanh(u)^2)), in a form that stays exact where tanh rounds to 1."""
        twice = 2 * u.abs()
        return (4 * self.bounds.radius).log() - twice - 2 * (1 + (-twice).exp()).log()


class _BoundedPolicy(RebuildablePolicy):
    """`network` has `_outputs_per_action` outputs for each column of the action."""

    _outputs_per_action: int

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_sizes: Sequence[int] = (256, 256),
        hidden_nonlinearity: Nonlinearity = torch.relu,
        *,
        normalize_obs: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
        batch_renorm: bool = False,
    ) -> None:
        super().__init__(env_spec, normalize_obs, observation_keys=observation_keys)
        self.bounds = ActionBounds(self.action_space, type(self).__name__)
        n_outputs = self._outputs_per_action * self.action_space.flat_dim
        self.network, arguments = mlp_network(
            seen_spec(self),
            n_outputs,
            hidden_sizes,
            hidden_nonlinearity,
            encoder,
            batch_renorm=batch_renorm,
        )
        self._built_with(**arguments, normalize_obs=bool(normalize_obs))


class TanhGaussianMLPPolicy(_BoundedPolicy):
    """SAC's policy: a Gaussian draw, squashed by tanh into the bounds of a Box.

    The network gives the Gaussian's mean and its log standard deviation, which is kept between -20
    and 2. Actions and their log-probabilities are in the env's own units. `encoder` and
    `observation_keys` are those of `MLPPolicy`. With `batch_renorm`, as in CrossQ, the input of
    each layer is renormalised over the batch.
    """

    _outputs_per_action = 2

    @traceable
    def forward(self, obs: Tensor) -> td.Distribution:
        mean, log_std = self.network(obs).chunk(2, -1)
        std = log_std.clamp(MIN_LOG_STD, MAX_LOG_STD).exp()
        gaussian = DiagonalGaussian(td.Normal(mean, std, validate_args=False), 1, False)
        return td.TransformedDistribution(gaussian, [_Squash(self.bounds)], False)


class DeterministicPolicy(StochasticPolicy):
    """A policy whose `forward` gives the action itself."""

    def distribution(
        self, samples_data: Mapping[str, Any], params: Params | None = None
    ) -> td.Distribution:
        """A distribution with all of its mass at the action, which is its `mean`."""
        obs = self._inputs(samples_data["observations"], params)
        actions = call_with_weights(self, params, obs)
        if not has_shape(actions, (obs.shape[0], self.action_space.flat_dim)):
            raise InputError(
                f"{type(self).__name__}.forward must return a tensor with a flat action, of "
                f"{self.action_space.flat_dim} columns, for each observation"
            )
        return PointMass(actions)


class DeterministicMLPPolicy(DeterministicPolicy, _BoundedPolicy):
    """The policy of TD3 and DDPG: one action for each observation, within the bounds of a Box.

    The algorithm adds the noise that it explores with. `encoder` and `observation_keys` are those
    of `MLPPolicy`.
    """

    _outputs_per_action = 1

    @traceable
    def forward(self, obs: Tensor) -> Tensor:  # type: ignore[override]
        """Flat actions (N, action_dim) in the env's units, for flat and normalised observations."""
        return self.bounds.from_unit(self.network(obs).tanh())
