"""What a sampler refuses in a policy, and what it warns of."""

import warnings

from rlkit.actors.base import ActsThroughActor, GetActionsActor
from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.logger.text import warn
from rlkit.samplers.backends.group import WorkerResult
from rlkit.samplers.playing import bytes_per_step
from rlkit.types import Actor, Policy

_LONG_EPISODE_STEPS = 30_000


def check_policy(policy: Policy, spec: EnvSpec) -> Policy:
    if isinstance(policy, type) or not callable(getattr(policy, "get_actions", None)):
        raise InputError(f"a policy is an object with get_actions(observations), not {policy!r}")
    if isinstance(made_for := getattr(policy, "env_spec", None), EnvSpec):
        check_fit("policy", made_for, spec)
        own, taken = made_for.action_space, spec.action_space
        if own is not taken and own != taken:
            cause = f"the policy was built for the actions {own}, but the env takes {taken}"
            if made_for.raw_action_space == taken or spec.raw_action_space == own:
                raise InputError(f"{cause}, as only one of them was made with normalize()")
            warnings.warn(f"{cause}, to which they are clipped", stacklevel=3)
    return policy


def refuse_shared_state(actor: Actor) -> None:
    """The shards of one process take turns, and a `get_actions` cannot tell whose turn it is."""
    if isinstance(actor, GetActionsActor):
        reset = getattr(type(actor.policy), "reset", ActsThroughActor.reset)
        if reset is not ActsThroughActor.reset:
            raise InputError(
                f"{type(actor.policy).__name__} has a reset method, but several shards share it in "
                "one process, so what it remembers of one shard's running episodes would reach the "
                "next shard's; use one shard for each worker, or whole_paths=True"
            )


def warn_of_env_habits(env: EnvRecipe, results: list[WorkerResult]) -> None:
    # A simulator is alone in drawing from the generators of its batch, which are seeded.
    if any(result.drew_globals for result in results) and not env.is_simulator:
        warn(
            f"{env.origin.name} draws from a global generator in code that rlkit cannot follow, "
            "so results depend on n_parallel and a resume may not be exact; draw "
            "from self.np_random instead"
        )
    for key in sorted({key for result in results for key in result.dropped_infos}):
        warn(
            f"the entry {key!r} in the infos of {env.origin.name} cannot be pickled, so paths "
            "that come from workers leave it out"
        )


def warn_of_endless_episodes(env: EnvRecipe, paths: PathBatch) -> None:
    if (paths.steps["timesteps"] == _LONG_EPISODE_STEPS).any():
        warn(
            f"an episode of {env.origin.name} has passed {_LONG_EPISODE_STEPS:,} steps. "
            "Every snapshot holds all its actions, and a resume replays them; to bound that, "
            "set max_path_length"
        )


def warn_of_overshoot(env: EnvRecipe, n_envs: int, max_path_length: int) -> None:
    gigabytes = n_envs * max_path_length * bytes_per_step(env) / 1e9
    if gigabytes > 1:
        warnings.warn(
            f"with whole_paths=True, {n_envs} envs that finish episodes of up to "
            f"{max_path_length} steps may add {gigabytes:.1f} GB to a batch; use "
            "whole_paths=False, fewer envs or a lower max_path_length",
            stacklevel=4,
        )
