"""Encoding values that refer to anchors: objects which the next process builds for itself."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from rlkit.run.plain import Decoder, Encoder, Node, node
from rlkit.run.stored import Destination, dump_stored, load_stored


class _Lost(Exception):
    """The value could not be pickled when the snapshot was made."""


def pickled_by_path(paths: dict[int, str], anchors: dict[str, tuple[str, Any]]) -> dict[int, str]:
    """The anchors that a pickle refers to. It copies functions and classes, as they have names."""
    code = {id(v) for _, v in anchors.values() if inspect.isroutine(v) or isinstance(v, type)}
    return {key: path for key, path in paths.items() if key not in code}


class StateEncoder(Encoder):
    """`paths` has each anchor's path by its id, and `pickled_paths` those that pickles refer to."""

    def __init__(
        self, paths: dict[int, str], pickled_paths: dict[int, str], device: torch.device
    ) -> None:
        self._paths, self._pickled_paths, self._device = paths, pickled_paths, device
        self._objects: list[tuple[str, Any]] = []
        self._where, self._follows_device = "", False

    def entry(self, where: str, value: Any, follows_device: bool = True) -> Any:
        """Unless `follows_device` is false, a learner's CPU tensors move with it to a GPU."""
        self._where, self._follows_device = where, follows_device
        return self.encode(value)

    def encode(self, value: Any) -> Any:
        if id(value) in self._paths:
            return node("anchor", path=self._paths[id(value)])
        if not isinstance(value, torch.Tensor):
            return super().encode(value)
        if value.is_leaf and value.requires_grad:
            return self.encode_object(value)  # an optimizer may share it
        moves = not value.is_cpu or (self._follows_device and self._device.type == "cpu")
        return node("on device", data=super().encode(value)) if moves else super().encode(value)

    def encode_object(self, value: Any) -> Node:
        self._objects.append((self._where, value))
        return node("object", index=len(self._objects) - 1)

    def _dumps(self, value: Any) -> bytes:
        return dump_stored(value, self._pickled_paths, self._device)

    def pickled_objects(self) -> tuple[bytes | None, list[str]]:
        """One pickle of all objects, to keep shared references; and the names left out."""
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
    def __init__(
        self, find_anchor: Callable[[str], Any], objects: bytes | None, device: torch.device
    ) -> None:
        super().__init__(trusted=True)
        self._find_anchor, self._device = find_anchor, device
        self._objects = load_stored(objects, Destination(device, find_anchor)) if objects else {}

    def entries(self, data: dict[str, Any]) -> dict[str, Any]:
        """The entries that were saved whole. A warning named the others when they were not."""
        entries = {}
        for name, item in data.items():
            with suppress(_Lost):
                entries[name] = self.decode(item)
        return entries

    def decode_node(self, kind: str, data: Node) -> Any:
        if kind == "anchor":
            return self._find_anchor(data["path"])
        if kind == "on device":
            return data["data"].to(self._device)
        if kind != "object":
            return super().decode_node(kind, data)
        if data["index"] not in self._objects:
            raise _Lost
        return self._objects[data["index"]]
