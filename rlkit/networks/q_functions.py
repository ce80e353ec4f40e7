"""Q functions of continuous actions."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit import logger
from rlkit.actors.random import trial_observations
from rlkit.checks import InputError, check_bool, check_int
from rlkit.envs.recipe import as_spec
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.networks.encoders.custom import Encoder, EncoderNet
from rlkit.networks.encoders.mlp import Nonlinearity, check_nonlinearity, check_sizes
from rlkit.networks.encoders.networks import mlp_class
from rlkit.networks.layers import refuse_mixed_rows
from rlkit.networks.modules import copy_network, evaluation_mode, trainable_weights
from rlkit.networks.policies.bounded import ActionBounds
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.networks.selection import keys_for, select
from rlkit.networks.statistics import ObservationStats
from rlkit.tracing.units import traceable
from rlkit.types import EnvLike

_NEEDED = "a torch module from (observations, actions) to values, such as ContinuousMLPQFunction"


class ContinuousMLPQFunction(BuiltInModule):
    """Q(s, a) from a multilayer perceptron, for actions in a Box with finite bounds.

    The perceptron gets the observation, and the action scaled to [-1, 1].

    normalize_obs: standardise the observation's real columns by running statistics, `obs_stats`.
    encoder: a module from flat observations (N, obs_dim) to features (N, ...). The Q function
        trains a copy of its own, so one module can be given to a policy and to several critics.
    observation_keys: the entries of a Dict observation that it sees.
    n_quantiles: give so many values for each row, (N, n_quantiles), as TQC needs.
    batch_renorm: renormalise the input of each layer over the batch, as CrossQ needs.
    """

    n_quantiles: int | None = None

    def __init__(
        self,
        env_spec: EnvLike,
        hidden_sizes: Sequence[int] = (256, 256),
        hidden_nonlinearity: Nonlinearity = torch.relu,
        *,
        normalize_obs: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
        n_quantiles: int | None = None,
        batch_renorm: bool = False,
    ) -> None:
        super().__init__()
        self.env_spec = spec = as_spec(env_spec)
        self.bounds = ActionBounds(spec.action_space, type(self).__name__)
        keys = keys_for("critic", spec, observation_keys)
        self.observation_selection = selection = select(spec, keys)
        seen = selection.spec if selection else spec
        self.obs_stats = None
        if check_bool("normalize_obs", normalize_obs):
            self.obs_stats = ObservationStats(seen.observation_space, selection=selection)

        sizes = check_sizes("hidden_sizes", hidden_sizes)
        nonlinearity = check_nonlinearity(hidden_nonlinearity)
        arguments: dict[str, Any] = {"hidden_sizes": sizes, "hidden_nonlinearity": nonlinearity}
        self.encoder_net, n_features = None, seen.observation_space.flat_dim
        if encoder is not None:
            self.encoder_net = copy_network(EncoderNet(encoder, seen))
            arguments["encoder"], n_features = self.encoder_net.encoder, self.encoder_net.n_features
        if selection:
            arguments["observation_keys"] = selection.keys
        n_inputs = n_features + spec.action_space.flat_dim
        if n_quantiles is not None:
            self.n_quantiles = check_int("n_quantiles", n_quantiles, limit="hidden_sizes")
            arguments["n_quantiles"] = self.n_quantiles
        mlp, switch = mlp_class(sizes, batch_renorm=batch_renorm)
        self.network = mlp([n_inputs, *sizes, n_quantiles or 1], nonlinearity, output_gain=0.01)
        self._built_with(**arguments, **switch, normalize_obs=bool(normalize_obs))

    @traceable
    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The values (N,) of flat observations and actions, as paths hold them."""
        like = self.bounds.centre
        obs, actions = torch.as_tensor(observations), torch.as_tensor(actions).to(like)
        obs = (self.observation_selection(obs) if self.observation_selection else obs).to(like)
        if self.obs_stats is not None:
            obs = self.obs_stats(obs)
        if self.encoder_net is not None:
            obs = self.encoder_net.features(obs)
        values = self.network(torch.cat([obs, self.bounds.to_unit(actions)], 1))
        return values if self.n_quantiles else values[:, 0]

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
        """Each critic's values: (n_critics, N), or (n_critics, N, ...) for several in a row."""
        actions = self.bounds.clip(actions)
        values = [qf(observations, actions) for qf in self.members]
        return torch.stack([q.reshape(-1) if q.shape[1:] == (1,) else q for q in values])

    def __getitem__(self, index: int) -> nn.Module:
        return self.members[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)


def lowest_value(values: Tensor) -> Tensor:
    """The minimum (N,) over what `Critics` gave, for the code that needs one value for each row."""
    return one_value_each(values).amin(0)


def one_value_each(values: Tensor) -> Tensor:
    """The values that `Critics` gave. It refuses any other shape than (n_critics, N)."""
    if values.ndim != 2:
        raise InputError(
            "the built-in losses need a Q function whose forward returns one value for each row, "
            f"not {tuple(values.shape[2:])} of them; use TQC, or override critic_loss and "
            "policy_loss"
        )
    return values


def make_critics(
    qf: nn.Module | Sequence[nn.Module], n: int, spec: EnvSpec, bounds: ActionBounds
) -> Critics:
    """The critics from a list of Q functions, or from one and n - 1 copies of it.

    No two of them have equal weights.
    """
    listed = list(qf) if isinstance(qf, list | tuple | nn.ModuleList) else []
    members = [_checked(member, spec) for member in listed or [qf]]
    if len(set(map(id, members))) < len(members):
        raise InputError("qf lists one Q function twice; pass it alone, and it gets a twin")
    members += [] if listed else [copy_network(members[0]) for _ in range(n - 1)]
    for index, member in enumerate(members):
        if _has_equal(member, members[:index]):
            _draw_new_weights(member)
            if _has_equal(member, members[:index]):
                raise InputError(
                    f"{type(member).__name__} has no layer with reset_parameters(), so its twin "
                    "would stay equal to it; pass a list of two different Q functions as qf"
                )
            if listed:
                logger.log(f"qf[{index}] was equal to an earlier critic, so it got new weights")
    return Critics(members, bounds)


def _has_equal(qf: nn.Module, others: Sequence[nn.Module]) -> bool:
    """Whether another critic has the same weights. The two would stay equal as they learn."""
    own, *theirs = (list(each.parameters()) for each in (qf, *others))
    return any(len(own) == len(other) and all(map(torch.equal, own, other)) for other in theirs)


def trial_values(qf: nn.Module, spec: EnvSpec, rows: list[int]) -> Tensor:
    """What a Q function, or `Critics`, gives in evaluation mode for these made-up rows."""
    device = next(qf.parameters(), torch.empty(0)).device
    inputs = [
        torch.tensor(trial_observations(space, rows).astype(space.flat_dtype), device=device)
        for space in (spec.observation_space, spec.action_space)
    ]
    try:
        with torch.no_grad(), evaluation_mode(qf):
            return qf(*inputs)
    except Exception as error:
        name, shapes = type(qf).__name__, " and ".join(str(tuple(x.shape)) for x in inputs)
        raise InputError(f"qf must be {_NEEDED}, but {name} failed on {shapes}: {error}") from error


def _checked(qf: object, spec: EnvSpec) -> nn.Module:
    """Refuse what is no Q function. The trial also gives lazy layers their weights."""
    if not isinstance(qf, nn.Module):
        raise InputError(f"qf must be {_NEEDED}, or a list of them, not {qf!r}")
    if isinstance(made_for := getattr(qf, "env_spec", None), EnvSpec):
        check_fit("Q function", made_for, spec)
    name, values = type(qf).__name__, trial_values(qf, spec, [0, 1, 2])
    if not (torch.is_tensor(values) and values.shape[:1] == (3,)):
        raise InputError(f"{name}.forward must return a tensor with a value for each row")
    if not trainable_weights(qf):
        raise InputError(f"{name} has no trainable weights")
    refuse_mixed_rows(qf, lambda network, rows: trial_values(network, spec, rows))
    return qf


def _draw_new_weights(module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None)  # torch's convention
    if reset is not None and trainable_weights(module):
        reset()
    else:
        for child in module.children():
            _draw_new_weights(child)
