"""From what the user gave to `train` to a variant that is known to work."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rlkit.checks import InputError, check_int, suggestion
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.wrappers.by_name import check_wrappers
from rlkit.experiment.config import Config, check_path
from rlkit.experiment.presets import (
    OWN_SETTINGS,
    build_algorithm,
    variant_and_env,
    warm_start_settings,
)
from rlkit.experiment.presets.algorithms import ALGORITHMS, Network
from rlkit.experiment.presets.tables import overlay
from rlkit.experiment.warm_start import SavedNetworks, source_for
from rlkit.run.arguments import LENGTHS, SCHEDULE_LENGTH
from rlkit.run.context import Context, activate
from rlkit.run.directory import VARIANT, is_false_start, read_metadata
from rlkit.run.files import read_json
from rlkit.run.nested import Settings
from rlkit.training.signature import parameters_of


class ArgumentError(InputError, TypeError):
    """A misspelt argument: a TypeError as anywhere else, and a user's mistake."""


def checked_variant(
    given: Settings,
    config: Config,
    context: Context,
    earlier: Path | None,
    options: Iterable[str],
    trusted: bool = False,
) -> tuple[Settings, EnvRecipe]:
    """Lay the settings `given` over the config and the presets, and make the env's recipe.

    The algorithm is built once in `context`, so that a bad setting leaves no directory.

    earlier: a directory that may hold an earlier attempt of this run, whose settings then take the
        place of the presets.
    options: the caller's other arguments, one of which a misspelt setting may be meant for.
    trusted: whether the env of `init_from` may name modules to import.
    """
    asked = config.under(given)
    settings = _tidied(dict(asked))
    algo, env = settings.pop("algo"), settings.pop("env")
    with_presets = (algo, env) != config.repeats
    stored = settings_of_run(earlier)
    if (stored.pop("algo", None), stored.pop("env", None)) == (algo, env):
        if "wrapper" in asked:  # an empty list takes the run's wrappers away
            stored.pop("wrapper", None)
        if asked.get("env_args") == {}:
            stored.pop("env_args", None)
        settings, with_presets = overlay(stored, settings), False
    elif "init_from" in settings and (with_presets or "init_from" in given):  # or it is a repeat
        source = source_for(Path(settings["init_from"]), earlier)
        settings = warm_start_settings(source, algo, env, settings, trusted)
    variant, recipe = variant_and_env(algo, env, settings, with_presets)
    networks: dict[str, Network] = {}
    try:
        with activate(context, seed=0):
            build_algorithm(variant, recipe, networks.__setitem__)
            if "init_from" in variant:
                saved = SavedNetworks(source_for(Path(variant["init_from"]), earlier))
                variant = saved.shaped_variant(variant, networks, settings)
                build_algorithm(variant, recipe, saved.load_into)
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        message = str(error).replace(".__init__()", "")
        unknown = re.search(r"got an unexpected keyword argument '(.*?)'", message)
        # The networks are built first, so with none of them the mistake is in their arguments.
        if unknown and networks and (key := unknown[1]) in settings:
            known = {*parameters_of(ALGORITHMS[algo].cls), *OWN_SETTINGS, *options}
            known |= {*variant.keys() - settings.keys(), *(f"{name}_args" for name in networks)}
            place = "" if key in given else f" in {config.file}"
            message = (
                f"{algo} has no setting {key!r}{place}{suggestion(key, sorted(known - {key}))}"
            )
            if key in {*options, "vary", "seeds", "n_jobs"}:
                message = (
                    f"{key!r}{place} is an option of a whole sweep, and not of one of its runs"
                )
        raise ArgumentError(message) from None
    return variant, recipe


def _tidied(settings: Settings) -> Settings:
    """Check the settings' form, list the wrappers, and make `init_from` absolute."""
    for name in ("algo", "env"):
        if settings.get(name) is None:
            raise InputError(
                f"no {name} is given; name it as in `rlkit train trpo CartPole-v1`, or by the key "
                f"{name!r} of a config or a variant"
            )
        if isinstance(settings[name], list):
            raise InputError(f"one run cannot have several values of {name}; use rlkit sweep")
    for name, value in settings.items():
        if name.endswith("_args") and not isinstance(value, dict | None):
            raise InputError(f"{name} must be a dict of arguments, not {value!r}")
    if (span := settings.get(SCHEDULE_LENGTH)) is not None:
        if not (isinstance(span, dict) and span and span.keys() <= {*LENGTHS}):
            raise InputError(f"{SCHEDULE_LENGTH} must hold n_itr or n_timesteps, not {span!r}")
        for name, limit in span.items():
            check_int(f"{name} in {SCHEDULE_LENGTH}", limit)
    wrappers, init_from = settings.pop("wrapper", None), settings.pop("init_from", None)
    if wrappers is not None and ((texts := check_wrappers(wrappers)) or init_from is not None):
        settings["wrapper"] = list(texts)
    if init_from is not None:
        settings["init_from"] = str(check_path("init_from", init_from).resolve())
    return settings


def settings_of_run(run_dir: Path | None) -> Settings:
    """The settings with which the run in this directory was trained; none if it holds no run."""
    with suppress(OSError, InputError):  # the run itself will say what is wrong
        if run_dir and not is_false_start(run_dir, read_metadata(run_dir)):
            return stored_settings(run_dir)
    return {}


def stored_settings(run_dir: Path) -> Settings:
    stored = read_json(run_dir / VARIANT)
    return {key: stored[key] for key in stored if key not in ("seed", "exp_name")}
