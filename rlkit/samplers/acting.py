"""The actor that stands in for a sampler's policy, and the probabilities of what it drew."""

from typing import Any

import numpy as np

from rlkit.actors.base import ActsThroughActor, actor_for_policy
from rlkit.actors.on_gpu import sampler_rows
from rlkit.actors.tasks import takes_params, with_params
from rlkit.actors.team import team_actor
from rlkit.arrays import on_host
from rlkit.data.paths import PathBatch
from rlkit.envs.recipe import EnvRecipe
from rlkit.logger.state import state as logger_state
from rlkit.types import Actor, ActorRows, Policy, PolicyForEachAgent


def make_actor(
    policy: Policy, env: EnvRecipe, deterministic: bool, n_envs: int, params: Any = None
) -> Actor:
    """The policy's actor in a sampler that steps `n_envs`, with `params` as its weights if any."""
    is_team = env.agents or isinstance(policy, PolicyForEachAgent)
    if params is not None and (is_team or not takes_params(policy)):
        policy, params = with_params(policy, params), None
    is_shared = env.agents and not isinstance(policy, PolicyForEachAgent)
    token = sampler_rows.set(n_envs * (len(env.agents) if is_shared else 1))
    try:
        if is_team:
            return team_actor(policy, env, deterministic)
        rows: ActorRows = "together" if env.origin.n_shards else "apart"
        rows = "tensors" if env.returns_tensors else rows
        return actor_for_policy(policy, env.spec, deterministic, params, rows)
    finally:
        sampler_rows.reset(token)


def add_log_prob(paths: PathBatch, policy: Policy, actor: Actor, params: Any) -> None:
    """Give `old_log_prob` to all steps but those that a running algorithm's own weights drew."""
    learner = logger_state().algorithm
    is_learners = params is None and learner is not None and policy is learner.policy
    if is_learners or not (paths and isinstance(policy, ActsThroughActor)):
        return
    earlier = paths.steps.get("old_log_prob")  # of the moves that an earlier batch has held back
    if earlier is None and (held := paths.held_arrays):
        steps = held.steps  # nobody else has these yet
        if (found := actor.log_prob_from_infos(steps["actions"], steps["agent_infos"])) is not None:
            steps["old_log_prob"] = found
            return
    if params is not None and not takes_params(policy):
        policy, params = with_params(policy, params), None
    if (log_prob := policy.log_prob_of_steps(paths, params)) is not None:
        if earlier is not None:
            log_prob = np.where(np.isnan(earlier), on_host(log_prob), earlier)
        paths.add_steps(old_log_prob=log_prob)
