"""GPUs for a machine that has none. The arithmetic is the CPU's; only the bookkeeping is faked.

A tensor is "on a GPU" if its storage is listed. As on a real one, it cannot meet a CPU tensor or
become an array. It cannot be pickled either, so that whatever stores or sends one is found out.
"""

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


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class _Gpus(TorchFunctionMode):
    def __init__(self, count):
        super().__init__()
        self.count, self.places = count, WeakKeyDictionary()

    def place(self, tensor):
        return self.places.get(tensor.untyped_storage(), CPU)

    def moved(self, tensor, device):
        device = torch.device(device)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or 0)
            assert device.index < self.count, f"there is no {device}"
        if device == self.place(tensor):
            return tensor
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
            made = self.moved(function(*args, **kwargs | {"device": CPU}), kwargs["device"])
            return made.detach().requires_grad_() if kwargs.get("requires_grad") else made

        inputs = _tensors([args, list(kwargs.values())])
        gpus = {self.place(tensor) for tensor in inputs} - {CPU}
        if gpus and name in ("numpy", "__array__"):
            raise TypeError("a tensor on a GPU cannot become an array")
        if name in _MAY_MIX:
            gpus = {self.place(args[0])} - {CPU}
        elif len(gpus | {self.place(tensor) for tensor in inputs if tensor.ndim}) > 1:
            raise RuntimeError(f"{name} got tensors on different devices")
        result = function(*args, **kwargs)
        for tensor in _tensors(result) if gpus else ():
            self.places[tensor.untyped_storage()] = min(gpus, key=str)
        return result

    def to(self, tensor, *targets, device=None, dtype=None, copy=False, **_):
        device = device or self.place(tensor)
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = self.place(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                device = target
        return self.moved(tensor.to(dtype or tensor.dtype, copy=copy), device)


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
        _Gpus(count),
    ):
        yield
