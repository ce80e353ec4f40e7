"""How a buffer lays out observations: frame by frame, and each member in its own dtype."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import ActionWrapper, RewardWrapper
from gymnasium.wrappers import FrameStackObservation, RecordEpisodeStatistics, TimeLimit

from rlkit.checks import InputError
from rlkit.envs.layers import layers
from rlkit.envs.origin import borrowed
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.rewards import ReducedReward
from rlkit.envs.spec import EnvSpec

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


def unstacked(stacks: np.ndarray, members: list[Member], size: int, begins: bool) -> np.ndarray:
    """The newest frame of each of a path's stacks, from (T + 1, size * frame_dim) to
    (T + 1, frame_dim). `members` describe one frame, and `begins` says that an episode does."""
    newest = []
    for start, stop, _ in members:
        frames = stacks[:, size * start : size * stop].reshape(len(stacks), size, -1)
        is_padded = not begins or (frames[0] == frames[0, -1]).all()
        if not (is_padded and np.array_equal(frames[1:, :-1], frames[:-1, 1:])):
            raise InputError(
                f"a buffer with frame_stack={size} stores each frame once, so each stack must be "
                "the one before it with one new frame, and an episode's first must repeat one "
                "frame. For other stacks, use a buffer without frame_stack"
            )
        newest.append(frames[:, -1])
    return np.concatenate(newest, 1)


def check_frames(frames: np.ndarray, members: list[Member]) -> None:
    """Refuse observations, (n, frame_dim), that storing them would change beyond rounding."""
    if frames.dtype.kind == "f" and not np.isfinite(frames).all():
        raise InputError("a path's observations must be finite")
    for start, stop, dtype in members:
        if dtype == "uint8" and frames.dtype != dtype:
            pixels = frames[:, start:stop]
            if not np.array_equal(pixels, pixels.clip(0, 255).astype(dtype)):
                raise InputError("a path's images must hold whole numbers from 0 to 255")


def frame_stack_of(recipe: EnvRecipe) -> tuple[int, EnvSpec]:
    """The stack size and a frame's spec, if the env's observations are gymnasium's frame stacks."""
    if recipe.origin.n_shards or not recipe.inspection.may_stack_frames:
        return 1, recipe.spec
    with borrowed(recipe.origin) as env:
        for layer in layers(env):
            if type(layer) is FrameStackObservation and layer.padding_type == "reset":
                frame = EnvSpec(layer.env.observation_space, env.action_space)
                # gymnasium stacks a MultiDiscrete as a Box, which is not one-hot
                size = layer.stack_size * frame.observation_space.flat_dim
                if size == recipe.observation_space.flat_dim:
                    return layer.stack_size, frame
            if type(layer).step not in (kind.step for kind in _KEEP_OBSERVATIONS):
                break
        return 1, recipe.spec
