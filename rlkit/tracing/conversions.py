"""Bringing a call of one of torch's operations into the form that the table of ops has."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.tracing.graph import Constant
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.ops import OPS
from rlkit.tracing.writes import place_in_memory

_DTYPE_NAMES = "float32 float64 int64 int32 int16 int8 uint8 bool"
DTYPES = {getattr(torch, name): name for name in _DTYPE_NAMES.split()}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "expand"}
_FILLS: dict[str, Any] = {"zeros": 0, "zero": 0, "empty": 0, "empty_strided": 0, "ones": 1}
_FILLS |= dict.fromkeys(["full", "fill", "scalar_tensor", "copy"])  # by an argument
_DRAWS = ("rand", "normal", "uniform", "bernoulli", "multinomial", "exponential")
# Those of the Gamma, Beta and Dirichlet distributions. A replay asks torch for their gradients too.
_GAMMA_DRAWS = {"_standard_gamma", "_standard_gamma_grad", "_sample_dirichlet", "_dirichlet_grad"}
_IN_PLACE_DRAWS = {"randn": "normal_", "rand": "uniform_"}  # which take the same numbers
_ELEMENTWISE_FOREACH = {"add", "sub", "mul", "div", "lerp", "copy", "zero"}


class Operation(NamedTuple):
    """What the recorder needs to know of one of torch's operations.

    `convert` brings a call into the table's form. All reshapes have one entry there, for example.
    """

    name: Any
    is_elementwise: bool
    convert: Callable[..., Any] | None
    # Gives the tensors that a call writes to, from its arguments. None if no call writes.
    targets: Callable[[Any, Any], list[Tensor]] | None = None
    is_foreach: bool = False


@cache
def operation_of(func: Any) -> Operation:
    name, schema = func.overloadpacket.__name__.removesuffix("_"), func._schema
    is_foreach = name.removeprefix("_foreach_") in _ELEMENTWISE_FOREACH - {name}
    name = name.removeprefix("_foreach_") if is_foreach else name
    kind, targets = name.removeprefix("new_").removesuffix("_like"), None
    if outs := [argument.name for argument in schema.arguments if argument.is_out]:
        if outs != ["out"] or name.startswith(_DRAWS):
            return Operation(f"{name} with out=", False, _unknown)
        targets = _out_argument
    elif schema.is_mutable and torch.Tag.inplace_view not in func.tags:
        targets = _first_argument
    elif name == "native_batch_norm":  # its schema does not own up to its writes
        targets = _running_statistics
    convert: Callable[..., Any] | None
    is_draw = torch.Tag.nondeterministic_seeded in func.tags and name.startswith(_DRAWS)
    if is_draw or name in _GAMMA_DRAWS:
        name, convert = func, _as_draw
    elif kind in _FILLS:
        name, convert = kind, _as_fill
    elif name in _RESHAPES:
        convert = _as_reshape
    elif name in ("linspace", "eye", "lift_fresh"):
        name, convert = "lift_fresh", _as_constant
    else:
        special = {"index": _as_index, "as_strided": _as_overwritten}.get(name)
        convert = special or (None if name in OPS else _unknown)
    is_elementwise = (is_foreach or torch.Tag.pointwise in func.tags) and not convert
    return Operation(name, is_elementwise, convert, targets, is_foreach)


def _first_argument(args: Any, kwargs: Any) -> list[Tensor]:
    return list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]


def _out_argument(args: Any, kwargs: Any) -> list[Tensor]:
    return [kwargs["out"]]


def _running_statistics(args: Any, kwargs: Any) -> list[Tensor]:
    return [tensor for tensor in args[3:5] if tensor is not None and args[5]]


def each_call(args: tuple[Any, ...], made: Any) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """The arguments and the result of each of the calls that a `_foreach_` operation stands for."""
    for i, result in enumerate(made or args[0]):
        yield tuple(arg[i] if isinstance(arg, list | tuple) else arg for arg in args), result


def checked(tensor: Tensor) -> Tensor:
    if not (tensor.is_cpu and tensor.dtype in DTYPES and tensor.layout is torch.strided):
        raise Untraceable(f"it uses a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}")
    return tensor


def holds(value: Any, kind: type) -> bool:
    if isinstance(value, list | tuple):
        return any(holds(item, kind) for item in value)
    return isinstance(value, kind)


def _unknown(name: str, args: Any, kwargs: Any, made: Any) -> Any:
    is_value = isinstance(made, int | float)
    raise Untraceable("it reads a tensor's value" if is_value else f"{name} cannot be replayed")


def _as_index(name: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
        raise Untraceable("it selects by a mask, so a shape depends on values")
    return name, args, kwargs


def _as_overwritten(name: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    """`as_strided`, which autograd uses for the gradient of a write to a part of a tensor."""
    if args[0].nbytes != args[0].untyped_storage().nbytes() or 0 in args[0].stride():
        raise Untraceable("it calls as_strided on a part of a tensor")
    zero = Constant.of(np.zeros((), DTYPES[made.dtype]))
    return "overwritten", (zero, place_in_memory(made), args[0], place_in_memory(args[0])), {}


def _as_constant(name: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    if holds([x for x in args if x is not made], Tensor):
        raise Untraceable("it reads a tensor's value")
    if not made.untyped_storage().resizable():
        raise Untraceable("it makes a tensor from NumPy data")
    return name, [Constant.of(checked(made).numpy())], {}


def _as_reshape(name: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    if isinstance(args[-1], torch.dtype):
        raise Untraceable("it views a tensor as another dtype")
    return "expand" if name == "expand" else "view", (args[0], made.shape), {}


def _as_fill(kind: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    fill = args[1 if kind == "copy" else -1] if _FILLS[kind] is None else _FILLS[kind]
    return (
        "expand",
        (fill if torch.is_tensor(fill) else Constant.of(np.array(fill)), made.shape),
        {},
    )


def _as_draw(func: Any, args: Any, kwargs: dict[str, Any], made: Tensor) -> Any:
    if kwargs.get("generator") is not None:
        raise Untraceable("it draws from a generator of its own")
    if func._schema.is_mutable or "_like" in func.__name__:  # the first argument is only a layout
        return _Draw(func, kwargs, made.stride(), (made.shape, args[0].dtype)), args[1:], {}
    return _Draw(func, kwargs, made.stride(), None), args, {}


@dataclass(eq=True, unsafe_hash=True)
class _Draw:
    """A random draw. A replay makes the same call of torch, and so takes the same numbers."""

    func: Any
    kwargs: dict[str, Any] = field(hash=False)
    strides: tuple[int, ...]  # of the result
    template: Any  # the shape and the dtype of a first argument that only lends its layout

    def __call__(self, *args: Any) -> np.ndarray:
        given = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
        if self.template:
            shape, dtype = self.template
            given.insert(0, torch.empty_strided(shape, self.strides, dtype=dtype))
        return self.func(*given, **self.kwargs).numpy()

    def into(self, out: np.ndarray, *args: Any) -> Callable[[], Any]:
        """A function that draws into an array."""
        tensor, name = torch.from_numpy(out), self.func.overloadpacket.__name__
        if tensor.stride() == self.strides and not holds(args, np.ndarray):
            if self.func._schema.is_mutable:
                return partial(getattr(tensor, name), *args, **self.kwargs)
            if in_place := _IN_PLACE_DRAWS.get(name.removesuffix("_like")):
                return getattr(tensor, in_place)
        return lambda: np.copyto(out, self(*args))
