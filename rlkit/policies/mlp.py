"""Policies that are one multilayer perceptron."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit._checks import InputError, check_bool, check_positive
from rlkit.policies.actors import Actor
from rlkit.policies.distributions import action_distribution
from rlkit.policies.mlp_actor import Layers, MLPActor
from rlkit.policies.networks import MLP, check_nonlinearity, check_sizes, to_numpy
from rlkit.policies.stochastic import StochasticPolicy
from rlkit.policies.stock import StockModule


class MLPPolicy(StochasticPolicy, StockModule):
    """For any action space: Gaussian in its Box parts, categorical or Bernoulli in the others.

    The standard deviation is one parameter for each column, fixed unless `learn_std`; with
    `adaptive_std`, a second network computes it from the observation.
    """

    _kinds = frozenset({"real", "choice", "bits"})

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (
            "grad_step_size" in kwargs
            and "grad_step_size" not in inspect.signature(cls.__init__).parameters
        ):
            raise TypeError("unexpected keyword argument 'grad_step_size': it is MAML's inner_lr")
        return super().__new__(cls)

    def __init__(
        self,
        env_spec: Any,
        hidden_sizes: Sequence[int] = (32, 32),
        hidden_nonlinearity: Any = torch.tanh,
        *,
        learn_std: bool = True,
        init_std: float = 1.0,
        adaptive_std: bool = False,
        min_std: float = 1e-6,
        normalize_obs: bool = False,
    ) -> None:
        super().__init__(env_spec, normalize_obs)
        if not (kinds := {part.kind for part in self._parts}) <= self._kinds:
            raise InputError(
                f"{type(self).__name__} does not fit the action space {self.action_space}; "
                f"use {mlp_policy_for(kinds).__name__}"
            )
        hidden_sizes = check_sizes("hidden_sizes", hidden_sizes)
        nonlinearity = check_nonlinearity(hidden_nonlinearity)
        std: dict[str, Any] = {
            "learn_std": check_bool("learn_std", learn_std),
            "init_std": check_positive("init_std", init_std),
            "adaptive_std": check_bool("adaptive_std", adaptive_std),
            "min_std": check_positive("min_std", min_std, most=init_std),
        }
        if adaptive_std and not learn_std:
            raise InputError("adaptive_std=True learns the deviation, so it needs learn_std=True")

        sizes = [self.observation_space.flat_dim, *hidden_sizes]
        n_real = sum(c.stop - c.start for kind, c in self._parts if kind == "real")
        self.network = MLP([*sizes, self.action_space.flat_dim], nonlinearity, output_gain=0.01)
        self.min_log_std = math.log(min_std)
        self.std_network = None
        self.log_std: Tensor
        if adaptive_std and n_real:
            self.std_network = MLP([*sizes, n_real], nonlinearity, output_gain=0.01)
            nn.init.constant_(self.std_network.layers[-1].get_parameter("bias"), math.log(init_std))
        elif learn_std and n_real:
            self.log_std = nn.Parameter(torch.full((n_real,), math.log(init_std)))
        else:
            self.register_buffer("log_std", torch.full((n_real,), math.log(init_std)))
        self._built_with(
            hidden_sizes=hidden_sizes,
            hidden_nonlinearity=nonlinearity,
            normalize_obs=bool(normalize_obs),
            **(std if n_real else {}),
        )

    def forward(self, obs: Tensor) -> Distribution:
        log_std = self.log_std if self.std_network is None else self.std_network(obs)
        return action_distribution(self._parts, self.network(obs), log_std.clamp(self.min_log_std))

    def _actor(self, deterministic: bool, params: Any = None) -> Actor:
        methods = ("forward", "distribution", "__call__")
        inherited = all(getattr(type(self), name) is getattr(MLPPolicy, name) for name in methods)
        if not (inherited and self._is_as_built()):
            return super()._actor(deterministic, params)
        named = {} if params is None else self._by_name(params)
        network = self.network.in_numpy(named, "network")
        if not all(np.isfinite(to_numpy(w)).all() for w in (*self.parameters(), *named.values())):
            raise InputError("the policy's weights are nan or infinite: an update has diverged")
        log_std: np.ndarray | Layers
        if self.std_network is None:
            log_std = to_numpy(named.get("log_std", self.log_std))
        else:
            log_std = self.std_network.in_numpy(named, "std_network")
        normalization = None
        if self.obs_stats is not None:
            normalization = list(
                map(to_numpy, self.obs_stats.affine(next(self.parameters()).dtype))
            )
        return MLPActor(
            network, log_std, self.min_log_std, self._parts, normalization, deterministic
        )


class GaussianMLPPolicy(MLPPolicy):
    """For Box actions. Its agent infos are `mean` and `log_std`."""

    _kinds = frozenset({"real"})


class CategoricalMLPPolicy(MLPPolicy):
    """For Discrete, MultiDiscrete and MultiBinary actions. Its agent info is `prob`."""

    _kinds = frozenset({"choice", "bits"})

    def __init__(
        self,
        env_spec: Any,
        hidden_sizes: Sequence[int] = (32, 32),
        hidden_nonlinearity: Any = torch.tanh,
        *,
        normalize_obs: bool = False,
    ) -> None:
        super().__init__(env_spec, hidden_sizes, hidden_nonlinearity, normalize_obs=normalize_obs)


def mlp_policy_for(kinds: set[str]) -> type[MLPPolicy]:
    """The narrowest class that takes action parts of these kinds."""
    return next(
        c for c in (GaussianMLPPolicy, CategoricalMLPPolicy, MLPPolicy) if kinds <= c._kinds
    )
