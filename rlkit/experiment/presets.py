"""A whole experiment from the names of an algorithm and an env."""

import tomllib
from importlib.resources import files
from typing import Any

from rlkit._checks import InputError, check_choice
from rlkit.algos.maml.outer import MAMLPPO, MAMLTRPO, MAMLVPG
from rlkit.algos.trpo import TNPG, TRPO
from rlkit.algos.vpg import VPG
from rlkit.baselines.base import ZeroBaseline
from rlkit.baselines.linear import LinearFeatureBaseline
from rlkit.baselines.mlp import MLPBaseline
from rlkit.envs.recipe import make_env
from rlkit.policies.mlp import mlp_policy_for

ALGORITHMS: dict[str, type] = {
    "trpo": TRPO,
    "tnpg": TNPG,
    "vpg": VPG,
    "maml-trpo": MAMLTRPO,
    "maml-vpg": MAMLVPG,
    "maml-ppo": MAMLPPO,
}
BASELINES: dict[str, type] = {
    "mlp": MLPBaseline,
    "linear": LinearFeatureBaseline,
    "zero": ZeroBaseline,
}


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Dicts of arguments are merged, unless they were meant for a part that is now another."""
    merged = dict(below)
    for part in ("baseline", "optimizer"):
        if above.get(part, below.get(part)) != below.get(part):
            merged.pop(f"{part}_args", None)
    if "n_itr" in above or "n_timesteps" in above:
        merged = {
            key: value for key, value in merged.items() if key not in ("n_itr", "n_timesteps")
        }
    for key, value in above.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both else value
    return merged


def make_variant(algo: str, env: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The presets with `settings` over them. A resume reads this, not the presets of its day."""
    presets = tomllib.loads(files(__package__).joinpath("presets.toml").read_text())
    own = presets[check_choice("the algorithm", algo, ALGORITHMS)]
    if not isinstance(env, str):
        raise InputError("train takes a gymnasium id; for any other env, use run_experiment")
    registration = make_env(env, **settings.get("env_args", {}))._source
    family = "mujoco" if ".mujoco." in str(registration.entry_point) else None
    tables = [own]
    while "like" in tables[0]:
        tables.insert(0, presets[tables[0].pop("like")])
    variant: dict[str, Any] = {"algo": algo, "env": env}
    for table in tables:
        special = table.pop("on", {})
        for layer in (table, special.get(family, {}), special.get(registration.id, {})):
            variant = _overlay(variant, layer)
    return _overlay(variant, settings)


def build_algorithm(variant: dict[str, Any]) -> Any:
    arguments = dict(variant)
    env = make_env(arguments.pop("env"), **arguments.pop("env_args", {}))
    policy_class = mlp_policy_for({part.kind for part in env.action_space._parts()})
    policy = policy_class(env.spec, **arguments.pop("policy_args", {}))
    baseline_class = BASELINES[check_choice("baseline", arguments.pop("baseline"), BASELINES)]
    baseline = baseline_class(env.spec, **arguments.pop("baseline_args", {}))
    return ALGORITHMS[arguments.pop("algo")](env, policy, baseline, **arguments)


def train_variant(variant: dict[str, Any]) -> None:
    build_algorithm(variant).train()
