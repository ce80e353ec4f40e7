"""What a pickle of format 1 or 2 calls when it is opened.

One of format 2 calls `set_attributes` for each object of rlkit's. One of format 1 has been wrapped
by `upgrade_pickle`, and calls `load_format_1`.
"""

import io
import pickle
from collections.abc import Callable
from pickle import _Unpickler
from typing import Any

from rlkit.run.migrations.attributes import todays_attributes
from rlkit.run.migrations.envs import upgrade_pickled
from rlkit.run.migrations.episodes import upgrade_running_episodes
from rlkit.run.migrations.pickles import upgrade_pickle
from rlkit.run.migrations.samplers import upgrade_env_states
from rlkit.run.stable_names import find_by_name, stable_name
from rlkit.run.stored_pickles import Destination, StoredUnpickler
from rlkit.run.trust import refuse_names_of_modules, refuse_unless_data


def set_attributes(setter: Callable[..., None] | None, obj: object, stored: dict[str, Any]) -> None:
    attributes = _upgraded(obj, stored, 2)
    if setter := setter or getattr(type(obj), "__setstate__", None):
        setter(obj, attributes)
    else:
        vars(obj).update(attributes)


def _upgraded(obj: object, stored: dict[str, Any], version: int) -> dict[str, Any]:
    attributes = todays_attributes(type(obj), stored, version)
    if stable_name(type(obj)) == "EpisodeTracker":
        attributes["running"] = upgrade_running_episodes(attributes["running"])
    is_sampler = any(stable_name(base) == "VectorizedSampler" for base in type(obj).__mro__)
    if is_sampler:
        attributes["_states"] = upgrade_env_states(attributes["_states"], version)
    if version == 1 and is_sampler:
        messages = [upgrade_pickle(message, 1) for message in attributes["_calls"]]
        attributes["_calls"] = find_by_name("CallHistory")(messages)
    bases = {stable_name(base) for base in type(obj).__mro__} if version == 1 else ()
    if "StockModule" in bases and "_structure" in attributes:
        attributes["_structure"] = [
            (part, ("rlkit" if module.startswith("rlkit.") else module, name), *rest)
            for part, (module, name), *rest in attributes["_structure"]
        ]
    if "StochasticPolicy" in bases and "_parts" in attributes:
        kinds = {"real": "real", "choice": "categorical", "bits": "bernoulli"}
        attributes["_parts"] = [
            part._replace(kind=kinds[part.kind]) for part in attributes["_parts"]
        ]
    return upgrade_pickled(stable_name(type(obj)), attributes, version)


def load_format_1(destination: Destination, data: bytes, renames: object = ()) -> object:
    """Open a pickle of format 1. Format 2 passed `renames`, which were always empty."""
    refuse_names_of_modules(data)
    unpickler, references = _Format1Unpickler(io.BytesIO(data)), StoredUnpickler(io.BytesIO())
    references.destination = unpickler.destination = destination
    unpickler.resolve = references.persistent_load
    return unpickler.load()


class _Format1Unpickler(_Unpickler):
    """Upgrades each object's state, which only the unpickler written in Python lets it see."""

    destination: Destination
    resolve: Callable[[tuple[object, ...]], object]
    stack: list[Any]

    def find_class(self, module: str, name: str) -> object:
        refuse_unless_data(module, name)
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

    def _import(self, name: str) -> object:
        if name.startswith("rlkit."):
            return self.resolve(("module", name))
        return super().find_class("cloudpickle.cloudpickle", "subimport")(name)

    def _load_storage(self, data: bytes) -> object:
        import torch

        device = str(self.destination.device)

        def place(storage: Any, location: str) -> Any:
            if "cpu" in (location, device):
                return storage
            return torch.serialization.default_restore_location(storage, device)

        return torch.load(io.BytesIO(data), map_location=place, weights_only=False)

    def persistent_load(self, key: str | tuple[str, bytes]) -> object:
        if isinstance(key, str):
            return self.resolve(("anchor", key))
        return self.resolve(("main", key[0], upgrade_pickle(key[1], 1)))

    def load_build(self) -> None:
        obj, state = self.stack[-2:]
        if type(state) is dict and any(map(stable_name, type(obj).__mro__)):
            self.stack[-1] = _upgraded(obj, state, 1)
        super().load_build()  # type: ignore[misc]

    dispatch = _Unpickler.dispatch | {pickle.BUILD[0]: load_build}  # type: ignore[assignment]


class _Forgotten:
    """Stands for an object that is no longer stored."""
