"""The algorithms of `rlkit train`, each with the networks that it is given.

`ALGORITHMS` serves the command's flags, the presets and warm starts alike. To add an algorithm,
give it a line there, and a table of settings in one of the TOML files here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import rlkit
from rlkit.checks import InputError, check_choice
from rlkit.envs.bounds import require_finite_box
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec
from rlkit.run.nested import Settings
from rlkit.training.loop import TrainingLoop

# Classes go by their public names, so that a run imports only its own. For each value of the
# setting `policy`, these tables give the class by the actions: real, discrete, or any others.
Policies = Mapping[str, Mapping[str, str]]
STOCHASTIC_POLICIES: Policies = {
    "mlp": {"real": "GaussianMLPPolicy", "discrete": "CategoricalMLPPolicy", "any": "MLPPolicy"},
    "gru": {"real": "GaussianGRUPolicy", "discrete": "CategoricalGRUPolicy"},
    "lstm": {"real": "GaussianLSTMPolicy", "discrete": "CategoricalLSTMPolicy"},
    "conv": {
        "real": "GaussianConvPolicy",
        "discrete": "CategoricalConvPolicy",
        "any": "ConvPolicy",
    },
}
_Q_POLICIES: Policies = {"mlp": {"any": "MLPQPolicy"}, "conv": {"any": "ConvQPolicy"}}
_ALL_Q_POLICIES: Policies = {
    **_Q_POLICIES,
    "gru": {"any": "GRUQPolicy"},
    "lstm": {"any": "LSTMQPolicy"},
}
_TANH_POLICIES: Policies = {"mlp": {"any": "TanhGaussianMLPPolicy"}}
_DETERMINISTIC_POLICIES: Policies = {"mlp": {"any": "DeterministicMLPPolicy"}}
_GAUSSIAN_POLICIES: Policies = {"mlp": {"any": "GaussianMLPPolicy"}}
_TD7_POLICIES: Policies = {"mlp": {"any": "TD7Policy"}}
BASELINES = {
    "mlp": "MLPBaseline",
    "conv": "ConvBaseline",
    "shared": "SharedBaseline",
    "linear": "LinearFeatureBaseline",
    "zero": "ZeroBaseline",
}
# The networks whose class no setting chooses.
FIXED_NETWORKS = {"qf": "ContinuousMLPQFunction", "dynamics": "DynamicsEnsemble"}
# The settings that are True or False and shape a policy, each with the help of its flag.
POLICY_SWITCHES = {
    "dueling": "value the state and each action's advantage apart.",
    "layer_norm": "normalise each row of the policy's hidden layers.",
    "per_agent": "give each agent of a multi-agent env a network of its own. That is the "
    "default if their spaces differ.",
}


@dataclass(frozen=True)
class Algorithm:
    """What a name of `rlkit train` stands for.

    networks: those that the constructor takes after the policy. The setting `NAME_args` has the
        arguments of each.
    switches: those of `POLICY_SWITCHES` that it takes.
    learned_settings: its arguments that a warm start takes from the snapshot.
    has_target_policy: whether it makes a `target_policy`, which a warm start loads too.
    own_classes: the classes of its networks that are not those of `FIXED_NETWORKS`.
    """

    class_name: str
    policies: Policies
    networks: tuple[str, ...]
    switches: tuple[str, ...] = ()
    learned_settings: tuple[str, ...] = ()
    has_target_policy: bool = False
    needs_agents: bool = False
    own_classes: Mapping[str, str] = field(default_factory=dict)

    def class_of(self, part: str) -> str | None:
        """The name of a network's class, unless a setting chooses that."""
        return self.own_classes.get(part, FIXED_NETWORKS.get(part))

    @property
    def cls(self) -> type[TrainingLoop]:
        return getattr(rlkit, self.class_name)


ALGORITHMS = {
    "trpo": Algorithm("TRPO", STOCHASTIC_POLICIES, ("baseline",), ("per_agent",)),
    "tnpg": Algorithm("TNPG", STOCHASTIC_POLICIES, ("baseline",), ("per_agent",)),
    "vpg": Algorithm("VPG", STOCHASTIC_POLICIES, ("baseline",)),
    "ppo": Algorithm("PPO", STOCHASTIC_POLICIES, ("baseline",), ("per_agent",)),
    "a2c": Algorithm("A2C", STOCHASTIC_POLICIES, ("baseline",)),
    "acktr": Algorithm("ACKTR", STOCHASTIC_POLICIES, ("baseline",)),
    "a3c": Algorithm("A3C", STOCHASTIC_POLICIES, ("baseline",)),
    "dqn": Algorithm("DQN", _Q_POLICIES, (), ("dueling", "per_agent"), has_target_policy=True),
    "pqn": Algorithm("PQN", _ALL_Q_POLICIES, (), ("layer_norm",)),
    "sac": Algorithm("SAC", _TANH_POLICIES, ("qf",), learned_settings=("temperature",)),
    "tqc": Algorithm("TQC", _TANH_POLICIES, ("qf",), learned_settings=("temperature",)),
    "crossq": Algorithm("CrossQ", _TANH_POLICIES, ("qf",), learned_settings=("temperature",)),
    "td7": Algorithm(
        "TD7", _TD7_POLICIES, ("qf",), has_target_policy=True, own_classes={"qf": "TD7QFunction"}
    ),
    "td3": Algorithm("TD3", _DETERMINISTIC_POLICIES, ("qf",), has_target_policy=True),
    "ddpg": Algorithm("DDPG", _DETERMINISTIC_POLICIES, ("qf",), has_target_policy=True),
    "iql": Algorithm("IQL", _GAUSSIAN_POLICIES, ("qf",)),
    "td3-bc": Algorithm("TD3BC", _DETERMINISTIC_POLICIES, ("qf",), has_target_policy=True),
    "cem": Algorithm("CEM", STOCHASTIC_POLICIES, (), ("per_agent",)),
    "cma-es": Algorithm("CMAES", STOCHASTIC_POLICIES, (), ("per_agent",)),
    "maml-trpo": Algorithm("MAMLTRPO", STOCHASTIC_POLICIES, ("baseline",)),
    "maml-vpg": Algorithm("MAMLVPG", STOCHASTIC_POLICIES, ("baseline",)),
    "maml-ppo": Algorithm("MAMLPPO", STOCHASTIC_POLICIES, ("baseline",)),
    "me-trpo": Algorithm("METRPO", STOCHASTIC_POLICIES, ("baseline", "dynamics")),
    "mb-mpo": Algorithm("MBMPO", STOCHASTIC_POLICIES, ("baseline", "dynamics")),
    "mappo": Algorithm(
        "PPO", STOCHASTIC_POLICIES, ("baseline",), ("per_agent",), needs_agents=True
    ),
    "rl2": Algorithm("PPO", STOCHASTIC_POLICIES, ("baseline",)),
}

Network = Any  # a policy, a baseline, a Q function or a model, which share no base class
Prepare = Callable[[str, Network], None]


def assemble(env: EnvRecipe, arguments: Settings, prepare: Prepare | None = None) -> TrainingLoop:
    """Build the algorithm from `arguments`, which is a variant without the env's settings.

    This takes entries out of them. `prepare(name, network)` sees each network before the algorithm.
    """
    algorithm = ALGORITHMS[name := arguments.pop("algo")]
    if algorithm.needs_agents and not env.agents:
        raise InputError(
            f"{name} needs a PettingZoo env, and {env.origin.name} has one agent; use ppo"
        )
    if env.own_specs and "per_agent" not in algorithm.switches:
        able = ", ".join(key for key, each in ALGORITHMS.items() if "per_agent" in each.switches)
        raise InputError(f"the agents of {env.origin.name} differ; use one of {able}")
    if "qf" in algorithm.networks:
        require_finite_box(env.action_space, algorithm.class_name)
    networks = {"policy": _make_policy(algorithm, env, arguments)}
    for part in algorithm.networks:
        class_name = algorithm.class_of(part)
        class_name = class_name or BASELINES[check_choice(part, arguments.pop(part), BASELINES)]
        made_for = networks["policy"] if class_name == BASELINES["shared"] else env.spec
        networks[part] = getattr(rlkit, class_name)(made_for, **arguments.pop(f"{part}_args", {}))
    if prepare:
        for part, network in networks.items():
            prepare(part, network)
    return algorithm.cls(env, *networks.values(), **arguments)


def _make_policy(algorithm: Algorithm, env: EnvRecipe, arguments: Settings) -> Network:
    """Build the policy, and take its settings out of `arguments`."""
    label = f"{algorithm.class_name}'s policy"
    layers = check_choice(label, arguments.pop("policy"), algorithm.policies)
    by_default = {"per_agent": bool(env.own_specs)}
    switches = {n: arguments.pop(n, by_default.get(n, False)) for n in algorithm.switches}
    is_per_agent = switches.pop("per_agent", False)
    policy_args = switches | arguments.pop("policy_args", {})

    def build(spec: EnvSpec) -> Network:
        space = spec.action_space
        are_real = [part.kind == "real" for part in space.parts()]
        actions = "discrete" if not any(are_real) else "real" if all(are_real) else "any"
        classes = algorithm.policies[layers]
        if (class_name := classes.get(actions, classes.get("any"))) is None:
            raise InputError(f"there is no {layers} policy for the action space {space}")
        return getattr(rlkit, class_name)(spec, **policy_args)

    if not is_per_agent:
        return build(env.policy_specs[0])
    if not env.agents:
        raise InputError(f"per_agent needs a multi-agent env, and {env.origin.name} is not one")
    return rlkit.AgentPolicies({agent: build(spec) for agent, spec in env.agent_specs.items()})


def setting_for(network: Network) -> tuple[Policies | None, str]:
    """Find the table of policies that has the network's class, and its key there, such as "mlp".

    A baseline gives None and its key in `BASELINES`, and any other network None and its class name.
    """
    name = type(network).__name__
    for algorithm in ALGORITHMS.values():
        for layers, classes in algorithm.policies.items():
            if name in classes.values():
                return algorithm.policies, layers
    return None, next((key for key in BASELINES if BASELINES[key] == name), name)
