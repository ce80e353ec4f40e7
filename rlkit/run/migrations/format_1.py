"""Bringing what older formats hold to today's. No other module knows an older format.

Each `upgrade_` function returns what is already in today's format as it is. None of them runs
stored code: an old pickle is only wrapped in a new one, which calls `load_format_1` when opened.
"""

import io
import pickle
from collections.abc import Mapping, Sequence
from pickle import _Unpickler
from typing import Any

from rlkit.run.keys import MARK, by_name, keys_of
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.envs import upgrade_part, upgrade_pickled
from rlkit.run.migrations.temperature import with_temperature
from rlkit.run.names import find_by_name, stable_name
from rlkit.run.sparse import sparse_rows
from rlkit.run.stored import Destination, dump_stored, resolve_reference

_TAG = "__rlkit__"

# Format 1 stored these attributes of rlkit's classes by their names. Today's key for each is that
# name without its underscore. Those that today's classes have no key for were transient.
_ATTRIBUTES = {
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
_Renames = Sequence[tuple[str, str]]  # the starts of anchors' paths, in format 1 and today


def upgrade_snapshot(content: dict[str, Any]) -> dict[str, Any]:
    """The content of a snapshot file, still encoded.

    The states of an algorithm and of a sampler are upgraded when they are loaded, because a user's
    own loop may have stored them anywhere.
    """
    if content["format_version"] < FORMAT_VERSION:
        content = _with_upgraded_parts(content, content["format_version"])
    if content["format_version"] == 2:
        content = with_temperature(content)
    if content["format_version"] > 1:
        return content
    content = _with_wrapped_pickles(content) | {"format_version": FORMAT_VERSION}
    resume = content["resume"]
    resume.update(run_id=None, last_row=[])
    # Format 1 does not say which run it belongs to, but the algorithm's attributes give clues.
    try:
        own = resume["state"]["attributes"]["data"]["states"]["self"]
        steps = own["total_env_steps"]
    except (KeyError, TypeError):
        return content
    resume["last_row"] = [("Iteration", str(content["itr"])), ("TotalEnvSteps", str(steps))]
    resume["arguments"] = {k: v for k, v in own.items() if isinstance(v, int | float | tuple)}
    return content


def _with_upgraded_parts(data: Any, version: int) -> Any:
    if type(data) in (list, tuple):
        return type(data)(_with_upgraded_parts(item, version) for item in data)
    if not isinstance(data, dict):
        return data
    data = type(data)((key, _with_upgraded_parts(item, version)) for key, item in data.items())
    if data.get(_TAG) == "part":
        data["data"] = upgrade_part(data["name"], data["data"], version)
    return data


def _with_wrapped_pickles(data: Any) -> Any:
    if type(data) in (list, tuple):
        return type(data)(map(_with_wrapped_pickles, data))
    if not isinstance(data, dict):
        return data
    if data.get(_TAG) == "pickle":
        return data | {"data": _wrapped(data["data"])}
    return type(data)((key, _with_wrapped_pickles(item)) for key, item in data.items())


def upgrade_sampler_state(state: dict[str, Any]) -> dict[str, Any]:
    if "format_version" in state:
        return state
    calls = {"messages": list(map(_wrapped, state["calls"])), "sets": {}}
    return state | {"calls": calls, "envs": _env_states(state["envs"]), "settings": {}}


def _env_states(states: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    def upgraded(state: dict[str, Any]) -> dict[str, Any]:
        record = state["record"]
        record = record and record | {"actions": sparse_rows(record["actions"])}
        return state | {"record": record, "generators": {}}

    return states and list(map(upgraded, states))


def upgrade_attributes(
    saved: Mapping[str, Any], anchors: Mapping[str, tuple[str, Any]]
) -> Mapping[str, Any]:
    """What `LiveState.capture` gave.

    Format 1 does not say whether an attribute is rlkit's or a subclass's, so this asks the classes
    of the live objects in `anchors`.
    """
    if "format_version" in saved:
        return saved
    renames: list[tuple[str, str]] = []
    states: dict[str, Any] = {}
    left_behind: list[str] = []
    live: Any
    for old_path, state in saved["states"].items():  # a parent comes before its children
        path = _renamed(old_path, renames)
        if any(_is_within(path, start) for start in left_behind):
            continue
        kind, live = anchors.get(path, (None, None))
        states[path] = entry = {"kind": kind, "state": state}
        if kind not in ("object", "module"):
            continue
        keys, state = _keys_by_old_name(type(live)), dict(state)
        renames += [(f"{old_path}.{name}", f"{path}.{key}") for name, key in keys.items()]
        restored = keys_of(live.__class__).saved
        left_behind += [f"{path}.{key}" for key in keys.values() if key not in restored]
        if kind == "module" and "switches" in state:
            parts = dict(live.named_modules())
            switches = {
                name: _saved_by_key(type(parts.get(name)), scalars)
                for name, scalars in state.pop("switches").items()
            }
            entry["state"] = {"state_dict": state.pop("state_dict"), "switches": switches}
        entry.update(attributes=_saved_by_key(type(live), state), initial=[])
        if kind == "object":
            entry["state"] = None
    objects = saved["objects"] and _wrapped(saved["objects"], renames)
    return {"states": _with_renamed_anchors(states, renames), "objects": objects}


def _keys_by_old_name(cls: type) -> dict[str, str]:
    listed = (_ATTRIBUTES.get(stable_name(base) or "", "") for base in cls.__mro__)
    return {name: MARK + name.lstrip("_") for names in listed for name in names.split()}


def _saved_by_key(cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Without what is now built again, or transient."""
    old, saved = _keys_by_old_name(cls), keys_of(cls).saved
    return {old.get(k, k): v for k, v in attributes.items() if k not in old or old[k] in saved}


def _is_within(path: str, start: str) -> bool:
    return path == start or path.startswith((f"{start}.", f"{start}["))


def _renamed(path: str, renames: _Renames) -> str:
    old, new = next((pair for pair in reversed(renames) if _is_within(path, pair[0])), ("", ""))
    return new + path[len(old) :]


def _with_renamed_anchors(data: Any, renames: _Renames) -> Any:
    if type(data) in (list, tuple):
        return type(data)(_with_renamed_anchors(item, renames) for item in data)
    if not isinstance(data, dict):
        return data
    if data.get(_TAG) == "anchor":
        return data | {"path": _renamed(data["path"], renames)}
    return type(data)((key, _with_renamed_anchors(item, renames)) for key, item in data.items())


class _OldPickle:
    def __init__(self, data: bytes, renames: _Renames) -> None:
        self.arguments = Destination(), data, renames

    def __reduce__(self) -> tuple[Any, ...]:
        return load_format_1, self.arguments


def _wrapped(data: bytes, renames: _Renames = ()) -> bytes:
    return dump_stored(_OldPickle(data, renames))


def load_format_1(destination: Destination, data: bytes, renames: _Renames) -> Any:
    unpickler = _Format1Unpickler(io.BytesIO(data))
    unpickler.destination, unpickler.renames = destination, renames
    return unpickler.load()


class _Format1Unpickler(_Unpickler):
    """Only the unpickler that is written in Python lets a subclass see an object's state."""

    destination: Destination
    renames: _Renames
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("rlkit."):
            if name == "Journal":
                return _Forgotten
            if (found := find_by_name(name)) is not None:
                return found
        if module.startswith("cloudpickle") and name == "subimport":
            return self._import
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return self._load_storage
        return super().find_class(module, name)

    def _import(self, name: str) -> Any:
        if name.startswith("rlkit."):
            return resolve_reference(("module", name), self.destination)
        return super().find_class("cloudpickle.cloudpickle", "subimport")(name)

    def _load_storage(self, data: bytes) -> Any:
        import torch

        device = str(self.destination.device)

        def place(storage: Any, location: str) -> Any:
            if "cpu" in (location, device):
                return storage
            return torch.serialization.default_restore_location(storage, device)

        return torch.load(io.BytesIO(data), map_location=place, weights_only=False)

    def persistent_load(self, key: Any) -> Any:
        if isinstance(key, str):
            return resolve_reference(("anchor", _renamed(key, self.renames)), self.destination)
        return resolve_reference(("main", key[0], _wrapped(key[1])), self.destination)

    def load_build(self) -> None:
        obj, state = self.stack[-2:]
        if type(state) is dict and (old := _keys_by_old_name(type(obj))):
            keys = keys_of(obj.__class__)
            known = {*keys.saved, *keys.fixed}
            kept: dict[Any, Any] = {
                old.get(k, k): v for k, v in state.items() if k not in old or old[k] in known
            }
            self.stack[-1] = by_name(type(obj), kept | _changed_values(kept))
        self.stack[-1] = upgrade_pickled(stable_name(type(obj)), self.stack[-1], 1)
        super().load_build()  # type: ignore[misc]

    dispatch = _Unpickler.dispatch | {pickle.BUILD[0]: load_build}  # type: ignore[assignment]


class _Forgotten:
    """Stands for an object that is transient today."""


def _changed_values(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a pickled object's attributes that have another form today."""
    changed: dict[str, Any] = {}
    if structure := attributes.get("@structure"):
        kinds = ((m.startswith("rlkit.") and "rlkit") or m for _, (m, _), *_ in structure)
        parts = zip(structure, kinds, strict=True)
        changed["@structure"] = [(part[0], (kind, part[1][1]), *part[2:]) for part, kind in parts]
    if "@parts" in attributes:
        new_kinds = {"real": "real", "choice": "categorical", "bits": "bernoulli"}
        changed["@parts"] = [p._replace(kind=new_kinds[p.kind]) for p in attributes["@parts"]]
    if "@n_task_draws" in attributes:
        calls = find_by_name("CallHistory")(list(map(_wrapped, attributes["@calls"])))
        changed |= {"@calls": calls, "@states": _env_states(attributes["@states"])}
    return changed
