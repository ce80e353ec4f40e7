"""The feedforward networks of the built-in policies and baselines, from their arguments.

Each function takes the spec of what the network sees. It returns a network from (N, obs_dim) to
(N, n_outputs), and the arguments in the form in which a snapshot stores them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rlkit.checks import InputError, check_bool
from rlkit.envs.spec import EnvSpec
from rlkit.networks.encoders.batch_renorm import BatchRenormMLP
from rlkit.networks.encoders.conv import ConvNet
from rlkit.networks.encoders.custom import Encoder, EncoderNet
from rlkit.networks.encoders.mlp import (
    MLP,
    LayerNormMLP,
    Nonlinearity,
    check_nonlinearity,
    check_sizes,
)

Arguments = dict[str, Any]
Feedforward = MLP | ConvNet | EncoderNet


def mlp_class(
    hidden_sizes: Sequence[int], layer_norm: bool = False, batch_renorm: bool = False
) -> tuple[type[MLP], Arguments]:
    """The MLP with the normalisation that is switched on, if any, and that switch."""
    if check_bool("batch_renorm", batch_renorm):
        return BatchRenormMLP, {"batch_renorm": True}
    if not check_bool("layer_norm", layer_norm):
        return MLP, {}
    if 1 in hidden_sizes:
        raise InputError("layer_norm would make a hidden layer of one unit always 0")
    return LayerNormMLP, {"layer_norm": True}


def mlp_network(
    spec: EnvSpec,
    n_outputs: int,
    hidden_sizes: Sequence[int],
    hidden_nonlinearity: Nonlinearity,
    encoder: Encoder | None,
    scales_pixels: bool = False,
    layer_norm: bool = False,
    batch_renorm: bool = False,
) -> tuple[Feedforward, Arguments]:
    """An MLP, on the observation or on what `encoder` makes of it."""
    sizes = check_sizes("hidden_sizes", hidden_sizes)
    nonlinearity = check_nonlinearity(hidden_nonlinearity)
    mlp, switch = mlp_class(sizes, layer_norm, batch_renorm)
    arguments: Arguments = {"hidden_sizes": sizes, "hidden_nonlinearity": nonlinearity} | switch
    if encoder is None:
        n_inputs = spec.observation_space.flat_dim
        return mlp([n_inputs, *sizes, n_outputs], nonlinearity, output_gain=0.01), arguments
    network = EncoderNet(encoder, spec, scales_pixels)
    network.head = mlp([network.n_features, *sizes, n_outputs], nonlinearity, output_gain=0.01)
    return network, arguments | {"encoder": encoder}


def conv_network(
    spec: EnvSpec,
    n_outputs: int,
    convs: Sequence[Sequence[int] | None],
    hidden_sizes: Sequence[int],
    hidden_nonlinearity: Nonlinearity,
    encoder: Encoder | None,
    layer_norm: bool = False,
) -> tuple[Feedforward, Arguments]:
    """A `ConvNet`, or an MLP on what `encoder` makes of the scaled observation.

    `convs` has the filters, their sizes, their strides and their pads.
    """
    if encoder is None:
        filters, sizes, strides, pads = convs
        mlp, switch = mlp_class(check_sizes("hidden_sizes", hidden_sizes), layer_norm)
        network = ConvNet(
            spec, n_outputs, filters, sizes, strides, pads, hidden_sizes, hidden_nonlinearity, mlp
        )
        return network, network.arguments | switch
    if any(argument is not None for argument in convs):
        raise InputError(
            "an encoder takes the place of the convolutions, so conv_filters, conv_filter_sizes, "
            "conv_strides and conv_pads do not apply"
        )
    return mlp_network(
        spec, n_outputs, hidden_sizes, hidden_nonlinearity, encoder, True, layer_norm
    )


def second_head(network: Feedforward, n_outputs: int) -> MLP:
    """Another MLP like the one that the network ends in, for the same features."""
    mlp = network if isinstance(network, MLP) else network.head
    sizes = [layer.in_features for layer in mlp.layers if isinstance(layer, nn.Linear)]
    return type(mlp)([*sizes, n_outputs], mlp.nonlinearity, output_gain=0.01)


def features_and_head(network: nn.Module, obs: Tensor) -> tuple[Tensor, nn.Module]:
    """The inputs (N, n_features) of a `second_head`, and the rest of the network from there."""
    if isinstance(network, ConvNet | EncoderNet):
        return network.features(obs), network.head
    return obs, network
