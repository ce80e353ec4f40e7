"""Acting by a replay of the policy's `forward`, in NumPy.

A row has the same bits in any batch, and all noise comes from the env's own generator, so these
actors act the same on any number of workers.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.masks import check_mask
from rlkit.envs.spaces import Part
from rlkit.tracing.graph import Graph
from rlkit.tracing.program import Program
from rlkit.types import Actor, Infos

_NOISE_DISTRIBUTIONS = {"real": "standard_normal", "categorical": "gumbel", "bernoulli": "logistic"}


class TracedActor(Actor):
    """`graph` maps observations, noise and any recurrent state to the actions and to `names`."""

    def __init__(
        self,
        names: Sequence[str],
        parts: list[Part],
        mask: slice | None,
        graph: Graph,
        deterministic: bool,
    ) -> None:
        self.graph, self.names, self.parts = graph, names, parts
        self.mask, self.deterministic = mask, deterministic
        self.noise_dim = parts[-1].columns.stop
        self.may_diverge = any(part.kind == "real" for part in parts)
        self._program: Program | None = None
        self._n_rows = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_program": None, "_n_rows": 0}

    def refresh(self) -> None:
        """Take up what the weights are now."""
        if self._program is not None:
            self._program.refresh()

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        noise = super().draw_noise(rng, n)
        if not self.deterministic:
            for kind, columns in self.parts:
                draw = getattr(rng, _NOISE_DISTRIBUTIONS[kind])
                noise[:, columns] = draw(size=(n, columns.stop - columns.start))
        return noise

    def act(
        self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray, *state: np.ndarray
    ) -> tuple[np.ndarray, Infos]:
        if self.mask is not None:
            check_mask(obs[:, self.mask], self.parts)
        n, inputs, program = len(obs), (obs, noise, *state), self._program
        # As envs finish their episodes, a program for somewhat more rows still serves.
        if program is None or not n <= self._n_rows < 2 * n:
            program = Program(self.graph, inputs, self.graph.captured, n_rows=n, by_row=True)
            self._program, self._n_rows = program, n
        for index, array in program.inputs:
            array[:n] = inputs[index]
        actions, *others = [output[:n].copy() for output in program.run()]
        return actions, dict(zip(self.names, others, strict=True))

    def finish(self, infos: Infos) -> Infos:
        return agent_infos(infos, self.parts)


def agent_infos(parameters: Infos, parts: list[Part]) -> Infos:
    """What paths hold of the distributions' parameters: `mean`, `log_std` and `prob`."""
    if any(np.isnan(values).any() for values in parameters.values()):
        raise InputError("the policy gave a distribution whose parameters are nan")
    infos: Infos = {name: parameters[name] for name in ("mean", "log_std") if name in parameters}
    if "logits" in parameters:
        discrete = [part for part in parts if part.kind != "real"]
        ends = np.cumsum([columns.stop - columns.start for _, columns in discrete])
        pairs = zip(discrete, np.split(parameters["logits"], ends[:-1], 1), strict=False)
        if probs := [_probabilities(part.kind, logits) for part, logits in pairs]:
            infos["prob"] = np.concatenate(probs, 1)
    return infos


def _probabilities(kind: str, logits: np.ndarray) -> np.ndarray:
    if kind == "bernoulli":
        return 0.5 * np.tanh(0.5 * logits) + 0.5
    columns = np.ascontiguousarray(logits.T)  # NumPy is slow along a short last axis
    weights = np.exp(columns - columns.max(0))
    return np.ascontiguousarray((weights / reduce(np.add, weights)).T)
