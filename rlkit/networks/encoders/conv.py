"""Convolutional networks, for observations that are or hold images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.checks import InputError, check_int
from rlkit.envs.observation_layout import ImageLayout, for_convolutions
from rlkit.envs.spec import EnvSpec
from rlkit.networks.encoders.mlp import (
    MLP,
    LayerNormMLP,
    Nonlinearity,
    check_nonlinearity,
    check_sizes,
    check_weights,
    initialized,
)
from rlkit.networks.precision import lowered

# Filters, their sizes and their strides: DQN's (Mnih et al., 2015), and a stack for small images.
_LARGE, _SMALL = ((32, 64, 64), (8, 4, 3), (4, 2, 1)), ((16, 32), (3, 3), (1, 2))
_ARGUMENTS = ("conv_filters", "conv_filter_sizes", "conv_strides", "conv_pads")
_Sizes = tuple[tuple[int, ...], ...]  # a value for each of those arguments
_FEWEST_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 32, 2**19  # about what a core's cache holds
_MORE_ON_A_GPU = 64  # where the parts only save memory


def _conv_sizes(image: ImageLayout, given: Sequence[Sequence[int] | None]) -> _Sizes:
    """The given arguments, with this image's defaults in place of None."""
    defaults = _LARGE if min(image.sides) >= 36 else _SMALL
    filters, sizes, strides = (
        check_sizes(name, default if chosen is None else chosen)
        for name, chosen, default in zip(_ARGUMENTS, given, defaults, strict=False)
    )
    pads = given[-1]
    if pads is None and (filters, sizes, strides) == _SMALL:
        pads = 0, 1  # or the stride would miss the last row and column of an even size
    pads = tuple(
        check_int("each of conv_pads", pad, 0, limit="conv_pads")
        for pad in pads or [0] * len(filters)
    )
    if not len(filters) == len(sizes) == len(strides) == len(pads):
        raise InputError(
            "conv_filters, conv_filter_sizes, conv_strides and conv_pads need one length"
        )
    return filters, sizes, strides, pads


def _conv_shapes(
    image: ImageLayout, sizes: _Sizes
) -> tuple[list[tuple[int, int, int, int, int]], int]:
    """The arguments of each Conv2d, and the number of outputs: 0 if the image is too small."""
    shapes, channels, sides = [], image.channels * image.frames, list(image.sides)
    for n_filters, size, stride, pad in zip(*sizes, strict=True):
        shapes.append((channels, n_filters, size, stride, pad))
        channels, sides = n_filters, [(side + 2 * pad - size) // stride + 1 for side in sides]
        if min(sides) < 1:
            return shapes, 0
    return shapes, channels * math.prod(sides)


def _constant(like: Tensor, numbers: float | tuple[float, ...]) -> Tensor:
    if like.is_cuda:  # a copy from the host would wait, and a CUDA graph cannot hold one
        return torch.stack([like.new_full((), x) for x in np.ravel(numbers).tolist()])
    return like.new_tensor(numbers)


def _scaled(obs: Tensor, image: ImageLayout) -> Tensor:
    pixels = obs[:, image.columns]
    if not (isinstance(image.scale, tuple) or isinstance(image.offset, tuple)):
        return (pixels - image.offset if image.offset else pixels) * image.scale
    offset, scale = (_constant(obs, x).view(image.by_channel) for x in (image.offset, image.scale))
    return ((pixels.reshape(-1, image.frames, *image.shape) - offset) * scale).flatten(1)


class ConvNet(nn.Module):
    """Convolutions on each image, then an MLP on their outputs and the other columns.

    `convs` are those of the first image, `image`. `more_convs` are those of `more_images`.
    """

    more_images: tuple[ImageLayout, ...] = ()
    small_images: tuple[ImageLayout, ...] = ()  # scaled, but not convolved
    more_convs: nn.ModuleList

    def __init__(
        self,
        spec: EnvSpec,
        n_outputs: int,
        conv_filters: Sequence[int] | None,
        conv_filter_sizes: Sequence[int] | None,
        conv_strides: Sequence[int] | None,
        conv_pads: Sequence[int] | None,
        hidden_sizes: Sequence[int],
        hidden_nonlinearity: Nonlinearity,
        mlp: type[MLP] = MLP,
    ) -> None:
        super().__init__()
        space, entries = spec.observation_space, for_convolutions(spec.observation_entries())
        images = [entry.layout for entry in entries if entry.layout and entry.kind == "image"]
        if not images:
            unless = " that read_as does not call a vector" if spec.read_as else ""
            raise InputError(
                f"a convolutional network needs a Box with 2 to 4 axes{unless}, not {space}"
            )
        self.image, self.more_images = images[0], tuple(images[1:])
        self.small_images = tuple(e.layout for e in entries if e.layout and e.kind == "small image")

        given = conv_filters, conv_filter_sizes, conv_strides, conv_pads
        sizes = [_conv_sizes(image, given) for image in images]
        stacks = list(map(_conv_shapes, images, sizes))
        for index, image in enumerate(images):
            if not stacks[index][1] and any(n for _, n in stacks):  # they are another image's sizes
                stacks[index] = _conv_shapes(image, _conv_sizes(image, [None] * len(given)))
        for image, its_sizes, (_, n) in zip(images, sizes, stacks, strict=True):
            if not n:
                raise InputError(
                    f"an image of shape {image.shape} is too small for conv_filter_sizes "
                    f"{its_sizes[1]}"
                )
        n_pixels = sum(image.frames * math.prod(image.shape) for image in images)
        n_features = sum(n for _, n in stacks) + space.flat_dim - n_pixels
        hidden_sizes = check_sizes("hidden_sizes", hidden_sizes)
        nonlinearity = check_nonlinearity(hidden_nonlinearity)
        n_in_convs = sum(s[0] * s[1] * s[2] ** 2 for shapes, _ in stacks for s in shapes)
        check_weights(n_in_convs + n_features * (*hidden_sizes, n_outputs)[0])
        self.convs, *more_convs = (
            nn.ModuleList(initialized(nn.Conv2d(*shape)) for shape in shapes)
            for shapes, _ in stacks
        )
        if more_convs:
            self.more_convs = nn.ModuleList(more_convs)
        self.head = mlp([n_features, *hidden_sizes, n_outputs], nonlinearity, output_gain=0.01)
        # With several images a default stays None, since it differs between them.
        self.arguments: dict[str, Any] = {
            name: None if more_convs and chosen is None else value
            for name, chosen, value in zip(_ARGUMENTS, given, sizes[0], strict=True)
        } | {"hidden_sizes": hidden_sizes, "hidden_nonlinearity": nonlinearity}

    def forward(self, obs: Tensor) -> Tensor:
        """(N, obs_dim) -> (N, n_outputs)"""
        return self.head(self.features(obs))

    def features(self, obs: Tensor) -> Tensor:
        """Each image's last convolution's outputs, and then the other columns: (N, n)."""
        # With no gradient to keep activations for, a large batch is quicker in parts.
        n_rows = max(_FEWEST_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // obs.shape[1])
        n_rows *= _MORE_ON_A_GPU if obs.is_cuda else 1
        if not (torch.is_grad_enabled() or torch.compiler.is_exporting()) and len(obs) > n_rows:
            return torch.cat([self.features(part) for part in obs.split(n_rows)])
        images = self.image, *self.more_images
        stacks = self.convs, *(self.more_convs if self.more_images else ())
        features = [
            lowered(self._convolved, obs, *pair) for pair in zip(images, stacks, strict=True)
        ]
        start = 0
        for image in sorted((*images, *self.small_images), key=lambda image: image.columns.start):
            features.append(obs[:, start : image.columns.start])
            if image in self.small_images:
                features.append(_scaled(obs, image))
            start = image.columns.stop
        return torch.cat([*features, obs[:, start:]], 1)

    def _convolved(self, obs: Tensor, image: ImageLayout, convs: nn.Module) -> Tensor:
        x = _scaled(obs, image).reshape(-1, image.frames, *image.shape)
        x = (x if image.channels_first else x.permute(0, 1, 4, 2, 3)).flatten(1, 2)
        for conv in convs.children():
            x = conv(x)
            if isinstance(self.head, LayerNormMLP):  # over all channels and positions
                x = self.head.activate(x.flatten(1)).unflatten(1, x.shape[1:])
            else:
                x = self.head.activate(x)
        return x.flatten(1)
