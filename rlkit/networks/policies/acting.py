"""Making an actor from a policy: a replay of its `forward` where that is possible, else torch."""

import pickle
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.base import state_dim_of
from rlkit.actors.random import RandomActor
from rlkit.actors.traced import TracedActor, agent_infos
from rlkit.checks import InputError
from rlkit.envs.masks import check_mask, mask_columns
from rlkit.envs.spaces import Part
from rlkit.logger.state import state as logger_state
from rlkit.networks.distributions import action_from_noise, deterministic_action
from rlkit.networks.layers import pickled
from rlkit.networks.modules import Weights, evaluation_mode, to_numpy, weights_by_name
from rlkit.run.pickling import dumps
from rlkit.tracing.check import check_replay, refusing_on_error
from rlkit.tracing.graph import CHECK
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.program import Program
from rlkit.tracing.record import RECORDING
from rlkit.tracing.rows import N_ROWS, record_for_any_rows
from rlkit.types import Actor, Infos

if TYPE_CHECKING:
    from rlkit.networks.policies.stochastic import StochasticPolicy

Choose = Callable[[Distribution], Tensor]  # gives flat actions, (N, action_dim)
_MAX_RECORDS = 64
_local = threading.local()  # a program has one set of arrays, so threads cannot share it


def actor_of(policy: "StochasticPolicy", deterministic: bool, params: Any = None) -> Actor:
    """An actor for the policy's `acting_step`, with `params` in place of its weights.

    A policy is recorded once in an iteration, and again if something that it read has changed.
    """
    params = None if params is None else weights_by_name(policy, params)
    with RECORDING, evaluation_mode(policy), torch.no_grad():
        if getattr(_local, "iteration", None) is not logger_state().iteration:
            _local.iteration, _local.records = logger_state().iteration, {}
        _, record = _local.records.pop(id(policy), (None, None))
        if record is None or (isinstance(record, _Record) and not record.guards.hold()):
            policy.prepare_layers()
            try:
                record = _Record(policy)
            except Untraceable as refusal:
                record = str(refusal)
        _local.records[id(policy)] = policy, record  # the policy keeps its id taken
        if len(_local.records) > _MAX_RECORDS:
            del _local.records[next(iter(_local.records))]
    if isinstance(record, str):
        return TorchActor(policy, deterministic, params, record)
    return record.actor(deterministic, params)


def _step_from_noise(
    policy: "StochasticPolicy", parts: list[Part], obs: Tensor, noise: Tensor, *state: Tensor
) -> dict[str, Tensor]:
    """What a traced actor computes."""
    return policy.acting_step(partial(action_from_noise, noise=noise, parts=parts), obs, *state)


class _Record:
    def __init__(self, policy: "StochasticPolicy") -> None:
        parts, mask = policy.action_space.parts(), mask_columns(policy.env_spec)
        named = _named_tensors(policy)
        self._is_on_cpu = all(tensor.is_cpu for tensor in named.values())
        recorded = policy if self._is_on_cpu else pickle.loads(dumps(policy))
        rows = _trial_rows(policy, mask)
        graph, search, captured, results = record_for_any_rows(
            partial(_step_from_noise, recorded, parts), list(map(torch.from_numpy, rows))
        )
        self.guards = search.guards if self._is_on_cpu else search.guards_for(policy)
        trial = replace(graph, nodes=tuple(node for node in graph.nodes if node.op != CHECK))
        with refusing_on_error():
            # Each row is replayed alone, which also shows that it does not depend on the others.
            program = Program(trial, [x[:1] for x in rows], graph.captured, n_rows=1, by_row=True)
            alone = [[y.copy() for y in program(*row)] for row in zip(*rows, strict=True)]
            joined = [np.concatenate(ys) for ys in zip(*alone, strict=True)]
        check_replay(joined, list(results.values()), floor=1e-5)

        refs = {id(tensor): ref for ref, tensor in captured.items()}
        pairs = _named_tensors(recorded).items()
        self._refs = {name: refs[id(tensor)] for name, tensor in pairs if id(tensor) in refs}
        self._named = {name: named[name] for name in self._refs}
        self._weights = [ref for ref, held in captured.items() if isinstance(held, nn.Parameter)]
        self._graph = graph
        self._make = partial(TracedActor, list(results)[1:], parts, mask)
        self._actors: dict[bool, TracedActor] = {}

    def actor(self, deterministic: bool, params: Weights | None) -> Actor:
        graph = self._graph
        if given := {**({} if self._is_on_cpu else self._named), **(params or {})}:
            arrays = {self._refs[k]: to_numpy(v) for k, v in given.items() if k in self._refs}
            graph = replace(graph, captured=graph.captured | arrays)
        if not all(np.isfinite(graph.captured[ref]).all() for ref in self._weights):
            raise InputError("the policy's weights are nan or infinite: an update has diverged")
        if given:
            return self._make(graph, deterministic)
        if deterministic not in self._actors:
            self._actors[deterministic] = self._make(graph, deterministic)
        self._actors[deterministic].refresh()
        return self._actors[deterministic]


def _named_tensors(policy: nn.Module) -> dict[str, Tensor]:
    weights = policy.named_parameters(remove_duplicate=False)
    return dict([*weights, *policy.named_buffers(remove_duplicate=False)])


def _trial_rows(policy: "StochasticPolicy", mask: slice | None) -> list[np.ndarray]:
    """Observations from within the space, noise, and any recurrent state."""
    rng, space = np.random.default_rng(0), policy.observation_space
    drawing = RandomActor(space, None)
    obs = drawing.act(np.zeros(0), drawing.draw_noise(rng, N_ROWS), np.zeros(0))[0]
    obs = np.where(abs(obs) < 1e6, obs, np.sign(obs))  # a bound may stand for infinity
    if mask is not None:
        obs[:, mask] = rng.random(obs[:, mask].shape) < 0.9
    sizes = filter(None, (policy.action_space.flat_dim, state_dim_of(policy)))
    others = [rng.standard_normal((N_ROWS, size), np.float32) for size in sizes]
    return [obs.astype(space.flat_dtype), *others]


class TorchActor(Actor):
    """Acts through the module itself, with noise from torch's global generator."""

    global_generators = frozenset({"torch"})

    def __init__(
        self, policy: "StochasticPolicy", deterministic: bool, params: Weights | None, why: str
    ) -> None:
        self.policy, self.deterministic, self.why_untraced = policy, deterministic, why
        self.params = params and {name: value.detach().cpu() for name, value in params.items()}
        self.parts, self.mask = policy.action_space.parts(), mask_columns(policy.env_spec)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"policy": pickled(self.policy)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, policy=pickle.loads(state["policy"]))

    def act(
        self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray, *state: np.ndarray
    ) -> tuple[np.ndarray, Infos]:
        if self.mask is not None:
            check_mask(obs[:, self.mask], self.parts)
        choose = deterministic_action if self.deterministic else methodcaller("sample")
        inputs = map(torch.tensor, (obs, *state))
        with torch.no_grad(), evaluation_mode(self.policy):
            results = self.policy.acting_step(choose, *inputs, params=self.params)
        infos = {key: to_numpy(value).copy() for key, value in results.items()}
        return infos.pop("actions"), infos

    def finish(self, infos: Infos) -> Infos:
        return agent_infos(infos, self.parts)
