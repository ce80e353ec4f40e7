"""gymnasium's spaces with rllab's flat view of them."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from rlkit import arrays
from rlkit.arrays import any_true, as_array, astype, concatenate, is_numeric, is_tensor
from rlkit.checks import InputError, check_limit
from rlkit.envs.values import BadValue, Value, shown
from rlkit.logger.text import warn
from rlkit.types import Array, Unchanging

# A gymnasium space of any kind, with that kind's own attributes, such as a Box's `low`.
Space: TypeAlias = Any
_CONTAINERS = (dict, tuple, list)


class Part(NamedTuple):
    """Columns of the flat vector that hold real values, one one-hot categorical value, or Bernoulli
    values."""

    kind: str  # "real", "categorical" or "bernoulli"
    columns: slice


class Subspace(NamedTuple):
    """A space within a nested one, with a name such as "arm.camera", and its flat columns."""

    name: str
    space: Space
    columns: slice


class FlatSpace(Unchanging, spaces.Space[Any]):
    """A gymnasium space whose values also have a flat form, in which discrete ones are one-hot."""

    flat_dim: int
    flat_dtype: type = np.float32
    # The key, the space and the flat columns of each member of a Dict or a Tuple.
    members: Sequence[tuple[Any, "FlatSpace", slice]] = ()

    def copy_from(self, space: spaces.Space) -> None:
        """Become a copy of a gymnasium space of the same kind, with no random generator yet."""
        vars(self).update(vars(space))
        self._np_random: Any = None
        self._prepare()

    def _prepare(self) -> None:
        """Work out the flat layout: `flat_dim` at least."""
        raise NotImplementedError

    def flatten(self, value: Value) -> np.ndarray:
        return self.flatten_n([value])[0]

    def flatten_n(self, values: Sequence[Value]) -> np.ndarray:
        flats: np.ndarray = np.empty((len(values), self.flat_dim), self.flat_dtype)
        for flat, value in zip(flats, values, strict=True):
            self.write_flat(flat, value)
        return flats

    def unflatten(self, flat: Array) -> Value:
        """The value of a flat array.

        A tensor of shape (..., flat_dim) is split and reshaped instead, for use in a network:
        gradients pass through, and discrete parts stay one-hot.
        """
        return self.unflatten_n(flat) if is_tensor(flat) else self.unflatten_n([flat])[0]

    def unflatten_n(self, flats: Array) -> Any:
        """The values of flat rows, as an array; for Dict and Tuple spaces, as a list."""
        if is_tensor(flats):
            return self.map_leaves(_reshaped, flats)
        return self.to_values(np.asarray(flats), clip=False)

    def write_flat(self, flat: np.ndarray, value: Value) -> None:
        """Flatten one value into `flat`, (flat_dim,), or say why it does not fit."""
        array = as_array(value)
        one_number = array.size == 1 == math.prod(self.shape or ())
        if not is_numeric(array) or (array.shape != self.shape and not one_number):
            found = f"shape {array.shape}" if is_numeric(array) else f"the value {shown(value)}"
            raise BadValue("value", f"{found} does not fit {self}")
        if (flats := self.flatten_regular(array.reshape(1, -1))) is None:
            if self.flat_dtype is np.uint8:  # of a picture, one pixel is shown
                array = array[~np.isin(array, range(256))][0]
            raise BadValue("value", f"the value {array.tolist()} does not fit {self}")
        flat[:] = flats[0]

    def flatten_regular(self, values: np.ndarray) -> np.ndarray | None:
        """A new array (n, flat_dim), from n values whose entries are the rows of a numeric array.

        It is None if some value does not fit, and `write_flat` then says why.
        """
        raise NotImplementedError

    def to_values(self, flats: Array, clip: bool) -> Array:
        """The values of flat rows (n, flat_dim), which `clip` brings within the bounds."""
        raise NotImplementedError

    def map_leaves(self, convert: Callable[[Space, Array], Any], flats: Array) -> Value:
        """What `convert` makes of each leaf and its columns, nested as the space's values are."""
        return convert(self, flats)

    def walk(
        self, enters: Callable[[Subspace], bool] | None = None, name: str = "", start: int = 0
    ) -> Iterator[Subspace]:
        """Yield this space, whose name is "", and then all that is nested in it, in the order of
        the columns. The members of a subspace are left out if `enters` is false of it."""
        yield (here := Subspace(name, self, slice(start, start + self.flat_dim)))
        for key, member, columns in self.members if enters is None or enters(here) else ():
            inner = f"{name}.{key}" if name else str(key)
            yield from member.walk(enters, inner, start + columns.start)

    def leaves(self) -> list[tuple[Space, slice]]:
        """The spaces that hold the numbers, each with its columns."""
        if not self.members and self.flat_dim:  # an actor may ask at every step
            return [(self, slice(0, self.flat_dim))]
        found = self.walk()
        return [(x, at) for _, x, at in found if not (x.members or isinstance(x, Text))]

    def kind_and_sizes(self) -> tuple[str, list[int]]:
        """The kind of the space's own parts, and the number of columns in each."""
        return type(self).__name__, []

    def parts(self) -> list[Part]:
        parts = []
        for leaf, columns in self.leaves():
            kind, sizes = leaf.kind_and_sizes()
            parts += [Part(kind, part) for part in _slices(sizes, columns.start)]
        return parts


def _slices(sizes: Sequence[int], start: int = 0) -> list[slice]:
    starts = accumulate(sizes, initial=start)
    return [slice(first, first + size) for first, size in zip(starts, sizes, strict=False)]


def _reshaped(leaf: Space, tensor: Array) -> Array:
    has_shape = isinstance(leaf, Box | MultiBinary)
    return tensor.reshape(*tensor.shape[:-1], *leaf.shape) if has_shape else tensor


def _are_below(values: np.ndarray, limits: np.ndarray | int) -> bool:
    """Whether all are whole numbers from 0 to just below their limits."""
    return not any_true((values < 0) | (values >= limits) | (np.floor(values) != values))


def _one_hots(indices: np.ndarray, sizes: Any, offsets: Any, width: int) -> np.ndarray | None:
    """The one-hot vectors of `indices` (n, k) side by side, or None if one is out of range."""
    if not _are_below(indices, sizes):
        return None
    flats = np.zeros((len(indices), width), np.float32)
    flats[np.arange(len(flats))[:, None], indices.astype(int) + offsets] = 1
    return flats


class Box(FlatSpace, spaces.Box):
    def _prepare(self) -> None:
        self.flat_dim = math.prod(self.shape)
        if self.dtype == np.uint8 and len(self.shape) >= 2:
            self.flat_dtype = np.uint8

    def write_flat(self, flat: np.ndarray, value: Value) -> None:
        if type(value) is np.ndarray and value.shape == self._shape and value.dtype == self.dtype:
            flat[:] = value.ravel()
        else:
            super().write_flat(flat, value)

    def flatten_regular(self, values: np.ndarray) -> np.ndarray | None:
        needs_bytes = self.flat_dtype is np.uint8 and values.dtype != np.uint8
        fits = not needs_bytes or _are_below(values, 256)
        return values.astype(self.flat_dtype) if fits else None

    def to_values(self, flats: Array, clip: bool) -> Array:
        values = flats if len(self._shape) == 1 else flats.reshape(len(flats), *self._shape)
        values = values if self.low.dtype.kind == "f" else values.round()
        return astype(arrays.clip(values, self.low, self.high) if clip else values, self.dtype)

    def kind_and_sizes(self) -> tuple[str, list[int]]:
        return "real", [self.flat_dim]


class Discrete(FlatSpace, spaces.Discrete):
    def _prepare(self) -> None:
        self.flat_dim, self._first = int(self.n), int(self.start)

    def write_flat(self, flat: np.ndarray, value: Value) -> None:
        if isinstance(value, int | np.integer) and 0 <= int(value) - self._first < self.flat_dim:
            flat[:] = 0
            flat[int(value) - self._first] = 1
        else:
            super().write_flat(flat, value)

    def flatten_regular(self, values: np.ndarray) -> np.ndarray | None:
        return _one_hots(values - np.int64(self._first), self.flat_dim, 0, self.flat_dim)

    def to_values(self, flats: Array, clip: bool) -> Array:
        return astype(flats.argmax(1) + self._first if self._first else flats.argmax(1), self.dtype)

    def kind_and_sizes(self) -> tuple[str, list[int]]:
        return "categorical", [self.flat_dim]


class MultiDiscrete(FlatSpace, spaces.MultiDiscrete):
    def _prepare(self) -> None:
        self._columns = _slices(self.kind_and_sizes()[1])
        self._offsets = np.array([columns.start for columns in self._columns])
        self.flat_dim = self._columns[-1].stop

    def flatten_regular(self, values: np.ndarray) -> np.ndarray | None:
        indices = values - self.start.ravel().astype(int)
        return _one_hots(indices, self.nvec.ravel(), self._offsets, self.flat_dim)

    def to_values(self, flats: Array, clip: bool) -> Array:
        each = [flats[:, columns].argmax(1)[:, None] for columns in self._columns]
        indices = concatenate(each, 1).reshape(len(flats), *self.shape)
        return astype(indices + arrays.constant_like(flats, self.start), self.dtype)

    def kind_and_sizes(self) -> tuple[str, list[int]]:
        return "categorical", self.nvec.ravel().tolist()


class MultiBinary(FlatSpace, spaces.MultiBinary):
    def _prepare(self) -> None:
        self.flat_dim = math.prod(self.shape)

    def flatten_regular(self, values: np.ndarray) -> np.ndarray | None:
        return None if any_true((values != 0) & (values != 1)) else values.astype(self.flat_dtype)

    def to_values(self, flats: Array, clip: bool) -> Array:
        return astype((flats > 0.5).reshape(len(flats), *self.shape), self.dtype)

    def kind_and_sizes(self) -> tuple[str, list[int]]:
        return "bernoulli", [self.flat_dim]


class Text(FlatSpace):
    """This stands for any space of strings in a Dict or a Tuple. It takes no columns."""

    flat_dim, flat_dtype = 0, np.uint8

    def __init__(self) -> None:
        super().__init__(dtype=str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return ""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return _holds_text(other)

    def __repr__(self) -> str:
        return "Text()"

    def to_values(self, flats: np.ndarray, clip: bool) -> Sequence[Value]:
        return [""] * len(flats)


def _holds_text(space: object) -> bool:
    return isinstance(space, spaces.Space) and space.dtype is not None and space.dtype.kind in "US"


def has_text(space: FlatSpace) -> bool:
    return any(isinstance(found.space, Text) for found in space.walk())


def _flat_member(key: Hashable, space: spaces.Space) -> FlatSpace:
    try:
        return Text() if _holds_text(space) else flat_space(space)
    except InputError as error:
        raise InputError(f"in entry {key!r}, {error}") from None


class NestedSpace(FlatSpace):
    """A Dict or a Tuple, whose members lie side by side in the flat vector."""

    spaces: Any

    def _prepare(self) -> None:
        given = self.spaces.items() if isinstance(self.spaces, dict) else enumerate(self.spaces)
        if not (members := {key: _flat_member(key, member) for key, member in given}):
            raise InputError("an empty Dict or Tuple space cannot be flattened")
        columns = _slices([member.flat_dim for member in members.values()])
        self.members = list(zip(members, members.values(), columns, strict=True))
        self.spaces, self.flat_dim = self._join(members.values()), columns[-1].stop
        if all(member.flat_dtype is np.uint8 for member in members.values()):
            self.flat_dtype = np.uint8

    def _join(self, values: Iterable[Value]) -> Value:
        is_dict = isinstance(self.spaces, dict)
        return dict(zip(self.spaces, values, strict=True)) if is_dict else tuple(values)

    def write_flat(self, flat: np.ndarray, value: Value) -> None:
        if isinstance(value, _CONTAINERS) and len(value) > len(self.members):
            keys = value if isinstance(value, dict) else range(len(value))
            known = [key for key, _, _ in self.members]
            extra = [key for key in keys if key not in known]
            warn(f"the entries {shown(extra)} are left out, because their space has only {known}")
        self.map_entries(lambda member, entry, at: member.write_flat(flat[at], entry), value)

    def map_entries(self, read: Callable[..., Any], value: Value, what: str = "value") -> list[Any]:
        """Call `read` with each member, its entry of `value` and its columns. Text is left out."""
        results = []
        for key, member, columns in self.members:
            if not member.flat_dim:
                continue
            try:
                entry = value[key]
            except (LookupError, TypeError):
                raise BadValue(what, f"entry {key!r} is missing") from None
            try:
                results.append(read(member, entry, columns))
            except BadValue as error:
                raise BadValue(error.what, f"in entry {key!r}, {error.cause}", error.row) from None
        return results

    def to_values(self, flats: np.ndarray, clip: bool) -> Sequence[Value]:
        members = [member.to_values(flats[:, columns], clip) for _, member, columns in self.members]
        return [self._join(values) for values in zip(*members, strict=True)]

    def map_leaves(self, convert: Callable[[Space, Array], Any], flats: Array) -> Value:
        return self._join(x.map_leaves(convert, flats[..., at]) for _, x, at in self.members)


class Dict(NestedSpace, spaces.Dict):
    """Its entries lie in the order of the space."""


class Tuple(NestedSpace, spaces.Tuple):
    """Its entries are named by their places."""


def flat_space(space: spaces.Space) -> Space:
    """A copy of `space` that is still a gymnasium space of its kind, and a `FlatSpace` too."""
    if isinstance(space, FlatSpace):
        return space
    for kind in (Box, Discrete, MultiDiscrete, MultiBinary, Dict, Tuple):
        if isinstance(space, getattr(spaces, kind.__name__)):
            flat: Space = object.__new__(kind)
            flat.copy_from(space)
            check_limit("a flat space's number of columns", flat.flat_dim, "columns")
            return flat
    raise InputError(
        f"the space {space!r} cannot be flattened; rlkit takes gymnasium's Box, Discrete, "
        "MultiDiscrete and MultiBinary, and Dict and Tuple spaces of them"
    )


def flat_box(space: FlatSpace) -> FlatSpace:
    """The space of the flat vectors themselves."""
    if space.flat_dtype is np.uint8:
        box = flat_space(spaces.Box(0, 255, (space.flat_dim,), np.uint8))
        box.flat_dtype = np.uint8
        return box
    return flat_space(spaces.Box(-np.inf, np.inf, (space.flat_dim,)))


def env_actions(space: FlatSpace, flats: np.ndarray) -> Sequence[Value]:
    """What the env is given for each flat action: a new value, within the bounds."""
    actions = space.to_values(flats, clip=True)
    if type(space) is Discrete:
        return actions.tolist()
    is_scalar = isinstance(actions, np.ndarray) and actions.ndim == 1
    return [np.asarray(action) for action in actions] if is_scalar else actions


def entries_of(space: Space) -> list[tuple[str, slice]]:
    """The name and the columns of each entry of a Dict. A nested Dict comes before its own."""
    found = space.walk(enters=lambda entry: isinstance(entry.space, Dict))
    return [(name, columns) for name, _, columns in found][1:]


def to_plain_space(space: Space) -> dict[str, Any]:
    """A flat space as data that needs no pickle. `from_plain_space` is the inverse."""
    entries: dict[str, Any]
    if isinstance(space, Dict):
        entries = {"spaces": [(key, to_plain_space(member)) for key, member in space.items()]}
    elif isinstance(space, Tuple):
        entries = {"spaces": list(map(to_plain_space, space))}
    else:
        names = ("low", "high", "n", "nvec", "start")
        entries = {name: getattr(space, name) for name in names if hasattr(space, name)}
        is_narrow = isinstance(space, Discrete) and space.dtype != "int64"
        if is_narrow or isinstance(space, Box | MultiDiscrete):
            entries["dtype"] = str(space.dtype)
    return {"kind": type(space).__name__, **entries}


def from_plain_space(plain: dict[str, Any]) -> FlatSpace:
    entries = dict(plain)
    kind = entries.pop("kind")
    if kind == "Dict":
        return flat_space(spaces.Dict([(key, from_plain_space(x)) for key, x in entries["spaces"]]))
    if kind == "Tuple":
        return flat_space(spaces.Tuple(map(from_plain_space, entries["spaces"])))
    leaves = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, Text)
    return flat_space({leaf.__name__: leaf for leaf in leaves}[kind](**entries))
