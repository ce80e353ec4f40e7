"""The settings that a warm start takes over from the snapshot that it starts from."""

from collections.abc import Iterable
from pathlib import Path

from rlkit.checks import InputError
from rlkit.envs.eval_env import has_id
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.wrappers.by_name import check_wrappers
from rlkit.results.loading import env_spec_of, load_snapshot, own_time_limit
from rlkit.run.nested import Settings
from rlkit.run.trust import Sealed, map_text
from rlkit.types import Policy


def inherited_settings(
    source: Path, learned_settings: Iterable[str], env: str, given: Settings, trusted: bool
) -> Settings:
    """Lay `given` over the settings that made the saved run's env, and those that it learned.

    No pickle is opened. With `trusted`, the saved wrappers and arguments may name modules.
    """
    snapshot = load_snapshot(source)
    saved = _of_policy(snapshot["policy"]) if "policy" in snapshot else {}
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
    saved |= {name: snapshot.get(name) for name in learned_settings}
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


def _of_policy(policy: Policy) -> Settings:
    """The settings of its env that a policy knows, even in a file that holds nothing else."""
    if (spec := env_spec_of(policy)) is None:
        return {}
    return {"read_as": spec.read_as, "episodes_per_trial": spec.episodes_in_trial}


def _of_any_id(recipe: EnvRecipe) -> Settings:
    origin = recipe.origin
    settings: Settings = {"wrapper": list(origin.wrappers), "action_mask": origin.masked}
    if origin.wrappers or origin.episodes_per_trial:  # the policy knows only what came of these
        settings |= {"episodes_per_trial": origin.episodes_per_trial, "read_as": origin.read_as}
    return settings | {"reward_metric": origin.reward_metric}


def _of_same_id(recipe: EnvRecipe, given: Settings) -> Settings:
    origin = recipe.origin
    if not (origin.n_shards and given.get("vectorized", not given.get("wrapper"))):
        return {"env_args": origin.kwargs}
    shards = {"n_shards": origin.n_shards} if origin.n_shards > 1 else {}
    return {"env_args": origin.kwargs | shards, "vectorized": True}
