"""Getting a user's layers ready to act and to learn, and refusing by name those that cannot.

The checks rest on trials. A trial runs a network on a few made-up observations.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from rlkit.checks import InputError
from rlkit.networks.encoders.batch_renorm import BatchRenorm
from rlkit.networks.modules import copy_network, evaluation_mode, trainable_weights
from rlkit.run.pickling import dumps
from rlkit.run.seeds import isolated_globals
from rlkit.run.stable_names import is_ours

_ROWS, _OTHER_ROWS = [0, 1, 2], [3, 1, 4]
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


@runtime_checkable
class HasTrialOutputs(Protocol):
    """A network that the checks can run: a policy, a critic, or an encoder with its head."""

    def trial_outputs(self, rows: list[int]) -> Tensor:
        """A tensor with a row for each of these rows of `trial_observations`."""


Trial = Callable[[nn.Module, list[int]], Tensor]  # runs a network on these made-up rows


def _own_trial(network: nn.Module, rows: list[int]) -> Tensor:
    assert isinstance(network, HasTrialOutputs)
    return network.trial_outputs(rows)


class Call(NamedTuple):
    """A layer's call, with copies of its tensors."""

    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def run_trial(
    network: nn.Module, rows: list[int] = _ROWS, run: Trial = _own_trial
) -> tuple[Tensor, list[Call]]:
    """A trial's result in evaluation mode, and the layers' calls in the order in which they ended.

    `run` stands in for `trial_outputs`, for a network that has none.
    """
    with _noting_calls(network) as calls, evaluation_mode(network), isolated_globals(0):
        return run(network, rows), calls


@contextmanager
def _noting_calls(network: nn.Module) -> Iterator[list[Call]]:
    calls: list[Call] = []

    def note(layer: nn.Module, *values: Any) -> None:
        calls.append(Call(layer, *tree_map_only(Tensor, lambda x: x.detach().clone(), values)))

    with ExitStack() as hooks:
        for layer in network.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        yield calls


def prepare_layers(network: nn.Module) -> None:
    """Give lazy layers their weights, or each copy of the network would draw its own."""
    if any(map(_is_lazy, network.modules())):
        with torch.no_grad(), evaluation_mode(network):
            _own_trial(network, _ROWS)
    for layer in filter(_is_lazy, network.modules()):
        raise InputError(
            f"the {type(layer).__name__} has no weights, because forward does not call it; call "
            "it once yourself, or give it its sizes"
        )


def _is_lazy(layer: nn.Module) -> bool:
    return any(map(is_lazy, chain(layer.parameters(False), layer.buffers(False))))


def pickled(network: object) -> bytes:
    """The network's pickle. An error names the innermost layer that cannot be pickled."""
    try:
        return dumps(network)
    except Exception as error:
        for child in network.children() if isinstance(network, nn.Module) else ():
            pickled(child)
        raise InputError(
            f"the {type(network).__name__} cannot be saved in snapshots or sent to workers: {error}"
        ) from error


def check_layers(network: nn.Module) -> None:
    """Run a user's encoder, cell or critic, so that what cannot work fails before any sampling."""
    _refuse_sparse_gradients(network)
    refuse_mixed_rows(network)


def _refuse_sparse_gradients(network: nn.Module) -> None:
    for layer in network.modules():
        if vars(layer).get("sparse") is True and trainable_weights(layer):
            raise InputError(
                f"the {type(layer).__name__} gives sparse gradients, which the algorithms' "
                "optimizers do not take; make it with sparse=False"
            )


def refuse_batch_statistics(network: nn.Module) -> None:
    """Refuse batch normalisation without running statistics, which always mixes the rows."""
    for layer in network.modules():
        if isinstance(layer, _BATCH_NORMS) and layer.running_mean is None:
            raise _mixing_error(layer)


@torch.no_grad()
def refuse_mixed_rows(network: nn.Module, run: Trial = _own_trial) -> None:
    """Refuse a network whose result for one row depends on the other rows.

    A network acts on a row for each env, and learns on shuffled steps.
    """
    refuse_batch_statistics(network)
    twin = network
    with suppress(Exception):  # one that cannot be copied can still train in one process
        network, twin = copy_network(network), copy_network(network)  # each with its generators
    result, calls = run_trial(network, _ROWS, run)
    other_result, other_calls = run_trial(twin, _OTHER_ROWS, run)
    if _share_a_row(result, other_result):
        return
    at_fault = (
        call.layer
        for call, other in zip(calls, other_calls, strict=False)
        if _share_a_row(call.args, other.args) and not _share_a_row(call.output, other.output)
    )
    raise _mixing_error(next(at_fault, network))


def _mixing_error(layer: nn.Module) -> InputError:
    return InputError(
        f"the {type(layer).__name__} mixes the rows of a batch, so a step would get one result "
        "when it is sampled and another when it is learnt from. Keep the first axis for the batch, "
        "and let batch normalisation track running statistics"
    )


def _share_a_row(first: object, second: object) -> bool:
    """Whether the first tensors in the two have the same middle row."""
    return all(
        a.shape == b.shape and torch.allclose(a[1:2], b[1:2], atol=1e-7, equal_nan=True)
        for a, b in zip(_tensors_in(first)[:1], _tensors_in(second), strict=False)
        if a.ndim
    )


def _tensors_in(values: object) -> list[Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(values)))


def second_derivatives() -> AbstractContextManager[None]:
    """A block in which attention has a second derivative, which its fused kernels lack."""
    return sdpa_kernel(SDPBackend.MATH)


@torch.enable_grad()
def refuse_without_second_derivative(network: nn.Module, algorithm: type) -> None:
    network = copy_network(network).cpu()
    with second_derivatives(), evaluation_mode(network), isolated_globals(0):
        result, calls = run_trial(network)
        if (error := _second_derivative_error(result, list(network.parameters()))) is None:
            return
        at_fault = (call.layer for call in calls if _lacks_second_derivative(call))
        raise InputError(
            f"{algorithm.__name__} differentiates the policy twice, which torch cannot do for its "
            f"{type(next(at_fault, network)).__name__} ({error}); use another layer, or PPO"
        )


def _lacks_second_derivative(call: Call) -> bool:
    sources = [x.requires_grad_() for x in _tensors_in(call.args) if x.is_floating_point()]
    output = call.layer(*tree_map_only(Tensor, Tensor.clone, call.args), **call.kwargs)
    return _second_derivative_error(output, [*sources, *call.layer.parameters()]) is not None


def _second_derivative_error(values: object, sources: list[Tensor]) -> RuntimeError | None:
    sources = [source for source in sources if source.requires_grad]
    try:
        for _ in range(2):
            if terms := [x.square().sum() for x in _tensors_in(values) if x.requires_grad]:
                total = torch.stack(terms).sum()
                values = torch.autograd.grad(total, sources, create_graph=True, allow_unused=True)
    except RuntimeError as error:
        return error
    return None


def layer_with_changing_buffers(network: nn.Module) -> nn.Module | None:
    """A layer that writes to a buffer in training mode, as batch normalisation does, or None."""
    holders = [type(layer) for layer in network.modules() if list(layer.buffers(False))]
    if all(map(is_ours, holders)) and BatchRenorm not in holders:
        return None
    copy = copy_network(network)
    before = {name: (x, x.clone(), _n_writes(x)) for name, x in copy.named_buffers()}
    with torch.no_grad(), isolated_globals(0):
        _own_trial(copy, _ROWS)
    for name, buffer in copy.named_buffers():
        old, values, n_writes = before.get(name, (None, buffer, 0))
        if buffer is not old or _n_writes(buffer) != n_writes or not buffer.equal(values):
            return network.get_submodule(name.rpartition(".")[0])
    return None


def _n_writes(tensor: Tensor) -> int:
    return tensor._version  # noqa: SLF001  (a converged power iteration writes equal values)
