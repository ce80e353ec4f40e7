"""How a buffer lays out observations: frame by frame, and each member in its own dtype."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import ActionWrapper, RewardWrapper
from gymnasium.wrappers import FrameStackObservation, RecordEpisodeStatistics, TimeLimit

from rlkit.envs.recipe import EnvRecipe, probe
from rlkit.envs.rewards import ReducedReward
from rlkit.envs.spec import EnvSpec, layers

_KEEP_OBSERVATIONS = (
    ActionWrapper,
    RewardWrapper,
    RecordEpisodeStatistics,
    TimeLimit,
    ReducedReward,
)


class Member(NamedTuple):
    """Columns of a flat observation that belong to one Box, Discrete or the like."""

    start: int
    stop: int
    dtype: str


def members_of(space: Any) -> list[Member]:
    return [
        Member(columns.start, columns.stop, np.dtype(leaf.flat_dtype).name)
        for leaf, columns in space.leaves()
    ]


def stacked(frames: list[np.ndarray]) -> np.ndarray:
    """Flat observations from each member's frames, (n, stack, size). As in gymnasium's
    FrameStackObservation, each member is stacked by itself, with its oldest frame first."""
    flat = [member.reshape(len(member), -1) for member in frames]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, 1)


def newest_frames(observations: np.ndarray, members: list[Member], stack: int) -> np.ndarray:
    """The newest frame of each stacked observation, from (..., stack * frame_dim) to
    (..., frame_dim). `members` describe one frame."""
    parts = [
        observations[..., stack * m.stop - (m.stop - m.start) : stack * m.stop] for m in members
    ]
    return np.concatenate(parts, -1)


def frame_stack_of(recipe: EnvRecipe) -> tuple[int, EnvSpec]:
    """The stack size and a frame's spec, if the env's observations are gymnasium's frame stacks."""
    if recipe.origin.n_shards or not recipe.__rlkit_may_stack_frames__():
        return 1, recipe.spec
    with probe(recipe.origin) as env:
        for layer in layers(env):
            if type(layer) is FrameStackObservation and layer.padding_type == "reset":
                frame = EnvSpec(layer.env.observation_space, env.action_space)
                # gymnasium stacks a MultiDiscrete as a Box, which is not one-hot
                size = layer.stack_size * frame.observation_space.flat_dim
                if size == recipe.observation_space.flat_dim:
                    return layer.stack_size, frame
            if not isinstance(layer, _KEEP_OBSERVATIONS):
                break
        return 1, recipe.spec
