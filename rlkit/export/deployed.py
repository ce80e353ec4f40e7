"""A policy as one function from raw observations to the env's actions, fit for tracing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch import distributions as td

from rlkit.actors.base import state_dim_of
from rlkit.envs.bounds import centre_and_radius
from rlkit.envs.spaces import Text
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.selection import needed_to_act


def named_leaves(space: spaces.Space, name: str) -> Iterator[tuple[str, Any]]:
    """The members of a space in the order of the flat vector, with names such as `action.arm`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from named_leaves(member, f"{name}.{key}")
    elif not isinstance(space, Text):
        yield name, space


class Deployed(nn.Module):
    """A policy without its noise, from the leaves of an observation to those of an action.

    `env_actions` is the env's own space: the policy's, unless `normalize` lies between them.

    `scale` is the mean and the deviation, each (obs_dim,), by which a wrapper normalised.
    """

    def __init__(
        self,
        policy: StochasticPolicy,
        env_actions: spaces.Space,
        scale: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        super().__init__()
        self.scale = scale and [torch.tensor(np.ravel(part)).float() for part in scale]
        self.policy, self.is_recurrent = policy, state_dim_of(policy) > 0
        self.needed = needed_to_act(policy.env_spec, policy.observation_selection)
        space = (self.needed.spec if self.needed else policy).observation_space
        self.observations = dict(named_leaves(space, "observation"))
        self.actions = dict(named_leaves(env_actions, "action"))
        self.input_names = [*self.observations, *["state"] * self.is_recurrent]
        self.output_names = [*self.actions, *["next_state"] * self.is_recurrent]

    def example(self, n: int) -> tuple[Tensor, ...]:
        inputs = []
        for leaf in self.observations.values():
            value = np.broadcast_to(getattr(leaf, "start", 1), (n, *leaf.shape))
            inputs.append(torch.tensor(value).to(_dtype(leaf)))
        if self.is_recurrent:
            inputs.append(torch.zeros(n, state_dim_of(self.policy)))
        return tuple(inputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        flat = torch.cat(list(map(_flat, self.observations.values(), inputs)), 1)
        if self.needed:
            flat = self._among_zeros(flat, self.needed.columns)
        if self.scale:
            flat = (flat - self.scale[0]) / self.scale[1]
        state = inputs[len(self.observations) :]
        step = self.policy.acting_step(_deterministic_action, flat, *state)
        pairs = zip(self.policy.action_space.leaves(), self.actions.values(), strict=True)
        outputs = [_value(leaf, real, step["actions"][:, at]) for (leaf, at), real in pairs]
        return (*outputs, step["state"]) if self.is_recurrent else tuple(outputs)

    def _among_zeros(self, flat: Tensor, columns: tuple[slice, ...]) -> Tensor:
        """Put these `columns` of the observations in their places among zeros, (N, obs_dim)."""
        parts = flat.split([part.stop - part.start for part in columns], 1)
        starts = [part.start for part in columns[1:]] + [self.policy.observation_space.flat_dim]
        pairs = zip(parts, columns, starts, strict=True)
        padded = [nn.functional.pad(part, (0, start - at.stop)) for part, at, start in pairs]
        return nn.functional.pad(torch.cat(padded, 1), (columns[0].start, 0))


def _dtype(leaf: spaces.Space) -> torch.dtype:
    if isinstance(leaf, spaces.Box) and leaf.low.dtype.kind == "f":
        return torch.float32
    return torch.uint8 if isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 else torch.int64


def _flat(leaf: Any, value: Tensor) -> Tensor:
    kind, sizes = leaf.kind_and_sizes()
    if kind != "categorical":
        return value.reshape(-1, leaf.flat_dim).float()
    rows, firsts = value.reshape(-1, len(sizes)), np.ravel(leaf.start).tolist()
    hot = [
        rows[:, index, None] == torch.arange(first, first + size)
        for index, (first, size) in enumerate(zip(firsts, sizes, strict=True))
    ]
    return torch.cat(hot, 1).float()


def _value(leaf: Any, real: Any, flat: Tensor) -> Tensor:
    kind, sizes = leaf.kind_and_sizes()
    if kind == "categorical":
        value = torch.stack([part.argmax(1) for part in flat.split(sizes, 1)], 1)
        value = value + torch.tensor(np.ravel(leaf.start))
    elif kind == "bernoulli":
        value = flat > 0.5
    else:
        low, high = (np.ravel(bound).astype(float) for bound in (real.low, real.high))
        value = flat
        if leaf is not real:
            centre, radius = (torch.tensor(np.ravel(x)).float() for x in centre_and_radius(real))
            value = centre + flat * radius
        value = value if real.low.dtype.kind == "f" else value.round()
        value = value.maximum(torch.tensor(low).float()).minimum(torch.tensor(high).float())
    return value.reshape(-1, *real.shape).to(_dtype(real))


def _deterministic_action(dist: td.Distribution) -> Tensor:
    """Find the action without noise as the policies do, but with no branch on the numbers."""
    if isinstance(dist, td.Independent | td.TransformedDistribution):
        action = _deterministic_action(dist.base_dist)
        for transform in getattr(dist, "transforms", ()):
            action = transform(action)
        return action
    if isinstance(dist, td.Bernoulli):
        return dist.logits > 0
    try:
        mode = dist.mode
    except NotImplementedError:
        return dist.mean
    return mode.where(~mode.isnan(), dist.mean) if isinstance(dist, td.Beta) else mode
