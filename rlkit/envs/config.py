"""A recipe's source, arguments and wrappers, and building a copy of the env from them."""

from dataclasses import dataclass, field
from typing import Any

from gymnasium.wrappers import PassiveEnvChecker

from rlkit.checks import InputError
from rlkit.envs.adapters.team import is_multi_agent, team_of
from rlkit.envs.adapters.turns import team_for
from rlkit.envs.layers import UserEnv, attribute_holders
from rlkit.envs.observation_layout import ReadAs
from rlkit.envs.registry import EnvSource
from rlkit.envs.sources import construct
from rlkit.envs.tasks.rl2 import RL2Env
from rlkit.envs.vector import build_vector_env, is_vector
from rlkit.envs.wrappers.action_scaling import NormalizedActions
from rlkit.envs.wrappers.atari import preprocessed
from rlkit.envs.wrappers.by_name import apply_wrappers
from rlkit.envs.wrappers.masks import MaskInObservation, MasksInObservations
from rlkit.envs.wrappers.reward_reduction import ReducedReward, RewardMetric


@dataclass(frozen=True, eq=False)
class EnvConfig:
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
        return is_vector(self.source)


def build_bare(config: EnvConfig, copies: bool = True, n_rows: int = 1, seed: int = 0) -> UserEnv:
    """Build the env and the user's wrappers. Without `copies`, an instance is given itself.

    `n_rows` and `seed` are for a vector env.
    """
    if config.n_shards:
        return build_vector_env(config.source, config.kwargs, n_rows, seed)
    kwargs = config.kwargs
    if config.atari:  # a limit counts steps, so it goes outside the skipping of frames
        kwargs = {k: v for k, v in kwargs.items() if k != "max_episode_steps"} | {"frameskip": 1}
    env = construct(config.source, kwargs, copies)
    if is_vector(env):
        raise InputError("make_env takes one env, not a vector env; use make_vec_env")
    if config.atari:
        env = preprocessed(env, config.kwargs.get("max_episode_steps"))
    return apply_wrappers(env, config.wrappers)


def wrap(env: UserEnv, config: EnvConfig, only_to_look: bool = False) -> UserEnv:
    """Put rlkit's own wrappers around a bare env. A vector env gets only that for masks."""
    if config.n_shards:
        return MasksInObservations(env) if config.masked else env
    env = team_for(env) if is_multi_agent(env) else env
    for layer in () if only_to_look else attribute_holders(env):
        if isinstance(layer, PassiveEnvChecker):
            # rlkit checks every result, and understands values that this wrapper fails on.
            layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True
    if team := team_of(env):
        if config.normalized:
            team.normalize_actions()
        if config.masked:
            team.add_masks()
        return env
    if config.reward_metric is not None:
        env = ReducedReward(env, config.reward_metric)
    if config.episodes_per_trial:
        env = RL2Env(env, config.episodes_per_trial, read_as=config.read_as)
    if config.masked:
        env = MaskInObservation(env)
    return NormalizedActions(env) if config.normalized else env
