"""Policies whose encoder is a multilayer perceptron."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from rlkit.checks import InputError, check_bool
from rlkit.networks.encoders.custom import Encoder
from rlkit.networks.encoders.mlp import Nonlinearity
from rlkit.networks.encoders.networks import features_and_head, mlp_network, second_head
from rlkit.networks.policies.built_in import DISCRETE, REAL, BuiltInPolicy
from rlkit.networks.policies.stochastic import seen_spec
from rlkit.tracing.units import traceable
from rlkit.types import EnvLike


class MLPPolicy(BuiltInPolicy):
    """A perceptron for any action space: Gaussian in Box parts, else categorical or Bernoulli.

    The standard deviation is one parameter for each column, fixed unless `learn_std`; with
    `adaptive_std`, a second network computes it from the observation. With `normalize_actions`,
    the network's means and standard deviations are in units in which the action bounds are -1 and
    1. The policy still acts in the env's own units.

    `encoder` is a module of your own, from flat observations (N, obs_dim) to features (N, ...),
    which `hidden_sizes` then follow. `observation_keys` picks the entries of a Dict observation
    that the policy sees.
    """

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_sizes: Sequence[int] = (32, 32),
        hidden_nonlinearity: Nonlinearity = torch.tanh,
        *,
        learn_std: bool = True,
        init_std: float = 1.0,
        adaptive_std: bool = False,
        min_std: float = 1e-6,
        normalize_obs: bool = False,
        normalize_actions: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(env_spec, normalize_obs, observation_keys=observation_keys)
        if check_bool("adaptive_std", adaptive_std) and not learn_std:
            raise InputError("adaptive_std=True needs learn_std=True, as its network learns")
        self.network, arguments = mlp_network(
            seen_spec(self), self.action_space.flat_dim, hidden_sizes, hidden_nonlinearity, encoder
        )
        std = self._add_log_std(learn_std and not adaptive_std, init_std, min_std)
        self.std_network = None
        if adaptive_std and self._n_real:
            self.std_network = second_head(self.network, self._n_real)
            self.std_network.layers[-1].get_parameter("bias").detach().copy_(self.log_std)
            std.update(learn_std=True, adaptive_std=True)
        self._built_with(
            **arguments,
            normalize_obs=bool(normalize_obs),
            **std,
            **self._add_action_scale(normalize_actions),
        )

    @traceable
    def forward(self, obs: Tensor) -> Distribution:
        if self.std_network is None:
            return self._distribution_head(self.network(obs))
        features, head = features_and_head(self.network, obs)
        log_std = self.std_network(features)
        return self._distribution_head(head(features), log_std)


class GaussianMLPPolicy(MLPPolicy):
    """A perceptron for Box actions. Its agent infos are `mean` and `log_std`."""

    _kinds = REAL


class CategoricalMLPPolicy(MLPPolicy):
    """A perceptron for Discrete, MultiDiscrete or MultiBinary actions. Its agent info is `prob`."""

    _kinds = DISCRETE

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_sizes: Sequence[int] = (32, 32),
        hidden_nonlinearity: Nonlinearity = torch.tanh,
        *,
        normalize_obs: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            env_spec,
            hidden_sizes,
            hidden_nonlinearity,
            normalize_obs=normalize_obs,
            encoder=encoder,
            observation_keys=observation_keys,
        )
