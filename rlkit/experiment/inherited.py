"""The settings that a warm start takes over from the snapshot that it starts from."""

from pathlib import Path
from typing import Any

from rlkit.checks import InputError
from rlkit.envs.derived import has_id
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec
from rlkit.envs.wrappers import check_wrappers
from rlkit.networks.policies.per_agent import policies_in
from rlkit.results.loading import load_snapshot, own_time_limit
from rlkit.run.trust import Sealed, map_text


def inherited_settings(
    source: Path, algo: str, env: str, given: dict[str, Any], trusted: bool
) -> dict[str, Any]:
    """What made the saved run's env, and a learned temperature, with `given` laid over them.

    No pickle is opened. With `trusted`, the saved wrappers and arguments may name modules.
    """
    snapshot = load_snapshot(source)
    saved = _of_policy(snapshot.get("policy"))
    if isinstance(recipe := snapshot.get("env"), EnvRecipe):
        is_same = has_id(recipe, env)
        is_named = (
            recipe.inner_id in (None, recipe.origin.name) and recipe.origin.source is not None
        )
        if is_same and not is_named and not given.keys() & {"env_args", "wrapper"}:
            raise InputError(
                f"cannot start from {source}: its {env} was made by a launcher's own code; name "
                "its arguments and wrappers as env_args and wrapper, or give the wrapper none"
            )
        saved |= _of_any_id(recipe)
        if is_same:
            saved["max_path_length"] = own_time_limit(snapshot)
        if is_same and is_named:
            saved |= _of_same_id(recipe, given)
    if algo == "sac":
        saved["temperature"] = snapshot.get("temperature")
    saved = {name: value for name, value in saved.items() if value or value is False}
    saved = map_text(str, saved) if trusted else saved
    settings = saved | given
    if given.get("env_args"):
        settings["env_args"] = saved.get("env_args", {}) | given["env_args"]
    if "wrapper" in settings:
        settings["wrapper"] = list(check_wrappers(settings["wrapper"]))
    for name, value in (settings | (settings.get("env_args") or {})).items():
        if isinstance(value, Sealed):
            raise InputError(f"cannot start from {source}: its env's {name} is code; give it again")
    return settings


def _of_policy(policy: Any) -> dict[str, Any]:
    """A policy knows these of its env, even in a file that holds nothing else."""
    spec = getattr(policies_in(policy)[0], "env_spec", None)
    if not isinstance(spec, EnvSpec):
        return {}
    return {"read_as": spec.read_as, "episodes_per_trial": spec.episodes_in_trial}


def _of_any_id(recipe: EnvRecipe) -> dict[str, Any]:
    origin = recipe.origin
    settings: dict[str, Any] = {"wrapper": list(origin.wrappers), "action_mask": origin.masked}
    if origin.wrappers or origin.episodes_per_trial:  # the policy knows only what came of these
        settings |= {"episodes_per_trial": origin.episodes_per_trial, "read_as": origin.read_as}
    return settings | {"reward_metric": origin.reward_metric}


def _of_same_id(recipe: EnvRecipe, given: dict[str, Any]) -> dict[str, Any]:
    origin = recipe.origin
    if not (origin.n_shards and given.get("vectorized", not given.get("wrapper"))):
        return {"env_args": origin.kwargs}
    shards = {"n_shards": origin.n_shards} if origin.n_shards > 1 else {}
    return {"env_args": origin.kwargs | shards, "vectorized": True}
