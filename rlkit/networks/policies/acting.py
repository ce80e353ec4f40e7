"""Making an actor from a policy: a replay of its `forward` where that is possible, else torch."""

import pickle
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.base import ActsThroughActor, state_dim_of
from rlkit.actors.on_gpu import GpuActor, sampler_rows
from rlkit.actors.random import trial_observations
from rlkit.actors.traced import DIVERGED, DistributionActor, TracedActor
from rlkit.arrays import all_finite, all_on_host, copied, like
from rlkit.checks import InputError
from rlkit.envs.spaces import Part
from rlkit.envs.wrappers.masks import mask_columns
from rlkit.logger.state import state as logger_state
from rlkit.networks.distributions import action_from_noise, deterministic_action
from rlkit.networks.layers import pickled
from rlkit.networks.modules import (
    Weights,
    evaluation_mode,
    layers_in_evaluation_mode,
    to_numpy,
    weights_by_name,
)
from rlkit.run.context import current
from rlkit.run.pickling import dumps
from rlkit.run.seeds import drawn_globals, global_states, isolated_globals
from rlkit.tracing.check import check_replay, refusing_on_error
from rlkit.tracing.graph import CHECK
from rlkit.tracing.graphed import Graphed
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.recorder import RECORDING
from rlkit.tracing.reuse import memory_layout, reused
from rlkit.tracing.rows import N_ROWS, record_for_any_rows
from rlkit.types import Actor, ActorRows, Array, Infos

Choose = Callable[[Distribution], Tensor]  # gives flat actions, (N, action_dim)
_MAX_RECORDS = 64
# From this many weights times rows on, NumPy is expected to take longer than a trip to the GPU.
_LARGE_STEP = 2**22


class _Cache(threading.local):
    """This iteration's records. A program has one set of arrays, so threads cannot share it."""

    iteration: object = None
    records: dict[int, tuple["ActingNetwork", "_Record | str"]]  # text says why there is none
    trials: WeakKeyDictionary["ActingNetwork", dict[bool, bool]]  # by `deterministic`

    _algorithm: Callable[[], object] = staticmethod(lambda: None)

    def graphs_of(self, algorithm: object) -> dict[tuple[int, bool], Graphed]:
        """The graphs of acting on a GPU, which last for as long as one algorithm trains."""
        if self._algorithm() is not algorithm or len(self._graphs) > _MAX_RECORDS:
            self._algorithm = weakref.ref(algorithm)
            self._graphs: dict[tuple[int, bool], Graphed] = {}
        return self._graphs

    def refresh(self) -> None:
        if self.iteration is not logger_state().iteration:
            self.iteration, self.records = logger_state().iteration, {}
            self.trials = WeakKeyDictionary()


_cache = _Cache()


class ActingNetwork(ActsThroughActor, nn.Module):
    """What it takes to make an actor of a network. `StochasticPolicy` provides both methods."""

    def prepare_layers(self) -> None:
        raise NotImplementedError

    def acting_step(
        self, choose: Choose, obs: Tensor, *state: Tensor, params: Any = None
    ) -> dict[str, Tensor]:
        raise NotImplementedError


def actor_of(policy: ActingNetwork, deterministic: bool, params: Any, rows: ActorRows) -> Actor:
    """An actor for the policy's `acting_step`, with `params` in place of its weights.

    A policy is recorded once in an iteration, and again if something that it read has changed.
    """
    params = None if params is None else weights_by_name(policy, params)
    if rows != "tensors" and (on_gpu := _gpu_actor(policy, deterministic, params)):
        return on_gpu
    if rows == "tensors" or current().compiler == "none":
        policy.prepare_layers()
        return TorchActor(policy, deterministic, params, None)
    with RECORDING:
        _cache.refresh()
        _, record = _cache.records.pop(id(policy), (None, None))
        if record is None or (isinstance(record, _Record) and not record.holds()):
            with torch.no_grad(), evaluation_mode(policy):
                policy.prepare_layers()
                try:
                    record = _Record(policy)
                except Untraceable as refusal:
                    record = str(refusal)
        _cache.records[id(policy)] = policy, record  # the policy keeps its id taken
        if len(_cache.records) > _MAX_RECORDS:
            del _cache.records[next(iter(_cache.records))]
    if isinstance(record, str):
        return TorchActor(policy, deterministic, params, record)
    return record.actor(deterministic, params, by_row=rows == "apart")


def _gpu_actor(policy: ActingNetwork, deterministic: bool, params: Weights | None) -> Actor | None:
    """A sampler's actor for envs on the host, if the policy is on a GPU and is worth the trip."""
    weight, n_rows = next(policy.parameters(), None), sampler_rows.get()
    if weight is None or weight.is_cpu or not n_rows:
        return None
    policy.prepare_layers()
    weights = list(policy.parameters())
    rows_in_a_trip = 1 if params else n_rows  # each task makes a trip of its own
    is_large = sum(map(Tensor.numel, weights)) * rows_in_a_trip >= _LARGE_STEP
    if not (is_large or any(kernel.ndim > 2 for kernel in weights)):
        return None
    actor = TorchActor(policy, deterministic, params, None)
    _cache.refresh()
    if deterministic not in (trials := _cache.trials.setdefault(policy, {})):
        if not all_finite(nn.utils.get_total_norm(weights, torch.inf)):
            raise InputError(DIVERGED)
        trials[deterministic] = _needs_only_noise(actor, weight)
    return GpuActor(actor, weight, n_rows) if trials[deterministic] else None


def _needs_only_noise(actor: "TorchActor", weight: Tensor) -> bool:
    """Whether a trial step works without a global generator, whose draws belong to no one env."""
    inputs = [like(weight, rows) for rows in _trial_rows(actor.policy, actor.mask)]
    with isolated_globals(0), torch.no_grad(), evaluation_mode(actor.policy):
        before = global_states().get("cuda", [])
        try:
            with refusing_on_error():
                actor.step(*inputs)
        except Untraceable:
            return False
        after = global_states().get("cuda", [])
        return all(map(torch.equal, before, after)) and not drawn_globals(0)


def _step_from_noise(
    policy: ActingNetwork, parts: list[Part], obs: Tensor, noise: Tensor, *state: Tensor
) -> dict[str, Tensor]:
    """What a traced actor computes."""
    return policy.acting_step(partial(action_from_noise, noise=noise, parts=parts), obs, *state)


class _Record:
    """A recording of one step of acting, checked against torch."""

    def __init__(self, policy: ActingNetwork) -> None:
        parts, mask = policy.action_space.parts(), mask_columns(policy.env_spec)
        named = _named_tensors(policy)
        self._is_on_cpu = all(tensor.is_cpu for tensor in named.values())
        recorded = policy if self._is_on_cpu else pickle.loads(dumps(policy))
        rows = _trial_rows(policy, mask)
        recording = record_for_any_rows(
            partial(_step_from_noise, recorded, parts), list(map(torch.from_numpy, rows))
        )
        graph, search, captured = recording.graph, recording.search, recording.captured
        self.guards = search.guards if self._is_on_cpu else search.guards_for(policy)
        trial = replace(graph, nodes=tuple(node for node in graph.nodes if node.op != CHECK))
        # Each row is replayed alone, which also shows that it does not depend on the others.
        replay = replace(recording, graph=trial).function_for([x[:1] for x in rows], by_row=True)
        with refusing_on_error():
            alone = [[y.copy() for y in replay(*row)] for row in zip(*rows, strict=True)]
            joined = [np.concatenate(ys) for ys in zip(*alone, strict=True)]
        check_replay(joined, list(recording.results.values()), floor=1e-5)

        refs = {id(tensor): ref for ref, tensor in captured.items()}
        pairs = _named_tensors(recorded).items()
        self._refs = {name: refs[id(tensor)] for name, tensor in pairs if id(tensor) in refs}
        self._named = {name: named[name] for name in self._refs}
        weights = [ref for ref, held in captured.items() if isinstance(held, nn.Parameter)]
        self._graph, self._layers, self._id = graph, list(policy.modules()), id(policy)
        self._settings = list(recording.results)[1:], weights, parts, mask
        key = graph.nodes, graph.outputs, memory_layout(captured.values()), self._settings
        self._actors: dict[tuple[bool, bool], TracedActor]
        self._actors = reused(self, (self._id, threading.get_ident()), key, dict)

    def holds(self) -> bool:
        """Whether the policy would still compute what was recorded."""
        if self.guards.hold():  # most policies never ask whether they are in training mode
            return True
        with layers_in_evaluation_mode(self._layers):
            return self.guards.hold()

    def actor(self, deterministic: bool, params: Weights | None, by_row: bool) -> Actor:
        graph, key = self._graph, (deterministic, by_row)
        if not self._is_on_cpu:
            self._fetch_weights()
        if params:
            arrays = {self._refs[k]: to_numpy(v) for k, v in params.items() if k in self._refs}
            actor = TracedActor(
                replace(graph, captured=graph.captured | arrays), *self._settings, *key
            )
        else:
            if key not in self._actors:
                self._actors[key] = TracedActor(graph, *self._settings, *key, self._id)
            actor = self._actors[key]
        actor.refresh()
        return actor

    def _fetch_weights(self) -> None:
        """Bring the recorded copy of a policy that is on a GPU up to date, in one read."""
        for name, values in all_on_host(self._named).items():
            self._graph.captured[self._refs[name]][...] = values


def _named_tensors(policy: nn.Module) -> dict[str, Tensor]:
    weights = policy.named_parameters(remove_duplicate=False)
    return dict([*weights, *policy.named_buffers(remove_duplicate=False)])


def _trial_rows(policy: ActingNetwork, mask: slice | None) -> list[np.ndarray]:
    """Observations from within the space, noise, and any recurrent state."""
    rng, space = np.random.default_rng(0), policy.observation_space
    obs = trial_observations(space, list(range(N_ROWS)))
    if mask is not None:
        obs[:, mask] = rng.random(obs[:, mask].shape) < 0.9
    sizes = filter(None, (policy.action_space.flat_dim, state_dim_of(policy)))
    others = [rng.standard_normal((N_ROWS, size), np.float32) for size in sizes]
    return [obs.astype(space.flat_dtype), *others]


class TorchActor(DistributionActor):
    """Acts through the module itself: on a shard of tensors, or if the policy cannot be replayed.

    `why` says why it cannot. It then samples with torch's global generator, as it also does on a
    shard if the distribution is no function of noise.
    """

    global_generators, takes_tensors = frozenset({"torch"}), True

    def __init__(
        self, policy: ActingNetwork, deterministic: bool, params: Weights | None, why: str | None
    ) -> None:
        super().__init__(policy.action_space.parts(), mask_columns(policy.env_spec), deterministic)
        self.policy, self.why_untraced, self._takes_noise = policy, why, why is None
        self.params = params and {name: value.detach() for name, value in params.items()}
        self._look_at_policy()

    def _look_at_policy(self) -> None:
        self._layers = list(self.policy.modules())
        self._weight = next(self.policy.parameters(), torch.empty(0))  # for its dtype and device
        self._graphed: Graphed | None = None
        algorithm = logger_state().algorithm
        if algorithm is not None and self._weight.is_cuda and self._takes_noise and not self.params:
            graphs = _cache.graphs_of(algorithm)  # each keeps its policy, and so that id, taken
            if (key := (id(self.policy), self.deterministic)) not in graphs:
                graphs[key] = Graphed(self.step, "Acting", self._weight.device)
            self._graphed = graphs[key]

    def __getstate__(self) -> dict[str, Any]:
        found_again = dict.fromkeys(("_layers", "_weight", "_graphed"))
        return vars(self) | {"policy": pickled(self.policy)} | found_again

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, policy=pickle.loads(state["policy"]))
        self._look_at_policy()

    def act(self, obs: Array, noise: Array, envs: np.ndarray, *state: Array) -> tuple[Array, Infos]:
        unchecked = self.check_mask(obs)
        # A user's `forward` may write to its inputs, and may return a tensor that it uses again.
        seen, *states = (like(self._weight, copied(array)) for array in (obs, *state))
        with torch.no_grad(), layers_in_evaluation_mode(self._layers):
            results = (self._graphed or self.step)(seen, like(self._weight, noise), *states)
        infos = {key: copied(like(obs, value)) for key, value in results.items()}
        return infos.pop("actions"), infos | unchecked

    def step(self, obs: Tensor, noise: Tensor, *state: Tensor) -> dict[str, Tensor]:
        """All that it computes in a step, from tensors on the policy's device."""
        choose = partial(self._choose, noise)
        return self.policy.acting_step(choose, obs, *state, params=self.params)

    def _choose(self, noise: Tensor, dist: Distribution) -> Tensor:
        if self.deterministic:
            return deterministic_action(dist)
        if self._takes_noise:
            try:
                return action_from_noise(dist, noise.to(self._weight.dtype), self.parts)
            except Untraceable:
                self._takes_noise = False
        return dist.sample()
