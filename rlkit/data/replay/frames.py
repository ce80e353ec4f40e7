"""How a buffer lays out observations: frame by frame, and each member in its own dtype."""

from typing import NamedTuple

import numpy as np
from gymnasium import ActionWrapper, RewardWrapper
from gymnasium.wrappers import FrameStackObservation, RecordEpisodeStatistics, TimeLimit

from rlkit.arrays import astype, concatenate
from rlkit.data.replay.placement import Checks, cast, dtype_of
from rlkit.envs.copies.spares import borrowed
from rlkit.envs.layers import layers
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spaces import FlatSpace
from rlkit.envs.spec import EnvSpec
from rlkit.envs.wrappers.reward_reduction import ReducedReward
from rlkit.types import Array, Columns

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


def stacked(frames: list[Array], size: int) -> Array:
    """n flat observations from each member's frames, (n * size, member_dim). As in gymnasium's
    FrameStackObservation, each member is stacked by itself, with its oldest frame first."""
    flat = [member.reshape(len(member) // size, size * member.shape[1]) for member in frames]
    return flat[0] if len(flat) == 1 else concatenate(flat, 1)


def split_frames(frames: Array, members: list[Member]) -> Columns:
    """A ring's columns for frames (n, frame_dim): one for each member, in its own dtype."""
    return {
        f"frames {index}": cast(frames[:, start:stop], dtype)
        for index, (start, stop, dtype) in enumerate(members)
    }


def _by_member(stacks: Array, members: list[Member], size: int) -> list[Array]:
    """Each member's frames, (n, size, member_dim), in stacks (n, size * frame_dim)."""
    return [
        stacks[:, size * start : size * stop].reshape(len(stacks), size, stop - start)
        for start, stop, _ in members
    ]


def newest_frames(stacks: Array, members: list[Member], size: int) -> Array:
    """The newest frame of each stack, from (n, size * frame_dim) to (n, frame_dim)."""
    return concatenate([frames[:, -1] for frames in _by_member(stacks, members, size)], 1)


def check_stacks(
    stacks: Array,
    following: Array,
    is_first: Array,
    is_unknown: Array,
    members: list[Member],
    checks: Checks,
) -> None:
    """Refuse stacks, (N, size * frame_dim), that their newest frames would not give back.

    `following` has the stack that comes after each, unless that `is_unknown`, (N,). `is_first`
    marks those that begin an episode, (N,).
    """
    size = stacks.shape[1] // members[-1].stop
    message = (
        "a buffer with frame_stack={} stores each frame once, so each stack must be the one before "
        "it with one new frame, and an episode's first must repeat one frame. For other stacks, "
        "use a buffer without frame_stack"
    )
    parts = (_by_member(each, members, size) for each in (stacks, following))
    for old, new in zip(*parts, strict=True):
        checks.require((new[:, :-1] == old[:, 1:]).all((1, 2)) | is_unknown, message, size)
        checks.require((old[:, :-1] == old[:, 1:]).all((1, 2)) | ~is_first, message, size)


def checked_frames(frames: Array, members: list[Member], checks: Checks) -> Array:
    """A copy of observations (n, frame_dim), as bytes if all are images, and else as float32.

    It refuses those that storing them would change beyond rounding.
    """
    common, given = "uint8", dtype_of(frames)
    if given.kind == "f":
        checks.require_finite(frames, "a path's observations must be finite")
    for start, stop, dtype in members:
        if dtype != "uint8":
            common = dtype
        elif given != dtype:
            pixels = frames[:, start:stop]
            are_bytes = pixels == cast(pixels.clip(0, 255), dtype)
            checks.require(are_bytes, "a path's images must hold whole numbers from 0 to 255")
    return astype(frames, common)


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
