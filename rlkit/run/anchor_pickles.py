"""How the pickles of a crawl refer to what the next process builds for itself."""

from collections.abc import Collection
from contextlib import suppress
from types import FunctionType
from typing import TYPE_CHECKING, Any

from rlkit.run.arrays import SharedMemory
from rlkit.run.object_contents import is_users, referred_to_by
from rlkit.run.stored_pickles import NAMED, StoredPickler, dump_stored

if TYPE_CHECKING:
    from rlkit.run.crawl import Crawl


class AnchorPickler(StoredPickler):
    """It refers to anchors by their paths, apart from those of the `copied` ids or kinds."""

    def __init__(
        self, crawl: "Crawl", copied: Collection[int], kinds: Collection[str], device: Any = None
    ) -> None:
        super().__init__(device)
        self._crawl, self._anchors, self._copied, self._kinds = crawl, crawl.anchors, copied, kinds
        self._in_tables = {} if kinds else crawl.in_tables
        self._classes: dict[type, Any] = {}
        if not kinds:
            self.memory = SharedMemory(anchor.value for anchor in crawl.anchors.values())
        elif crawl.only_changes:  # a simulator's own `state_dict` may hold views
            self.memory = SharedMemory(())

    def persistent_id(self, obj: Any) -> Any:
        if (anchor := self._anchors.get(id(obj))) is None or anchor.kind in self._kinds:
            if id(obj) in self._in_tables and type(obj) is not tuple:
                path = self._crawl.path_in_table(obj, self._copied)
                return path and ("anchor", path)
            if not isinstance(obj, NAMED):
                return None
        elif not (isinstance(obj, type) or (id(obj) in self._copied and anchor.kind == "opaque")):
            return "anchor", anchor.path
        if isinstance(obj, type) and (obj.__module__ == "__main__" or "<" in obj.__qualname__):
            # The launcher will define it again, and `isinstance` must hold for that one.
            if obj not in self._classes:
                self._classes[obj] = "main", obj.__qualname__, dump_stored(obj)
            return self._classes[obj]
        return super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if not self._crawl.may_copy(obj):
            raise TypeError(f"a copy cannot stand in for a {type(obj).__name__}")
        return super().reducer_override(obj)


def users_classes(crawl: "Crawl") -> dict[str, type]:
    """The classes that the anchors and their code lead to, by those names that only one has.

    This finds a class that a function has defined, and the launcher's classes on a worker.
    """
    waiting = [anchor.value for anchor in crawl.anchors.values()]
    waiting += [item for anchor in crawl.anchors.values() for item in anchor.children.values()]
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        with suppress(Exception):  # a proxy need not let itself be read
            value = getattr(value, "fget", None) or getattr(value, "__func__", value)
        code = value if isinstance(value, type | FunctionType) else type(value)
        if id(code) not in seen and is_users(code.__module__):
            seen[id(code)] = code
            waiting += referred_to_by(code)
    classes = [code for code in seen.values() if isinstance(code, type)]
    names = [cls.__qualname__ for cls in classes]
    return {name: cls for name, cls in zip(names, classes, strict=True) if names.count(name) == 1}
