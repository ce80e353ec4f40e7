"""Working with a torch module's weights and modes."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.checks import InputError

Weights = dict[str, Tensor]  # by the names of `named_parameters`
# In place of a module's weights: some of its tensors by name, or a vector of the trainable ones.
Params = Mapping[str, Tensor | np.ndarray] | Tensor | np.ndarray | Sequence[float]
_Network = TypeVar("_Network")
_Module = TypeVar("_Module", bound=nn.Module)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def has_shape(value: object, shape: tuple[int, ...]) -> bool:
    """Whether what a user's `forward` returned is a tensor of this shape."""
    return isinstance(value, Tensor) and value.shape == shape


def evaluation_mode(*networks: object) -> AbstractContextManager[None]:
    """Switch dropout and batch statistics off for the block, in those that are torch modules."""
    modules = (network for network in networks if isinstance(network, nn.Module))
    return layers_in_evaluation_mode([layer for module in modules for layer in module.modules()])


@contextmanager
def layers_in_evaluation_mode(layers: list[nn.Module]) -> Iterator[None]:
    training = [layer for layer in layers if layer.training]
    _set_training(training, False)
    try:
        yield
    finally:
        _set_training(training, True)


@contextmanager
def keeping_buffers(*networks: object) -> Iterator[None]:
    """Undo what the block writes to buffers, such as batch normalisation's running statistics."""
    modules = (network for network in networks if isinstance(network, nn.Module))
    kept = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, values in kept:
            buffer.detach().copy_(values)


def held_by(owner: object) -> Iterator[tuple[str, object]]:
    """An object's attributes by name, with the entries of those that are lists, tuples or dicts."""
    for name, value in vars(owner).items():
        if isinstance(value, list | tuple | dict):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", entry) for key, entry in entries)
        else:
            yield name, value


def networks_of(owner: object) -> list[nn.Module]:
    return [value for _, value in held_by(owner) if isinstance(value, nn.Module)]


def layers_not_trained(owner: object, weights: list[Tensor]) -> list[nn.Module]:
    """The layers of an object's networks that a step on `weights` uses, but does not train.

    Within a network that it trains, those are the parts that something else trains. A frozen part
    keeps its mode, as in torch.
    """
    trained = set(weights)
    layers: list[nn.Module] = []

    def visit(module: nn.Module, is_whole_network: bool) -> None:
        own = list(module.parameters())
        is_anothers = any(is_whole_network or weight.requires_grad for weight in own)
        if is_anothers and trained.isdisjoint(own):
            layers.extend(module.modules())
        else:
            for child in module.children():
                visit(child, False)

    for network in networks_of(owner):
        visit(network, True)
    return layers


def _set_training(parts: list[nn.Module], mode: bool) -> None:
    for part in parts:
        if "training" in (attributes := part.__dict__):
            attributes["training"] = mode  # several times faster than a module's own setattr
        else:
            part.training = mode  # TorchScript keeps it elsewhere


def only_values_count() -> bool:
    """Whether torch is neither differentiating, in either direction, nor tracing what runs now."""
    return not (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()  # noqa: SLF001  (these three have no public form)
        or torch._C._are_functorch_transforms_active()  # noqa: SLF001
        or torch.autograd.forward_ad._current_level >= 0  # noqa: SLF001
    )


def has_hooks(layer: nn.Module) -> bool:
    """Whether a hook runs before or after the layer's `forward`."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)  # noqa: SLF001  (no public list)


def copy_network(network: _Network) -> _Network:
    """A deep copy, even of a layer that keeps a computed weight, as `weight_norm` makes it do."""
    parts = network.modules() if isinstance(network, nn.Module) else ()
    held = (value for part in parts for value in vars(part).values() if torch.is_tensor(value))
    return copy.deepcopy(network, {id(x): x.detach().clone() for x in held if not x.is_leaf})


def target_copy(network: _Module) -> _Module:
    """A copy that takes no gradients, and always runs in evaluation mode."""
    return copy_network(network).eval().requires_grad_(False)


@torch.no_grad()
def soft_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Move each weight of `target` the share `tau` of the way to that of `network`, and copy the
    buffers that `state_dict` has."""
    (old_weights, old_buffers), (weights, buffers) = map(_stored_tensors, (target, network))
    torch._foreach_lerp_(old_weights, weights, tau)
    if buffers:
        torch._foreach_copy_(old_buffers, buffers)


def _stored_tensors(module: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Each weight once, and the stored buffers. It is faster than `parameters()`."""
    layers, weights, buffers = [vars(module)], {}, []
    for layer in layers:
        layers += [vars(child) for _, child in layer["_modules"].items() if child is not None]
        for weight in layer["_parameters"].values():
            weights[id(weight)] = weight
        for name, buffer in layer["_buffers"].items():
            if buffer is not None and name not in layer["_non_persistent_buffers_set"]:
                buffers.append(buffer)
    return [weight for weight in weights.values() if weight is not None], buffers


def trainable_weights(module: nn.Module) -> Weights:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def _tensors_by_name(module: nn.Module) -> Weights:
    """Parameters and buffers. One that is used twice has both its names, as in `state_dict`."""
    kinds = module.named_parameters, module.named_buffers
    return dict(chain(*(members(remove_duplicate=False) for members in kinds)))


def frozen_tensors(module: nn.Module) -> Weights:
    """Copies of its weights and buffers, which as `params` give the module as it is now."""
    tensors = chain(module.named_parameters(), module.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in tensors}


def weights_by_name(module: nn.Module, params: Params) -> Weights:
    """The tensors of `params` by name, with the dtypes and the devices of the module's own."""
    if isinstance(params, Mapping):
        known = _tensors_by_name(module) if params else {}
        if unknown := params.keys() - known.keys():
            raise InputError(f"the policy has no parameter named {min(unknown)!r}")
        return {name: torch.as_tensor(value).to(known[name]) for name, value in params.items()}
    weights, flat = trainable_weights(module), torch.as_tensor(params)
    sizes = [weight.numel() for weight in weights.values()]
    if flat.shape != (sum(sizes),):
        raise InputError(
            f"the policy has {sum(sizes)} trainable weights, but the vector has the shape "
            f"{tuple(flat.shape)}"
        )
    pairs = zip(weights.items(), flat.split(sizes), strict=True)
    return {name: part.view_as(weight).to(weight) for (name, weight), part in pairs}


def like_weights(module: nn.Module, tensor: Tensor) -> Tensor:
    """The tensor with the device and the dtype of the module's weights."""
    weight = next(module.parameters(), torch.empty(0))
    # In one call, torch would turn an image's bytes into floats on the host, and send those.
    return tensor.to(weight.device).to(weight.dtype)


def call_with_weights(module: nn.Module, params: Params | None, *inputs: Any) -> Any:
    """`module(*inputs)`, with `params` in place of its weights unless that is None."""
    if params is None:
        return module(*inputs)
    known = _tensors_by_name(module)
    replacements = {id(known[name]): new for name, new in weights_by_name(module, params).items()}
    # Each place that holds a weight is named once. torch's own handling of tied weights swaps a
    # layer that is used twice two times, and then leaves the replacement in it.
    places = {
        name: replacements[id(tensor)]
        for prefix, part in module.named_modules()
        for members in (part.named_parameters, part.named_buffers)
        for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
        if id(tensor) in replacements
    }
    # A hook may leave a weight behind that it has computed from the replacements.
    hooked = [vars(part) for part in module.modules() if vars(part)["_forward_pre_hooks"]]
    computed = [{k: v for k, v in held.items() if torch.is_tensor(v)} for held in hooked]
    try:
        return torch.func.functional_call(module, places, inputs, tie_weights=False)
    finally:
        for held, tensors in zip(hooked, computed, strict=True):
            held.update(tensors)
