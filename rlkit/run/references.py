"""Encoding values that refer to anchors: objects which the next process builds for itself."""

import inspect
import io
import pickle
import sys
from contextlib import suppress
from typing import Any

import torch

from rlkit._checks import InputError
from rlkit.run.pickling import Pickler, dumps
from rlkit.run.plain import Decoder, Encoder, Node, node


class _Lost(Exception):
    """The value could not be pickled when the snapshot was made."""


class _StatePickler(Pickler):
    paths: dict[int, str]

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__":
            # The launcher will define it again, and `isinstance` must hold for that one.
            return obj.__qualname__, dumps(obj)
        path = self.paths.get(id(obj))
        return None if inspect.isroutine(obj) or isinstance(obj, type) else path


class StateEncoder(Encoder):
    def __init__(self, paths: dict[int, str]) -> None:
        self._paths = paths
        self._objects: list[tuple[str, Any]] = []
        self._where = ""

    def entry(self, where: str, value: Any) -> Any:
        self._where = where
        return self.encode(value)

    def encode(self, value: Any) -> Any:
        if id(value) in self._paths:
            return node("anchor", path=self._paths[id(value)])
        if isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad:
            return self.encode_object(value)  # an optimizer may share it
        if isinstance(value, torch.Tensor) and value.device.type != "cpu":
            return node("on device", data=super().encode(value), device=str(value.device))
        return super().encode(value)

    def encode_object(self, value: Any) -> Node:
        self._objects.append((self._where, value))
        return node("object", index=len(self._objects) - 1)

    def _dumps(self, value: Any) -> bytes:
        stream = io.BytesIO()
        pickler = _StatePickler(stream)
        pickler.paths = self._paths
        pickler.dump(value)
        return stream.getvalue()

    def pickled_objects(self) -> tuple[bytes | None, list[str]]:
        """One pickle for all, so that they still share what they shared; and who is left out."""
        objects = {index: value for index, (_, value) in enumerate(self._objects)}
        try:
            return self._dumps(objects) if objects else None, []
        except Exception:
            lost = []
            for index, (where, value) in enumerate(self._objects):
                try:
                    self._dumps(value)
                except Exception:
                    lost.append(f"{where} (a {type(value).__name__})")
                    del objects[index]
            return self._dumps(objects), lost


class StateDecoder(Decoder):
    def __init__(self, anchors: dict[str, tuple[str, Any]], objects: bytes | None) -> None:
        super().__init__(trusted=True)
        self._anchors = anchors
        find = self._find

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> Any:
                if isinstance(key, str):
                    return find(key)
                name, pickled = key
                return getattr(sys.modules["__main__"], name, None) or pickle.loads(pickled)

        self._objects = Unpickler(io.BytesIO(objects)).load() if objects else {}

    def _find(self, path: str) -> Any:
        if path not in self._anchors:
            raise InputError(f"the snapshot refers to {path}, which the launcher no longer builds")
        return self._anchors[path][1]

    def entries(self, data: dict[str, Any]) -> dict[str, Any]:
        """The entries that were saved whole."""
        entries = {}
        for name, item in data.items():
            with suppress(_Lost):
                entries[name] = self.decode(item)
        return entries

    def decode_node(self, kind: str, data: Node) -> Any:
        if kind == "anchor":
            return self._find(data["path"])
        if kind == "on device":
            return data["data"].to(data["device"] if torch.cuda.is_available() else "cpu")
        if kind != "object":
            return super().decode_node(kind, data)
        if data["index"] not in self._objects:
            raise _Lost
        return self._objects[data["index"]]
