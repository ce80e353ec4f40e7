"""A whole experiment from the names of an algorithm and an env."""

from collections.abc import Sequence
from pathlib import Path

from rlkit.checks import InputError, check_bool, check_choice
from rlkit.envs.makers import (
    in_trials,
    make_atari,
    make_vec_env,
    offers_mask,
    shows_atari_screen,
    to_be_wrapped,
    with_action_mask,
    with_known_mask,
)
from rlkit.envs.mjlab import is_mjlab_id
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.experiment.presets.algorithms import ALGORITHMS, Prepare, assemble
from rlkit.experiment.presets.tables import laid_over_presets, suited_to
from rlkit.experiment.warm_start import SavedNetworks, keep_source
from rlkit.experiment.warm_start_env import inherited_settings
from rlkit.run.arguments import LENGTHS
from rlkit.run.context import current
from rlkit.run.nested import Settings
from rlkit.training.loop import TrainingLoop
from rlkit.training.progress import Callback

# The entries of a variant that `assemble` does not take.
OWN_SETTINGS = (
    *("env", "env_args", "wrapper", "read_as", "vectorized", "action_mask", "episodes_per_trial"),
    *("init_from", "schedule_length"),
)


def _env_of(settings: Settings) -> EnvRecipe:
    """Make the env, without its mask. Atari's pictures get the usual preprocessing."""
    env, arguments = settings["env"], settings.get("env_args", {})
    if (read_as := settings.get("read_as")) is not None:
        arguments = arguments | {"read_as": read_as}
    if check_bool("vectorized", settings.get("vectorized", False)) or is_mjlab_id(env):
        if settings.get("wrapper"):
            raise InputError(
                "a wrapper goes around single envs, so it cannot be used with vectorized"
            )
        recipe = make_vec_env(env, **arguments)
    else:
        make = make_atari if shows_atari_screen(env, arguments) else make_env
        recipe = make(to_be_wrapped(env, settings.get("wrapper", ())), **arguments)
    if "episodes_per_trial" in settings:
        return in_trials(recipe, settings["episodes_per_trial"])
    return recipe


def make_variant(algo: str, env: str, settings: Settings) -> Settings:
    """Lay `settings` over the presets. A resume reads the result, not its day's presets."""
    return variant_and_env(algo, env, settings)[0]


def variant_and_env(
    algo: str, env: str, settings: Settings, with_presets: bool = True
) -> tuple[Settings, EnvRecipe]:
    """Make the variant, and the env's recipe, which spares `build_algorithm` a copy.

    Settings that were a run's variant need no presets, which may have changed since.
    """
    check_choice("the algorithm", algo, ALGORITHMS)
    if not isinstance(env, str):
        raise InputError("train takes an env's id; for any other env, use run_experiment")
    recipe = _env_of(settings | {"env": env})
    if check_bool("action_mask", settings.get("action_mask", False)):
        recipe = with_action_mask(recipe)
    variant: Settings = {"algo": algo, "env": env}
    variant |= laid_over_presets(algo, recipe, settings)
    if variant.get("offline_updates") and settings.keys().isdisjoint(LENGTHS):
        variant = {name: value for name, value in variant.items() if name not in LENGTHS}
    if not with_presets:
        needed = {"algo", "env", "policy", "baseline", *settings}
        return {name: value for name, value in variant.items() if name in needed} | settings, recipe
    if "episodes_per_trial" in variant and "episodes_per_trial" not in settings:
        recipe = in_trials(recipe, variant["episodes_per_trial"])
    return suited_to(recipe, variant), recipe


def warm_start_settings(
    source: Path, algo: str, env: str, given: Settings, trusted: bool
) -> Settings:
    """Fill in what the settings `given` leave out from the snapshot `source`."""
    if not isinstance(env, str):
        return given  # `variant_and_env` refuses it
    algorithm = ALGORITHMS[check_choice("the algorithm", algo, ALGORITHMS)]
    settings = inherited_settings(source, algorithm.learned_settings, env, given, trusted)
    is_unmasked = settings.get("action_mask") is False and "action_mask" not in given
    if is_unmasked and not offers_mask(_env_of(settings | {"env": env})):
        del settings["action_mask"]  # it would pass for a difference from a run that began afresh
    return settings


def build_algorithm(
    variant: Settings, env: EnvRecipe | None = None, prepare: Prepare | None = None
) -> TrainingLoop:
    env = env or _env_of(variant)
    env = with_known_mask(env) if variant.get("action_mask") else env
    arguments = {name: value for name, value in variant.items() if name not in OWN_SETTINGS}
    return assemble(env, arguments, prepare)


def train_variant(
    variant: Settings, env: EnvRecipe | None = None, callbacks: Sequence[Callback] = ()
) -> None:
    run = current().directory
    if "init_from" in variant and run and run.snapshot is None:  # or the run's own weights count
        saved = SavedNetworks(keep_source(Path(variant["init_from"]), run))
        env = env or _env_of(variant)
        algorithm = build_algorithm(variant, env, saved.load_into)
        saved.load_twins_and_targets(algorithm, ALGORITHMS[variant["algo"]])
        saved.log_outcome(variant["init_from"])
    else:
        algorithm = build_algorithm(variant, env)
    algorithm.train(callbacks)
