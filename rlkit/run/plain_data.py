"""Values as the tensors and plain data that `torch.load(weights_only=True)` reads.

Whatever is not plain already becomes a node: a dict whose `TAG` entry names its kind.
"""

import zlib
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch

from rlkit.checks import InputError
from rlkit.run.array_pickles import is_dense
from rlkit.run.object_contents import SCALARS
from rlkit.run.seeds import isolated_globals
from rlkit.run.stable_names import find_by_name, stable_name
from rlkit.run.stored_pickles import LARGE_BYTES, StoredPickler, load_stored
from rlkit.run.trust import Sealed, UntrustedText, mark_untrusted, trusting
from rlkit.types import PlainData

TAG = "__rlkit__"
_NUMPY_TYPES = {torch.float32, torch.float64, torch.int64, torch.bool}
Node = dict[str, Any]


def node(kind: str, **entries: object) -> Node:
    return {TAG: kind, **entries}


@dataclass
class EncodedElsewhere:
    """What another process's `Encoder` has made, to be stored in this one's file."""

    data: Any


class Encoder:
    """Turns one file's values into plain data, in which equal large arrays share a tensor."""

    def __init__(self) -> None:
        self._tensors: dict[int, torch.Tensor] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is UntrustedText:
            return str(value)
        if kind in (list, tuple):
            return kind(map(self.encode, value))
        if kind in (dict, OrderedDict):
            if TAG not in value and all(type(key) in SCALARS for key in value):
                return kind((key, self.encode(item)) for key, item in value.items())
            return node("dict", items=self.encode(list(value.items())))
        if kind is bytes:
            return value or node("empty bytes")
        if kind is set:
            return node("set", items=self.encode(list(value)))
        if kind is deque:
            return node("deque", items=self.encode(list(value)), maxlen=value.maxlen)
        if isinstance(value, torch.Tensor):
            if value.dtype in _NUMPY_TYPES and is_dense(value) and value.is_contiguous():
                return self._array(value.cpu().numpy(force=True), "tensor")
            return value.detach().to("cpu", copy=True)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufUO":
            return self._array(value, "array" if kind is np.ndarray else "scalar")
        if kind is EncodedElsewhere:
            return self._adopt(value.data)
        return self.encode_object(value)

    def _adopt(self, data: Any) -> Any:
        if type(data) in (list, tuple):
            return type(data)(map(self._adopt, data))
        if isinstance(data, dict):
            return type(data)((key, self._adopt(item)) for key, item in data.items())
        is_raw = isinstance(data, torch.Tensor) and data.dtype == torch.uint8 and data.ndim == 1
        return self._shared(data.contiguous().numpy()) if is_raw else data

    def _shared(self, raw: np.ndarray) -> torch.Tensor:
        data = self._tensors.get(key := zlib.crc32(raw.data))
        if data is None or not np.array_equal(data.numpy(), raw):
            data = self._tensors[key] = torch.from_numpy(raw.copy())
        return data

    def _array(self, value: np.ndarray | np.generic, kind: str) -> Node:
        data: torch.Tensor | None
        if value.dtype.kind in "UO":
            data = self.encode(value.ravel().tolist())
        elif value.nbytes < LARGE_BYTES:  # a tensor of its own takes ten times as long to write
            data = self.encode(value.tobytes())
        else:
            data = self._shared(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return node(kind, data=data, dtype=value.dtype.str, shape=value.shape)

    def encode_object(self, value: Any) -> Node:
        """Store a built-in part under its stable name, and any other object as a pickle."""
        kind = type(value)
        if _is_part(kind) and (plain := value.to_plain_data()) is not None:
            return node("part", name=stable_name(kind), data=self.encode(plain))
        name = f"class {value.__name__}" if isinstance(value, type) else kind.__name__
        return node("pickle", type=name, **self.encode(StoredPickler().dump_apart(value)))


def _is_part(kind: object) -> TypeGuard[type[PlainData]]:
    return isinstance(kind, type) and issubclass(kind, PlainData) and stable_name(kind) is not None


class Decoder:
    def __init__(self, trusted: bool) -> None:
        self.trusted = trusted

    def decode(self, data: Any) -> Any:
        if type(data) in (list, tuple, set):
            return type(data)(map(self.decode, data))
        if isinstance(data, str) and not self.trusted:
            return mark_untrusted(data)
        if not isinstance(data, dict):
            return data
        if TAG in data:
            return self.decode_node(data[TAG], data)
        return type(data)(map(self.decode, data.items()))

    def decode_node(self, kind: str, data: Node) -> Any:
        match kind:
            case "dict":
                return dict(self.decode(data["items"]))
            case "set":
                return set(self.decode(data["items"]))
            case "deque":
                return deque(self.decode(data["items"]), data["maxlen"])
            case "empty bytes":
                return b""
            case "array":
                return self._array(data)
            case "tensor":
                return torch.tensor(self._array(data))
            case "scalar":
                return self._array(data)[()]
            case "part":
                part = find_by_name(data["name"]) if data["name"].isidentifier() else None
                if _is_part(part):
                    # Building a network draws its first weights.
                    with isolated_globals(), trusting(self.trusted):
                        return part.from_plain_data(self.decode(data["data"]))
            case "pickle":
                if not self.trusted:
                    return Sealed(data["type"])
                return load_stored(data["data"], buffers=self.decode(data["buffers"]))
        raise InputError(
            f"the snapshot holds a {data.get('name', kind)!r}, which this version of rlkit "
            "does not know; upgrade rlkit"
        )

    def _array(self, data: Node) -> np.ndarray:
        items = self.decode(data["data"])
        if isinstance(items, torch.Tensor | bytes):
            raw = items if isinstance(items, bytes) else items.numpy().tobytes()
            return np.frombuffer(raw, data["dtype"]).reshape(data["shape"]).copy()
        array = np.fromiter(items, data["dtype"], len(items))
        if array.dtype != object and not self.trusted:
            # An array of strings would drop the mark of untrusted text. One of objects keeps it.
            items = self.decode(array.tolist())
            if UntrustedText in map(type, items):
                array = np.fromiter(items, object, len(items))
        return array.reshape(data["shape"])
