"""Policies for images, whose encoder is convolutional."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from rlkit.networks.encoders.custom import Encoder
from rlkit.networks.encoders.mlp import Nonlinearity
from rlkit.networks.encoders.networks import conv_network
from rlkit.networks.policies.built_in import DISCRETE, REAL, BuiltInPolicy
from rlkit.networks.policies.stochastic import seen_spec
from rlkit.networks.statistics import stats_beside_images
from rlkit.tracing.units import traceable
from rlkit.types import EnvLike


class ConvPolicy(BuiltInPolicy):
    """A convolutional policy for any action space. Each image is first scaled by its bounds.

    The default convolutions are DQN's for an image of 36 pixels a side or more, and else 16 and 32
    filters of size 3. `normalize_obs` standardises the Box entries that are not scaled so. An
    `encoder` takes the place of the convolutions, and gets flat observations with scaled pixels.
    The other arguments are those of `MLPPolicy`.
    """

    def __init__(
        self,
        env_spec: EnvLike,
        conv_filters: Sequence[int] | None = None,
        conv_filter_sizes: Sequence[int] | None = None,
        conv_strides: Sequence[int] | None = None,
        conv_pads: Sequence[int] | None = None,
        hidden_sizes: Sequence[int] = (128,),
        hidden_nonlinearity: Nonlinearity = torch.relu,
        *,
        learn_std: bool = True,
        init_std: float = 1.0,
        min_std: float = 1e-6,
        normalize_obs: bool = False,
        normalize_actions: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(env_spec, normalize_obs=False, observation_keys=observation_keys)
        convs = conv_filters, conv_filter_sizes, conv_strides, conv_pads
        spec, n_outputs = seen_spec(self), self.action_space.flat_dim
        self.network, arguments = conv_network(
            spec, n_outputs, convs, hidden_sizes, hidden_nonlinearity, encoder
        )
        self.obs_stats = stats_beside_images(spec, normalize_obs, self.observation_selection)
        self._built_with(
            **arguments,
            **({"normalize_obs": True} if normalize_obs else {}),
            **self._add_log_std(learn_std, init_std, min_std),
            **self._add_action_scale(normalize_actions),
        )

    @traceable
    def forward(self, obs: Tensor) -> Distribution:
        return self._distribution_head(self.network(obs))


class GaussianConvPolicy(ConvPolicy):
    """A convolutional policy for Box actions. Its agent infos are `mean` and `log_std`."""

    _kinds = REAL


class CategoricalConvPolicy(ConvPolicy):
    """A convolutional policy for discrete actions. Its agent info is `prob`."""

    _kinds = DISCRETE

    def __init__(
        self,
        env_spec: EnvLike,
        conv_filters: Sequence[int] | None = None,
        conv_filter_sizes: Sequence[int] | None = None,
        conv_strides: Sequence[int] | None = None,
        conv_pads: Sequence[int] | None = None,
        hidden_sizes: Sequence[int] = (128,),
        hidden_nonlinearity: Nonlinearity = torch.relu,
        *,
        normalize_obs: bool = False,
        encoder: Encoder | None = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        convs = conv_filters, conv_filter_sizes, conv_strides, conv_pads
        super().__init__(
            env_spec,
            *convs,
            hidden_sizes,
            hidden_nonlinearity,
            normalize_obs=normalize_obs,
            encoder=encoder,
            observation_keys=observation_keys,
        )
