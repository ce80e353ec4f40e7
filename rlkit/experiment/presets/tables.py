"""The settings that an algorithm gets for an env.

The TOML files here hold them. These tables are laid over each other in turn: [ALGO],
[ALGO.on.FAMILY] and [ALGO.on."ENV-ID"]. `_families` names the families, and `like` names another
set of tables to start from. `suited_to` then adds the scaling that the env's spaces call for.
"""

import tomllib
from importlib.resources import files

import numpy as np

from rlkit.checks import check_int
from rlkit.envs.bounds import finite_bounds, real_ranges
from rlkit.envs.makers import offers_mask
from rlkit.envs.observation_layout import for_convolutions
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.wrappers.atari import is_atari
from rlkit.experiment.presets.algorithms import ALGORITHMS
from rlkit.networks.selection import keys_for, select
from rlkit.run.arguments import LENGTHS
from rlkit.run.nested import Settings

_SMALL_BOUND = 32
_SETTINGS_OF_LEARNED_NOISE = (
    *("init_std", "min_std", "learn_std", "adaptive_std"),
    *("entropy_coeff", "init_from"),
)


def laid_over_presets(algo: str, recipe: EnvRecipe, settings: Settings) -> Settings:
    """Fill in what the user's `settings` leave out from the presets."""
    presets: Settings = {}
    for file in files(__package__).iterdir():
        if file.name.endswith(".toml"):
            presets |= tomllib.loads(file.read_text("utf-8"))
    tables = [presets[algo]]
    while "like" in tables[0]:
        tables.insert(0, presets[tables[0].pop("like")])
    families = _families(recipe)
    merged: Settings = {}
    for table in tables:
        special = table.pop("on", {})
        for layer in (table, *(special.get(family, {}) for family in families)):
            merged = overlay(merged, layer)
    if "action_std" in merged and _rules_out_noise_schedule(settings, merged["policy"]):
        del merged["action_std"], merged["policy_args"]["learn_std"]
    if _sets_noise_below_floor(settings, merged.get("policy_args", {}).get("min_std", 0)):
        del merged["policy_args"]["min_std"]
    if (device := recipe.inspection.simulators_device or "cpu") != "cpu":
        merged["device"] = device.removesuffix(":0")
    return _with_sizes(overlay(merged, settings), settings)


def _with_sizes(merged: Settings, given: Settings) -> Settings:
    """Turn the sizes that a table gives for each env, or for each batch, into numbers of steps."""
    per_env, n_minibatches = merged.pop("_steps_per_env", None), merged.pop("_minibatches", None)
    if per_env and "batch_size" not in given:
        merged["batch_size"] = per_env * check_int("n_envs", merged["n_envs"])
    if n_minibatches and "minibatch_size" not in given:
        merged["minibatch_size"] = -(
            -check_int("batch_size", merged["batch_size"]) // n_minibatches
        )
    return merged


def _rules_out_noise_schedule(settings: Settings, policy: str) -> bool:
    """Whether a preset's `action_std` would overrule the user, or may not suit their policy."""
    named = {*settings, *(settings.get("policy_args") or {})}
    is_switched_off = "action_std" in settings and settings["action_std"] is None
    is_other_policy = settings.get("policy", policy) != policy
    return is_switched_off or is_other_policy or not named.isdisjoint(_SETTINGS_OF_LEARNED_NOISE)


def _sets_noise_below_floor(settings: Settings, min_std: float) -> bool:
    """Whether the user's std, or a schedule of it, may fall below the preset's `min_std`."""
    init_std = (settings.get("policy_args") or {}).get("init_std")
    is_lower = isinstance(init_std, int | float) and init_std < min_std
    return min_std > 0 and (is_lower or settings.get("action_std") is not None)


def overlay(below: Settings, above: Settings) -> Settings:
    """Lay settings over others. Dicts of arguments merge, unless their part is now another."""
    merged = dict(below)
    for part in ("policy", "baseline", "optimizer"):
        if above.get(part, below.get(part)) != below.get(part):
            dropped = merged.pop(f"{part}_args", {})
            if part == "policy" and above[part] != "conv" and "normalize_obs" in dropped:
                merged["policy_args"] = {"normalize_obs": dropped["normalize_obs"]}
    if above.keys() & LENGTHS:
        merged = {key: value for key, value in merged.items() if key not in LENGTHS}
    for key, value in above.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both and key != "eval_env" else value
    return merged


def _families(recipe: EnvRecipe) -> list[str]:
    """The tables under `on` that apply to an env, in their order."""
    entries = recipe.spec.observation_entries()
    discrete = all(p.kind != "real" for s in recipe.policy_specs for p in s.action_space.parts())
    seen = select(recipe.spec, keys_for("policy", recipe.spec, None))
    has_image = any(x.kind == "image" for x in (seen or recipe).spec.observation_entries())
    entry_point = str(getattr(recipe.origin.source, "entry_point", ""))
    applies = {
        "continuous": not discrete,
        "mujoco": not discrete and ".mujoco." in entry_point,
        "simulator": recipe.is_simulator,
        "image": has_image,
        "atari": recipe.origin.atari or (recipe.origin.n_shards and is_atari(recipe.origin.source)),
        "multiagent": bool(recipe.agents),
        "turns": recipe.takes_turns,
        "goal": any(entry.name.endswith("desired_goal") for entry in entries),
    }
    return [*(family for family in applies if applies[family]), recipe.origin.source.id]


def suited_to(recipe: EnvRecipe, variant: Settings) -> Settings:
    """Add the scaling and the mask that the env calls for, unless the variant says otherwise."""
    entries = recipe.spec.observation_entries()
    is_beside_images = any(
        entry.is_real and not entry.is_scaled_by_bounds for entry in for_convolutions(entries)
    )
    # Only DQN's presets leave observations as they are, which suits vectors of small numbers alone.
    is_large = any(
        entry.kind != "vector" or np.abs(finite_bounds(entry.space)).max(initial=0) > _SMALL_BOUND
        for entry in entries
        if entry.is_real
    )
    # A range that lies around 0 with a radius near 1 is explored as it is.
    ranges = [real_ranges(spec.action_space) for spec in recipe.policy_specs]
    centre, radius = np.hstack(ranges) if all(len(each[0]) for each in ranges) else np.zeros((2, 0))
    is_off_centre = np.any((centre != 0) | (radius > 3) | (radius < 1 / 3))
    # A policy that learns from a Q function always spans the range.
    spans_range = "qf" in ALGORITHMS[variant["algo"]].networks
    needs = {
        ("policy", "normalize_obs"): is_beside_images if variant["policy"] == "conv" else is_large,
        ("baseline", "normalize_obs"): is_beside_images and variant.get("baseline") == "conv",
        ("policy", "normalize_actions"): is_off_centre and not spans_range,
    }
    suited = dict(variant)
    for (part, name), is_needed in needs.items():
        arguments = suited.get(f"{part}_args", {})
        if is_needed and isinstance(arguments, dict) and name not in arguments:
            suited[f"{part}_args"] = arguments | {name: True}
    if "action_mask" not in variant and offers_mask(recipe):
        suited["action_mask"] = True
    return suited
