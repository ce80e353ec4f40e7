"""GRU and LSTM policies."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.base import STATE
from rlkit.actors.recurrent import RecurrentActor
from rlkit.checks import InputError, check_bool, check_int
from rlkit.policies.acting import Choose, actor_of
from rlkit.policies.built_in import DISCRETE, REAL, BuiltInPolicy
from rlkit.policies.distributions import parameters_of
from rlkit.policies.encoders.mlp import MLP
from rlkit.policies.encoders.recurrent import recurrent_layer, run_layer
from rlkit.policies.encoders.sequences import SINGLE_STEPS, Sequences, SingleSteps, find_sequences
from rlkit.run.keys import Keys
from rlkit.tracing.marks import traceable
from rlkit.types import Actor, Infos


class RecurrentPolicy(BuiltInPolicy):
    """One recurrent layer, and a linear one after it.

    Its state is the layer's, followed by the last action if `state_include_action`. Each step's
    agent infos hold the state before it, so a sequence may begin anywhere in an episode.
    """

    __rlkit_keys__ = Keys(
        fixed={"n_action": "_n_action", "n_hidden": "_n_hidden", "acting_state": "_acting_state"}
    )
    _layer: ClassVar[type[nn.GRU] | type[nn.LSTM]]

    def __init__(
        self,
        env_spec: Any,
        hidden_dim: int = 32,
        state_include_action: bool = True,
        *,
        learn_std: bool = True,
        init_std: float = 1.0,
        min_std: float = 1e-6,
        normalize_obs: bool = False,
        normalize_actions: bool = False,
    ) -> None:
        super().__init__(env_spec, normalize_obs)
        hidden_dim, n_outputs = check_int("hidden_dim", hidden_dim), self.action_space.flat_dim
        self._n_action = n_outputs * check_bool("state_include_action", state_include_action)
        self._n_hidden = hidden_dim * (2 if self._layer is nn.LSTM else 1)
        n_inputs = self.observation_space.flat_dim + self._n_action
        self.rnn = recurrent_layer(self._layer, n_inputs, hidden_dim)
        self.network = MLP([hidden_dim, n_outputs], "tanh", output_gain=0.01)
        self._acting_state: np.ndarray | None = None
        self._built_with(
            hidden_dim=hidden_dim,
            state_include_action=bool(state_include_action),
            normalize_obs=bool(normalize_obs),
            **self._add_log_std(learn_std, init_std, min_std),
            **self._add_action_scale(normalize_actions),
        )

    @traceable
    def forward(self, inputs: Tensor, state: Tensor, sequences: Sequences) -> Distribution:  # type: ignore[override]
        """`inputs` has a row for each step, and `state` one for each sequence."""
        features, _ = run_layer(self.rnn, inputs, state, sequences)
        return self._distribution_head(self.network(features))

    @property
    def __rlkit_state_dim__(self) -> int:
        return self._n_hidden + self._n_action

    def _forward_arguments(self, obs: Tensor, samples_data: Mapping[str, Any]) -> tuple[Any, ...]:
        stored = samples_data.get("agent_infos", {}).get(STATE)
        if stored is None:
            stored = obs.new_zeros(len(obs), self.__rlkit_state_dim__)
        state = torch.as_tensor(stored).to(obs)
        hidden, last_action = state.split([self._n_hidden, self._n_action], 1)
        if SINGLE_STEPS in samples_data:
            return torch.cat([obs, last_action], 1), hidden, SingleSteps()
        sequences = find_sequences(samples_data)
        if self._n_action and not sequences.is_first.all():
            if "actions" not in samples_data:
                raise InputError("a recurrent policy needs the actions of the steps too")
            actions = torch.as_tensor(samples_data["actions"]).to(obs)
            shifted = self._in_network_units(actions).roll(1, 0)
            last_action = last_action.where(sequences.is_first[:, None].to(obs.device), shifted)
        return torch.cat([obs, last_action], 1), hidden[sequences.firsts], sequences

    def __rlkit_actor__(self, deterministic: bool, params: Any = None) -> Actor:
        if params is not None:
            raise InputError(f"{type(self).__name__} is recurrent, and cannot act with params")
        return RecurrentActor(actor_of(self, deterministic), self.__rlkit_state_dim__)

    def __rlkit_step__(
        self, choose: Choose, obs: Tensor, *state: Tensor, params: Any = None
    ) -> dict[str, Tensor]:
        steps = {"observations": obs, "agent_infos": {STATE: state[0]}, SINGLE_STEPS: True}
        dist = self.distribution(steps)
        actions = choose(dist).float()
        _, hidden = run_layer(self.rnn, *self._forward_arguments(self._inputs(obs), steps))
        last_action = self._in_network_units(actions).float()[:, : self._n_action]
        next_state = torch.cat([hidden.float(), last_action], 1)
        return {"actions": actions, "state": next_state} | parameters_of(dist)

    def reset(self, dones: Any = None) -> None:
        state = self._acting_state
        if dones is None or state is None or len(dones) != len(state):
            self._acting_state = None
        else:
            state[np.asarray(dones, bool)] = 0

    def _act(self, actor: Any, obs: np.ndarray) -> tuple[np.ndarray, Infos]:
        actor.start(np.arange(len(obs)))
        if self._acting_state is not None:
            if len(self._acting_state) != len(obs):
                raise InputError(
                    f"the policy holds the state of {len(self._acting_state)} envs, but got "
                    f"{len(obs)} observations; call reset() first"
                )
            actor.states = self._acting_state
        self._acting_state = actor.states
        return super()._act(actor, obs)


class _CategoricalRecurrentPolicy(RecurrentPolicy):
    _kinds = DISCRETE

    def __init__(
        self,
        env_spec: Any,
        hidden_dim: int = 32,
        state_include_action: bool = True,
        *,
        normalize_obs: bool = False,
    ) -> None:
        super().__init__(env_spec, hidden_dim, state_include_action, normalize_obs=normalize_obs)


class GaussianGRUPolicy(RecurrentPolicy):
    """A GRU, for Box actions."""

    _kinds, _layer = REAL, nn.GRU


class GaussianLSTMPolicy(RecurrentPolicy):
    """An LSTM, for Box actions."""

    _kinds, _layer = REAL, nn.LSTM


class CategoricalGRUPolicy(_CategoricalRecurrentPolicy):
    """A GRU, for discrete actions."""

    _layer = nn.GRU


class CategoricalLSTMPolicy(_CategoricalRecurrentPolicy):
    """An LSTM, for discrete actions."""

    _layer = nn.LSTM
