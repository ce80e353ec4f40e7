"""How a buffer lays out observations: frame by frame, and each member in its own dtype."""

from typing import NamedTuple

import numpy as np
from gymnasium import ActionWrapper, RewardWrapper
from gymnasium.wrappers import FrameStackObservation, RecordEpisodeStatistics, TimeLimit

from rlkit.arrays import all_finite
from rlkit.checks import InputError
from rlkit.envs.copies.spares import borrowed
from rlkit.envs.layers import layers
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spaces import FlatSpace
from rlkit.envs.spec import EnvSpec
from rlkit.envs.wrappers.reward_reduction import ReducedReward
from rlkit.types import Columns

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


def members_of(space: FlatSpace) -> list[Member]:
    return [
        Member(columns.start, columns.stop, np.dtype(leaf.flat_dtype).name)
        for leaf, columns in space.leaves()
    ]


def stacked(frames: list[np.ndarray]) -> np.ndarray:
    """Flat observations from each member's frames, (n, stack, size). As in gymnasium's
    FrameStackObservation, each member is stacked by itself, with its oldest frame first."""
    flat = [member.reshape(len(member), -1) for member in frames]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, 1)


def split_frames(frames: np.ndarray, members: list[Member]) -> Columns:
    """A ring's columns for frames (n, frame_dim): one for each member, in its own dtype."""
    return {
        f"frames {index}": frames[:, start:stop].astype(dtype, copy=False)
        for index, (start, stop, dtype) in enumerate(members)
    }


def _by_member(stacks: np.ndarray, members: list[Member], size: int) -> list[np.ndarray]:
    """Each member's frames, (n, size, member_dim), in stacks (n, size * frame_dim)."""
    return [
        stacks[:, size * start : size * stop].reshape(len(stacks), size, stop - start)
        for start, stop, _ in members
    ]


def newest_frames(stacks: np.ndarray, members: list[Member], size: int) -> np.ndarray:
    """The newest frame of each stack, from (n, size * frame_dim) to (n, frame_dim)."""
    return np.concatenate([frames[:, -1] for frames in _by_member(stacks, members, size)], 1)


def check_stacks(
    stacks: np.ndarray, following: np.ndarray, first: np.ndarray, members: list[Member], size: int
) -> None:
    """Refuse stacks that their newest frames would not give back.

    `following` has the stack that comes after each of `stacks`, and `first` those that begin an
    episode. All have size * frame_dim columns.
    """
    parts = (_by_member(each, members, size) for each in (stacks, following, first))
    for old, new, padded in zip(*parts, strict=True):
        if not ((padded == padded[:, -1:]).all() and np.array_equal(new[:, :-1], old[:, 1:])):
            raise InputError(
                f"a buffer with frame_stack={size} stores each frame once, so each stack must be "
                "the one before it with one new frame, and an episode's first must repeat one "
                "frame. For other stacks, use a buffer without frame_stack"
            )


def checked_frames(frames: np.ndarray, members: list[Member]) -> np.ndarray:
    """A copy of observations (n, frame_dim), as bytes if all are images, and else as float32.

    It refuses those that storing them would change beyond rounding.
    """
    if frames.dtype.kind == "f" and not all_finite(frames):
        raise InputError("a path's observations must be finite")
    common = "uint8"
    for start, stop, dtype in members:
        if dtype != "uint8":
            common = dtype
        elif frames.dtype != dtype:
            pixels = frames[:, start:stop]
            if not np.array_equal(pixels, pixels.clip(0, 255).astype(dtype)):
                raise InputError("a path's images must hold whole numbers from 0 to 255")
    return frames.astype(common)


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
