"""TRPO's constraint, and products with its Hessian, the Fisher matrix.

The KL divergence and its gradient are zero at the old policy, so its Hessian there is F = J' M J.
J is the Jacobian of the distribution's parameters by the weights, and M is the KL's Hessian in
those parameters. That needs no second derivative of the network.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.autograd import grad

from rlkit.arrays import map_leaves
from rlkit.data.minibatches import minibatches, take_steps
from rlkit.logger.text import log_once
from rlkit.networks.distributions import fisher_blocks
from rlkit.networks.divergence import kl_from_now
from rlkit.networks.modules import evaluation_mode, trainable_weights
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.conjugate_gradient import Product, Scalar, flat_gradient, hessian_product
from rlkit.run.context import current
from rlkit.tracing.batches import Layout
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.rows import N_ROWS, record_for_any_rows
from rlkit.types import SamplesData

MAX_WEIGHTS = 2**18  # with more, a replay on thousands of rows would take much memory
# A product holds the graph of at most this many steps, and of fewer for large observations.
_CHUNK_STEPS, _CHUNK_NUMBERS = 2**15, 2**24
# A replay takes up to this many steps at once, and more in blocks of the second size.
_ONE_BLOCK_STEPS, _BLOCK_STEPS = 2**14, 2**11


class MeanKL:
    """Called, it gives the mean KL divergence from the policy as it was when this was made."""

    def __init__(self, policy: StochasticPolicy, samples_data: SamplesData) -> None:
        self.policy, self.samples_data = policy, samples_data
        self.old_weights = _flat_weights(policy)
        self._kl = kl_from_now(policy, samples_data)

    def __call__(self) -> Tensor:
        return self._kl().mean()


def fisher_product(
    policy: StochasticPolicy,
    samples_data: SamplesData,
    constraint: Callable[[SamplesData], Scalar],
    subsample_factor: float = 1.0,
) -> Product:
    """v -> F v, where F is the Hessian of `constraint(samples_data)` in the trainable weights.

    F is estimated on a random share `subsample_factor` of the steps, which are this learner's.
    """
    with current().learners.alone():
        if subsample_factor < 1:
            n_steps = math.ceil(subsample_factor * len(samples_data["observations"]))
            samples_data = next(minibatches(samples_data, n_steps))
        n_steps, obs_dim = samples_data["observations"].shape
        size = max(1, min(_CHUNK_STEPS, _CHUNK_NUMBERS // obs_dim))
        chunks = [samples_data] if n_steps <= size else list(minibatches(samples_data, size))
    kls = [constraint(chunk) for chunk in chunks]
    shares = [len(chunk["observations"]) / n_steps for chunk in chunks]
    mean_kls = [kl for kl in kls if isinstance(kl, MeanKL)]
    if len(mean_kls) == len(kls):  # only for this constraint is the form J' M J known
        try:
            return _traced_product(mean_kls, shares)
        except Untraceable as refusal:
            log_once(f"Fisher products run through autograd and are not traced: {refusal}")
    terms = [partial(_weighted, *pair) for pair in zip(shares, kls, strict=True)]
    return hessian_product(terms, list(trainable_weights(policy).values()))


def _flat_weights(policy: StochasticPolicy) -> Tensor:
    weights = [weight.detach().ravel() for weight in trainable_weights(policy).values()]
    return torch.cat(weights) if weights else torch.zeros(0)


def _weighted(share: float, kl: Scalar) -> Tensor:
    return share * kl()


def _fisher_times(policy: StochasticPolicy, steps: SamplesData, vector: Tensor) -> Tensor:
    """J' M J vector, summed over the steps. The vector is flat over the trainable weights."""
    weights = list(trainable_weights(policy).values())
    blocks = [
        block for block in fisher_blocks(policy.distribution(steps)) if block[0].requires_grad
    ]
    parameters, metrics = zip(*blocks, strict=True)
    # J' u is linear in u, so its derivative by u gives J.
    u = [torch.zeros_like(parameter, requires_grad=True) for parameter in parameters]
    pulled = grad(_inner(parameters, u), weights, create_graph=True, materialize_grads=True)
    parts = vector.split([weight.numel() for weight in weights])
    pushed = grad(_inner(pulled, parts), u, retain_graph=True, materialize_grads=True)
    weighted = [metric(each) for metric, each in zip(metrics, pushed, strict=True)]
    return flat_gradient(_inner(parameters, weighted), weights)


def _inner(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """The sum of the inner products of the pairs.

    `grad` could take the second as `grad_outputs`, but would then import torch's compiler.
    """
    products = [a.ravel() @ b.ravel() for a, b in zip(first, second, strict=True)]
    return torch.stack(products).sum()


def _traced_product(terms: Sequence[MeanKL], shares: Sequence[float]) -> Product:
    """v -> F v for the sum of share * term, replayed in NumPy; or it raises `Untraceable`.

    For a small batch, all that does not depend on v is computed once. A large one is split into
    blocks of rows that take turns in the same arrays, which stay in the processor's cache.
    """
    policy, flat = terms[0].policy, _flat_weights(terms[0].policy)
    if len(flat) > MAX_WEIGHTS or not flat.is_cpu:
        raise Untraceable("at this size, or on a GPU, a replay would gain nothing")
    weights = flat.numpy()
    if any(t.policy is not policy or not np.array_equal(t.old_weights, weights) for t in terms):
        raise Untraceable("the constraint is not about the policy as it is now")
    chunks = [take_steps(term.samples_data, slice(None)) for term in terms]
    sizes = [len(chunk["observations"]) for chunk in chunks]
    trial = take_steps(chunks[0], torch.arange(N_ROWS) % sizes[0])
    others = {k: v for k, v in terms[0].samples_data.items() if k not in ("paths", "episodes")}

    rows, direction = Layout(trial).tensors, np.sin(np.arange(len(weights)), dtype=weights.dtype)
    with torch.enable_grad(), evaluation_mode(policy):
        function = partial(_on_rows, policy, others, trial)
        recording = record_for_any_rows(function, rows, torch.from_numpy(direction))
    recording.checked_function()
    is_one_block = len(terms) == 1 and sizes[0] <= _ONE_BLOCK_STEPS
    blocks: list[tuple[float, list[np.ndarray]]] = []  # each with the weight of one of its steps
    for chunk, share, n in zip(chunks, shares, sizes, strict=True):
        arrays = [x.numpy() for x in Layout(chunk).tensors]
        size = n if is_one_block else _BLOCK_STEPS
        blocks += [(share / n, [x[i : i + size] for x in arrays]) for i in range(0, n, size)]
    by_size = {len(arrays[0]): arrays for _, arrays in blocks}
    programs = {
        n: recording.function_for([*arrays, direction], len(rows) * is_one_block)
        for n, arrays in by_size.items()
    }

    def product(vector: Tensor) -> Tensor:
        v = vector.detach().numpy()
        images = (weight * programs[len(arrays[0])](*arrays, v)[0] for weight, arrays in blocks)
        return torch.from_numpy(np.asarray(sum(images)))

    return product


def _on_rows(
    policy: StochasticPolicy, others: SamplesData, like: SamplesData, *inputs: Tensor
) -> dict[str, Tensor]:
    """The product to record. `inputs` are the tensors of a batch like `like`, and the vector."""
    remaining = iter(inputs)
    steps = others | map_leaves(lambda _: next(remaining), like)
    return {"product": _fisher_times(policy, steps, next(remaining))}
