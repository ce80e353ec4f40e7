"""A list of dicts that is held as arrays until somebody looks at a dict."""

from collections.abc import Callable
from typing import Any, NoReturn, cast

from rlkit.checks import InputError


class _Unmade:
    """Stands in a list's memory for a dict that is not made yet, and refuses any use.

    `operator.concat` copies that memory without calling a method that could make the dicts.
    """

    def __getitem__(self, key: object) -> NoReturn:
        raise InputError("operator.concat cannot join this kind of list; use + or operator.add")

    __getattr__ = __getitem__


class LazyList(list[dict[str, Any]]):
    """A list of dicts that are made from arrays on first use.

    A subclass keeps the arrays, calls `_hold_places`, and writes `_cut`. Whoever gets a dict may
    edit it, so once the dicts exist, a subclass reads its arrays from them.
    """

    _has_dicts = True

    def _hold_places(self, n: int) -> None:
        list.__init__(self, [cast(Any, _Unmade())] * n)
        self._has_dicts = False

    def _cut(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _make_dicts(self) -> None:
        if not self._has_dicts:
            list.__init__(self, self._cut())
            self._has_dicts = True

    def __radd__(self, other: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A plain list's `+` and `+=` read this list's memory, so it must be filled first."""
        self._make_dicts()
        return NotImplemented

    def __copy__(self) -> list[dict[str, Any]]:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        items = iter(self) if self._has_dicts else None
        return type(self), (), (self.__getstate__() or {}, len(self)), items

    def __setstate__(self, state: tuple[dict[str, Any], int]) -> None:
        vars(self).update(state[0])
        if not self._has_dicts:
            self._hold_places(state[1])


def _on_dicts(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `list` that first has the dicts made. A new list gets the class of the old."""

    def call(self: LazyList, *args: Any, **kwargs: Any) -> Any:
        for each in self, *args:
            if isinstance(each, LazyList):
                each._make_dicts()
        result = method(self, *args, **kwargs)
        return type(self)(result) if type(result) is list else result

    return call


for _name in (
    *("append", "clear", "copy", "count", "extend", "index", "insert", "pop", "remove", "reverse"),
    *("sort", "__add__", "__iadd__", "__mul__", "__imul__", "__rmul__", "__contains__", "__iter__"),
    *("__reversed__", "__getitem__", "__setitem__", "__delitem__", "__eq__", "__ne__", "__repr__"),
    *("__lt__", "__le__", "__gt__", "__ge__"),
):
    setattr(LazyList, _name, _on_dicts(getattr(list, _name)))
