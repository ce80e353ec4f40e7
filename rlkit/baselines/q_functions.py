"""Q functions of continuous actions."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.checks import InputError, check_bool
from rlkit.envs.recipe import as_spec
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.policies.bounded import ActionBounds
from rlkit.policies.encoders.custom import EncoderNet
from rlkit.policies.encoders.mlp import MLP, check_nonlinearity, check_sizes
from rlkit.policies.layers import trial_observations
from rlkit.policies.modules import copy_network, evaluation_mode, trainable_weights
from rlkit.policies.selection import select
from rlkit.policies.statistics import ObservationStats
from rlkit.policies.stock import StockModule
from rlkit.run.keys import Keys
from rlkit.tracing.marks import traceable


class ContinuousMLPQFunction(StockModule):
    """Q(s, a) from a multilayer perceptron, for actions in a Box with finite bounds.

    The perceptron gets the observation, and the action scaled to [-1, 1].

    normalize_obs: standardise the observation's real columns by running statistics, `obs_stats`.
    encoder: a module from flat observations (N, obs_dim) to features (N, ...). The Q function
        trains a copy of its own, so one module can be given to a policy and to several critics.
    observation_keys: the entries of a Dict observation that it sees.
    """

    __rlkit_keys__ = Keys(fixed={"selection": "__rlkit_selection__"})

    def __init__(
        self,
        env_spec: Any,
        hidden_sizes: Sequence[int] = (256, 256),
        hidden_nonlinearity: Any = torch.relu,
        *,
        normalize_obs: bool = False,
        encoder: Any = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.env_spec = spec = as_spec(env_spec)
        self.bounds = ActionBounds(spec.action_space, type(self).__name__)
        self.__rlkit_selection__ = selection = select(spec, observation_keys)
        seen = selection.spec if selection else spec
        self.obs_stats = None
        if check_bool("normalize_obs", normalize_obs):
            self.obs_stats = ObservationStats(seen.observation_space, selection=selection)

        sizes = check_sizes("hidden_sizes", hidden_sizes)
        nonlinearity = check_nonlinearity(hidden_nonlinearity)
        arguments = {"hidden_sizes": sizes, "hidden_nonlinearity": nonlinearity}
        self.encoder_net, n_features = None, seen.observation_space.flat_dim
        if encoder is not None:
            self.encoder_net = copy_network(EncoderNet(encoder, seen))
            arguments["encoder"], n_features = self.encoder_net.encoder, self.encoder_net.n_features
        if selection:
            arguments["observation_keys"] = selection.keys
        n_inputs = n_features + spec.action_space.flat_dim
        self.network = MLP([n_inputs, *sizes, 1], nonlinearity, output_gain=0.01)
        self._built_with(**arguments, normalize_obs=bool(normalize_obs))

    @traceable
    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The values (N,) of flat observations and actions, as paths hold them."""
        like = self.bounds.centre
        obs, actions = torch.as_tensor(observations), torch.as_tensor(actions).to(like)
        obs = (self.__rlkit_selection__(obs) if self.__rlkit_selection__ else obs).to(like)
        if self.obs_stats is not None:
            obs = self.obs_stats(obs)
        if self.encoder_net is not None:
            obs = self.encoder_net.features(obs)
        return self.network(torch.cat([obs, self.bounds.to_unit(actions)], 1))[:, 0]

    def reset_parameters(self) -> None:
        """Draw new weights for the perceptron. The encoder keeps its own."""
        self.network.initialize(output_gain=0.01)


class Critics(nn.Module):
    """Q functions that are called together, and that can be indexed like a list.

    They get actions clipped as the env does. Past the bounds Q is never trained, and a policy that
    could go there would chase its errors.
    """

    def __init__(self, members: Sequence[nn.Module], bounds: ActionBounds) -> None:
        super().__init__()
        self.members, self.bounds = nn.ModuleList(members), bounds

    @traceable
    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """(n_critics, N)"""
        actions = self.bounds.clip(actions)
        return torch.stack([qf(observations, actions).reshape(-1) for qf in self.members])

    def __getitem__(self, index: int) -> nn.Module:
        return self.members[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)


def make_critics(qf: Any, n: int, spec: EnvSpec, bounds: ActionBounds) -> Critics:
    """From a list of Q functions; or from one, with n - 1 copies of it that have new weights."""
    if not (isinstance(qf, list | tuple | nn.ModuleList) and len(qf)):
        return Critics([_checked(qf, spec), *(_twin_of(qf) for _ in range(n - 1))], bounds)
    if len(set(map(id, qf))) < len(qf):
        raise InputError("qf lists one Q function twice; pass it alone, and it gets a twin")
    return Critics([_checked(member, spec) for member in qf], bounds)


def _checked(qf: Any, spec: EnvSpec) -> nn.Module:
    """Call it once, which also gives lazy layers their weights."""
    needed = "a torch module from (observations, actions) to values, such as ContinuousMLPQFunction"
    if not isinstance(qf, nn.Module):
        raise InputError(f"qf must be {needed}, or a list of them, not {qf!r}")
    if isinstance(made_for := getattr(qf, "env_spec", None), EnvSpec):
        check_fit("Q function", made_for, spec)
    device = next(qf.parameters(), torch.empty(0)).device
    inputs = [
        torch.tensor(trial_observations(space, [0, 1, 2]).astype(space.flat_dtype), device=device)
        for space in (spec.observation_space, spec.action_space)
    ]
    name, shapes = type(qf).__name__, " and ".join(str(tuple(x.shape)) for x in inputs)
    try:
        with torch.no_grad(), evaluation_mode(qf):
            values = qf(*inputs)
    except Exception as error:
        raise InputError(f"qf must be {needed}, but {name} failed on {shapes}: {error}") from error
    if getattr(values, "shape", None) not in ((3,), (3, 1)):
        raise InputError(f"{name}.forward must return a tensor with one value for each row")
    if not trainable_weights(qf):
        raise InputError(f"{name} has no trainable weights")
    return qf


def _twin_of(qf: nn.Module) -> nn.Module:
    _draw_new_weights(twin := copy_network(qf))
    if all(map(torch.equal, qf.parameters(), twin.parameters())):
        raise InputError(
            f"{type(qf).__name__} has no layer with reset_parameters(), so its twin would stay "
            "equal to it; pass a list of two Q functions as qf"
        )
    return twin


def _draw_new_weights(module: Any) -> None:
    if hasattr(module, "reset_parameters") and trainable_weights(module):
        module.reset_parameters()
    else:
        for child in module.children():
            _draw_new_weights(child)
