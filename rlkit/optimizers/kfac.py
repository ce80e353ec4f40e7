"""Kronecker-factored natural gradients (Martens and Grosse, 2015; Grosse and Martens, 2016)."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

_PROBES = 8
_Layer = nn.Linear | nn.Conv2d


def _is_factored(module: nn.Module) -> TypeGuard[_Layer]:
    if type(module) is nn.Conv2d:
        is_simple = (
            module.groups == 1
            and module.padding_mode == "zeros"
            and not isinstance(module.padding, str)
        )
    else:
        is_simple = type(module) is nn.Linear
    weights = dict(module.named_parameters())  # weight_norm computes `weight` from others
    return is_simple and "weight" in weights and all(w.requires_grad for w in weights.values())


def _rows(layer: _Layer, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's inputs, with a 1 for the bias, and its outputs' gradients: a row for each use."""
    if isinstance(layer, nn.Conv2d):
        assert not isinstance(layer.padding, str)
        patches = nn.functional.unfold(
            inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride
        )
        inputs, gradients = patches.transpose(1, 2), gradients.movedim(1, -1)
    inputs = inputs.flatten(0, -2)
    if layer.bias is not None:
        inputs = nn.functional.pad(inputs, (0, 1), value=1)
    return inputs.double(), gradients.flatten(0, -2).double()


class KFAC(torch.optim.Optimizer):
    """Natural gradient steps within a bound on the KL divergence.

    A linear or convolutional layer's block of the Fisher matrix is taken as G (x) A: A is the
    second moment of its inputs, G that of the gradients at its outputs. Other weights get their
    diagonal. Each of `models`, a list of modules, has an entry in `bounds`.
    """

    def __init__(
        self,
        models: Iterable[Iterable[nn.Module]],
        bounds: list[float],
        damping: float,
        decay: float,
        momentum: float,
        inverse_interval: int,
    ) -> None:
        self.bounds, self.damping, self.decay = bounds, damping, decay
        self.momentum, self.inverse_interval = momentum, inverse_interval
        modules = [nn.ModuleList(model) for model in models]
        self._layers: dict[Tensor, _Layer] = {
            part.weight: part for model in modules for part in model.modules() if _is_factored(part)
        }
        super().__init__([{"params": list(model.parameters())} for model in modules], {"lr": 1.0})

    def __getstate__(self) -> dict[str, Any]:
        """The state to copy, with this class's own attributes, which torch would leave out."""
        names = ("bounds", "damping", "decay", "momentum", "inverse_interval", "_layers")
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k in names}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has rounded the factors to their weights' precision.
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, state in state_dict["state"].items():
            for key in state.keys() & {"inputs", "outputs"}:
                self.state[weights[index]][key] = state[key].to(weights[index].device)

    def _blocks(self, group: dict[str, Any]) -> list[list[Tensor]]:
        """A layer's weight with its bias, or another weight alone."""
        biases = {layer.bias for layer in self._layers.values()}
        return [
            list(self._layers[weight].parameters()) if weight in self._layers else [weight]
            for weight in group["params"]
            if weight.requires_grad and weight not in biases
        ]

    def update_curvature(self, log_likelihoods: Callable[[], Tensor]) -> None:
        """Add N steps to the running estimate of the Fisher matrix.

        `log_likelihoods` runs the models on those steps, and scores outputs drawn from them, (N,).
        """
        uses: list[tuple[_Layer, Tensor, Tensor]] = []

        def record(layer: _Layer, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            if output.requires_grad:
                uses.append((layer, inputs[0].detach(), output))
            return output.clone()  # an in-place activation must not change the recorded one

        with ExitStack() as hooks:
            for layer in self._layers.values():
                hooks.enter_context(layer.register_forward_hook(record))
            scores = log_likelihoods()
        n = len(scores)

        def gradients(total: Tensor, of: list[Tensor]) -> tuple[Tensor, ...]:
            return (
                torch.autograd.grad(total, of, retain_graph=True, materialize_grads=True)
                if of
                else ()
            )

        rows: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}
        for (layer, inputs, _), at_output in zip(
            uses, gradients(scores.sum(), [use[2] for use in uses]), strict=True
        ):
            rows.setdefault(layer.weight, []).append(_rows(layer, inputs, at_output))
        for weight, pairs in rows.items():
            a, g = map(torch.cat, zip(*pairs, strict=True))
            self._average(weight, inputs=a.T @ a / len(a), outputs=g.T @ g / n)

        # A sum with random signs, squared, has the sum of the squares as its mean.
        others = [
            w
            for group in self.param_groups
            for w, *_ in self._blocks(group)
            if w not in self._layers
        ]
        if others:
            signs = (torch.randint(2, (_PROBES, n)) * 2 - 1).to(scores)
            probes = zip(*(gradients(row @ scores, others) for row in signs), strict=True)
            for weight, sums in zip(others, probes, strict=True):
                self._average(weight, diagonal=torch.stack(sums).square().mean(0) / n)

    def _average(self, weight: Tensor, **moments: Tensor) -> None:
        state = self.state[weight]
        count = state["count"] = state.get("count", 0) + 1
        share = max(1 - self.decay, 1 / count)  # the plain mean, until there are enough to forget
        for key, moment in moments.items():
            state[key] = state[key].lerp(moment, share) if key in state else moment
        if "inputs" in moments and (
            count <= self.inverse_interval or count % self.inverse_interval == 0
        ):
            (a, in_basis), (g, out_basis) = (
                torch.linalg.eigh(state[key]) for key in ("inputs", "outputs")
            )
            spectrum = g.clamp(min=0).outer(a.clamp(min=0))
            state.update(
                in_basis=in_basis.to(weight),
                out_basis=out_basis.to(weight),
                spectrum=spectrum.to(weight),
            )

    def _natural(self, block: list[Tensor]) -> list[Tensor]:
        """(F + damping I)^-1 gradient, for one block."""
        state = self.state[block[0]]
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in block]
        if "spectrum" not in state:
            return [gradient / (state.get("diagonal", 1) + self.damping) for gradient in gradients]
        columns = [gradient.reshape(len(gradient), -1) for gradient in gradients]
        rotated = state["out_basis"].T @ torch.cat(columns, 1) @ state["in_basis"]
        solved = (
            state["out_basis"]
            @ (rotated / (state["spectrum"] + self.damping))
            @ state["in_basis"].T
        )
        parts = solved.split([part.shape[1] for part in columns], 1)
        return [part.reshape(weight.shape) for part, weight in zip(parts, block, strict=True)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Step by `lr` times the natural gradient, or less, so that x'Fx / 2 keeps the bound."""
        for group, bound in zip(self.param_groups, self.bounds, strict=False):
            pairs = [p for b in self._blocks(group) for p in zip(b, self._natural(b), strict=True)]
            terms = [(x * w.grad).sum() for w, x in pairs if w.grad is not None]
            curvature = sum(torch.stack(terms).tolist()) if terms else 0
            rate = min(group["lr"], math.sqrt(2 * bound / curvature)) if curvature > 0 else 0.0
            for weight, x in pairs:
                # An average of steps that each keep the bound, and so it keeps the bound too.
                state = self.state[weight]
                last = state.get("velocity", torch.zeros_like(x))
                state["velocity"] = last.lerp(rate * x, 1 - self.momentum)
                weight -= state["velocity"]

    @torch.no_grad()
    def shorten(self, factor: float) -> None:
        """Scale the step that the first model has just taken, and its momentum."""
        for weight in self.param_groups[0]["params"]:
            if (velocity := self.state[weight].get("velocity")) is not None:
                weight += (1 - factor) * velocity
                velocity *= factor
