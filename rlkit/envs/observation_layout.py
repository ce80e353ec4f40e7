"""What an observation is: which of its entries are images, vectors, discrete values, masks or text.

This is the one place that decides it. The decision is made from the space and from the user's
`read_as`, and is asked for through `EnvSpec.observation_entries`. Snapshots and runs store the
decision as a `Layout`, so that a change of the rules leaves stored networks as they are.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.checks import InputError, check_choice
from rlkit.envs.bounds import finite_bounds
from rlkit.envs.spaces import FlatSpace, Space, Subspace, Text
from rlkit.types import Unchanging

MASK_NAMES = ("action_mask", "action_masks")
CHOICES = ("vector", "image", "channels_first", "channels_last", "mask")
_MIN_SIDE = 5  # of an image that convolutions help with

ReadAs = str | Mapping[str, str] | None
Layout = dict[str, dict[str, Any]]  # what each entry is, by its name, in a form that JSON holds


@dataclass(frozen=True)
class ImageLayout(Unchanging):
    """Where flat observations hold an image. A network sees (pixel - offset) * scale.

    Where the channels' bounds differ, `scale` and `offset` have a number for each channel.
    """

    columns: slice
    shape: tuple[int, int, int]
    channels_first: bool
    scale: float | tuple[float, ...]
    frames: int = 1  # of that shape, one after another; a network sees them as more channels
    offset: float | tuple[float, ...] = 0.0

    @property
    def sides(self) -> tuple[int, int]:
        return self.shape[1:] if self.channels_first else self.shape[:2]

    @property
    def channels(self) -> int:
        """The number of channels in a frame."""
        return self.shape[0 if self.channels_first else 2]

    @property
    def by_channel(self) -> tuple[int, ...]:
        """The shape in which `scale` and `offset` broadcast over a frame."""
        return (-1, 1, 1) if self.channels_first else (-1,)


@dataclass(frozen=True)
class Entry:
    """One Box, Discrete or the like of an observation, or a whole mask.

    kind: "image", "small image" (pixels, but too few to convolve), "table" (any other Box with
        several axes), "vector", "discrete", "mask" or "text".
    layout: for a Box with 2 to 4 axes, what it is as an image, unless the user says it is none.
    """

    name: str  # such as "arm.camera"; an observation that is not nested is "observation"
    kind: str
    space: Space
    columns: slice
    layout: ImageLayout | None = None

    @property
    def is_scaled_by_bounds(self) -> bool:
        return self.kind in ("image", "small image") and _is_bounded(self.space)

    @property
    def is_real(self) -> bool:
        return self.kind not in ("discrete", "mask", "text")


def decide_entries(space: FlatSpace, action_space: FlatSpace, read_as: ReadAs) -> list[Entry]:
    """Decide what the entries of a flat observation space are, in the order of their columns."""
    mask = _find_mask(space, action_space, read_as)
    entries: list[Entry] = []
    for name, member, columns in _members(space, skip=mask.name if mask else None):
        if mask and name == mask.name:
            entries.append(mask)
        elif not member.members:
            entries.append(_entry(name, member, columns, _choice(read_as, name)))
    return entries


def layout_of(entries: list[Entry]) -> Layout:
    layout: Layout = {}
    for entry in entries:
        image = entry.layout and {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(entry.layout).items()
            if name != "columns"
        }
        is_one_hot = entry.columns.step == 2
        layout[entry.name] = {"kind": entry.kind, "is_one_hot": is_one_hot, "image": image}
    return layout


def entries_from_layout(space: FlatSpace, layout: Layout) -> list[Entry]:
    """The entries of a space as `layout_of` stored them. No rule is applied again."""
    entries = []
    for name, member, columns in _members(space):
        if (stored := layout.get(name)) is None:  # a Dict or a Tuple, or a part of the mask
            continue
        image = stored["image"]
        if image is not None:
            fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in image.items()}
            image = ImageLayout(columns, **fields)
        columns = _flags_of_one_hot(columns) if stored["is_one_hot"] else columns
        entries.append(Entry(name, stored["kind"], member, columns, image))
    return entries


def _flags_of_one_hot(columns: slice) -> slice:
    """Where each flag of a mask takes two columns, the second is 1 if the action is allowed."""
    return slice(columns.start + 1, columns.stop, 2)


def for_convolutions(entries: list[Entry]) -> list[Entry]:
    """The entries for a network that must have an image. If none is one, the first Box that can be
    an image becomes one."""
    if any(entry.kind == "image" for entry in entries):
        return entries
    first = next((entry for entry in entries if entry.layout), None)
    return [replace(entry, kind="image") if entry is first else entry for entry in entries]


def _find_mask(space: FlatSpace, action_space: FlatSpace, read_as: ReadAs) -> Entry | None:
    """Find the mask: the entry that the user names, or else the one with a mask's name.

    Its `columns` are one for each of the flat action's.
    """
    chosen = read_as if isinstance(read_as, Mapping) else {}
    members = sorted(_members(space), key=lambda member: chosen.get(member[0]) != "mask")
    is_maskable = any(part.kind != "real" for part in action_space.parts())
    for name, member, columns in members:
        is_declared = chosen.get(name, "mask" if name == MASK_NAMES[0] else None) == "mask"
        is_named = name not in chosen and name.rpartition(".")[2] in MASK_NAMES
        if not (is_declared or is_named):
            continue
        if isinstance(member, spaces.MultiDiscrete) and (member.nvec == 2).all():
            columns = _flags_of_one_hot(columns)
        size = len(range(columns.stop)[columns])
        if is_maskable and size == action_space.flat_dim:
            _check_order(name, member, action_space)
            return Entry(name, "mask", member, columns)
        if is_declared and not is_maskable:
            raise InputError(
                f"the observations have an {name}, but only discrete actions can be masked"
            )
        if is_declared:
            raise InputError(
                f"{name} has {size} entries, but needs one for each of the "
                f"{action_space.flat_dim} columns of the flat action"
            )
    return None


def _check_order(name: str, mask: FlatSpace, action_space: FlatSpace) -> None:
    """A mask is applied column by column, so what both spaces name must lie in the same columns."""
    in_action = {part: columns for part, _, columns in _members(action_space)}
    for part, _, columns in _members(mask):
        if isinstance(mask, spaces.Dict) and in_action.get(part, columns) != columns:
            raise InputError(
                f"{name}.{part} does not lie where the action's {part} does; give {name} the "
                f"entries of {action_space}, in the same order and with one flag for each column"
            )


def check_read_as(read_as: object, space: FlatSpace) -> ReadAs:
    members = {name: member for name, member, _ in _members(space)}
    if isinstance(read_as, str):
        check_choice("read_as", read_as, CHOICES[:-1])
        if read_as != "vector" and not any(map(_has_image_axes, members.values())):
            raise InputError(f"read_as={read_as!r} needs a Box with 2 to 4 axes, not {space}")
        return read_as
    if not isinstance(read_as, Mapping | None):
        raise InputError(f"read_as is one of {', '.join(CHOICES)}, or a dict of them by entry")
    chosen = {_entry_name(str(name), members): choice for name, choice in (read_as or {}).items()}
    for name, choice in chosen.items():
        check_choice("an entry of read_as", name, members)
        check_choice(f"read_as[{name!r}]", choice, CHOICES)
        if choice not in ("vector", "mask") and not _has_image_axes(members[name]):
            raise InputError(f"an image is a Box with 2 to 4 axes, but {name} is {members[name]}")
    return chosen or None


def _entry_name(name: str, names: Container[str]) -> str:
    """`with_action_mask` puts a Tuple in the entry `observation`, so a member has two names."""
    spellings = name, f"observation.{name}", name.removeprefix("observation.")
    return next((spelling for spelling in spellings if spelling in names), name)


def _members(space: FlatSpace, skip: str | None = None) -> list[Subspace]:
    """List all that is nested in a space, except within `skip`; or else the space itself."""
    whole, *nested = space.walk(enters=lambda member: member.name != skip)
    return nested or [whole._replace(name="observation")]


def _choice(read_as: ReadAs, name: str) -> str | None:
    """A choice for a Dict or a Tuple, or for the whole observation, holds for all within."""
    if not isinstance(read_as, Mapping):
        return read_as
    while name and name not in read_as:
        name = name.rpartition(".")[0]
    return read_as.get(name)


def _has_image_axes(space: FlatSpace) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) in (2, 3, 4)


def _is_bounded(box: spaces.Box) -> bool:
    return bool(np.isfinite(finite_bounds(box)).all())


def _entry(name: str, leaf: FlatSpace, columns: slice, choice: str | None) -> Entry:
    if not isinstance(leaf, spaces.Box):
        return Entry(name, "text" if isinstance(leaf, Text) else "discrete", leaf, columns)
    if choice == "vector" or not _has_image_axes(leaf):
        return Entry(name, "table" if len(leaf.shape) > 1 else "vector", leaf, columns)
    layout = _layout(leaf, columns, choice)
    kind = "image" if choice else _kind_of_box(leaf, layout)
    return Entry(name, kind, leaf, columns, layout)


def _layout(box: spaces.Box, columns: slice, choice: str | None) -> ImageLayout:
    """The axes are [frames,] and a picture. Its channels are the outer axis that is not the side of
    a square, as in (8, 8, 12), and else the shorter one."""
    *frames, a, b, c = box.shape if len(box.shape) > 2 else (*box.shape, 1)
    channels_first = a < c
    if len(box.shape) > 2 and choice in ("channels_first", "channels_last"):
        channels_first = choice == "channels_first"
    elif len(box.shape) > 2 and a != c and b in (a, c) and b >= 3:
        channels_first = b == c
    layout = ImageLayout(columns, (a, b, c), channels_first, 1.0, frames[0] if frames else 1)
    return _with_scale(layout, box) if _is_bounded(box) else layout


def _with_scale(layout: ImageLayout, box: spaces.Box) -> ImageLayout:
    """Each channel's bounds are mapped into [-1, 1], and 0 stays 0 if it lies within them."""
    other_axes = (0, 2, 3) if layout.channels_first else (0, 1, 2)
    low, high = (bound.reshape(-1, *layout.shape) for bound in finite_bounds(box))
    low, high = low.min(other_axes), high.max(other_axes)
    offset = np.clip(0, low, high)
    radius = np.maximum(high - offset, offset - low)
    scale = 1 / np.where(radius > 0, radius, 1)
    if np.ptp(scale) or np.ptp(offset):
        return replace(layout, scale=tuple(scale.tolist()), offset=tuple(offset.tolist()))
    return replace(layout, scale=float(scale[0]), offset=float(offset[0]))


def _kind_of_box(box: spaces.Box, layout: ImageLayout) -> str:
    """An image has both the values and the shape of one."""
    short, long = sorted(layout.sides)
    has_channels = len(box.shape) > 2
    has_pixels = box.dtype == np.uint16 or (box.low.min() >= -255 and box.high.max() <= 255)
    if not has_channels:  # bounds that differ are those of a table's columns
        has_pixels &= box.low.min() == box.low.max() and box.high.min() == box.high.max()
    if short < _MIN_SIDE:
        is_picture = box.dtype == np.uint8 or (has_pixels and has_channels)
        return "small image" if is_picture else "table"
    is_narrow = short < 20 and long > 3 * short
    if is_narrow and not (has_channels and box.dtype == np.uint8):
        return "table"
    is_camera = has_channels and layout.channels <= 4 and (_is_bounded(box) or short >= 32)
    return "image" if has_pixels or is_camera else "table"
