"""The base class of policies that learn."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.base import ActsThroughActor
from rlkit.checks import InputError, check_bool
from rlkit.envs.masks import mask_columns
from rlkit.envs.recipe import as_spec
from rlkit.policies.acting import actor_of
from rlkit.policies.distributions import conform, with_mask
from rlkit.policies.networks import to_numpy
from rlkit.policies.statistics import ObservationStats
from rlkit.run.keys import Keys
from rlkit.types import Actor


class StochasticPolicy(ActsThroughActor, nn.Module):
    """Subclass this and write `forward`.

    With `normalize_obs`, `obs_stats` holds the `count`, `mean` and `var` of the observations, and
    has `update(observations)` and a `frozen` switch; without it, `obs_stats` is None.
    """

    _keys = Keys(saved={"adaptation": "_adaptation"}, fixed={"parts": "_parts", "mask": "_mask"})
    # How MAML estimated advantages for this policy. It adapts well only to gradients of that kind.
    _adaptation: dict[str, Any] | None = None

    def __init__(self, env_spec: Any, normalize_obs: bool = False) -> None:
        super().__init__()
        self.env_spec = as_spec(env_spec)
        self._parts = self.action_space.parts()
        self._mask = mask_columns(self.env_spec)
        normalize = check_bool("normalize_obs", normalize_obs)
        self.obs_stats = ObservationStats(self.observation_space, self._mask) if normalize else None

    def forward(self, obs: Tensor) -> Distribution:
        """The distribution of flat actions, for flat and normalised observations (N, obs_dim).

        A `Categorical` is taken as a one-hot choice, and a distribution of batch shape
        (N, action_dim), such as a `Normal`, as independent columns. Mark it `traceable`, and it
        learns and acts as the built-in policies do.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(obs)")

    def distribution(self, samples_data: Mapping[str, Any], params: Any = None) -> Distribution:
        """The distribution at each step of `samples_data` or of a path, with batch shape (N,).

        `params` replaces the weights for this call: a flat vector, or a dict of tensors by name.
        """
        obs = self._inputs(samples_data["observations"])
        arguments = self._forward_arguments(obs, samples_data)
        if params is None:
            made = self(*arguments)
        else:
            made = torch.func.functional_call(self, self._by_name(params), arguments)
        dist = conform(made, self._parts, len(obs))
        return dist if self._mask is None else with_mask(dist, obs[:, self._mask] != 0)

    def _forward_arguments(self, obs: Tensor, samples_data: Mapping[str, Any]) -> tuple[Any, ...]:
        return (obs,)

    def get_param_values(self) -> np.ndarray:
        """A copy of the trainable weights, as one vector."""
        weights = [to_numpy(weight).ravel() for weight in self._trainable().values()]
        return np.concatenate(weights) if weights else np.zeros(0, np.float32)

    def set_param_values(self, values: Any) -> None:
        with torch.no_grad():
            for name, value in self._by_name(values).items():
                self.get_parameter(name).copy_(value)

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def _by_name(self, params: Any) -> dict[str, Tensor]:
        if isinstance(params, Mapping):
            if not params:
                return {}
            known = dict(chain(self.named_parameters(), self.named_buffers()))
            if unknown := params.keys() - known.keys():
                raise InputError(f"the policy has no parameter named {min(unknown)!r}")
            return {name: torch.as_tensor(value).to(known[name]) for name, value in params.items()}
        weights, flat = self._trainable(), torch.as_tensor(params)
        sizes = [weight.numel() for weight in weights.values()]
        if flat.shape != (sum(sizes),):
            raise InputError(
                f"the policy has {sum(sizes)} trainable weights, but the vector has the shape "
                f"{tuple(flat.shape)}"
            )
        pairs = zip(weights.items(), flat.split(sizes), strict=True)
        return {name: part.view_as(weight).to(weight) for (name, weight), part in pairs}

    def _inputs(self, observations: Any) -> Tensor:
        like = next(self.parameters(), torch.empty(0))
        obs = torch.as_tensor(observations).to(like)
        return obs if self.obs_stats is None else self.obs_stats(obs)

    def __rlkit_actor__(self, deterministic: bool, params: Any = None) -> Actor:
        return actor_of(self, deterministic, None if params is None else self._by_name(params))
