"""An env's `state()`: what a critic may know beyond the observation."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlkit.arrays import as_array
from rlkit.checks import InputError
from rlkit.envs.adapters.vector_values import rows_of
from rlkit.envs.spaces import flat_space
from rlkit.envs.spec import env_method
from rlkit.envs.vector import autoreset_mode_of, holds_single_envs, layer_with, vector_layers

if TYPE_CHECKING:
    from rlkit.envs.recipe import EnvRecipe


class States(NamedTuple):
    """With `are_joined`, a team has no `state()`, and its agents' observations stand for it."""

    space: Any
    are_joined: bool = False


def states_of(env: Any, recipe: "EnvRecipe") -> States:
    """`env` is a copy of the recipe's, which this resets to see a state."""
    env.reset(seed=0)
    space = _space_of_rows(env) if recipe.origin.n_shards else _space_of(env)
    if space is not None:
        return States(space)
    if recipe.agents:
        joined = spaces.Tuple([recipe.observation_space] * len(recipe.agents))
        return States(flat_space(joined), are_joined=True)
    raise InputError(
        f"inputs='states' needs an env with a state() method, and {recipe.origin.name} has none. "
        "To show a baseline entries of a Dict observation that the policy does not see, give each "
        "its own observation_keys"
    )


def _space_of(env: Any) -> Any:
    if not callable(method := env_method(env, "state")):
        return None
    try:
        return _space_for(method(), env_method(env, "state_space"))
    except NotImplementedError:  # as PettingZoo's base class does
        return None


def _space_of_rows(env: Any) -> Any:
    if (read := _row_reader(env)) is None:
        return None
    if autoreset_mode_of(env) is AutoresetMode.SAME_STEP:
        raise InputError(
            "under the autoreset mode SAME_STEP, state() cannot give an episode's last state, "
            "which a critic needs past a time limit; use NEXT_STEP or DISABLED"
        )
    declared = getattr(layer_with(env, "single_state_space"), "single_state_space", None)
    if holds_single_envs(base := vector_layers(env)[-1]) and _rows_have(base, "state_space"):
        declared = declared or base.get_attr("state_space")[0]
    return _space_for(read([0])[0], declared)


def _space_for(state: Any, declared: Any) -> Any:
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


def _rows_have(base: Any, name: str) -> bool:
    return all(base.call("has_wrapper_attr", name))


def _row_reader(env: Any) -> Callable[[Sequence[int]], list[Any]] | None:
    """A function from rows of a vector env to their states; None if it has no `state()`."""
    method, base = getattr(layer_with(env, "state"), "state", None), vector_layers(env)[-1]
    if callable(method):
        return lambda rows: [rows_of(batch, row) for batch in [method()] for row in rows]
    if not (holds_single_envs(base) and _rows_have(base, "state")):
        return None
    if isinstance(base, SyncVectorEnv) and not callable(env_method(base.envs[0], "state")):
        return None
    return lambda rows: [each[row] for each in [base.call("state")] for row in rows]


class StateReader:
    """Gives the flat states (len(rows), state_dim) of some rows of a batch of envs.

    `envs` is a list of single envs, or a vector env. `describe(row)` names a row, for an error.
    """

    def __init__(self, envs: Any, space: Any, describe: Callable[[int], str]) -> None:
        self._space, self._describe = space, describe
        self._read: Any
        if isinstance(envs, list):
            methods = [env_method(env, "state") for env in envs]
            self._read = lambda rows: (methods[row]() for row in rows)  # they may share a buffer
        else:
            self._read = _row_reader(envs)

    def __call__(self, rows: Sequence[int]) -> np.ndarray:
        flats = np.empty((len(rows), self._space.flat_dim), self._space.flat_dtype)
        for row, flat, state in zip(rows, flats, self._read(rows), strict=True):
            try:
                self._space.write_flat(flat, state)
            except (TypeError, ValueError) as error:
                raise InputError(f"bad state() from {self._describe(row)}: {error}") from None
        if not (is_finite := np.isfinite(flats).all(1)).all():
            where = self._describe(rows[int(is_finite.argmin())])
            raise InputError(f"bad state() from {where}: it holds a nan or an infinite number")
        return flats
