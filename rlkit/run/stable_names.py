"""The names under which stored runs know rlkit's classes and functions.

A public one goes by its public name. A private one that a stored pickle may refer to is listed
here. When its code moves or is renamed, the location on the right changes, and the name stays.
"""

import importlib
import inspect
from functools import lru_cache, reduce
from typing import Any

_LOCATIONS = {
    "ActingNetwork": "rlkit.networks.policies.acting:ActingNetwork",
    "ActionBounds": "rlkit.networks.policies.bounded:ActionBounds",
    "ActionScale": "rlkit.envs.wrappers.action_scaling:ActionScale",
    "ActorCritic": "rlkit.algos.actor_critic:ActorCritic",
    "ActsThroughActor": "rlkit.actors.base:ActsThroughActor",
    "Adam": "rlkit.optimizers.adam:Adam",
    "BatchRenorm": "rlkit.networks.encoders.batch_renorm:BatchRenorm",
    "BatchRenormMLP": "rlkit.networks.encoders.batch_renorm:BatchRenormMLP",
    "Bits": "rlkit.networks.distributions:Bernoulli",
    "Box": "rlkit.envs.spaces:Box",
    "BuiltInPolicy": "rlkit.networks.policies.built_in:BuiltInPolicy",
    "CMAStrategy": "rlkit.algos.cma_es:Strategy",
    "CallHistory": "rlkit.samplers.calls:CallHistory",
    "Choice": "rlkit.networks.distributions:Categorical",
    "ConvNet": "rlkit.networks.encoders.conv:ConvNet",
    "Critics": "rlkit.networks.q_functions:Critics",
    "DeterministicPolicy": "rlkit.networks.policies.bounded:DeterministicPolicy",
    "DiagonalGaussian": "rlkit.networks.distributions:DiagonalGaussian",
    "Dict": "rlkit.envs.spaces:Dict",
    "Discrete": "rlkit.envs.spaces:Discrete",
    "Encoded": "builtins:dict",
    "EncoderNet": "rlkit.networks.encoders.custom:EncoderNet",
    "Episodes": "rlkit.data.episodes:Episodes",
    "EpisodeTracker": "rlkit.data.episodes:EpisodeTracker",
    "FlatSpace": "rlkit.envs.spaces:FlatSpace",
    "GoalRules": "rlkit.data.replay.goals:GoalFunctions",
    "GreedyValues": "rlkit.baselines.greedy:GreedyValues",
    "ImageLayout": "rlkit.envs.observation_layout:ImageLayout",
    "ImitationLoss._on_a_minibatch": "rlkit.algos.losses.imitation:ImitationLoss._on_a_minibatch",
    "Imagination": "rlkit.algos.model_based.imagination:Imagination",
    "InnerLoop": "rlkit.algos.maml.inner:InnerLoop",
    "Inputs": "rlkit.baselines.inputs:Inputs",
    "Inspection": "rlkit.envs.recipe:Inspection",
    "KFAC": "rlkit.optimizers.kfac:KFAC",
    "LayerNormMLP": "rlkit.networks.encoders.mlp:LayerNormMLP",
    "Learned": "rlkit.envs.wrappers.learned:Learned",
    "MLP": "rlkit.networks.encoders.mlp:MLP",
    "MaskInObservation": "rlkit.envs.wrappers.masks:MaskInObservation",
    "Member": "rlkit.data.replay.frames:Member",
    "ModelBasedPolopt": "rlkit.algos.model_based.base:ModelBasedPolopt",
    "MultiBinary": "rlkit.envs.spaces:MultiBinary",
    "MultiDiscrete": "rlkit.envs.spaces:MultiDiscrete",
    "NormalizedActions": "rlkit.envs.wrappers.action_scaling:NormalizedActions",
    "ObservationStats": "rlkit.networks.statistics:ObservationStats",
    "ParallelId": "rlkit.envs.adapters.team:ParallelId",
    "Part": "rlkit.envs.spaces:Part",
    "PickledCreator": "rlkit.envs.registry:_PickledCreator",
    "PointVectorEnv": "rlkit.envs.tasks.point:PointVectorEnv",
    "PopulationSearch": "rlkit.algos.population:PopulationSearch",
    "Product": "rlkit.networks.distributions:Joint",
    "QActorCritic": "rlkit.algos.q_actor_critic:QActorCritic",
    "ReducedReward": "rlkit.envs.wrappers.reward_reduction:ReducedReward",
    "RewardScales": "rlkit.training.reward_scales:RewardScales",
    "Ring": "rlkit.data.replay.ring:Ring",
    "RunningStats": "rlkit.networks.statistics:RunningStats",
    "Selection": "rlkit.networks.selection:Selection",
    "SharedRMSprop": "rlkit.optimizers.shared_rmsprop:SharedRMSprop",
    "ShowsTask": "rlkit.envs.tasks.multitask:ShowsTask",
    "StateBaseline": "rlkit.baselines.base:BatchedBaseline",
    "States": "rlkit.envs.states:States",
    "StatsBesideImages": "rlkit.networks.statistics:StatsBesideImages",
    "StepResult": "rlkit.optimizers.conjugate_gradient:StepResult",
    "StockModule": "rlkit.networks.rebuildable:BuiltInModule",
    "SumTree": "rlkit.data.replay.priorities:SumTree",
    "TD7Embedding": "rlkit.networks.td7:Embedding",
    "TD7Head": "rlkit.networks.td7:_Head",
    "TaskRules": "rlkit.algos.model_based.rules:TaskRules",
    "TaskSet": "rlkit.envs.tasks.multitask:TaskSet",
    "Team": "rlkit.envs.adapters.team:Team",
    "Text": "rlkit.envs.spaces:Text",
    "TrainingLoop": "rlkit.training.loop:TrainingLoop",
    "Tuple": "rlkit.envs.spaces:Tuple",
    "Turns": "rlkit.envs.adapters.turns:Turns",
    "UntrustedEncoded": "builtins:dict",
    "UntrustedText": "rlkit.run.trust:UntrustedText",
    "_Mirror": "rlkit.algos.losses.mirror:_Mirror",
    "_OnRawActions": "rlkit.algos.model_based.rules:_OnRawActions",
    "_NetworkBaseline": "rlkit.baselines.built_in:_NetworkBaseline",
    "_BoundedPolicy": "rlkit.networks.policies.bounded:_BoundedPolicy",
    "_BuiltInQPolicy": "rlkit.networks.policies.q_policy:_BuiltInQPolicy",
    "_RecurrentLayerPolicy": "rlkit.networks.policies.gru_lstm:RecurrentLayerPolicy",
    "_RecurrentQPolicy": "rlkit.networks.policies.recurrent_q:_RecurrentQPolicy",
    "new_parametrized": "rlkit.run.pickling:_new_parametrized",
    "update_attributes": "rlkit.run.pickling:update_attributes",
    "load_format_1": "rlkit.run.migrations.unpickling:load_format_1",
    "set_attributes": "rlkit.run.migrations.unpickling:set_attributes",
    "Evaluator": "rlkit.training.evaluation:Evaluator",
    "AdaptingEvaluator": "rlkit.algos.maml.base:AdaptingEvaluator",
    "FirstOrderPolopt": "rlkit.algos.first_order:FirstOrderPolopt",
    "LazySamples": "rlkit.data.samples_data:LazySamples",
    "NextObservations": "rlkit.data.samples_data:NextObservations",
    "Origin": "rlkit.envs.config:EnvConfig",
    "call_marked": "rlkit.tracing.units:call_marked",
    "Clock": "rlkit.training.progress:Clock",
    "RunLength": "rlkit.training.progress:RunLength",
}
_LOCATIONS |= {
    name: f"rlkit.run.array_pickles:{name}"
    for name in (
        "array_view",
        "new_array",
        "new_pcg64",
        "new_generator",
        "new_tensor",
        "place_tensor",
        "tensor_view",
    )
}
_LOCATIONS |= {
    f"{name}Rules": f"rlkit.algos.model_based.known_envs:{name}"
    for name in ("InvertedPendulum", "Pendulum", "Point", "Runner", "Walker")
}
_NAMES = {location: name for name, location in _LOCATIONS.items()}


def is_ours(value: object) -> bool:
    """Whether a class or a function is rlkit's."""
    return str(getattr(value, "__module__", "")).startswith("rlkit.")


def stable_name(value: object) -> str | None:
    """The name under which stored runs know a class or a function of rlkit's, if it has one."""
    if not ((isinstance(value, type) or inspect.isfunction(value)) and is_ours(value)):
        return None
    return _name_of(value)


@lru_cache(maxsize=1024)
def _name_of(value: Any) -> str | None:
    module, qualified = value.__module__, value.__qualname__
    owner, dot, member = qualified.partition(".")
    listed = _NAMES.get(f"{module}:{qualified}")
    name = listed or _NAMES.get(f"{module}:{owner}", owner) + dot + member
    return name if find_by_name(name) is value else None


def find_by_name(name: str) -> Any:
    """The class, function or method with this stable name; None if there is none."""
    owner, dot, member = name.partition(".")
    if name in _LOCATIONS:
        location = _LOCATIONS[name]
    elif owner in _LOCATIONS:
        location = _LOCATIONS[owner] + dot + member
    elif owner in importlib.import_module("rlkit.logger").__all__:
        location = f"rlkit.logger:{name}"
    else:
        location = f"rlkit:{name}"
    module, _, path = location.partition(":")
    start: Any = importlib.import_module(module)
    return reduce(lambda parent, part: getattr(parent, part, None), path.split("."), start)
