"""A whole experiment from the names of an algorithm and an env.

The TOML files here hold the settings. For an algorithm and an env, these tables are laid over each
other in turn: [ALGO], [ALGO.on.FAMILY] and [ALGO.on."ENV-ID"]. `_families` names the families, and
`like` names another set of tables to start from.
"""

import tomllib
from importlib.resources import files
from typing import Any

import rlkit
from rlkit.checks import InputError, check_bool, check_choice
from rlkit.envs.atari import is_atari
from rlkit.envs.recipe import EnvRecipe, make_atari, make_env, make_vec_env
from rlkit.policies.encoders.conv import find_image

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
BASELINES = {
    "mlp": "MLPBaseline",
    "conv": "ConvBaseline",
    "shared": "SharedBaseline",
    "linear": "LinearFeatureBaseline",
    "zero": "ZeroBaseline",
}
POLICIES = ("mlp", "gru", "lstm", "conv")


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


def _recipe(env: str, arguments: dict[str, Any], vectorized: bool) -> EnvRecipe:
    """An Atari game gets the usual preprocessing, if its observations are pictures."""
    if check_bool("vectorized", vectorized):
        return make_vec_env(env, **arguments)
    recipe = make_env(env, **arguments)
    pictures = is_atari(recipe.origin.source) and len(recipe.observation_space.shape) > 1
    return make_atari(env, **arguments) if pictures else recipe


def _families(recipe: Any) -> list[str]:
    """The tables under `on` that apply to an env, in their order."""
    image = find_image(recipe.observation_space)
    discrete = all(part.kind != "real" for part in recipe.action_space.parts())
    applies = {
        "continuous": not discrete,
        "mujoco": ".mujoco." in str(getattr(recipe.origin.source, "entry_point", "")),
        "image": discrete and image is not None and sorted(image.shape)[1] >= 5,
        "atari": recipe.origin.atari or (recipe.origin.n_shards and is_atari(recipe.origin.source)),
        "multiagent": bool(recipe.agents),
    }
    return [*(family for family in applies if applies[family]), recipe.origin.source.id]


def make_variant(algo: str, env: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The presets with `settings` over them. A resume reads this, not the presets of its day."""
    presets: dict[str, Any] = {}
    for file in files(__package__).iterdir():
        if file.name.endswith(".toml"):
            presets |= tomllib.loads(file.read_text("utf-8"))
    preset = presets[check_choice("the algorithm", algo, ALGORITHMS)]
    if not isinstance(env, str):
        raise InputError("train takes an env's id; for any other env, use run_experiment")
    families = _families(
        _recipe(env, settings.get("env_args", {}), settings.get("vectorized", False))
    )
    tables = [preset]
    while "like" in tables[0]:
        tables.insert(0, presets[tables[0].pop("like")])
    variant: dict[str, Any] = {"algo": algo, "env": env}
    for table in tables:
        special = table.pop("on", {})
        for layer in (table, *(special.get(family, {}) for family in families)):
            variant = _overlay(variant, layer)
    return _overlay(variant, settings)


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


def build_algorithm(variant: dict[str, Any]) -> Any:
    arguments = dict(variant)
    env = _recipe(
        arguments.pop("env"), arguments.pop("env_args", {}), arguments.pop("vectorized", False)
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


def train_variant(variant: dict[str, Any]) -> None:
    build_algorithm(variant).train()
