"""An env for evaluation, made as the training env was made."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from rlkit.checks import InputError
from rlkit.envs.config import EnvConfig
from rlkit.envs.makers import make_vec_env
from rlkit.envs.recipe import EnvRecipe, config_of, make_env
from rlkit.envs.wrappers.atari import is_atari
from rlkit.run.trust import Sealed

# The fields of a recipe's origin that go to another env, as far as they fit it.
INHERITED = (
    *("source", "kwargs", "wrappers", "normalized", "atari", "n_shards", "reward_metric"),
    *("read_as", "masked", "episodes_per_trial"),
)


def has_id(recipe: EnvRecipe, env: str) -> bool:
    """Whether the recipe's env is the one that this id names, even if a function makes it."""
    return config_of(env).name in (recipe.origin.name, recipe.inner_id)


def env_like(
    trained: EnvRecipe,
    env: str,
    env_args: dict[str, Any] | None = None,
    inherited: Collection[str] = INHERITED,
) -> EnvRecipe:
    """The env of an id, with the wrappers and the preprocessing of `trained`.

    If `trained` has the same id, its arguments apply too, and so does any code that made it.
    `env_args` are as for `with_env_args`, and an empty dict also leaves out that code.
    """
    before, new = trained.origin, config_of(env)
    is_same = has_id(trained, env) and not before.is_vector_instance
    if is_same and before.source is None and env_args is None:
        raise InputError(
            f"the snapshot could not hold how its {env} was made; give the env's arguments, or "
            "{} for none, as --env-args"
        )
    is_by_code = before.name != new.name
    is_usable = before.source is not None and (is_by_code or not isinstance(before.source, Sealed))
    fits = dict.fromkeys(("kwargs", "read_as", "masked", "episodes_per_trial"), is_same)
    fits["source"] = is_same and is_usable and env_args != {}
    fits["atari"] = is_atari(new.source)
    fits["n_shards"] = fits["source"] or bool(getattr(new.source, "vector_entry_point", None))
    taken = {name: getattr(before, name) for name in inherited if fits.get(name, True)}
    if "source" in taken:
        taken["name"] = before.name
    return with_env_args(replace(new, **taken), env_args)


def with_env_args(env: EnvRecipe | EnvConfig, env_args: dict[str, Any] | None) -> EnvRecipe:
    """The recipe with `env_args` laid over its own arguments. An empty dict removes them all."""
    if not isinstance(env_args, dict | None):
        raise InputError(f"an env's arguments must be a dict, not {env_args!r}")
    origin = config_of(env)
    if env_args and origin.n_shards:
        return make_vec_env(env, **{"n_shards": origin.n_shards} | env_args)
    return make_env(replace(origin, kwargs={}) if env_args == {} else env, **env_args or {})
