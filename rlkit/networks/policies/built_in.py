"""What the built-in policies share. Each is an encoder (encoders/) and a head (heads.py).

The attribute `network` ends in the linear layer that gives the head's inputs. It is the whole
encoder, except in a recurrent policy, whose `rnn` comes before it.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.checks import InputError, check_bool, check_positive
from rlkit.envs.bounds import real_ranges
from rlkit.networks.heads import distribution_head
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.types import EnvLike

REAL, DISCRETE = frozenset({"real"}), frozenset({"categorical", "bernoulli"})


class RebuildablePolicy(StochasticPolicy, BuiltInModule):
    """A policy that a snapshot stores as its arguments, its weights and its MAML settings."""

    def _built_with(self, **arguments: Any) -> None:
        if self.observation_selection:
            arguments["observation_keys"] = self.observation_selection.keys
        super()._built_with(**arguments)

    def to_plain_data(self) -> dict[str, Any] | None:
        plain = super().to_plain_data()
        return plain and plain | {"adaptation": self.adaptation_settings}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        policy = super().from_plain_data(plain)
        if plain["adaptation"]:
            policy.adaptation_settings = plain["adaptation"]
        return policy


class BuiltInPolicy(RebuildablePolicy):
    """A policy whose head is Gaussian, categorical or Bernoulli in each part of the action.

    A constructor makes the encoder, calls `_add_log_std`, and ends with `_built_with`.
    """

    _kinds: ClassVar[frozenset[str]] = REAL | DISCRETE
    _scales_actions = False
    log_std: Tensor
    _action_centre: Tensor
    _action_radius: Tensor
    _log_radius: Tensor

    def __init__(
        self,
        env_spec: EnvLike,
        normalize_obs: bool,
        *,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(env_spec, normalize_obs, observation_keys=observation_keys)
        if not (kinds := {part.kind for part in self._parts}) <= self._kinds:
            name = type(self).__name__
            other = "ConvPolicy" if "Conv" in name else "MLPPolicy"
            if kinds <= DISCRETE:
                other = name.replace("Gaussian", "Categorical")
            elif kinds == REAL:
                other = name.replace("Categorical", "Gaussian")
            hint = f"; use {other}" if other != name else ""
            raise InputError(f"{name} does not fit the action space {self.action_space}{hint}")
        self._n_real = sum(c.stop - c.start for kind, c in self._parts if kind == "real")

    def _add_log_std(self, learn_std: bool, init_std: float, min_std: float) -> dict[str, Any]:
        """Add a log std for each Gaussian column, and return the arguments that apply."""
        arguments = {
            "learn_std": check_bool("learn_std", learn_std),
            "init_std": check_positive("init_std", init_std),
            "min_std": check_positive("min_std", min_std, at_most=init_std),
        }
        self.min_log_std = math.log(min_std)
        log_std = torch.full((self._n_real,), math.log(init_std))
        if learn_std and self._n_real:
            self.log_std = nn.Parameter(log_std)
        else:
            self.register_buffer("log_std", log_std)
        return arguments if self._n_real else {}

    def _add_action_scale(self, normalize_actions: bool) -> dict[str, Any]:
        """Let the network work in [-1, 1], which the head maps to the actions' bounds.

        It returns the arguments that apply.
        """
        if not (check_bool("normalize_actions", normalize_actions) and self._n_real):
            return {}
        is_real = torch.zeros(self.action_space.flat_dim, dtype=torch.bool)
        for kind, columns in self._parts:
            is_real[columns] = kind == "real"
        centre, radius = torch.zeros(len(is_real)), torch.ones(len(is_real))
        centre[is_real], radius[is_real] = (
            torch.tensor(values).to(centre) for values in real_ranges(self.action_space)
        )
        self.register_buffer("_action_centre", centre, persistent=False)
        self.register_buffer("_action_radius", radius, persistent=False)
        self.register_buffer("_log_radius", radius[is_real].log(), persistent=False)
        self._scales_actions = True
        return {"normalize_actions": True}

    def _in_network_units(self, actions: Tensor) -> Tensor:
        """Flat actions, (N, action_dim), as an input of the network."""
        if not self._scales_actions:
            return actions
        return (actions - self._action_centre) / self._action_radius

    def _add_empty_log_std(self) -> None:
        """Add a `log_std` of no columns, which stored policies of discrete actions have too."""
        self._add_log_std(learn_std=False, init_std=1.0, min_std=1.0)

    def _distribution_head(self, outputs: Tensor, log_std: Tensor | None = None) -> Distribution:
        log_std = (self.log_std if log_std is None else log_std).clamp(min=self.min_log_std)
        if self._scales_actions:
            outputs = self._action_centre + self._action_radius * outputs
            log_std = log_std + self._log_radius
        return distribution_head(self._parts, outputs, log_std)
