"""Pickles for copying an object, and for sending it to another process of the same run."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import cloudpickle

if TYPE_CHECKING:  # a worker may do without torch
    import torch

_PARAMETRIZE = "torch.nn.utils.parametrize"
Device: TypeAlias = "str | torch.device"
Reduced = tuple[object, ...]  # what `__reduce__` gives: a function, its arguments, and so on
_Value = TypeVar("_Value")


class _CopyingPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Reduced:
        # gymnasium's EzPickle stores constructor arguments alone, so a copy would lose the
        # physics, edits to the model and attributes set later. Store the attributes instead.
        if getattr(type(obj).__getstate__, "__qualname__", "") == "EzPickle.__getstate__":
            return object.__new__, (type(obj),), vars(obj), None, None, update_attributes
        # A layer with a parametrization, such as weight_norm, has a class that torch made for it
        # alone, and which refuses to be pickled.
        if type(obj).__module__ == _PARAMETRIZE and hasattr(obj, "parametrizations"):
            arguments = type(obj).__base__, list(obj.parametrizations)
            return _new_parametrized, arguments, vars(obj), None, None, update_attributes
        return super().reducer_override(obj)


def _new_parametrized(layer_class: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    parametrize, layer = importlib.import_module(_PARAMETRIZE), object.__new__(layer_class)
    parametrize._inject_new_class(layer)  # noqa: SLF001  (the public way would draw new weights)
    for name in names:
        parametrize._inject_property(layer, name)  # noqa: SLF001
    return layer


def update_attributes(obj: object, state: dict[str, Any]) -> None:
    vars(obj).update(state)


class Pickler(_CopyingPickler):
    """Pickles whatever is on a GPU as if it were on the CPU."""

    def reducer_override(self, obj: Any) -> Reduced:
        if is_tensor_or_device(obj) and not is_on_cpu(obj):
            return reduce_on_cpu(obj)
        return super().reducer_override(obj)


def is_tensor_or_device(obj: object) -> bool:
    """Whether this is a tensor or a device, and no Parameter, whose pickle holds a tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and type(obj) in (torch.Tensor, torch.device)


def is_on_cpu(tensor_or_device: Any) -> bool:
    return getattr(tensor_or_device, "device", tensor_or_device).type == "cpu"


def reduce_on_cpu(tensor_or_device: Any) -> Reduced:
    if not hasattr(tensor_or_device, "device"):
        return type(tensor_or_device), ("cpu",)
    copy = tensor_or_device.detach().cpu().requires_grad_(tensor_or_device.requires_grad)
    vars(copy).update(vars(tensor_or_device))
    return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def copy_of(value: _Value) -> _Value:
    """Copy an object and all that it holds, on the same devices."""
    stream = io.BytesIO()
    _CopyingPickler(stream).dump(value)
    return pickle.loads(stream.getvalue())
