"""Pickles for copying an object, and for sending it to another process of the same run."""

import importlib
import io
import pickle
import sys
from typing import Any

import cloudpickle

_PARAMETRIZE = "torch.nn.utils.parametrize"


class _CopyingPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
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


def _new_parametrized(layer_class: Any, names: list[str]) -> Any:
    parametrize, layer = importlib.import_module(_PARAMETRIZE), object.__new__(layer_class)
    parametrize._inject_new_class(layer)  # noqa: SLF001  (the public way would draw new weights)
    for name in names:
        parametrize._inject_property(layer, name)  # noqa: SLF001
    return layer


def update_attributes(obj: Any, state: dict[str, Any]) -> None:
    vars(obj).update(state)


class Pickler(_CopyingPickler):
    """Whatever is on a GPU is pickled as if it were on the CPU."""

    def reducer_override(self, obj: Any) -> Any:
        if is_tensor_or_device(obj) and not is_on_cpu(obj):
            return reduce_on_cpu(obj)
        return super().reducer_override(obj)


def is_tensor_or_device(obj: Any) -> bool:
    """A Parameter does not count: its pickle holds an ordinary tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and type(obj) in (torch.Tensor, torch.device)


def is_on_cpu(tensor_or_device: Any) -> bool:
    return getattr(tensor_or_device, "device", tensor_or_device).type == "cpu"


def reduce_on_cpu(tensor_or_device: Any) -> Any:
    if not hasattr(tensor_or_device, "device"):
        return type(tensor_or_device), ("cpu",)
    copy = tensor_or_device.detach().cpu().requires_grad_(tensor_or_device.requires_grad)
    vars(copy).update(vars(tensor_or_device))
    return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def copy_of(value: Any) -> Any:
    """A deep copy, on the same devices."""
    stream = io.BytesIO()
    _CopyingPickler(stream).dump(value)
    return pickle.loads(stream.getvalue())
