"""An env's `state()`: what a critic may know beyond the observation."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rlkit.arrays import as_array
from rlkit.checks import InputError
from rlkit.envs.adapters.checked import flat_observations, rows_of
from rlkit.envs.adapters.simulator import simulator_in
from rlkit.envs.batch import EnvBatch
from rlkit.envs.layers import UserEnv, env_method, layers
from rlkit.envs.spaces import FlatSpace, flat_space
from rlkit.envs.values import BadValue, Value, shown
from rlkit.envs.vector import autoreset_mode_of, row_states, rows_have
from rlkit.types import Array

_FIRST = np.array([0])


class States(NamedTuple):
    """The space of an env's states. With `are_joined`, they are a team's observations."""

    space: FlatSpace
    are_joined: bool = False


def states_of(env: UserEnv, name: str, observation_space: FlatSpace, n_agents: int) -> States:
    """Find the space of an env's states. `env` is a copy, which this resets to see one."""
    if isinstance(env, EnvBatch):
        env.reset(np.arange(env.num_envs), 0, None)
        if (state := env.states(_FIRST)) is None or as_array(state).shape[:1] != (1,):
            raise InputError(
                f"to record states, {name}.states(rows) must return an array with a row for each "
                f"of the rows, not {shown(state)}"
            )
        return States(_space_for(as_array(state)[0], None))
    if simulator_in(env):
        raise InputError(
            "a simulator has no state() for inputs='states'; put what the critic may know into the "
            "group 'critic' of its observations"
        )
    env.reset(seed=0)
    space = _space_of_rows(env) if isinstance(env, VectorEnv) else _space_of(env)
    if space is not None:
        return States(space)
    if n_agents:
        joined = spaces.Tuple([observation_space] * n_agents)
        return States(flat_space(joined), are_joined=True)
    raise InputError(
        f"inputs='states' needs an env with a state() method, and {name} has none. "
        "To show a baseline entries of a Dict observation that the policy does not see, give each "
        "its own observation_keys"
    )


def _space_of(env: UserEnv) -> FlatSpace | None:
    if not callable(method := env_method(env, "state")):
        return None
    try:
        return _space_for(method(), env_method(env, "state_space"))
    except NotImplementedError:  # as PettingZoo's base class does
        return None


def _space_of_rows(env: VectorEnv) -> FlatSpace | None:
    if (states := row_states(env, _FIRST)) is None:
        return None
    if autoreset_mode_of(env) is AutoresetMode.SAME_STEP:
        raise InputError(
            "under the autoreset mode SAME_STEP, state() cannot give an episode's last state, "
            "which a critic needs past a time limit; use NEXT_STEP or DISABLED"
        )
    declared = env_method(env, "single_state_space")
    if rows_have(base := layers(env)[-1], "state_space"):
        declared = declared or base.get_attr("state_space")[0]
    first = next(states) if isinstance(states, Iterator) else rows_of(states, 0)
    return _space_for(first, declared)


def _space_for(state: Value, declared: object) -> FlatSpace:
    """The env's own space for its states if this one fits that, and else a Box of its shape."""
    if isinstance(declared, spaces.Space):
        is_box = isinstance(declared, spaces.Box)
        if not is_box or declared.shape == as_array(state).shape:
            return flat_space(declared)
    array = as_array(state)
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"the env's state() must give an array of numbers, or a value of its state_space, not "
            f"{state!r}"
        )
    if array.dtype == np.uint8:
        return flat_space(spaces.Box(0, 255, array.shape, np.uint8))
    return flat_space(spaces.Box(-np.inf, np.inf, array.shape))


def read_states(
    batch: EnvBatch, rows: np.ndarray, space: FlatSpace, describe: Callable[[int], str]
) -> Array:
    """The flat states of some rows, (len(rows), state_dim). `describe(row)` names one."""
    if (states := batch.states(rows)) is None:
        raise InputError("the env has no state()")
    try:
        return flat_observations(space, states, len(rows))
    except BadValue as error:
        where = describe(rows[error.row or 0])
        raise InputError(f"bad state() from {where}: {error.cause}") from None
