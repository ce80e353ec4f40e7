"""Convolutional networks, for observations that are or hold an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit.checks import InputError, check_int
from rlkit.policies.encoders.mlp import (
    MLP,
    check_nonlinearity,
    check_sizes,
    check_weights,
    initialized,
)
from rlkit.run.keys import Keys

# Filters, their sizes and their strides: DQN's (Mnih et al., 2015), and a stack for small images.
_LARGE, _SMALL = ((32, 64, 64), (8, 4, 3), (4, 2, 1)), ((16, 32), (3, 3), (1, 2))


@dataclass(frozen=True)
class ImageLayout:
    """Where flat observations hold an image."""

    __rlkit_keys__ = Keys(
        fixed={
            "columns": "columns",
            "shape": "shape",
            "channels_first": "channels_first",
            "scale": "scale",
            "frames": "frames",
        }
    )
    columns: slice
    shape: tuple[int, int, int]
    channels_first: bool
    scale: float
    frames: int = 1  # of that shape, one after another; a network sees them as more channels

    __rlkit_constant__ = True


def find_image(space: Any) -> ImageLayout | None:
    """The first Box with two to four axes: [frames,] then a picture, whose channels are the shorter
    of its outer axes."""
    for leaf, columns in space.leaves():
        if isinstance(leaf, spaces.Box) and len(leaf.shape) in (2, 3, 4):
            *frames, a, b, c = leaf.shape if len(leaf.shape) > 2 else (*leaf.shape, 1)
            scale = 1 / max(1, int(leaf.high.max())) if leaf.dtype == np.uint8 else 1.0
            return ImageLayout(columns, (a, b, c), a < c, scale, *frames)
    return None


class ConvNet(nn.Module):
    """Convolutions on the image, then an MLP on their outputs and any other columns."""

    __rlkit_keys__ = Keys(fixed={"image": "image", "arguments": "arguments"})

    def __init__(
        self,
        space: Any,
        n_outputs: int,
        conv_filters: Sequence[int] | None,
        conv_filter_sizes: Sequence[int] | None,
        conv_strides: Sequence[int] | None,
        conv_pads: Sequence[int] | None,
        hidden_sizes: Sequence[int],
        hidden_nonlinearity: Any,
    ) -> None:
        super().__init__()
        if (image := find_image(space)) is None:
            raise InputError(f"a convolutional network needs a Box with 2 to 4 axes, not {space}")
        self.image = image
        channels, *sides = image.shape if image.channels_first else np.roll(image.shape, 1).tolist()
        channels *= image.frames
        given = conv_filters, conv_filter_sizes, conv_strides
        defaults = _LARGE if min(sides) >= 36 else _SMALL
        filters, sizes, strides = (
            check_sizes(f"conv_{name}", default if chosen is None else chosen)
            for name, chosen, default in zip(
                ("filters", "filter_sizes", "strides"), given, defaults, strict=True
            )
        )
        if conv_pads is None and (filters, sizes, strides) == _SMALL:
            conv_pads = 0, 1  # or the stride would miss the last row and column of an even size
        pads = tuple(check_int("each of conv_pads", p, 0) for p in conv_pads or [0] * len(filters))
        if not len(filters) == len(sizes) == len(strides) == len(pads):
            raise InputError(
                "conv_filters, conv_filter_sizes, conv_strides and conv_pads need one length"
            )
        shapes = []
        for n_filters, size, stride, pad in zip(filters, sizes, strides, pads, strict=True):
            shapes.append((channels, n_filters, size, stride, pad))
            channels, sides = n_filters, [(side + 2 * pad - size) // stride + 1 for side in sides]
            if min(sides) < 1:
                raise InputError(
                    f"an image of shape {image.shape} is too small for conv_filter_sizes {sizes}"
                )
        n_others = space.flat_dim - image.frames * math.prod(image.shape)
        n_features = channels * math.prod(sides) + n_others
        hidden_sizes = check_sizes("hidden_sizes", hidden_sizes)
        nonlinearity = check_nonlinearity(hidden_nonlinearity)
        n_in_convs = sum(n_in * n_out * size**2 for n_in, n_out, size, _, _ in shapes)
        check_weights(n_in_convs + n_features * (*hidden_sizes, n_outputs)[0])
        self.convs = nn.ModuleList(initialized(nn.Conv2d(*shape)) for shape in shapes)
        self.head = MLP([n_features, *hidden_sizes, n_outputs], nonlinearity, output_gain=0.01)
        self.arguments = {
            "conv_filters": filters,
            "conv_filter_sizes": sizes,
            "conv_strides": strides,
            "conv_pads": pads,
            "hidden_sizes": hidden_sizes,
            "hidden_nonlinearity": nonlinearity,
        }

    def forward(self, obs: Tensor) -> Tensor:
        """(N, obs_dim) -> (N, n_outputs)"""
        return self.head(self.features(obs))

    def features(self, obs: Tensor) -> Tensor:
        """The last convolution's outputs, and the columns that are not the image: (N, n)."""
        image, columns = self.image, self.image.columns
        x = obs[:, columns].reshape(-1, image.frames, *image.shape) * image.scale
        x = (x if image.channels_first else x.permute(0, 1, 4, 2, 3)).flatten(1, 2)
        for conv in self.convs:
            x = self.head.activate(conv(x))
        return torch.cat([x.flatten(1), obs[:, : columns.start], obs[:, columns.stop :]], 1)
