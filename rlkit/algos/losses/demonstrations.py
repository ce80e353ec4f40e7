"""Collecting an expert's episodes to imitate."""

import math
from typing import Any

import numpy as np

from rlkit.actors.base import ActsThroughActor, actor_for_policy
from rlkit.actors.random import RandomActor
from rlkit.checks import InputError, check_float, check_int
from rlkit.envs.recipe import make_env
from rlkit.envs.wrappers.masks import mask_columns
from rlkit.samplers.cautions import check_policy
from rlkit.samplers.evaluation import sample_episodes
from rlkit.types import Actor, ActorRows, Infos, Path, Policy


def collect_demonstrations(
    env: Any,
    expert: Policy,
    n_episodes: int = 20,
    noise: float = 0.1,
    min_return: float | None = None,
    *,
    max_path_length: int | None = None,
    seed: int | None = None,
) -> list[Path]:
    """Play `n_episodes` episodes of a disturbed expert, and keep those that reach `min_return`.

    The expert's own action is kept as `expert_actions`. The one taken has Gaussian noise of
    standard deviation `noise` in real columns, and with probability `noise` is random in discrete
    ones. The expert then shows how to recover, which a clone needs (Laskey et al., 2017).
    """
    env = make_env(env)
    disturbed = _Disturbed(check_policy(expert, env.spec), env.spec, check_float("noise", noise, 0))
    least = -math.inf if min_return is None else check_float("min_return", min_return)
    paths = sample_episodes(
        env, disturbed, check_int("n_episodes", n_episodes), max_path_length, False, seed
    )
    returns = [path["rewards"].sum() for path in paths]
    if max(returns) < least:
        raise InputError(f"no episode reached min_return={least:g}; the best got {max(returns):g}")
    return [
        path | {"expert_actions": path["agent_infos"].pop("expert_actions")}
        for path, total in zip(paths, returns, strict=True)
        if total >= least
    ]


class _Disturbed(ActsThroughActor, Actor):
    """A policy that is its own actor."""

    def __init__(self, expert: Policy, env_spec: Any, noise: float) -> None:
        self.env_spec, self.noise = env_spec, noise
        self.expert = actor_for_policy(expert, env_spec, deterministic=True)
        self.random = RandomActor(self.action_space, mask_columns(env_spec))
        self.parts, self.size = self.action_space.parts(), self.action_space.flat_dim
        self.noise_dim = 2 * self.size + 1 + self.expert.noise_dim
        self.global_generators = self.expert.global_generators

    def make_actor(
        self, deterministic: bool = False, params: Any = None, rows: ActorRows = "apart"
    ) -> Actor:
        return self

    def start(self, envs: np.ndarray, memory: np.ndarray | None) -> None:
        self.expert.start(envs, memory)

    def begin_episodes(self, envs: np.ndarray) -> None:
        self.expert.begin_episodes(envs)

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        draws = (
            self.random.draw_noise(rng, n),
            rng.standard_normal((n, self.size)),
            rng.random((n, 1)),
            self.expert.draw_noise(rng, n),
        )
        return np.concatenate(draws, 1)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        uniform, normal, coin, experts = np.split(
            noise, [self.size, 2 * self.size, 2 * self.size + 1], 1
        )
        clean = self.expert.act(obs, experts, envs)[0]
        clean = self.action_space.flatten_n(self.action_space.to_values(clean, clip=True))
        drawn: np.ndarray = self.random.act(obs, uniform, envs)[0]
        actions = np.where(coin < self.noise, drawn, clean)
        for kind, columns in self.parts:
            if kind == "real":
                actions[:, columns] = (clean + self.noise * normal)[:, columns]
        return actions, {"expert_actions": clean}
