"""GRU and LSTM policies."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.base import STATE
from rlkit.actors.traced import RecurrentActor
from rlkit.checks import InputError, check_bool, check_int
from rlkit.policies.acting import actor_of
from rlkit.policies.built_in import DISCRETE, REAL, BuiltInPolicy
from rlkit.policies.networks import MLP, check_weights
from rlkit.policies.sequences import SINGLE_STEPS, Sequences, SingleSteps, find_sequences
from rlkit.run.keys import Keys
from rlkit.tracing.marks import traceable
from rlkit.types import Actor, Infos


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """TRPO differentiates twice, which cuDNN's kernels do not offer.

    `torch.backends.cudnn.flags` would also reset the flags that it is not given.
    """
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


class RecurrentPolicy(BuiltInPolicy):
    """One recurrent layer, and a linear one after it.

    Its state is the layer's, followed by the last action if `state_include_action`. Each step's
    agent infos hold the state before it, so a sequence may begin anywhere in an episode.
    """

    _keys = Keys(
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
    ) -> None:
        super().__init__(env_spec, normalize_obs)
        hidden_dim, n_outputs = check_int("hidden_dim", hidden_dim), self.action_space.flat_dim
        self._n_action = n_outputs * check_bool("state_include_action", state_include_action)
        self._n_hidden = hidden_dim * (2 if self._layer is nn.LSTM else 1)
        n_inputs = self.observation_space.flat_dim + self._n_action
        check_weights((4 if self._layer is nn.LSTM else 3) * hidden_dim * (n_inputs + hidden_dim))
        self.rnn = self._layer(n_inputs, hidden_dim)
        for name, weight in self.rnn.named_parameters():
            for gate in weight.detach().split(hidden_dim):
                nn.init.orthogonal_(gate) if "weight" in name else nn.init.zeros_(gate)
        # In both layers the second gate keeps the old state. Start with it mostly open.
        self.rnn.get_parameter("bias_hh_l0").detach()[hidden_dim : 2 * hidden_dim] = 1
        self.network = MLP([hidden_dim, n_outputs], "tanh", output_gain=0.01)
        self._acting_state: np.ndarray | None = None
        self._built_with(
            hidden_dim=hidden_dim,
            state_include_action=bool(state_include_action),
            normalize_obs=bool(normalize_obs),
            **self._add_log_std(learn_std, init_std, min_std),
        )

    @traceable
    def forward(self, inputs: Tensor, state: Tensor, sequences: Sequences) -> Distribution:  # type: ignore[override]
        """`inputs` has a row for each step, and `state` one for each sequence."""
        hidden, _ = self._run(inputs, state, sequences)
        return self._distribution_of(self.network(hidden), self.log_std)

    def _run(self, inputs: Tensor, state: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """The layer's output at each step, and each sequence's last state."""
        parts = tuple(part.contiguous() for part in state[None].split(self.rnn.hidden_size, -1))
        with _without_cudnn() if inputs.is_cuda else nullcontext():
            outputs, last = self.rnn(sequences.pack(inputs), parts if len(parts) > 1 else parts[0])
        return sequences.unpack(outputs), (torch.cat(last, -1) if len(parts) > 1 else last)[0]

    def _forward_arguments(self, obs: Tensor, samples_data: Mapping[str, Any]) -> tuple[Any, ...]:
        stored = samples_data.get("agent_infos", {}).get(STATE)
        width = self._n_hidden + self._n_action
        state = (
            obs.new_zeros(len(obs), width) if stored is None else torch.as_tensor(stored).to(obs)
        )
        hidden, last_action = state.split([self._n_hidden, self._n_action], 1)
        if SINGLE_STEPS in samples_data:
            return torch.cat([obs, last_action], 1), hidden, SingleSteps()
        sequences = find_sequences(samples_data)
        if self._n_action and not sequences.is_first.all():
            if "actions" not in samples_data:
                raise InputError("a recurrent policy needs the actions of the steps too")
            shifted = torch.as_tensor(samples_data["actions"]).to(obs).roll(1, 0)
            last_action = last_action.where(sequences.is_first[:, None].to(obs.device), shifted)
        return torch.cat([obs, last_action], 1), hidden[sequences.firsts], sequences

    def __rlkit_actor__(self, deterministic: bool, params: Any = None) -> Actor:
        if params is not None:
            raise InputError(f"{type(self).__name__} is recurrent, and cannot act with params")
        state_dim = self._n_hidden + self._n_action
        return RecurrentActor(actor_of(self, deterministic, None, state_dim=state_dim), state_dim)

    def _next_state(self, steps: Mapping[str, Any], actions: Tensor) -> Tensor:
        """After one step of each of several sequences."""
        arguments = self._forward_arguments(self._inputs(steps["observations"]), steps)
        return torch.cat([self._run(*arguments)[1].float(), actions[:, : self._n_action]], 1)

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
