"""Making gymnasium's vector envs, and finding out how they behave."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlkit.arrays import is_tensor, map_leaves
from rlkit.checks import InputError, check_optional_int
from rlkit.envs.adapters.checked import rows_of
from rlkit.envs.adapters.simulator import Simulator, is_simulator, simulator_in
from rlkit.envs.batch import EnvBatch
from rlkit.envs.layers import UserEnv, env_method, layer_with, layers, spec_of
from rlkit.envs.registry import EnvSource, creator_of
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import Options
from rlkit.run.trust import refuse_untrusted


class _OwnOptions:
    def __init__(self, env: UserEnv) -> None:
        self.env = env

    def reset(self, *, seed: int | None = None, options: Options = None) -> Any:
        return self.env.reset(seed=seed, options=options and dict(options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


@contextmanager
def each_layer_gets_the_options(env: UserEnv) -> Iterator[None]:
    """In the block, each layer of a vector env passes a copy of a reset's options to the next.

    gymnasium's layers pop `reset_mask`, so the wrappers above them would reset all their rows.
    """
    pairs = list(pairwise(layers(env)))
    for outer, inner in pairs:
        outer.env = _OwnOptions(inner)
    try:
        yield
    finally:
        for outer, inner in pairs:
            outer.env = inner


def holds_single_envs(base: UserEnv) -> bool:
    """Whether each row is an env of its own, which `call` and `set_attr` reach."""
    return isinstance(base, SyncVectorEnv | AsyncVectorEnv)


def rows_have(base: UserEnv, name: str) -> bool:
    return holds_single_envs(base) and all(base.call("has_wrapper_attr", name))


def is_by_row(final_obs: Any) -> bool:
    """Whether the last observations under SAME_STEP are a list by row, and not one batch."""
    return isinstance(final_obs, list) or getattr(final_obs, "dtype", None) == np.dtype("O")


def row_states(env: UserEnv, rows: np.ndarray) -> Any:
    """The `state()` of these rows, as a batch or an iterator. None if there is no such method."""
    method, base = env_method(env, "state"), layers(env)[-1]
    if callable(method):
        return rows_of(method(), rows)
    if isinstance(base, SyncVectorEnv) and not callable(env_method(base.envs[0], "state")):
        return None
    return iter(map(base.call("state").__getitem__, rows)) if rows_have(base, "state") else None


def is_vector(env: object) -> bool:
    """Whether this is an env with rows: a vector env, an `EnvBatch` or a simulator."""
    return isinstance(env, VectorEnv | EnvBatch) or is_simulator(env)


def parameters_of_source(source: EnvSource) -> Mapping[str, inspect.Parameter]:
    if is_vector(source):
        return {}
    if isinstance(source, Registration):
        source = creator_of(source.vector_entry_point)
    with suppress(TypeError, ValueError):
        return inspect.signature(source).parameters
    return {}


def build_vector_env(
    source: EnvSource, kwargs: dict[str, Any], num_envs: int, seed: int
) -> UserEnv:
    """Build a vector env or an `EnvBatch` from a registration or a function of `num_envs`."""
    refuse_untrusted(kwargs)
    env = source if is_vector(source) else _call(source, kwargs, num_envs, seed)
    return Simulator(env) if is_simulator(env) and not simulator_in(env) else env


def _call(source: EnvSource, kwargs: dict[str, Any], num_envs: int, seed: int) -> UserEnv:
    parameters = parameters_of_source(source)
    if "seed" in parameters:
        kwargs = kwargs | {"seed": seed % 2**31}
    if isinstance(source, Registration):
        return _from_registration(source, kwargs, num_envs, parameters)
    if not callable(source):
        raise InputError(
            getattr(source, "message", "the snapshot does not hold its env; name the env yourself")
        )
    first = next(iter(parameters.values()), None)
    if first is None and inspect.isfunction(source):
        raise InputError("the function must take num_envs, as the sampler chooses the number")
    is_positional = first and first.kind <= first.POSITIONAL_OR_KEYWORD and first.name not in kwargs
    if is_positional and "num_envs" not in parameters:
        env = source(num_envs, **kwargs)
    else:
        env = source(num_envs=num_envs, **kwargs)
    if not is_vector(env):
        raise InputError(
            f"the function must return a gymnasium.vector.VectorEnv or an EnvBatch, not a "
            f"{type(env).__name__}; a simulator will do too, and for an ordinary env, use make_env"
        )
    if (n_rows := env_method(env, "num_envs")) is None:
        is_batch = isinstance(env, EnvBatch)
        todo = "call super().__init__(spec, num_envs)" if is_batch else "set its attribute num_envs"
        raise InputError(f"the vector env {type(env).__name__} must {todo}")
    if n_rows != num_envs:
        env.close()
        raise InputError(f"the function was asked for {num_envs} envs, but made {n_rows}")
    return env


def _from_registration(
    source: Registration, kwargs: dict[str, Any], num_envs: int, parameters: Mapping[str, Any]
) -> VectorEnv:
    if source.vector_entry_point is None:
        raise InputError(
            f"{source.id} has no native vector form. Use it as an ordinary env, which is no slower "
            "than a SyncVectorEnv of it; or give make_vec_env a function of num_envs"
        )
    if "reward_clipping" in parameters:  # ALE's would otherwise report clipped scores
        kwargs = {"reward_clipping": False} | kwargs
    try:
        return gymnasium.make_vec(source, num_envs, "vector_entry_point", **kwargs)
    except (TypeError, ValueError, AssertionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"cannot make {source.id} with {kwargs}: {error}") from error


def autoreset_mode_of(env: UserEnv) -> AutoresetMode:
    # The attribute comes first, because the instances of a class may share one metadata dict.
    holder = layer_with(env, "autoreset_mode")
    mode = env.metadata.get("autoreset_mode") if holder is None else holder.autoreset_mode
    with suppress(ValueError):
        return AutoresetMode(mode)
    raise InputError(
        f"{type(env.unwrapped).__name__} has the autoreset mode {mode!r}, so there is no telling "
        "what follows the end of an episode. Set metadata['autoreset_mode'] to NEXT_STEP, "
        "SAME_STEP or DISABLED of gymnasium.vector.AutoresetMode"
    )


def starts_with_tensors(env: UserEnv) -> bool:
    """Reset the env, and tell whether any part of its observations is a tensor."""
    if simulator_in(env):
        return True
    leaves: list[Any] = []
    # An env may need a task or options first. It is then sampled with the policy on the host.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if isinstance(env, EnvBatch):
            leaves.append(env.reset(np.arange(env.num_envs), 0, None))
        else:
            map_leaves(leaves.append, env.reset(seed=0)[0])
    return any(map(is_tensor, leaves))


def vector_spec(env: UserEnv) -> EnvSpec:
    """The spaces and the time limit of any one row."""
    if isinstance(env, EnvBatch):
        if not isinstance(spec := getattr(env, "spec", None), EnvSpec):
            raise InputError(
                f"{type(env).__name__} must call super().__init__(spec, num_envs) with an "
                f"EnvSpec(observation_space, action_space, max_path_length), not with {spec!r}"
            )
        spaces = spec.observation_space, spec.action_space
        return EnvSpec(*spaces, spec.max_path_length, read_as=spec.read_as)
    if simulator := simulator_in(env):
        return simulator.env_spec
    autoreset_mode_of(env)  # to refuse an unknown one early
    for name in ("single_observation_space", "single_action_space"):
        if getattr(env, name, None) is None:
            raise InputError(f"the vector env {type(env).__name__} has no {name}")
    limit = next(filter(None, _time_limits(env)), None)
    return EnvSpec(env.single_observation_space, env.single_action_space, limit)


def _time_limits(env: UserEnv) -> Iterator[int | None]:
    """Yield what lies in each of the places where real vector envs keep their time limit."""
    base = layers(env)[-1]
    for name in ("max_episode_steps", "max_path_length"):
        yield check_optional_int(name, env_method(env, name))
    if isinstance(base, SyncVectorEnv):
        yield spec_of(base.envs[0]).max_path_length
    elif isinstance(base, AsyncVectorEnv):
        names = ["max_path_length"]
        if not any(base.call("has_wrapper_attr", "episodes_in_trial")):  # a trial has its own limit
            yield getattr(base.get_attr("spec")[0], "max_episode_steps", None)
            names.insert(0, "_max_episode_steps")  # a TimeLimit's
        for name in names:
            if all(base.call("has_wrapper_attr", name)):
                yield base.get_attr(name)[0]
    elif isinstance(config := getattr(base, "config", None), dict):  # EnvPool's
        yield (limit := config.get("max_episode_steps", 0)) < 2**31 - 1 and limit
    if isinstance(registration := getattr(base, "spec", None), Registration):
        yield registration.kwargs.get("max_episode_steps", registration.max_episode_steps)
        if frames := registration.kwargs.get("max_num_frames_per_episode"):  # ALE's
            yield -(-frames // registration.kwargs.get("frameskip", 4))
