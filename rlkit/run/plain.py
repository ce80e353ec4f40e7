"""Values as the tensors and plain data that `torch.load(weights_only=True)` reads.

Whatever is not plain already becomes a node: a dict whose `TAG` entry names its kind.
"""

from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch

from rlkit.checks import InputError
from rlkit.run.names import find_by_name, stable_name
from rlkit.run.seeds import isolated_globals
from rlkit.run.stored import dump_stored, load_stored
from rlkit.run.trust import Sealed, UntrustedText, map_text, mark_untrusted

TAG = "__rlkit__"
SCALARS = frozenset({type(None), bool, int, float, str})
Node = dict[str, Any]


def node(kind: str, **entries: Any) -> Node:
    return {TAG: kind, **entries}


class Encoded(dict[str, Any]):
    """A dict that is plain all the way down. Encoding and decoding leave it as it is."""


class _UntrustedEncoded(Encoded):
    """Its strings carry the mark of untrusted text, which a file cannot hold."""


class Encoder:
    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is UntrustedText:
            return str(value)
        if kind in (list, tuple):
            return kind(map(self.encode, value))
        if isinstance(value, Encoded):
            is_marked = kind is _UntrustedEncoded
            return node("encoded", data=map_text(str, dict(value)) if is_marked else dict(value))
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
            return value.detach().to("cpu", copy=True)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufUO":
            return self._array(value)
        return self.encode_object(value)

    def _array(self, value: Any) -> Node:
        data: Any
        if value.dtype.kind in "UO":
            data = self.encode(value.ravel().tolist())
        else:
            data = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return node(kind, data=data, dtype=value.dtype.str, shape=value.shape)

    def encode_object(self, value: Any) -> Node:
        """A built-in part goes by its public name, so that moving its code breaks no snapshot."""
        kind = type(value)
        if _is_part(kind) and (plain := value.__rlkit_to_plain__()) is not None:
            return node("part", name=stable_name(kind), data=self.encode(plain))
        name = f"class {value.__name__}" if isinstance(value, type) else kind.__name__
        return node("pickle", type=name, data=dump_stored(value))


def _is_part(kind: Any) -> bool:
    return hasattr(kind, "__rlkit_to_plain__") and stable_name(kind) is not None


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
            case "encoded":
                kind_of_dict = Encoded if self.trusted else _UntrustedEncoded
                return kind_of_dict(map_text(self.decode, data["data"]))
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
            case "scalar":
                return self._array(data)[()]
            case "part":
                part: Any = find_by_name(data["name"]) if data["name"].isidentifier() else None
                if _is_part(part):
                    with isolated_globals():  # building a network draws its first weights
                        return part.__rlkit_from_plain__(self.decode(data["data"]))
            case "pickle":
                return load_stored(data["data"]) if self.trusted else Sealed(data["type"])
        raise InputError(
            f"the snapshot holds a {data.get('name', kind)!r}, which this version of rlkit "
            "does not know; upgrade rlkit"
        )

    def _array(self, data: Node) -> np.ndarray:
        if isinstance(data["data"], torch.Tensor):
            return data["data"].numpy().copy()
        items = self.decode(data["data"])
        array = np.fromiter(items, data["dtype"], len(items))
        if array.dtype != object and not self.trusted:
            # An array of strings would drop the mark of untrusted text. One of objects keeps it.
            items = self.decode(array.tolist())
            if UntrustedText in map(type, items):
                array = np.fromiter(items, object, len(items))
        return array.reshape(data["shape"])
