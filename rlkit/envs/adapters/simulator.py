"""A simulator of Isaac Lab, mjlab or ManiSkill, or one with rsl_rl's contract, as a vector env.

All four take and return tensors, and reset a finished row within the same step. They differ in:

               known by                step gives                          last observation
    Isaac Lab  is_vector_env           gymnasium's five values             "final_obs", if asked for
    mjlab      is_vector_env           the same                            none
    ManiSkill  ignore_terminations     the same                            "final_observation"
    rsl_rl     get_observations()      observations, rewards, dones,       "final_obs", if at all
               and num_actions         and extras with "time_outs"
"""

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from gymnasium import ObservationWrapper, spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper, VectorWrapper

from rlkit.arrays import as_array, is_tensor, like, on_host
from rlkit.checks import InputError
from rlkit.envs.adapters.simulator_log import SimulatorLog
from rlkit.envs.layers import UserEnv, env_method, layers
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import BadValue, Options, StepResult, Value, read_info, read_reset

# The names that the libraries give to the groups of an observation, in order of preference.
_POLICY_GROUPS, _CRITIC_GROUPS = ("policy", "actor", "state"), ("critic", "privileged_state")
_FINAL_KEYS = "final_obs", "final_observation"
_SHARED_GROUPS = ("camera",)  # mjlab keeps pictures apart from the vectors of both networks
# By id, the simulators that are in mid-episode. One without clocks or a reset cannot tell.
_stepped: WeakValueDictionary[int, UserEnv] = WeakValueDictionary()


def is_simulator(env: object) -> bool:
    """Whether this is an instance of one of the four kinds."""
    if isinstance(env, type) or not hasattr(type(env), "step"):
        return False
    if isinstance(base := layers(env)[-1], VectorEnv):
        return hasattr(base, "ignore_terminations")
    return _has_gymnasiums_step(base) or all(
        hasattr(base, name) for name in ("get_observations", "num_actions", "num_envs")
    )


def simulator_in(env: UserEnv) -> "Simulator | None":
    return next((layer for layer in layers(env) if isinstance(layer, Simulator)), None)


def _has_gymnasiums_step(base: UserEnv) -> bool:
    return isinstance(base, VectorEnv) or getattr(base, "is_vector_env", False) is True


class Simulator(VectorWrapper):
    """A simulator as a vector env under SAME_STEP, whose infos may lack the last observation.

    Its rows cannot be reset one by one. With rsl_rl's contract, they cannot be reset at all.
    """

    env: Any
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    # A wrapper would ask its env for these, which need not have them.
    single_observation_space: Any = None
    single_action_space: Any = None

    def __init__(self, env: UserEnv) -> None:
        self.env, self.log = env, SimulatorLog()
        self._can_reset = _has_gymnasiums_step(base := layers(env)[-1])
        self._is_maniskills = isinstance(base, VectorEnv)
        self._keeps_finals = all(map(_leaves_observations_alone, layers(env)[:-1]))
        config = env_method(env, "cfg")
        if not getattr(base, "auto_reset", getattr(config, "auto_reset", True)):
            raise InputError(f"{type(base).__name__} must reset its own rows; set auto_reset=True")
        self._is_finite_horizon = bool(getattr(config, "is_finite_horizon", False))
        self.single_observation_space, self.single_action_space = self._spaces()

    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        if self._can_reset:
            names = "single_observation_space", "single_action_space"
            observations, actions = (_as_gymnasiums(env_method(self.env, x)) for x in names)
            return observations, actions
        bound = getattr(self.env, "clip_actions", None) or math.inf
        actions = spaces.Box(-bound, bound, (int(self.env.num_actions),))
        return _space_of_rows(_plain(self.env.get_observations())), actions

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        return env_method(self.env, "num_envs")

    @property
    def unwrapped(self) -> Any:
        return layers(self.env)[-1]

    @property
    def env_spec(self) -> EnvSpec:
        """The spec of one row, which says what the policy and the critic see by default."""
        limits = env_method(self.env, "max_episode_length")  # rsl_rl allows one for each row
        limit = None if limits is None else int(as_array(limits).max()) or None
        space = self.single_observation_space
        # ManiSkill's entries are parts of one observation, and "state" is only one of them.
        has_groups = isinstance(space, spaces.Dict) and not self._is_maniskills
        keys = _default_keys(list(space)) if has_groups else None
        return EnvSpec(space, self.single_action_space, limit, default_keys=keys)

    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Value, dict[str, Any]]:
        if self._can_reset:
            observations, extras = read_reset(self.env.reset(seed=seed))
            _stepped.pop(id(self.env), None)
        else:
            observations = self.env.get_observations()
            extras = getattr(getattr(self.env, "unwrapped", self.env), "extras", {})
        self.log.skip(extras.get("log"))
        return _plain(observations), {key: extras[key] for key in extras if key != "log"}

    def clocks(self, rng: np.random.Generator | None) -> np.ndarray:
        """The rows' time steps after `reset`, (num_envs,). With `rng`, they are set at random.

        Otherwise all rows would reach the time limit together, for as long as none fails.
        """
        clocks, limit = env_method(self.env, "episode_length_buf"), self.env_spec.max_path_length
        if not is_tensor(clocks):
            return np.full(self.num_envs, int(id(self.env) in _stepped))
        if rng is not None and limit:
            clocks[:] = like(clocks, rng.integers(limit, size=self.num_envs))
        return on_host(clocks).astype(int)

    def step(self, actions: Value) -> StepResult:
        result, _stepped[id(self.env)] = self.env.step(actions), self.env
        if len(result) != (n_values := 5 if self._can_reset else 4):
            raise BadValue("step", f"it must return {n_values} values, not {len(result)}")
        observations, rewards, *flags, extras = result
        infos = dict(read_info(extras))
        time_outs = infos.pop("time_outs", None)
        if self._can_reset:
            terminated, truncated = flags
        else:
            dones = flags[0].reshape(-1) != 0
            truncated = dones & (False if time_outs is None else time_outs.reshape(-1) != 0)
            terminated = dones & ~truncated
        if self._is_finite_horizon:
            terminated = (terminated != 0) | (truncated != 0)
        self.log.add(infos.pop("log", None))
        if self._is_maniskills and "final_info" in infos:
            self.log.add_episodes(infos["final_info"].get("episode", {}), terminated | truncated)
        if not self._keeps_finals:
            infos = {key: x for key, x in infos.items() if not str(key).endswith(_FINAL_KEYS)}
        elif "final_obs" in infos:
            infos["final_obs"] = _plain(infos["final_obs"])
        return _plain(observations), rewards, terminated, truncated, infos

    def close(self, **kwargs: Any) -> None:
        getattr(self.env, "close", lambda: None)()


def _leaves_observations_alone(wrapper: UserEnv) -> bool:
    """A wrapper that may change the observations would leave the last ones in the infos as is."""
    changes_them = isinstance(wrapper, ObservationWrapper | VectorObservationWrapper)
    is_stock = type(wrapper).step.__module__.startswith("gymnasium.")
    return is_stock and not changes_them and "Observation" not in type(wrapper).__name__


def _default_keys(groups: list[str]) -> dict[str, tuple[str, ...]]:
    """The groups that the policy sees, and those that the critic does."""
    of_critic = tuple(name for name in _CRITIC_GROUPS if name in groups)[:1]
    of_policy = tuple(name for name in _POLICY_GROUPS if name in groups)[:1]
    of_policy = of_policy or tuple(name for name in groups if name not in of_critic) or of_critic
    shared = [name for name in _SHARED_GROUPS if name in groups]
    keys = {"policy": of_policy, "critic": of_critic or of_policy}
    return {role: tuple(dict.fromkeys([*own, *shared])) for role, own in keys.items()}


def _plain(observations: Value) -> Value:
    """Observations with a dict in place of each TensorDict, which iterates over its rows."""
    if hasattr(observations, "items"):
        return {key: _plain(value) for key, value in observations.items()}
    return observations


def _as_gymnasiums(space: Any) -> spaces.Space:
    """mjlab has classes of its own for a Box and a Dict."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(members := getattr(space, "spaces", None), Mapping):
        return spaces.Dict([(key, _as_gymnasiums(member)) for key, member in members.items()])
    if not hasattr(space, "low"):
        raise InputError(f"a simulator's single spaces must be Boxes or Dicts, not {space!r}")
    low, high = (np.broadcast_to(x, space.shape).astype("f") for x in (space.low, space.high))
    return spaces.Box(low, high)


def _space_of_rows(batch: Value) -> spaces.Space:
    if isinstance(batch, dict):
        return spaces.Dict([(key, _space_of_rows(value)) for key, value in batch.items()])
    if not is_tensor(batch):
        kind = type(batch).__name__
        raise InputError(f"get_observations() must return a tensor or a dict of them, not a {kind}")
    shape = tuple(batch.shape[1:])
    if as_array(batch[:0]).dtype == np.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-math.inf, math.inf, shape)
