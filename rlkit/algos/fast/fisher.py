"""Fisher products as J' M J: J is the network's Jacobian, and M the KL's Hessian in its outputs."""

from typing import Any

import torch
from torch import Tensor

from rlkit.algos.fast.heads import head_of
from rlkit.algos.samples import SamplesData
from rlkit.optimizers.conjugate_gradient import Product
from rlkit.optimizers.flat import Flat, FlatMLP, like_torch
from rlkit.policies.networks import to_numpy


def closed_form_product(policy: Any, chunks: list[SamplesData]) -> Product:
    """One chunk keeps its activations for all products. Several take turns, to bound the memory."""
    weights = list(policy.parameters())
    values, direction, image = Flat(weights, weights), Flat(weights), Flat(weights)
    network, head = FlatMLP(policy.network, values, image), head_of(policy, values, image)
    layers = direction.layers(policy.network)
    inputs = [to_numpy(policy._inputs(chunk["observations"])) for chunk in chunks]
    n = sum(map(len, inputs))
    with like_torch():
        head.at(network.forward(inputs[0]))

    def product(vector: Tensor) -> Tensor:
        direction.vector[:] = to_numpy(vector)
        total = 0 * direction.vector
        with like_torch():
            for rows in inputs:
                if len(inputs) > 1:
                    head.at(network.forward(rows))
                network.backward(head.metric(network.along(layers), direction))
                total += len(rows) / n * image.vector
        return torch.from_numpy(total)

    return product
