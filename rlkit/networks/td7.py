"""The networks of TD7, which read learned embeddings beside the observation and the action.

With n(x) = x / mean|x|:

    zs = n(f(s)),  zsa = h(zs, a)
    mu(s)   = tanh(mlp([n(linear(s)), zs]))
    Q(s, a) = mlp([n(linear(s, a)), zsa, zs])

The policy and the Q function each hold a frozen copy of f and h, which the algorithm renews.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlkit.checks import InputError, check_bool, check_int
from rlkit.envs.recipe import as_spec
from rlkit.networks.encoders.mlp import MLP, check_sizes
from rlkit.networks.policies.bounded import ActionBounds, DeterministicPolicy
from rlkit.networks.policies.built_in import RebuildablePolicy
from rlkit.networks.policies.stochastic import seen_spec
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.networks.selection import keys_for, select
from rlkit.networks.statistics import ObservationStats
from rlkit.tracing.units import traceable
from rlkit.types import EnvLike


def unit_mean(x: Tensor) -> Tensor:
    """Each row of (N, size), divided by the mean of its absolute values."""
    return x * x.abs().mean(1, keepdim=True).clamp(min=1e-8).reciprocal()


def _mlp(sizes: Sequence[int], nonlinearity: str) -> MLP:
    """An MLP with torch's own initialisation, as in the paper. Its biases keep n(x) from 0 / 0."""
    mlp = MLP(sizes, nonlinearity, output_gain=1)
    for layer in mlp.layers:
        assert isinstance(layer, nn.Linear)
        layer.reset_parameters()
    return mlp


class Embedding(nn.Module):
    """f and h, each of three layers of `size` units."""

    def __init__(self, obs_dim: int, action_dim: int, size: int) -> None:
        super().__init__()
        self.f = _mlp([obs_dim, size, size, size], "elu")
        self.h = _mlp([size + action_dim, size, size, size], "elu")

    def of_state(self, obs: Tensor) -> Tensor:
        """zs, (N, size), for the observations as the policy's `forward` gets them."""
        return unit_mean(self.f(obs))

    def of_action(self, zs: Tensor, actions: Tensor) -> Tensor:
        """zsa, (N, size), for actions scaled to [-1, 1]."""
        return self.h(torch.cat([zs, actions], 1))


class _Head(nn.Module):
    """mlp([n(linear(x)), embeddings]). The linear layer has `sizes[0]` units."""

    def __init__(self, n_inputs: int, n_embedded: int, sizes: Sequence[int], nonlinearity: str):
        super().__init__()
        self.linear = _mlp([n_inputs, sizes[0]], nonlinearity)
        self.mlp = _mlp([sizes[0] + n_embedded, *sizes], nonlinearity)

    def forward(self, x: Tensor, *embeddings: Tensor) -> Tensor:
        return self.mlp(torch.cat([unit_mean(self.linear(x)), *embeddings], 1))


def _checked_sizes(hidden_sizes: Sequence[int], embedding_dim: int) -> tuple[tuple[int, ...], int]:
    if not (sizes := check_sizes("hidden_sizes", hidden_sizes)):
        raise InputError("TD7's networks need at least one of hidden_sizes")
    return sizes, check_int("embedding_dim", embedding_dim, limit="hidden_sizes")


class TD7Policy(DeterministicPolicy, RebuildablePolicy):
    """TD7's policy: one action for each observation, from that and from its embedding.

    embedding_dim: the size of the embeddings, and of the layers that make them.
    """

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_sizes: Sequence[int] = (256, 256),
        embedding_dim: int = 256,
        *,
        normalize_obs: bool = False,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(env_spec, normalize_obs, observation_keys=observation_keys)
        self.bounds = ActionBounds(self.action_space, type(self).__name__)
        sizes, size = _checked_sizes(hidden_sizes, embedding_dim)
        obs_dim, action_dim = seen_spec(self).observation_space.flat_dim, self.action_space.flat_dim
        self.network = _Head(obs_dim, size, [*sizes, action_dim], "relu")
        self.embedding = Embedding(obs_dim, action_dim, size).requires_grad_(False)
        self._built_with(hidden_sizes=sizes, embedding_dim=size, normalize_obs=bool(normalize_obs))

    def seen(self, observations: Tensor) -> Tensor:
        """What `forward` and the embedding get of flat observations, as paths hold them."""
        return self._inputs(observations)

    @traceable
    def forward(self, obs: Tensor) -> Tensor:  # type: ignore[override]
        return self.bounds.from_unit(self.network(obs, self.embedding.of_state(obs)).tanh())


class TD7QFunction(BuiltInModule):
    """Both of TD7's critics, which share their embeddings.

    `embedding_dim`, `normalize_obs` and `observation_keys` must be those of the `TD7Policy`.
    """

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_sizes: Sequence[int] = (256, 256),
        embedding_dim: int = 256,
        *,
        normalize_obs: bool = False,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.env_spec = spec = as_spec(env_spec)
        self.bounds = ActionBounds(spec.action_space, type(self).__name__)
        selection = select(spec, keys_for("policy", spec, observation_keys))
        self.observation_selection, self.obs_stats = selection, None
        space = (selection.spec if selection else spec).observation_space
        if check_bool("normalize_obs", normalize_obs):
            self.obs_stats = ObservationStats(space, selection=selection)
        sizes, size = _checked_sizes(hidden_sizes, embedding_dim)
        obs_dim, action_dim = space.flat_dim, spec.action_space.flat_dim
        self.twins = nn.ModuleList(
            _Head(obs_dim + action_dim, 2 * size, [*sizes, 1], "elu") for _ in range(2)
        )
        self.embedding = Embedding(obs_dim, action_dim, size).requires_grad_(False)
        keys = {"observation_keys": selection.keys} if selection else {}
        self._built_with(
            hidden_sizes=sizes, embedding_dim=size, normalize_obs=bool(normalize_obs), **keys
        )

    @traceable
    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Each critic's values, (N, 2), of flat observations and actions as paths hold them."""
        like, obs = self.bounds.centre, torch.as_tensor(observations)
        obs = (self.observation_selection(obs) if self.observation_selection else obs).to(like)
        obs = obs if self.obs_stats is None else self.obs_stats(obs)
        actions = self.bounds.to_unit(torch.as_tensor(actions).to(like))
        zs = self.embedding.of_state(obs)
        zsa, both = self.embedding.of_action(zs, actions), torch.cat([obs, actions], 1)
        return torch.cat([twin(both, zsa, zs) for twin in self.twins], 1)
