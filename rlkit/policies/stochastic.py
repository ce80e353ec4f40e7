"""The base class of policies that learn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.base import ActsThroughActor
from rlkit.checks import InputError, check_bool
from rlkit.envs.masks import mask_columns
from rlkit.envs.recipe import as_spec
from rlkit.policies.acting import Choose, actor_of
from rlkit.policies.distributions import conform, parameters_of, with_mask
from rlkit.policies.modules import call_with_weights, to_numpy, trainable_weights, weights_by_name
from rlkit.policies.statistics import ObservationStats
from rlkit.run.keys import Keys
from rlkit.types import Actor, Policy


class StochasticPolicy(ActsThroughActor, nn.Module):
    """Subclass this and write `forward`.

    With `normalize_obs`, `obs_stats` holds the `count`, `mean` and `var` of the observations, and
    has `update(observations)` and a `frozen` switch; without it, `obs_stats` is None.
    """

    __rlkit_keys__ = Keys(
        saved={"adaptation": "__rlkit_adaptation__"}, fixed={"parts": "_parts", "mask": "_mask"}
    )
    # How MAML estimated advantages for this policy. It adapts well only to gradients of that kind.
    __rlkit_adaptation__: dict[str, Any] | None = None

    def __init__(self, env_spec: Any, normalize_obs: bool = False) -> None:
        super().__init__()
        self.env_spec = as_spec(env_spec)
        self._parts = self.action_space.parts()
        self._mask = mask_columns(self.env_spec)
        normalize = check_bool("normalize_obs", normalize_obs)
        self.obs_stats = ObservationStats(self.observation_space, self._mask) if normalize else None

    def forward(self, obs: Tensor) -> Distribution:
        """The distribution of flat actions, for flat and normalised observations (N, obs_dim).

        A `Categorical` is taken as a distribution of one-hot rows, and one of batch shape
        (N, action_dim), such as a `Normal`, as independent columns. Mark it `traceable`, and it
        learns and acts as the built-in policies do.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(obs)")

    def distribution(self, samples_data: Mapping[str, Any], params: Any = None) -> Distribution:
        """The distribution at each step of `samples_data` or of a path, with batch shape (N,).

        `params` replaces the weights for this call: a flat vector, or a dict of tensors by name.
        """
        obs = self._inputs(samples_data["observations"], params)
        made = call_with_weights(self, params, *self._forward_arguments(obs, samples_data))
        dist = conform(made, self._parts, obs.shape[0])
        return dist if self._mask is None else with_mask(dist, obs[:, self._mask] != 0)

    def get_param_values(self) -> np.ndarray:
        """A copy of the trainable weights, as one vector."""
        weights = [to_numpy(weight).ravel() for weight in trainable_weights(self).values()]
        return np.concatenate(weights) if weights else np.zeros(0, np.float32)

    def set_param_values(self, values: Any) -> None:
        with torch.no_grad():
            for name, value in weights_by_name(self, values).items():
                self.get_parameter(name).copy_(value)

    def _inputs(self, observations: Any, params: Any = None) -> Tensor:
        """Flat observations (N, obs_dim), normalised, and with the weights' dtype and device."""
        obs = torch.as_tensor(observations).to(next(self.parameters(), torch.empty(0)))
        if self.obs_stats is None:
            return obs
        names = params if isinstance(params, Mapping) else ()
        stats = {n.partition(".")[2]: params[n] for n in names if n.startswith("obs_stats.")}
        return call_with_weights(self.obs_stats, stats or None, obs)

    def _forward_arguments(self, obs: Tensor, samples_data: Mapping[str, Any]) -> tuple[Any, ...]:
        return (obs,)

    def __rlkit_step__(
        self, choose: Choose, obs: Tensor, *state: Tensor, params: Any = None
    ) -> dict[str, Tensor]:
        """One step in each of several envs: `actions`, and the distribution's parameters.

        Actors and exported policies are made from this. A recurrent policy also takes its state,
        (N, state_dim), and gives the next as `state`.
        """
        dist = self.distribution({"observations": obs}, params)
        return {"actions": choose(dist).float()} | parameters_of(dist)

    def __rlkit_actor__(self, deterministic: bool, params: Any = None) -> Actor:
        return actor_of(self, deterministic, params)


def require_stochastic(policy: Policy, algorithm: type) -> None:
    name = algorithm.__name__
    if not isinstance(policy, StochasticPolicy):
        raise InputError(f"{name} needs a StochasticPolicy, not a {type(policy).__name__}")
    if not trainable_weights(policy):
        raise InputError(f"{name} needs a policy with trainable weights")
