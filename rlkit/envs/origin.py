"""What an env is made from, and building a copy of it with rlkit's wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.wrappers import PassiveEnvChecker

from rlkit.checks import InputError
from rlkit.envs.adapters.team import Team, is_multi_agent, team_of
from rlkit.envs.atari import preprocessed
from rlkit.envs.batch import EnvBatch
from rlkit.envs.copies import building, close_env, is_kept_by
from rlkit.envs.generators import attribute_holders
from rlkit.envs.masked import (
    MaskInObservation,
    MasksInObservations,
)
from rlkit.envs.normalized import NormalizedActions
from rlkit.envs.reading import ReadAs
from rlkit.envs.rewards import ReducedReward
from rlkit.envs.sources import construct, is_instance
from rlkit.envs.tasks.rl2 import RL2Env
from rlkit.envs.vector import build_vector_env
from rlkit.envs.wrappers import apply_wrappers
from rlkit.run.seeds import isolated_globals


@dataclass(frozen=True, eq=False)
class Origin:
    """What an env is made from, and how it is then wrapped."""

    name: str
    source: Any  # gymnasium's registration, a function, or an instance
    kwargs: dict[str, Any] = field(default_factory=dict)
    normalized: bool = False
    atari: bool = False
    reward_metric: Any = None
    n_shards: int = 0  # the vector envs that a sampler's envs are split into; 0 for single envs
    masked: bool = False
    read_as: ReadAs = None
    episodes_per_trial: int = 0  # of the `RL2Env` around it; 0 for none
    wrappers: tuple[str, ...] = ()  # the user's, by name and from the inside out

    @property
    def is_vector_instance(self) -> bool:
        return isinstance(self.source, VectorEnv | EnvBatch)


def build_env(origin: Origin, only_to_look: bool = False) -> Any:
    """With `only_to_look`, an instance is neither copied nor changed."""
    if origin.n_shards:
        rows = build_vector_env(origin.source, origin.kwargs, 1, seed=0)
        return MasksInObservations(rows) if origin.masked else rows
    kwargs = origin.kwargs
    if origin.atari:  # a limit counts steps, so it goes outside the skipping of frames
        kwargs = {k: v for k, v in kwargs.items() if k != "max_episode_steps"} | {"frameskip": 1}
    env = construct(origin.source, kwargs, copies=not only_to_look)
    env = env.build() if isinstance(getattr(env, "origin", None), Origin) else env  # a recipe
    if not is_instance(env):
        raise InputError(f"the env function must return an env, but it returned {env!r}")
    if isinstance(env, VectorEnv | EnvBatch):
        raise InputError("make_env takes one env, not a vector env; use make_vec_env")
    if origin.atari:
        env = preprocessed(env, origin.kwargs.get("max_episode_steps"))
    env = apply_wrappers(env, origin.wrappers)
    env = Team(env) if is_multi_agent(env) else env
    for layer in () if only_to_look else attribute_holders(env):
        if isinstance(layer, PassiveEnvChecker):
            # rlkit checks every result, and understands values that this wrapper fails on.
            layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True
    if team := team_of(env):
        if origin.normalized:
            team.normalize_actions()
        if origin.masked:
            team.add_masks()
        return env
    if origin.reward_metric is not None:
        env = ReducedReward(env, origin.reward_metric)
    if origin.episodes_per_trial:
        env = RL2Env(env, origin.episodes_per_trial, read_as=origin.read_as)
    if origin.masked:
        env = MaskInObservation(env)
    return NormalizedActions(env) if origin.normalized else env


@contextmanager
def probe(origin: Origin, only_to_look: bool = True) -> Iterator[Any]:
    """A copy for a moment. It is closed only if it is all ours: an instance's copy may share the
    instance's simulator, and a function may hand out an env that it keeps."""
    with isolated_globals(0):
        with building(origin.name, "a copy to inspect"):
            env = build_env(origin, only_to_look)
        try:
            yield env
        finally:
            if not (is_instance(origin.source) or is_kept_by(origin.source, origin.kwargs, env)):
                close_env(env)
