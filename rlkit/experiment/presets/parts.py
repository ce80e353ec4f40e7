"""An algorithm with its networks, from their names and arguments."""

from collections.abc import Callable
from typing import Any

import rlkit
from rlkit.checks import InputError, check_choice
from rlkit.envs.bounds import require_finite_box
from rlkit.envs.recipe import EnvRecipe
from rlkit.training.signature import parameters_of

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
    "sac",
    "td3",
    "ddpg",
    "maml-trpo",
    "maml-vpg",
    "maml-ppo",
    "me-trpo",
    "mb-mpo",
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
Prepare = Callable[[str, Any], None]


def assemble(env: EnvRecipe, arguments: dict[str, Any], prepare: Prepare | None = None) -> Any:
    """`arguments` are a variant without the env's settings. This takes entries out of them.

    `prepare(name, network)` sees each network before the algorithm does.
    """
    if arguments["algo"] == "mappo" and not env.agents:
        raise InputError(
            f"mappo needs a PettingZoo parallel env, and {env.origin.name} has one agent; use ppo"
        )
    algorithm = getattr(rlkit, ALGORITHMS[arguments.pop("algo")])
    if issubclass(algorithm, rlkit.DQN):
        networks = {"policy": _q_policy(env, arguments)}
    elif issubclass(algorithm, rlkit.OffPolicyPolopt):
        networks = _policy_and_q_function(env, algorithm, arguments)
    else:
        networks = _policy_and_baseline(env, arguments)
    if "dynamics" in parameters_of(algorithm):
        networks["dynamics"] = rlkit.DynamicsEnsemble(
            env.spec, **arguments.pop("dynamics_args", {})
        )
    if prepare:
        for name, network in networks.items():
            prepare(name, network)
    return algorithm(env, *networks.values(), **arguments)


def _policy_and_baseline(env: EnvRecipe, arguments: dict[str, Any]) -> dict[str, Any]:
    policy_class = _policy_class(arguments.pop("policy"), env.action_space)
    policy = policy_class(env.spec, **arguments.pop("policy_args", {}))
    kind = check_choice("baseline", arguments.pop("baseline"), BASELINES)
    made_for = policy if kind == "shared" else env.spec
    baseline = getattr(rlkit, BASELINES[kind])(made_for, **arguments.pop("baseline_args", {}))
    return {"policy": policy, "baseline": baseline}


def _policy_and_q_function(
    env: EnvRecipe, algorithm: type, arguments: dict[str, Any]
) -> dict[str, Any]:
    require_finite_box(env.action_space, algorithm.__name__)
    check_choice(f"{algorithm.__name__}'s policy", arguments.pop("policy"), ("mlp",))
    is_sac = algorithm is rlkit.SAC
    policy_class = rlkit.TanhGaussianMLPPolicy if is_sac else rlkit.DeterministicMLPPolicy
    return {
        "policy": policy_class(env.spec, **arguments.pop("policy_args", {})),
        "qf": rlkit.ContinuousMLPQFunction(env.spec, **arguments.pop("qf_args", {})),
    }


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
