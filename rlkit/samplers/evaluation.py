"""Whole episodes, outside of training."""

from typing import Any

import numpy as np

from rlkit.checks import check_int
from rlkit.data.teams import OUTCOMES
from rlkit.envs.copies.env_set import rows_of_instance
from rlkit.envs.makers import env_for
from rlkit.envs.tasks.rl2 import TRIAL_RETURNS
from rlkit.run.context import resolve_seed
from rlkit.samplers.teams import check_opponent
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.types import Path, Policy

MAX_ENVS = 16


def _sampler(
    env: Any, policy: Policy, n_episodes: int, max_path_length: int | None, seed: int | None
) -> VectorizedSampler:
    env = env_for(policy, env)
    return VectorizedSampler(
        env,
        policy,
        batch_size=1,
        max_path_length=max_path_length,
        n_envs=rows_of_instance(env) or min(n_episodes, MAX_ENVS),
        whole_paths=False,
        n_parallel=1,
        backend="process",
        seed=resolve_seed(seed, "evaluation"),
    )


def sample_episodes(
    env: Any,
    policy: Policy,
    n: int,
    max_path_length: int | None,
    deterministic: bool,
    seed: int | None,
) -> list[Path]:
    with _sampler(env, policy, n, max_path_length, seed) as sampler:
        sampler.is_for_evaluation = True
        return sampler.obtain_samples(n_paths=n, deterministic=deterministic, log=False)


def rollout(
    env: Any,
    policy: Policy,
    max_path_length: int | None = None,
    *,
    deterministic: bool = False,
    seed: int | None = None,
) -> Any:
    """One episode on a copy of the env, as a path; for a multi-agent env, a list of them."""
    paths = sample_episodes(env, policy, 1, max_path_length, deterministic, seed)
    return paths if "agent_id" in paths[0] else paths[0]


def evaluate(
    policy: Policy,
    env: Any,
    n_episodes: int = 10,
    deterministic: bool = True,
    seed: int | None = None,
    *,
    max_path_length: int | None = None,
    opponent: Policy | str | None = None,
    first_seat: int = 0,
) -> dict[str, np.ndarray]:
    """The `returns` and `lengths` of `n_episodes` episodes.

    For a multi-agent env the returns are the team's, and `agent_returns` has a column for each
    agent. Each copy of the env plays a fixed number of episodes, so short ones are not favoured.
    Nothing changes in the policy or in a training that is under way. A policy that was built for
    `RL2Env` plays trials, which also have `first_episode_returns` and `last_episode_returns`.
    Of several tasks, each plays `n_episodes`, and `tasks` has the name of each episode's.

    In a game with turns, the policy plays against an `opponent`: "random", which is the default, or
    a policy, which draws its actions. It takes each agent's seat equally often, and `first_seat`
    is the first to get an episode that is left over. The returns are then its own, and `seats`,
    `wins`, `draws` and `losses` have an entry for each game. With "self" it acts for all agents.
    """
    n_episodes = check_int("n_episodes", n_episodes)
    env = env_for(policy, env)
    other, seat = check_opponent(opponent, env), check_int("first_seat", first_seat, at_least=0)
    with _sampler(env, policy, n_episodes, max_path_length, seed) as sampler:
        episodes = sampler.play_episodes(
            0, n_episodes, deterministic, discount=1.0, opponent=other, first_seat=seat
        )
    result = {f"{key}s": np.array([e[key] for e in episodes]) for key in ("return", "length")}
    if env.agents:
        result["agent_returns"] = np.array([list(e["agent_returns"].values()) for e in episodes])
    if env.tasks:
        result["tasks"] = episodes.totals["task"]
    if other is not None:
        keys = zip(("seats", "wins", "draws", "losses"), ("seat", *OUTCOMES), strict=True)
        result |= {name: np.array([e[key] for e in episodes]) for name, key in keys}
    if env.spec.episodes_in_trial:
        result |= {f"{k}s": np.array([e.get(k, np.nan) for e in episodes]) for k in TRIAL_RETURNS}
    return result
