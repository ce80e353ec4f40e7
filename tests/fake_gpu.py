"""GPUs for a machine that has none. The arithmetic is the CPU's; only the bookkeeping is faked.

A tensor is "on a GPU" if its storage is listed. As on a real one, it cannot meet a CPU tensor or
become an array. It cannot be pickled either, so that whatever stores or sends one is found out.

`fake_gpus` gives an object whose `reads` count the calls for which a real host would wait for its
GPU, by the line that made them. `uploads` counts the copies from the host in the same way, but for
those that are `non_blocking`.

With `graphs`, it has CUDA graphs too. A capture notes torch's operations on the very memory that
they used, and leaves nothing computed. `captures` and `replays` count them.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
# These take indices, lengths or a source on the CPU. Their results are where the first argument is.
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
_MAY_MIX |= {"view_as", "gru", "lstm"}
# These give Python a value, or a tensor whose shape depends on values.
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "equal"}
_READS |= {"allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "bincount", "unique"}
_READS |= {"unique_consecutive", "__contains__", "__repr__"}
# These are operations within which torch itself reads.
_HIDDEN_READS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}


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
        self.captures = self.replays = self.sync_debug_mode = 0
        self.current, self.is_capturing = torch.device("cuda", 0), False

    def note_wait(self, counter):
        assert not self.is_capturing, "the host waited in a capture, which may spoil a real GPU"
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        counter[_caller()] += 1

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
            self.note_wait(self.reads if device == CPU else self.uploads)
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
        if isinstance(
            function, torch._ops.OpOverload
        ):  # it was noted below this mode, as the CPU's
            if function.overloadpacket.__name__ in _HIDDEN_READS:
                self.note_wait(self.reads)
            result = function(*args, **kwargs)
            self.places.update((x.untyped_storage(), self.current) for x in _tensors(result))
            return result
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
            self.note_wait(self.reads if is_read else self.uploads)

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


class _Capture(TorchDispatchMode):
    """Runs the operations, to learn their shapes, and keeps what it takes to undo them."""

    def __init__(self):
        super().__init__()
        self.operations, self.earlier = [], {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            given = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
            for tensor in _tensors([given[0], list(given[1].values())]):
                self.keep(tensor, is_new=False)
            result = func(*args, **kwargs or {})
            assert not isinstance(result, bool | int | float), f"{func} reads in a capture"
            assert func.__name__.split(".")[0] not in _READS, f"{func} reads in a capture"
            self.operations.append((func, *given, [x.detach() for x in _tensors(result)]))
            for tensor in _tensors(result):
                self.keep(tensor, is_new=True)
        return result

    def keep(self, tensor, is_new):
        if (storage := tensor.untyped_storage()) not in self.earlier:
            values = torch.empty(0, dtype=torch.uint8).set_(storage)
            self.earlier[storage] = (
                values,
                torch.full_like(values, 255) if is_new else values.clone(),
            )


@contextmanager
def _with_graphs(gpus):
    class Graph:
        def replay(self):
            gpus.replays += 1
            with torch._C.DisableTorchFunction(), torch.no_grad():
                for func, args, kwargs, results in self.operations:
                    for kept, new in zip(results, _tensors(func(*args, **kwargs)), strict=True):
                        if kept.untyped_storage() is not new.untyped_storage():
                            kept.copy_(new)

    @contextmanager
    def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        generator, gpus.is_capturing = torch.get_rng_state(), True
        try:
            with _Capture() as capture:
                yield
        finally:
            gpus.is_capturing = False
            torch.set_rng_state(generator)
            for values, earlier in capture.earlier.values():  # 255 in each byte is a nan
                with torch._C.DisableTorchFunction():
                    values.copy_(earlier)
        cuda_graph.operations = capture.operations
        gpus.captures += 1

    def device(device):
        return mock.patch.object(gpus, "current", device)

    cuda = {"CUDAGraph": Graph, "graph": graph, "device": device}
    cuda |= dict.fromkeys(["Stream", "current_stream"], lambda *_: mock.Mock(["wait_stream"]))
    cuda |= {
        "stream": nullcontext,
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
        "get_sync_debug_mode": lambda: gpus.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpus, "sync_debug_mode", mode),
    }
    # A fake stream must not stay in rlkit's cache.
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch("rlkit.tracing.cuda_graph._side_stream", cuda["Stream"]),
    ):
        yield


@contextmanager
def fake_gpus(count=1, graphs=False):
    reduce, autocast = Tensor.__reduce_ex__, torch.autocast

    def autocast_on_cpu(device_type, *args, **kwargs):
        return autocast("cpu", *args, **kwargs)

    def reduce_on_cpu_only(tensor, protocol):
        assert tensor.is_cpu, "a tensor on a GPU was pickled"
        return reduce(tensor, protocol)

    with (
        mock.patch.dict(globals(), __name__="torch.fake_gpu"),  # the guards trust torch's own code
        mock.patch("torch.cuda.device_count", return_value=count),
        mock.patch.object(Tensor, "__reduce_ex__", reduce_on_cpu_only),
        mock.patch("torch.nn.RNNBase.flatten_parameters"),
        mock.patch("torch.autocast", autocast_on_cpu),
        mock.patch("torch.backends.cuda.is_built", lambda: graphs),
        _Gpus(count) as gpus,
        _with_graphs(gpus) if graphs else nullcontext(),
    ):
        yield gpus
