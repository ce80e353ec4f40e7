"""A recipe's source, arguments and wrappers, and building a copy of the env from them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.wrappers import PassiveEnvChecker

from rlkit.checks import InputError
from rlkit.envs.adapters.team import Team, is_multi_agent, team_of
from rlkit.envs.atari import preprocessed
from rlkit.envs.batch import EnvBatch
from rlkit.envs.copies import building, close_env, is_kept_by
from rlkit.envs.generators import attribute_holders
from rlkit.envs.layers import UserEnv
from rlkit.envs.masks import MaskInObservation, MasksInObservations
from rlkit.envs.normalized import NormalizedActions
from rlkit.envs.reading import ReadAs
from rlkit.envs.registry import EnvSource
from rlkit.envs.rewards import ReducedReward, RewardMetric
from rlkit.envs.sources import construct, is_instance
from rlkit.envs.spares import Spare, beside_spares, keep_spare_for, take_spare
from rlkit.envs.tasks.rl2 import RL2Env
from rlkit.envs.vector import build_vector_env
from rlkit.envs.wrappers import apply_wrappers
from rlkit.run.seeds import isolated_globals


@dataclass(frozen=True, eq=False)
class Origin:
    """What an env is made from, and how it is then wrapped."""

    name: str
    source: EnvSource  # gymnasium's registration, a function, or an instance
    kwargs: dict[str, Any] = field(default_factory=dict)
    normalized: bool = False
    atari: bool = False
    reward_metric: RewardMetric = None
    n_shards: int = 0  # the vector envs that a sampler's envs are split into; 0 for single envs
    masked: bool = False
    read_as: ReadAs = None
    episodes_per_trial: int = 0  # of the `RL2Env` around it; 0 for none
    wrappers: tuple[str, ...] = ()  # the user's, by name and from the inside out

    @property
    def is_vector_instance(self) -> bool:
        return isinstance(self.source, VectorEnv | EnvBatch)

    def bare_inputs(self) -> list[object]:
        """List all that decides the env within rlkit's own wrappers."""
        arguments = *self.kwargs, *self.kwargs.values()
        return [self.source, *arguments, self.n_shards, self.atari, *self.wrappers]


def build_env(origin: Origin) -> UserEnv:
    """Build a copy with all its wrappers. A vector env has one row, and only the masks' wrapper."""
    spare = take_spare(origin)
    env = spare.env if spare else beside_spares(partial(_build_bare, origin))
    return _wrap(env, origin)


def borrowed(origin: Origin) -> AbstractContextManager[UserEnv]:
    """Lend a block the spare copy, which it must neither change nor keep any part of."""
    return probe(origin, is_returned=True)


@contextmanager
def probe(
    origin: Origin, only_to_look: bool = True, is_returned: bool = False
) -> Iterator[UserEnv]:
    """Give the block a copy for a moment. Unless it `is_returned`, no sampler will get this copy.

    With `only_to_look`, the block must not change it, and an instance is not copied.
    """
    with isolated_globals(0), ExitStack() as stack:
        with building(origin.name, "a copy to inspect"):
            build = partial(_build_bare, origin, copies=not only_to_look)
            if is_instance(origin.source):  # its copy may share its simulator, so none is closed
                env = build()
            elif origin.n_shards:
                if not is_kept_by(origin.source, origin.kwargs, env := beside_spares(build)):
                    stack.callback(close_env, env)
            else:
                # A block that only looks may be comparing two builds, and then needs a new one.
                spare = take_spare(origin) if is_returned or not only_to_look else None
                spare = spare or Spare(origin, build, seed=0)
                keep_spare_for(origin)
                env = stack.enter_context(spare.lent(is_returned))
            env = _wrap(env, origin, only_to_look)
        yield env


def _build_bare(origin: Origin, copies: bool = True) -> UserEnv:
    """Build the env and the user's wrappers. Without `copies`, an instance is given itself."""
    if origin.n_shards:
        return build_vector_env(origin.source, origin.kwargs, 1, seed=0)
    kwargs = origin.kwargs
    if origin.atari:  # a limit counts steps, so it goes outside the skipping of frames
        kwargs = {k: v for k, v in kwargs.items() if k != "max_episode_steps"} | {"frameskip": 1}
    env = construct(origin.source, kwargs, copies)
    if isinstance(env, VectorEnv | EnvBatch):
        raise InputError("make_env takes one env, not a vector env; use make_vec_env")
    if origin.atari:
        env = preprocessed(env, origin.kwargs.get("max_episode_steps"))
    return apply_wrappers(env, origin.wrappers)


def _wrap(env: UserEnv, origin: Origin, only_to_look: bool = False) -> UserEnv:
    """Put rlkit's own wrappers around a bare env."""
    if origin.n_shards:
        return MasksInObservations(env) if origin.masked else env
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
