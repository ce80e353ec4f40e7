"""A whole experiment from the names of an algorithm and an env."""

from typing import Any

from rlkit.checks import InputError, check_bool, check_choice
from rlkit.envs.reading import RULES
from rlkit.envs.recipe import (
    EnvRecipe,
    in_trials,
    make_atari,
    make_env,
    make_vec_env,
    shows_atari_screen,
    with_action_mask,
    with_known_mask,
)
from rlkit.experiment.presets.parts import ALGORITHMS, assemble
from rlkit.experiment.presets.tables import laid_over_presets, suited_to

_ENV_SETTINGS = ("env", "env_args", "read_as", "vectorized", "action_mask", "episodes_per_trial")


def _env_of(settings: dict[str, Any]) -> EnvRecipe:
    """The env, without its mask. An Atari game gets the usual preprocessing, if its observations
    are pictures."""
    env, arguments = settings["env"], settings.get("env_args", {})
    if (read_as := settings.get("read_as")) is not None:
        arguments = arguments | {"read_as": read_as}
    if check_bool("vectorized", settings.get("vectorized", False)):
        recipe = make_vec_env(env, **arguments)
    else:
        recipe = (make_atari if shows_atari_screen(env, arguments) else make_env)(env, **arguments)
    if "episodes_per_trial" in settings:
        return in_trials(recipe, settings["episodes_per_trial"])
    return recipe


def make_variant(
    algo: str, env: str, settings: dict[str, Any], rules: int = RULES
) -> dict[str, Any]:
    """The presets with `settings` over them. A resume reads this, not the presets of its day."""
    return variant_and_env(algo, env, settings, rules)[0]


def variant_and_env(
    algo: str, env: str, settings: dict[str, Any], rules: int
) -> tuple[dict[str, Any], EnvRecipe]:
    """The variant, and the env's recipe, with which `build_algorithm` needs no copy of its own.

    `rules` are those for reading observations, which are older for a run that an older rlkit began.
    """
    check_choice("the algorithm", algo, ALGORITHMS)
    if not isinstance(env, str):
        raise InputError("train takes an env's id; for any other env, use run_experiment")
    recipe = _env_of(settings | {"env": env})
    if check_bool("action_mask", settings.get("action_mask", False)):
        recipe = with_action_mask(recipe)
    variant: dict[str, Any] = {"algo": algo, "env": env}
    variant |= laid_over_presets(algo, recipe, settings, rules)
    if "episodes_per_trial" in variant and "episodes_per_trial" not in settings:
        recipe = in_trials(recipe, variant["episodes_per_trial"])
    return (variant if rules == 1 else suited_to(recipe, variant)), recipe


def build_algorithm(variant: dict[str, Any], env: EnvRecipe | None = None) -> Any:
    env = env or _env_of(variant)
    env = with_known_mask(env) if variant.get("action_mask") else env
    arguments = {name: value for name, value in variant.items() if name not in _ENV_SETTINGS}
    return assemble(env, arguments)


def train_variant(variant: dict[str, Any], env: EnvRecipe | None = None) -> None:
    build_algorithm(variant, env).train()
