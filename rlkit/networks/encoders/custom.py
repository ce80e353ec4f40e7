"""`encoder=`: a module of the user's, in front of a built-in network's linear layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rlkit.actors.random import trial_observations
from rlkit.checks import InputError
from rlkit.envs.observation_layout import for_convolutions
from rlkit.envs.spec import EnvSpec
from rlkit.networks.encoders.mlp import MLP
from rlkit.networks.layers import check_layers, pickled, prepare_layers
from rlkit.networks.modules import evaluation_mode
from rlkit.networks.precision import lowered

Encoder = Callable[[Tensor], Tensor]  # from flat observations (N, obs_dim) to features (N, ...)


class EncoderNet(nn.Module):
    """`encoder`, and then an MLP, `head`, which its maker adds once `n_features` is known.

    With `scales_pixels`, the encoder gets images scaled by their bounds, as convolutions do.
    """

    head: MLP
    pixel_offset: Tensor
    pixel_scale: Tensor

    def __init__(self, encoder: Encoder, spec: EnvSpec, scales_pixels: bool = False) -> None:
        super().__init__()
        if isinstance(encoder, type) or not callable(encoder):
            raise InputError(
                f"encoder must be a torch module, such as nn.Linear(4, 64), not {encoder!r}"
            )
        # The first weight sets the dtype of the observations, and an encoder may keep another.
        self.register_module("head", None)
        self.encoder, self.scales_pixels = encoder, scales_pixels
        if scales_pixels:
            self._add_pixel_scale(spec)
        self.space = spec.observation_space
        self.to(next(self.parameters(), torch.empty(0)).device)
        with torch.no_grad(), evaluation_mode(self):
            self.n_features = self.trial_outputs([0, 1, 2])[0].numel()
        prepare_layers(self)
        pickled(encoder)  # to refuse now what a snapshot could not hold
        check_layers(self)

    def _add_pixel_scale(self, spec: EnvSpec) -> None:
        n_columns = spec.observation_space.flat_dim
        offset, scale = torch.zeros(n_columns), torch.ones(n_columns)
        for entry in for_convolutions(spec.observation_entries()):
            if entry.layout and entry.kind in ("image", "small image"):
                image = entry.layout
                shape = image.frames, *image.shape
                for flat, numbers in (offset, image.offset), (scale, image.scale):
                    flat[entry.columns].view(shape)[:] = torch.tensor(numbers).view(
                        image.by_channel
                    )
        self.register_buffer("pixel_offset", offset, persistent=False)
        self.register_buffer("pixel_scale", scale, persistent=False)

    def trial_outputs(self, rows: list[int]) -> Tensor:
        """The encoder's output for these made-up observations. It refuses one of a wrong shape."""
        device = next(self.parameters(), torch.empty(0)).device
        obs = torch.tensor(trial_observations(self.space, rows))
        obs = obs.to(device, torch.get_default_dtype())
        name = getattr(self.encoder, "__name__", type(self.encoder).__name__)
        try:
            output = self._encoded(obs)
        except Exception as error:
            raise InputError(
                f"the encoder, {name}, failed on flat observations of the shape "
                f"{tuple(obs.shape)} and the dtype {obs.dtype}: {error}"
            ) from error
        if not (torch.is_tensor(output) and output.shape[:1] == obs.shape[:1] and output.numel()):
            given = tuple(output.shape) if torch.is_tensor(output) else f"a {type(output).__name__}"
            raise InputError(
                f"the encoder, {name}, must return a tensor with a row of features for each "
                f"observation, but for the shape {tuple(obs.shape)} it returned {given}"
            )
        return output

    def _encoded(self, obs: Tensor) -> Tensor:
        if self.scales_pixels:
            return self.encoder((obs - self.pixel_offset) * self.pixel_scale)
        # A copy, because a layer that works in place would write to the batch.
        return self.encoder(obs.clone(memory_format=torch.contiguous_format))

    def features(self, obs: Tensor) -> Tensor:
        """(N, obs_dim) -> (N, n_features)"""
        return lowered(self._encoded, obs).reshape(-1, self.n_features).to(obs.dtype)

    def forward(self, obs: Tensor) -> Tensor:
        """(N, obs_dim) -> (N, n_outputs)"""
        return self.head(self.features(obs))


def has_encoder(network: nn.Module) -> bool:
    return any(isinstance(layer, EncoderNet) for layer in network.modules())
