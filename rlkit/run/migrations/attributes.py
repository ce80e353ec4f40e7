"""Where the attributes that formats 1 and 2 stored of rlkit's classes are today.

Format 2 stored them under keys that start with "@". Format 1 stored them under their names of that
time, which are those keys but for any underscores in front. When you rename one of these
attributes, change its place here.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

from rlkit.checks import InputError
from rlkit.run.stable_names import find_by_name, stable_name

# By class: what a resume restored, and after the bar what only a pickle of the whole object held.
# Each word is an attribute's place, with `key=` before it unless the key is its bare name.
# A key with no place is dropped.
_PLACES = {
    "A3C": "| _restarts",
    "ActorCritic": "rate=_scheduled_rate",
    "AgentPolicies": "by_agent=by_agent",
    "AppendTaskContext": "_is_set _context",
    "BuiltInPolicy": "min_log_std | _n_real _scales_actions",
    "CallHistory": "| messages sets call_bytes",
    "ContinuousMLPQFunction": "| selection=observation_selection",
    "ConvNet": "| image more_images small_images arguments",
    "DQN": "_rate",
    "Dict": "| members",
    "Discrete": "| _first",
    "EncoderNet": "| space n_features scales_pixels",
    "EnvRecipe": "| inspection.has_mask_method inspection.may_stack_frames "
    "origin.name origin.source origin.kwargs "
    "origin.normalized origin.atari origin.reward_metric origin.n_shards origin.masked "
    "origin.read_as origin.episodes_per_trial origin.wrappers",
    "EnvSpec": "| raw_actions=raw_action_space _reading_rules state_space "
    "episodes_per_trial=episodes_in_trial",
    "EpisodeTracker": "running",
    "GoalRules": "| env achieved desired _space",
    "HindsightReplay": "| rules=_functions _ends_at_goal",
    "ImageLayout": "| columns shape channels_first scale frames offset",
    "ImitationLoss": "| _training _validation",
    "InnerLoop": "policy loss_kind first_order",
    "Inputs": "| keys selection states=state_space",
    "KFAC": "| _layers",
    "MAMLVPG": "rate=_scheduled_rate",
    "MLP": "nonlinearity",
    "MaskInObservation": "| _actions",
    "MirrorLoss": "| _obs _action",
    "MultiDiscrete": "| _columns _offsets",
    "NeuralBaseline": "| _first_rate inputs=value_inputs",
    "NormalizedActions": "| _scale",
    "ObservationStats": "| _selection",
    "OffPolicyPolopt": "_updates_due _learns_from _shaping_keys _n_described",
    "PPO": "_rate_share",
    "ParallelId": "| id",
    "PointEnvRandGoal": "_position",
    "QActorCritic": "_rates",
    "RL2Env": "_is_set _options _episode _steps _return | _inner _mask _vector_space",
    "ModelBasedPolopt": "| _rules",
    "RecordVideo": "| _interval _directory _format _n_episodes _deterministic _limit",
    "RecurrentPolicy": "| _n_action _n_hidden _acting_state",
    "ReducedReward": "| _metric",
    "ReplayBuffer": "| _members _rng _ring _tree _top_weight _open _action_space",
    "Ring": "| capacity history columns after usable n_usable first stop",
    "Selection": "| keys spec columns",
    "SharedBaseline": "| _layer_name",
    "StochasticPolicy": "adaptation=adaptation_settings | _parts _mask "
    "selection=observation_selection",
    "StockModule": "| _arguments _structure",
    "SumTree": "| _depth _nodes _size",
    "Team": "_env _rows _ages _owed | _lengths _scale agent_spec _unmasked",
    "TrainingLoop": "_episodes _run_length.horizon unlearnt_steps= "
    "_run_length.stopped_under eval_sampler=_run_evaluator.sampler _run_evaluator.best_return "
    "_run_clock.seconds | _given _seeds_globals sampled_policy=",
    "Tuple": "| members",
    "VPG": "rate=_scheduled_rate",
    "VariantGenerator": "_values",
    "VectorizedSampler": "| _n_batches _n_task_draws _calls _states _built_with _recorded_states",
    "_Mirror": "| indices signs",
}
_PARTS = {
    "_run_length": "RunLength",
    "_run_evaluator": "Evaluator",
    "_run_clock": "Clock",
    "origin": "Origin",
    "inspection": "Inspection",
}
_LATER_SETTINGS = {"precision": "float32", "eval_opponent": None}  # of every algorithm
# What a pickle may lack, because the attribute came later or had its value from the class.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "BatchPolopt": {"baseline_prefits": 0, "_keys_read": set()} | _LATER_SETTINGS,
    "ObservationStats": {"_selection": None},
    "PPO": {"desired_kl": None, "_rate_share": 1.0},
    "OffPolicyPolopt": {"_shaping_keys": (), "_n_described": 0}
    | {"dataset": None, "offline_updates": None}
    | _LATER_SETTINGS,
    "VectorizedSampler": {
        "_built_with": {},
        "_recorded_states": None,
        "_statistics": {},
        "_are_states_trusted": True,
    },
}
# The names in format 1. Those that have no place above were only caches.
_FIRST_NAMES = {
    "A3C": "_pool _counts _restarts",
    "ActorCritic": "_notes _rate",
    "AgentPolicies": "_by_agent",
    "AppendTaskContext": "_is_set _context",
    "BatchMAMLPolopt": "_inner",
    "BuiltInPolicy": "_n_real min_log_std",
    "ConvNet": "image _arguments",
    "DQN": "_rate",
    "Dict": "_members",
    "Discrete": "_first",
    "EnvRecipe": "_name _source _kwargs _normalized _atari _reward_metric _storable",
    "EpisodeTracker": "running",
    "ImageLayout": "columns shape channels_first scale frames",
    "ImitationLoss": "_training _validation",
    "InnerLoop": "policy loss_kind first_order _can_batch",
    "MAMLVPG": "_notes _rate",
    "MLP": "nonlinearity",
    "MirrorLoss": "_obs _action",
    "MultiDiscrete": "_columns _offsets",
    "NormalizedActions": "_scale",
    "OffPolicyPolopt": "_updates_due _learns_from _journal",
    "ParallelId": "id",
    "PointEnvRandGoal": "_position",
    "RecordVideo": "_interval _directory _format _n_episodes _deterministic _limit",
    "RecurrentPolicy": "_n_action _n_hidden _acting_state",
    "ReducedReward": "_metric",
    "ReplayBuffer": "_members _rng _ring _tree _top_weight _open",
    "Ring": "capacity history columns after usable n_usable first stop",
    "SharedBaseline": "_layer_name",
    "StochasticPolicy": "_parts _mask _adaptation",
    "StockModule": "_arguments _structure",
    "SumTree": "_depth _nodes _size",
    "Team": "_env _rows _lengths _scale _ages agent_spec",
    "TrainingLoop": "_given _seeds_globals _eval_sampler _sampled_policy _episodes _horizon "
    "_unlearnt_steps _seconds _best_return _stopped_under _live",
    "Tuple": "_members",
    "VPG": "_notes _rate",
    "VariantGenerator": "_values",
    "VectorizedSampler": "_n_batches _n_task_draws _calls _states _backend _finalizer",
    "_Mirror": "indices signs",
}


def _stable_names(cls: type) -> list[str]:
    return [name for base in cls.__mro__ if (name := stable_name(base))]


def places(cls: type, version: int, for_resume: bool) -> dict[str, str | None]:
    """Today's place for each stored name of an attribute of rlkit's; None for a dropped one."""
    found: dict[str, str | None] = {}
    for name in _stable_names(cls):
        restored, _, others = _PLACES.get(name, "").partition("|")
        for word in (*restored.split(), *others.split()):
            key, _, place = word.rpartition("=")
            is_dropped = for_resume and word not in restored.split()
            found["@" + (key or place.rpartition(".")[2].lstrip("_"))] = (
                None if is_dropped else place or None
            )
    if version == 2:
        return found
    names = (word for name in _stable_names(cls) for word in _FIRST_NAMES.get(name, "").split())
    return {name: found.get("@" + name.lstrip("_")) for name in names}


def todays_attributes(cls: type, stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The `__dict__` of a pickled object."""
    known = places(cls, version, False)
    attributes = {
        key: copy(value)
        for name in _stable_names(cls)
        for key, value in _DEFAULTS.get(name, {}).items()
    }
    for key, value in stored.items():
        if str(key).startswith("@") and key not in known:
            raise InputError(f"the saved {key[1:]!r} has no place in a {cls.__name__}")
        if (place := known.get(key, key)) is None:
            continue
        part, _, name = place.rpartition(".") if key in known else ("", "", key)
        if part:
            is_mamls = part == "_run_evaluator" and "BatchMAMLPolopt" in _stable_names(cls)
            kind = find_by_name("AdaptingEvaluator" if is_mamls else _PARTS[part])
            holder = attributes.setdefault(part, object.__new__(kind))
            vars(holder)[name] = value
        else:
            attributes[name] = value
    return attributes
