"""The ranges that a search draws its settings from."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from rlkit.checks import InputError, check_bool, check_float, suggestion
from rlkit.experiment.config import check_path, parse_file
from rlkit.experiment.sweep_grid import axis_key, fixes, grid
from rlkit.run.files import StrPath
from rlkit.run.nested import Settings

Draw = Callable[[Any], Settings]  # from an Optuna trial to the settings that it suggests
Space = StrPath | Mapping[str, Any] | Draw


def _log(low: float, high: float) -> Settings:
    return {"low": low, "high": high, "log": True}


# These leave the sizes of batches and networks to the presets, which suit them to the env.
_DISCOUNT = {"discount": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]}
_ON_POLICY = _DISCOUNT | {"gae_lambda": {"low": 0.8, "high": 1.0}}
_RATE = {"learning_rate": _log(5e-5, 5e-3)}
_PPO = _ON_POLICY | _RATE | {"n_epochs": _log(3, 20), "clip_range": {"low": 0.1, "high": 0.4}}
_TRPO = _ON_POLICY | {"step_size": _log(0.003, 0.1)}
_OFF_POLICY = _DISCOUNT | _RATE | {"n_step": [1, 3, 5]}
_SAC = _OFF_POLICY | {"tau": _log(0.002, 0.05)}
DEFAULT_SPACES: dict[str, Settings] = {
    **dict.fromkeys(("ppo", "mappo"), _PPO),
    **dict.fromkeys(("trpo", "tnpg"), _TRPO),
    "vpg": _ON_POLICY | {"learning_rate": _log(1e-4, 0.03)},
    **dict.fromkeys(("a2c", "a3c"), _ON_POLICY | _RATE | {"entropy_coeff": _log(1e-5, 0.05)}),
    "acktr": _ON_POLICY | {"learning_rate": _log(0.01, 0.5)},
    "dqn": _OFF_POLICY | {"n_step": _log(1, 20), "target_interval": _log(20, 2000)},
    "pqn": _DISCOUNT | _RATE | {"gae_lambda": {"low": 0.5, "high": 0.95}, "n_epochs": _log(1, 8)},
    **dict.fromkeys(("sac", "tqc"), _SAC),
    **dict.fromkeys(("td3", "ddpg"), _SAC | {"exploration_noise": _log(0.03, 0.5)}),
    **dict.fromkeys(("crossq", "td7"), _OFF_POLICY),
}


class _Range(NamedTuple):
    low: Any
    high: Any
    log: bool = False


def default_space(algo: object, fixed: Settings) -> Settings:
    """Give a preset's ranges, but for the settings that are `fixed`."""
    if not isinstance(algo, str) or algo not in DEFAULT_SPACES:
        raise InputError(
            "give the ranges to search as `space` (--space FILE); there are default ones only for "
            f"an algo of rlkit.train that is one of {', '.join(DEFAULT_SPACES)}"
        )
    return {key: values for key, values in DEFAULT_SPACES[algo].items() if key not in fixed}


def read_space(space: Space, fixed: Settings) -> Draw:
    """Check a space of any kind, and give its function. A table leaves out what is `fixed`."""
    if callable(space):
        return partial(_call, space, fixed)
    if not isinstance(space, Mapping):
        space = parse_file(check_path("space", space))[0]
    ranges = {key: each for key, each in _ranges_in(space).items() if not fixes(fixed, key)}
    if not any(len(each) > 1 for each in ranges.values()):
        raise InputError(
            "there is nothing to search: the space has no range or list, but for settings that "
            "are fixed"
        )

    def draw(trial: Any) -> Settings:
        return {key: _suggest(trial, key, each) for key, each in ranges.items()}

    return partial(_call, draw, fixed)


def with_drawn(fixed: Settings, drawn: Settings) -> Settings:
    """Add drawn settings to the fixed ones. A key with a dot names an entry of a dict."""
    return grid(fixed, {key: [value] for key, value in drawn.items()})[0]


def _call(draw: Draw, fixed: Settings, trial: Any) -> Settings:
    with warnings.catch_warnings():  # the choices are never put into a database
        warnings.filterwarnings("ignore", "Choices for a categorical distribution")
        drawn = draw(trial)
    if not (isinstance(drawn, Mapping) and all(isinstance(key, str) for key in drawn)):
        raise InputError(f"the space's function must return a dict of settings, not {drawn!r}")
    if twice := [key for key in drawn if fixes(fixed, key)]:
        raise InputError(f"{twice[0]} is fixed by the variant, and also drawn by the space")
    if "seed" in drawn:
        raise InputError("a search chooses its runs' seeds, so the space cannot have a seed")
    return dict(drawn)


def _suggest(trial: Any, key: str, values: _Range | list[Any]) -> Any:
    if isinstance(values, list):
        return trial.suggest_categorical(key, values)
    are_whole = isinstance(values.low, int) and isinstance(values.high, int)
    suggest = trial.suggest_int if are_whole else trial.suggest_float
    return suggest(key, values.low, values.high, log=values.log)


def _ranges_in(table: Mapping[str, Any], prefix: str = "") -> dict[str, _Range | list[Any]]:
    """Find the range or the choices of each setting. A lone value is the only choice."""
    ranges: dict[str, _Range | list[Any]] = {}
    for name, value in table.items():
        if (key := axis_key(f"{prefix}{name}")) in ranges:
            raise InputError(f"the space gives {key} twice")
        if not isinstance(value, Mapping):
            ranges[key] = list(value) if isinstance(value, list | tuple | range) else [value]
            if not ranges[key]:
                raise InputError(f"{key} in the space has no values to choose from")
        elif value.keys() & {*_Range._fields, "min", "max"}:
            ranges[key] = _checked_range(key, value)
        else:
            ranges |= _ranges_in(value, f"{key}.")
    return ranges


def _checked_range(key: str, table: Mapping[str, Any]) -> _Range:
    if not {"low", "high"} <= table.keys() <= {*_Range._fields}:
        hint = suggestion(str(min(table.keys() - _Range._fields, default="")), _Range._fields)
        raise InputError(
            f"the range of {key} takes low, high and perhaps log, not {', '.join(table)}{hint}"
        )
    low, high, log = checked = _Range(**table)
    if not check_float(f"low of {key}", low) < check_float(f"high of {key}", high):
        raise InputError(f"the range of {key} must have low below high, not {low} and {high}")
    if check_bool(f"log of {key}", log) and low <= 0:
        raise InputError(f"the range of {key} has log = true, so low must be above 0, not {low}")
    if isinstance(high - low, int) and high - low == 1:
        raise InputError(
            f"the range of {key} holds only two whole numbers; write {low:.1f} and {high:.1f} for "
            f"all numbers between them, or else the list [{low}, {high}]"
        )
    return checked
