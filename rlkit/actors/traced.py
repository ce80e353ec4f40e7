"""Acting by a replay of the policy's `forward`, in NumPy."""

import math
import pickle
import secrets
from collections.abc import Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np

from rlkit.actors.mask_checks import MaskedActor
from rlkit.actors.tensors import float32_zeros, noise_on_device
from rlkit.arrays import all_finite, astype, concatenate, library_of
from rlkit.checks import InputError
from rlkit.envs.spaces import Part
from rlkit.run.pickling import dumps
from rlkit.tracing.graph import Graph, Ref
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.program import Program
from rlkit.types import Array, Infos, RandomSource

DIVERGED = "the policy's weights are nan or infinite: an update has diverged"


class DistributionActor(MaskedActor):
    """Draws from a policy's distribution, as a function of noise from the env's own stream.

    The noise is standard normal in Gaussian columns, Gumbel noise in categorical ones, and logistic
    in Bernoulli ones.
    """

    def __init__(self, parts: list[Part], mask: slice | None, deterministic: bool) -> None:
        super().__init__(parts, mask)
        self.deterministic = deterministic
        self.may_diverge = any(part.kind == "real" for part in parts)

    def draw_noise(self, rng: RandomSource, n: int) -> Array:
        if self.deterministic:
            return super().draw_noise(rng, n)
        draws = [_noise(kind, rng, (n, part.stop - part.start)) for kind, part in self.parts]
        return draws[0] if len(draws) == 1 else concatenate(draws, 1)

    def draw_noise_like(self, obs: Array, rng: RandomSource, n: int) -> Array:
        if self.deterministic:
            return float32_zeros(obs, (n, self.noise_dim))
        return noise_on_device(self, obs, rng, n)

    def finish(self, infos: Infos) -> Infos:
        """Paths hold the distribution's `mean`, `log_std` and `prob`."""
        super().finish(infos)
        finished: Infos = {name: infos[name] for name in ("mean", "log_std") if name in infos}
        probs, start = [], 0
        for kind, columns in self.parts if "logits" in infos else ():
            if kind != "real":
                stop = start + columns.stop - columns.start
                probs.append(_probabilities(kind, infos["logits"][:, start:stop]))
                start = stop
        if probs:
            finished["prob"] = concatenate(probs, 1)
        if any((x != x).any() for x in finished.values() if not all_finite(x)):
            raise InputError("the policy gave a distribution whose parameters are nan")
        return finished


def _noise(kind: str, rng: RandomSource, shape: tuple[int, int]) -> Array:
    if kind == "categorical":  # three times as fast as NumPy's own Gumbel draws
        draws = astype(rng.standard_exponential(shape), np.float32)
        return -library_of(draws).log(draws + 1e-30)
    return rng.standard_normal(shape) if kind == "real" else rng.logistic(size=shape)


@np.errstate(invalid="ignore")
def _probabilities(kind: str, logits: Array) -> Array:
    if not isinstance(logits, np.ndarray):
        return logits.sigmoid() if kind == "bernoulli" else logits.softmax(1)
    if kind == "bernoulli":
        return 0.5 * np.tanh(0.5 * logits) + 0.5
    columns = np.ascontiguousarray(logits.T)  # NumPy is slow along a short last axis
    weights = np.exp(columns - columns.max(0))
    return np.ascontiguousarray((weights / reduce(np.add, weights)).T)


class TracedActor(DistributionActor):
    """`graph` maps observations, noise and any recurrent state to the actions and to `names`.

    With `by_row`, a row has the same bits in any batch, so single envs act the same on any number
    of workers. A shard is never divided among workers, and gets the faster matrix products.

    The actor outlives a batch. The graph's captured arrays share the policy's memory, and a worker
    keeps its copy of the actor and takes new values into it.
    """

    def __init__(
        self,
        graph: Graph,
        names: Sequence[str],
        weights: Sequence[Ref],
        parts: list[Part],
        mask: slice | None,
        deterministic: bool,
        by_row: bool,
        name: object = None,
    ) -> None:
        super().__init__(parts, mask, deterministic)
        self._graph, self._names, self._weights, self._by_row = graph, names, weights, by_row
        self._name = secrets.randbits(64) if name is None else name  # tells workers' copies apart
        self._programs: dict[int, Program] = {}  # by their numbers of rows
        self._stale: set[int] = set()
        self._values: list[bytes] = []
        self._n_rows = 0  # of the program in use

    def refresh(self) -> None:
        """Take up what the weights are now."""
        captured = self._graph.captured
        arrays: list[Any] = list(map(np.ascontiguousarray, captured.values()))
        # `startswith` compares an array's memory without copying it.
        if not (self._values and all(map(bytes.startswith, self._values, arrays))):
            if not all(all_finite(captured[ref]) for ref in self._weights):
                raise InputError(DIVERGED)
            self._values, self._stale = list(map(np.ndarray.tobytes, arrays)), set(self._programs)
        self._n_rows = 0

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        self._n_rows = 0

    def act(
        self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray, *state: np.ndarray
    ) -> tuple[np.ndarray, Infos]:
        if self.mask is not None:
            self.check_mask(obs)
        n, inputs = len(obs), (obs, noise, *state)
        if not n <= self._n_rows < 2 * n:
            self._choose_program(inputs)
        if n == self._n_rows:
            actions, *others = map(np.ndarray.copy, self._program(*inputs))
        else:
            for index, array in self._program.inputs:
                array[:n] = inputs[index]
            actions, *others = [output[:n].copy() for output in self._program.run()]
        return actions, dict(zip(self._names, others, strict=False))

    def log_prob_from_infos(self, actions: Array, agent_infos: Infos) -> Array | None:
        """Score a diagonal Gaussian or one categorical choice, without a second forward pass."""
        kind = self.parts[0].kind if len(self.parts) == 1 else None
        if kind == "categorical" and "prob" in agent_infos:
            return np.log(np.einsum("ij,ij->i", agent_infos["prob"], actions))
        if kind == "real" and "mean" in agent_infos and "marginal" not in self._names:
            z = (actions - agent_infos["mean"]) / np.exp(log_std := agent_infos["log_std"])
            return np.add.reduce(-0.5 * (z * z + _LOG_TWO_PI) - log_std, 1)
        return None

    def _choose_program(self, inputs: Sequence[np.ndarray]) -> None:
        """As envs finish their episodes, a program for half as many rows takes over."""
        n = len(inputs[0])
        size = max(n, self._n_rows)
        while size >= 2 * n:
            size = (size + 1) // 2
        if size not in self._programs:
            if len(self._programs) >= _MAX_PROGRAMS:
                self._programs.clear()
            rows = [array[np.arange(size) % n] for array in inputs]
            self._programs[size] = self._compile(rows)
        elif size in self._stale:
            self._programs[size].refresh()
        self._stale.discard(size)
        self._program, self._n_rows = self._programs[size], size

    def _compile(self, rows: list[np.ndarray]) -> Program:
        graph, n = self._graph, len(rows[0])
        try:
            return Program(graph, rows, graph.captured, n_rows=n, by_row=self._by_row)
        except Untraceable:  # a convolution has only the other form
            return Program(graph, rows, graph.captured, n_rows=n, by_row=True)

    @cached_property
    def _description(self) -> bytes:
        """All of the actor but the values of its weights."""
        graph = self._graph
        shapes = {ref: (array.shape, array.dtype) for ref, array in graph.captured.items()}
        settings = self._names, self._weights, self.parts, self.mask, self.deterministic
        return dumps((graph.nodes, shapes, graph.outputs, (*settings, self._by_row, self._name)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._description, self._values)

    def take_values(self, values: list[bytes]) -> None:
        for array, value in zip(self._graph.captured.values(), values, strict=True):
            array[...] = np.frombuffer(value, array.dtype).reshape(array.shape)
        self.refresh()


_MAX_PROGRAMS = 16
_LOG_TWO_PI = math.log(2 * math.pi)


def _received(description: bytes, values: list[bytes]) -> TracedActor:
    (actor := _described(description)).take_values(values)
    return actor


@lru_cache(maxsize=64)
def _described(description: bytes) -> TracedActor:
    nodes, shapes, outputs, settings = pickle.loads(description)
    captured = {ref: np.empty(*shape) for ref, shape in shapes.items()}
    return TracedActor(Graph(nodes, captured, outputs), *settings)
