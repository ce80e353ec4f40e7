"""The grid of a sweep of `train`, from flags and from a config file."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from rlkit.checks import InputError
from rlkit.experiment.config import Config, read_config
from rlkit.experiment.variants import within_limit
from rlkit.run.arguments import LENGTHS
from rlkit.run.nested import Settings, leaves

Axes = dict[str, list[Any]]  # a key with a dot names an entry of a dict


def grid(fixed: Settings, axes: Axes) -> list[Settings]:
    """Lay each point of the product of the axes over `fixed`."""
    variants = []
    for values in within_limit(product(*axes.values())):
        variants.append(variant := dict(fixed))
        for key, value in zip(axes, values, strict=True):
            _put(variant, key, value)
    return variants


def _put(settings: Settings, key: str, value: object) -> None:
    head, _, rest = key.partition(".")
    if not rest:  # entries that the settings already have win over an axis of whole dicts
        is_dict = isinstance(value, dict) and isinstance(settings.get(head), dict)
        settings[head] = value | settings[head] if is_dict else value
    elif isinstance(inner := settings.get(head, {}), dict):
        settings[head] = dict(inner)
        _put(settings[head], rest, value)
    else:
        raise InputError(f"{head} is not a dict, so it has no entry {rest}")


def fixes(settings: object, key: str) -> bool:
    """Whether the settings leave nothing to an axis. Either length replaces the other."""
    head, _, rest = key.partition(".")
    if not isinstance(settings, dict):
        return False
    if head in LENGTHS and not rest:
        return not settings.keys().isdisjoint(LENGTHS)
    if head not in settings:
        return False
    return fixes(settings[head], rest) if rest else not isinstance(settings[head], dict)


def axis_key(name: str) -> str:
    """Turn a name such as `policy-args.hidden_sizes` into `policy_args.hidden_sizes`."""
    head, dot, entry = name.partition(".")
    return head.replace("-", "_") + dot + entry


def names_in(value: Any) -> list[Any]:
    """List the algorithms or envs in a list, or in a text with commas."""
    if isinstance(value, str):
        return [type(value)(name) for name in value.split(",")]  # untrusted text stays marked
    return value if isinstance(value, list) else [value]


def with_config_axes(
    variants: list[Settings], config: Config, trusted: bool, has_seeds: bool
) -> list[Settings]:
    """Vary each variant along those axes of its config that it does not fix itself.

    A variant's own `config` takes the place of the sweep's. The results hold theirs as a `Config`.
    """
    expanded = []
    for variant in variants:
        own = read_config(variant.get("config", config), trusted)
        axes = _axes_of(own)
        if "seed" in own.entries and not has_seeds:
            axes["seed"] = [own.entries["seed"]]
        axes = {key: values for key, values in axes.items() if not fixes(variant, key)}
        rest = own.without("algo", "env", "vary", "seed")
        expanded += grid(variant | {"config": rest} if own.file else variant, axes)
    return within_limit(expanded)


def _axes_of(config: Config) -> Axes:
    axes: Axes = {
        key: names_in(config.entries[key]) for key in ("algo", "env") if key in config.entries
    }
    if not isinstance(vary := config.entries.get("vary", {}), Mapping):
        raise InputError(f"vary in {config.file} must be a table of lists, not {vary!r}")
    axes |= {axis_key(".".join(keys)): values for keys, values in leaves(vary)}
    if "config" in axes:
        raise InputError(f"{config.file} cannot vary config; give --vary config FILE... as a flag")
    for key, values in axes.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"{key} in {config.file} must be a list of values, not {values!r}")
    return axes
