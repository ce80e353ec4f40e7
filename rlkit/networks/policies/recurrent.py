"""The base class of policies with a memory."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.actors.base import STATE
from rlkit.actors.recurrent import RecurrentActor
from rlkit.checks import InputError, check_bool, check_int, check_limit
from rlkit.networks.distributions import parameters_of
from rlkit.networks.encoders.sequences import SINGLE_STEPS, SingleSteps, beside, find_sequences
from rlkit.networks.modules import call_with_weights, evaluation_mode
from rlkit.networks.policies.acting import Choose, actor_of
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.types import Actor, ActorRows, Infos


class RecurrentPolicy(StochasticPolicy):
    """A policy that carries a state from step to step. Subclass this and write `forward`.

    The state has `state_dim` numbers, which are zeros when an episode begins. With
    `state_include_action`, the last flat action is appended to the observation.

    Each step's agent infos hold the state before it, followed by any last action, so a sequence
    may begin anywhere in an episode.
    """

    def __init__(
        self,
        env_spec: Any,
        state_dim: int,
        state_include_action: bool = False,
        *,
        normalize_obs: bool = False,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(env_spec, normalize_obs, observation_keys=observation_keys)
        self._n_hidden = check_int("state_dim", state_dim)
        check_limit("state_dim", self._n_hidden, "columns")
        includes_action = check_bool("state_include_action", state_include_action)
        self._n_action = self.action_space.flat_dim * includes_action
        self._acting_state: np.ndarray | None = None

    def forward(self, obs: Tensor, state: Tensor) -> Any:  # type: ignore[override]
        """One step: the distribution of flat actions, and the next state (N, state_dim).

        `obs` (N, obs_dim) is flat and normalised, and `state` (N, state_dim) is what the step
        before returned. Mark it `traceable`, and it acts as the built-in policies do.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(obs, state)")

    # These two run `forward` over time. `inputs` has a row for each step, and `state` one for each
    # sequence. A layer that takes whole sequences at once overrides both.

    def _over_sequences(self, inputs: Tensor, state: Tensor, sequences: Any, params: Any) -> Any:
        """The distribution at every step."""
        if not isinstance(sequences, SingleSteps):
            # Distributions cannot be joined, so the loop only finds the state before each step.
            packed, states = sequences.pack(inputs), [state]
            steps = packed.data.split(packed.batch_sizes.tolist())
            with evaluation_mode(self):  # the state is then the one that the policy acted with
                for step, following in pairwise(steps):
                    n = len(following)  # the longest sequences come first
                    states.append(self._one_step(step[:n], states[-1][:n], params)[1])
            state = sequences.unpack(packed._replace(data=torch.cat(states)))
        return self._one_step(inputs, state, params)[0]

    def _next_state(self, inputs: Tensor, state: Tensor, sequences: SingleSteps) -> Tensor:
        return self._one_step(inputs, state)[1]

    def _one_step(self, inputs: Tensor, state: Tensor, params: Any = None) -> tuple[Any, Tensor]:
        result = call_with_weights(self, params, inputs, state)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and getattr(result[1], "shape", None) == state.shape):
            raise InputError(
                f"{type(self).__name__}.forward must return a distribution and the next state, "
                f"which is one tensor of the shape (N, {self._n_hidden})"
            )
        return result

    def _run_forward(self, obs: Tensor, samples_data: Mapping[str, Any], params: Any) -> Any:
        inputs, state, sequences = self._forward_arguments(obs, samples_data)
        return self._over_sequences(inputs, state, sequences, params)

    def _forward_arguments(self, obs: Tensor, samples_data: Mapping[str, Any]) -> tuple[Any, ...]:
        stored = samples_data.get("agent_infos", {}).get(STATE)
        if stored is None:
            stored = obs.new_zeros(len(obs), self.recurrent_state_dim)
        state = torch.as_tensor(stored).to(obs)
        hidden, last_action = state.split([self._n_hidden, self._n_action], 1)
        if SINGLE_STEPS in samples_data:
            return torch.cat([obs, last_action], 1), hidden, SingleSteps()
        sequences = find_sequences(samples_data)
        if self._n_action and not sequences.is_first.all():
            if "actions" not in samples_data:
                raise InputError("a recurrent policy needs the actions of the steps too")
            actions = torch.as_tensor(samples_data["actions"]).to(obs)
            shifted = self._actions_as_inputs(actions).roll(1, 0)
            last_action = last_action.where(beside(obs, sequences.is_first)[:, None], shifted)
        return torch.cat([obs, last_action], 1), hidden[beside(obs, sequences.firsts)], sequences

    def _actions_as_inputs(self, actions: Tensor) -> Tensor:
        return actions

    @property
    def recurrent_state_dim(self) -> int:
        return self._n_hidden + self._n_action

    def make_actor(
        self, deterministic: bool = False, params: Any = None, rows: ActorRows = "apart"
    ) -> Actor:
        if params is not None:
            raise InputError(f"{type(self).__name__} is recurrent, and cannot act with params")
        return RecurrentActor(actor_of(self, deterministic, None, rows), self.recurrent_state_dim)

    def acting_step(
        self, choose: Choose, obs: Tensor, *state: Tensor, params: Any = None
    ) -> dict[str, Tensor]:
        steps = {"observations": obs, "agent_infos": {STATE: state[0]}, SINGLE_STEPS: True}
        dist = self.distribution(steps)
        actions = choose(dist).float()
        hidden = self._next_state(*self._forward_arguments(self._inputs(obs), steps))
        last_action = self._actions_as_inputs(actions).float()[:, : self._n_action]
        next_state = torch.cat([hidden.float(), last_action], 1)
        return {"actions": actions, "state": next_state} | parameters_of(dist)

    def reset(self, dones: Any = None) -> None:
        state = self._acting_state
        if dones is None or state is None or len(dones) != len(state):
            self._acting_state = None
        else:
            state[np.asarray(dones, bool)] = 0

    def _act(self, actor: Any, obs: np.ndarray) -> tuple[np.ndarray, Infos]:
        state = self._acting_state
        if state is not None and len(state) != len(obs):
            raise InputError(
                f"the policy holds the state of {len(state)} envs, but got {len(obs)} "
                "observations; call reset() first"
            )
        actor.start(np.arange(len(obs)), state)
        result = super()._act(actor, obs)
        self._acting_state = actor.memory()
        return result
