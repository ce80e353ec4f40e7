"""A whole experiment from the names of an algorithm and an env.

The TOML files here hold the settings. For an algorithm and an env, these tables are laid over each
other in turn: [ALGO], [ALGO.on.FAMILY] and [ALGO.on."ENV-ID"]. `_families` names the families, and
`like` names another set of tables to start from. `_suited_to` then adds the scaling that the env's
spaces call for.
"""

import tomllib
from importlib.resources import files
from typing import Any

import numpy as np

import rlkit
from rlkit.checks import InputError, check_bool, check_choice
from rlkit.envs.atari import is_atari
from rlkit.envs.bounds import finite_bounds, real_ranges
from rlkit.envs.reading import RULES, for_convolutions
from rlkit.envs.recipe import (
    EnvRecipe,
    in_trials,
    make_atari,
    make_env,
    make_vec_env,
    offers_mask,
    shows_atari_screen,
    with_action_mask,
    with_known_mask,
)

# The names of `rlkit train`, and the public names that they stand for.
_NAMES = (
    "trpo",
    "tnpg",
    "vpg",
    "ppo",
    "a2c",
    "acktr",
    "a3c",
    "dqn",
    "maml-trpo",
    "maml-vpg",
    "maml-ppo",
)
ALGORITHMS = {name: name.upper().replace("-", "") for name in _NAMES}
ALGORITHMS |= {"mappo": "PPO", "rl2": "PPO"}  # these differ from it in their parts alone
BASELINES = {
    "mlp": "MLPBaseline",
    "conv": "ConvBaseline",
    "shared": "SharedBaseline",
    "linear": "LinearFeatureBaseline",
    "zero": "ZeroBaseline",
}
POLICIES = ("mlp", "gru", "lstm", "conv")
_ENV_SETTINGS = ("env", "env_args", "read_as", "vectorized", "action_mask", "episodes_per_trial")
_SMALL_BOUND = 32


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Dicts of arguments are merged, unless they were meant for a part that is now another."""
    merged = dict(below)
    for part in ("policy", "baseline", "optimizer"):
        if above.get(part, below.get(part)) != below.get(part):
            dropped = merged.pop(f"{part}_args", {})
            if part == "policy" and above[part] != "conv" and "normalize_obs" in dropped:
                merged["policy_args"] = {"normalize_obs": dropped["normalize_obs"]}
    if "n_itr" in above or "n_timesteps" in above:
        merged = {
            key: value for key, value in merged.items() if key not in ("n_itr", "n_timesteps")
        }
    for key, value in above.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both else value
    return merged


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


def _families(recipe: Any, rules: int) -> list[str]:
    """The tables under `on` that apply to an env, in their order."""
    entries = recipe.spec.__rlkit_read_by__(rules).__rlkit_reading__()
    discrete = all(part.kind != "real" for part in recipe.action_space.parts())
    has_image = any(entry.kind == "image" for entry in entries)
    if rules == 1:
        first = next((entry.layout for entry in entries if entry.layout), None)
        has_image = discrete and first is not None and sorted(first.shape)[1] >= 5
    applies = {
        "continuous": not discrete,
        "mujoco": ".mujoco." in str(getattr(recipe.origin.source, "entry_point", "")),
        "image": has_image,
        "atari": recipe.origin.atari or (recipe.origin.n_shards and is_atari(recipe.origin.source)),
        "multiagent": bool(recipe.agents),
    }
    return [*(family for family in applies if applies[family]), recipe.origin.source.id]


def _suited_to(recipe: EnvRecipe, variant: dict[str, Any]) -> dict[str, Any]:
    """The variant, with what the env calls for wherever it says nothing itself."""
    entries = recipe.spec.__rlkit_reading__()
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
    centre, radius = real_ranges(recipe.action_space)
    needs = {
        ("policy", "normalize_obs"): is_beside_images if variant["policy"] == "conv" else is_large,
        ("baseline", "normalize_obs"): is_beside_images and variant.get("baseline") == "conv",
        ("policy", "normalize_actions"): np.any((centre != 0) | (radius > 3) | (radius < 1 / 3)),
    }
    suited = dict(variant)
    for (part, name), is_needed in needs.items():
        arguments = suited.get(f"{part}_args", {})
        if is_needed and isinstance(arguments, dict) and name not in arguments:
            suited[f"{part}_args"] = arguments | {name: True}
    if "action_mask" not in variant and offers_mask(recipe):
        suited["action_mask"] = True
    return suited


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
    presets: dict[str, Any] = {}
    for file in files(__package__).iterdir():
        if file.name.endswith(".toml"):
            presets |= tomllib.loads(file.read_text("utf-8"))
    preset = presets[check_choice("the algorithm", algo, ALGORITHMS)]
    if not isinstance(env, str):
        raise InputError("train takes an env's id; for any other env, use run_experiment")
    recipe = _env_of(settings | {"env": env})
    if check_bool("action_mask", settings.get("action_mask", False)):
        recipe = with_action_mask(recipe)
    families = _families(recipe, rules)
    tables = [preset]
    while "like" in tables[0]:
        tables.insert(0, presets[tables[0].pop("like")])
    variant: dict[str, Any] = {"algo": algo, "env": env}
    for table in tables:
        special = table.pop("on", {})
        for layer in (table, *(special.get(family, {}) for family in families)):
            variant = _overlay(variant, layer)
    variant = _overlay(variant, settings)
    if "episodes_per_trial" in variant and "episodes_per_trial" not in settings:
        recipe = in_trials(recipe, variant["episodes_per_trial"])
    return (variant if rules == 1 else _suited_to(recipe, variant)), recipe


def _policy_class(kind: str, action_space: Any) -> Any:
    kinds = {part.kind for part in action_space.parts()}
    family = "Gaussian" if kinds == {"real"} else "" if "real" in kinds else "Categorical"
    layer = "Conv" if check_choice("policy", kind, POLICIES) == "conv" else kind.upper()
    if not hasattr(rlkit, name := f"{family}{layer}Policy"):
        raise InputError(f"there is no {kind} policy for the action space {action_space}")
    return getattr(rlkit, name)


def _q_policy(env: EnvRecipe, arguments: dict[str, Any]) -> Any:
    """Takes the policy's settings out of `arguments`."""
    kind = check_choice("DQN's policy", arguments.pop("policy"), ("mlp", "conv"))
    policy_args = {"dueling": arguments.pop("dueling", False)} | arguments.pop("policy_args", {})
    policy_class = rlkit.MLPQPolicy if kind == "mlp" else rlkit.ConvQPolicy
    if not arguments.pop("per_agent", False):
        return policy_class(env.spec, **policy_args)
    if not env.agents:
        raise InputError(f"per_agent needs a multi-agent env, and {env.origin.name} is not one")
    return rlkit.AgentPolicies(
        {agent: policy_class(env.spec, **policy_args) for agent in env.agents}
    )


def build_algorithm(variant: dict[str, Any], env: EnvRecipe | None = None) -> Any:
    env = env or _env_of(variant)
    env = with_known_mask(env) if variant.get("action_mask") else env
    arguments = {name: value for name, value in variant.items() if name not in _ENV_SETTINGS}
    if variant["algo"] == "mappo" and not env.agents:
        raise InputError(
            f"mappo needs a PettingZoo parallel env, and {env.origin.name} has one agent; use ppo"
        )
    algorithm = getattr(rlkit, ALGORITHMS[arguments.pop("algo")])
    if issubclass(algorithm, rlkit.DQN):
        return algorithm(env, _q_policy(env, arguments), **arguments)
    policy_class = _policy_class(arguments.pop("policy"), env.action_space)
    policy = policy_class(env.spec, **arguments.pop("policy_args", {}))
    kind = check_choice("baseline", arguments.pop("baseline"), BASELINES)
    baseline_class, made_for = (
        getattr(rlkit, BASELINES[kind]),
        policy if kind == "shared" else env.spec,
    )
    baseline = baseline_class(made_for, **arguments.pop("baseline_args", {}))
    return algorithm(env, policy, baseline, **arguments)


def train_variant(variant: dict[str, Any], env: EnvRecipe | None = None) -> None:
    build_algorithm(variant, env).train()
