"""The policy for images: convolutions, and a categorical head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from rlkit.policies.built_in import DISCRETE, BuiltInPolicy
from rlkit.policies.encoders.conv import ConvNet
from rlkit.tracing.marks import traceable


class CategoricalConvPolicy(BuiltInPolicy):
    """For images and discrete actions. uint8 pixels are scaled to [0, 1].

    The default convolutions are DQN's for an image of 36 pixels a side or more, and else 16 and 32
    filters of size 3.
    """

    _kinds = DISCRETE

    def __init__(
        self,
        env_spec: Any,
        conv_filters: Sequence[int] | None = None,
        conv_filter_sizes: Sequence[int] | None = None,
        conv_strides: Sequence[int] | None = None,
        conv_pads: Sequence[int] | None = None,
        hidden_sizes: Sequence[int] = (128,),
        hidden_nonlinearity: Any = torch.relu,
    ) -> None:
        super().__init__(env_spec, normalize_obs=False)
        convs = conv_filters, conv_filter_sizes, conv_strides, conv_pads
        space, n_outputs = self.observation_space, self.action_space.flat_dim
        self.network = ConvNet(space, n_outputs, *convs, hidden_sizes, hidden_nonlinearity)
        self._add_empty_log_std()
        self._built_with(**self.network.arguments)

    @traceable
    def forward(self, obs: Tensor) -> Distribution:
        return self._distribution_head(self.network(obs))
