"""GPUs for a machine that has none. The arithmetic is the CPU's; only the bookkeeping is faked.

A tensor is "on a GPU" if its storage is listed. As on a real one, it cannot meet a CPU tensor or
become an array. It cannot be pickled either, so that whatever stores or sends one is found out.

`fake_gpus` gives an object whose `reads` count the calls for which a real host would wait for its
GPU, by the line that made them. `uploads` counts the copies from the host in the same way, but for
those that are `non_blocking`.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# These take indices, lengths or a source on the CPU. Their results are where the first argument is.
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
_MAY_MIX |= {"gru", "lstm"}
# These give Python a value, or a tensor whose shape depends on values.
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "equal"}
_READS |= {"allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "bincount", "unique"}
_READS |= {"unique_consecutive", "__contains__", "__repr__"}


def _caller():
    frame = sys._getframe(2)
    while frame.f_back and (
        frame.f_globals["__name__"].startswith(("torch", "rlkit.arrays"))
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class _Gpus(TorchFunctionMode):
    def __init__(self, count):
        super().__init__()
        self.count, self.places = count, WeakKeyDictionary()
        self.reads, self.uploads = Counter(), Counter()

    def place(self, tensor):
        return self.places.get(tensor.untyped_storage(), CPU)

    def moved(self, tensor, device, is_copy=True):
        device = torch.device(device)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or 0)
            assert device.index < self.count, f"there is no {device}"
        if device == self.place(tensor):
            return tensor
        if is_copy:
            (self.reads if device == CPU else self.uploads)[_caller()] += 1
        copy = tensor.clone()
        self.places[copy.untyped_storage()] = device
        return copy

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__" and function.__self__ in (
            Tensor.device,
            Tensor.is_cpu,
            Tensor.is_cuda,
        ):
            place, asked = self.place(args[0]), function.__self__.__name__
            return place if asked == "device" else asked == f"is_{place.type}"
        if name == "cpu":
            return self.moved(args[0], CPU)
        if name == "to":
            return self.to(*args, **kwargs)
        if kwargs.get("device") is not None:
            is_copy = name in ("tensor", "as_tensor", "asarray", "new_tensor")
            made = function(*args, **kwargs | {"device": CPU})
            made = self.moved(made, kwargs["device"], is_copy)
            return made.detach().requires_grad_() if kwargs.get("requires_grad") else made

        inputs = _tensors([args, list(kwargs.values())])
        gpus = {self.place(tensor) for tensor in inputs} - {CPU}
        if gpus and name in ("numpy", "__array__"):
            raise TypeError("a tensor on a GPU cannot become an array")
        if gpus:
            self.count_waits(name, args, kwargs)
        if name in _MAY_MIX:
            gpus = {self.place(args[0])} - {CPU}
        elif len(gpus | {self.place(tensor) for tensor in inputs if tensor.ndim}) > 1:
            raise RuntimeError(f"{name} got tensors on different devices")
        result = function(*args, **kwargs)
        for tensor in _tensors(result) if gpus else ():
            self.places[tensor.untyped_storage()] = min(gpus, key=str)
        return result

    def count_waits(self, name, args, kwargs):
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            masks = [x for x in _tensors(indices) if x.dtype == torch.bool or not x.ndim]
            is_fill = name == "__setitem__" and not isinstance(args[2], Tensor)
            is_read = not is_fill and any(self.place(mask) != CPU for mask in masks)
            is_upload = any(hasattr(x, "__len__") and not self.is_on_gpu(x) for x in indices)
        elif name == "copy_":
            is_read = not self.is_on_gpu(args[0])
            is_upload = not (self.is_on_gpu(args[1]) or kwargs.get("non_blocking"))
        else:
            is_read = name in _READS or (name == "where" and len(args) + len(kwargs) == 1)
            if name == "repeat_interleave":
                is_read = "output_size" not in kwargs and isinstance(args[:2][-1], Tensor)
            is_read |= name == "normal" and isinstance(args[:2][-1], Tensor)  # it checks the std
            is_upload = name == "new_tensor"
        if is_read or is_upload:
            (self.reads if is_read else self.uploads)[_caller()] += 1

    def is_on_gpu(self, value):
        return isinstance(value, Tensor) and self.place(value) != CPU

    def to(self, tensor, *targets, device=None, dtype=None, copy=False, non_blocking=False, **_):
        device = device or self.place(tensor)
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = self.place(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                device = target
        waits = not non_blocking or torch.device(device) == CPU
        converted = tensor.to(dtype or tensor.dtype, copy=copy)
        if self.is_on_gpu(tensor):
            self.places[converted.untyped_storage()] = self.place(tensor)
        return self.moved(converted, device, waits)


@contextmanager
def fake_gpus(count=1):
    reduce = Tensor.__reduce_ex__

    def reduce_on_cpu_only(tensor, protocol):
        assert tensor.is_cpu, "a tensor on a GPU was pickled"
        return reduce(tensor, protocol)

    with (
        mock.patch.dict(globals(), __name__="torch.fake_gpu"),  # the guards trust torch's own code
        mock.patch("torch.cuda.device_count", return_value=count),
        mock.patch.object(Tensor, "__reduce_ex__", reduce_on_cpu_only),
        mock.patch("torch.nn.RNNBase.flatten_parameters"),
        _Gpus(count) as gpus,
    ):
        yield gpus
