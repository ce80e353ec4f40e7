"""Carrying gymnasium's registry to another process, with what the launcher added to it."""

import dataclasses
import inspect
import warnings
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from rlkit.envs.mjlab import is_mjlab_id
from rlkit.envs.wrappers.atari import is_atari_id
from rlkit.run.stored_pickles import dump_stored, load_stored

_ENTRY_POINTS = ("entry_point", "vector_entry_point")
# What an env is made from: an id or its registration, a class or a function, an instance, or a
# recipe.
EnvSource: TypeAlias = Any
PickledEntry = tuple[bytes | None, ...]  # the entry, and then its entry points that are objects

PETTINGZOO_FAMILIES = ("atari/", "butterfly/", "classic/", "mpe/", "mpe2/", "sisl/")


def is_built_in(name: str) -> bool:
    """Whether every process knows this id: it is that of a package which rlkit knows."""
    if is_mjlab_id(name):
        return True
    versions = (s for s in gymnasium.registry.values() if s.id == f"{name}-v{s.version}")
    spec = gymnasium.registry.get(name) or max(versions, key=lambda s: s.version or 0, default=None)
    if spec is None:
        return ":" not in name and (is_atari_id(name) or name.startswith(PETTINGZOO_FAMILIES))
    module = spec.entry_point if isinstance(spec.entry_point, str) else ""
    if module.startswith("gymnasium."):  # a user may register one of its classes under a new id
        return f'"{spec.id}"' in _gymnasiums_registrations()
    is_game = module.startswith("ale_py") and is_atari_id(spec.id)
    return is_game or (module.startswith("rlkit") and spec.namespace == "rlkit")


@cache
def _gymnasiums_registrations() -> str:
    """The registry does not say who added an entry, but this module's text does."""
    with suppress(OSError):
        return inspect.getsource(gymnasium.envs)
    return ""


def portable(spec: Registration) -> Registration:
    """The registration in a form that does not depend on this process's `__main__`."""
    for name in _ENTRY_POINTS:
        if isinstance(entry := getattr(spec, name), str) and entry.startswith("__main__:"):
            loaded: dict[str, Any] = {name: load_env_creator(entry)}
            spec = dataclasses.replace(spec, **loaded)
    return spec


def export_registry() -> dict[str, PickledEntry]:
    exported: dict[str, PickledEntry] = {}
    for name, entry in gymnasium.registry.items():
        with suppress(Exception):  # then the id is unknown there, which matters only if it is used
            spec = portable(entry)
            objects: dict[str, Any] = {
                key: None for key in _ENTRY_POINTS if callable(getattr(spec, key))
            }
            creator = dump_stored(spec.entry_point) if "entry_point" in objects else None
            exported[name] = dump_stored(dataclasses.replace(spec, **objects)), creator
            if "vector_entry_point" in objects:
                exported[name] += (dump_stored(spec.vector_entry_point),)
    return exported


def import_registry(exported: dict[str, PickledEntry]) -> None:
    # A package such as ale_py registers its hundreds of ids again when it is imported here.
    warnings.filterwarnings("ignore", ".*Overriding environment", module="gymnasium")
    for name, (pickled, *creators) in exported.items():
        with suppress(Exception):
            spec, known = load_stored(pickled or b""), gymnasium.registry.get(name)
            if known and known.entry_point == spec.entry_point:  # it keeps its vector form
                spec.vector_entry_point = spec.vector_entry_point or known.vector_entry_point
            for key, creator in zip(_ENTRY_POINTS, creators, strict=False):
                if creator is not None:
                    setattr(spec, key, _PickledCreator(creator))
            gymnasium.registry[name] = spec


@dataclasses.dataclass(frozen=True)
class _PickledCreator:
    """An entry point that is opened only when it is used, since that imports its module."""

    pickled: bytes

    def __call__(self, **kwargs: Any) -> Any:
        return load_stored(self.pickled)(**kwargs)


def creator_of(entry_point: Any) -> Any:
    """The class or the function that an entry point stands for."""
    if isinstance(entry_point, str):
        return load_env_creator(entry_point)
    if isinstance(entry_point, _PickledCreator):
        return creator_of(load_stored(entry_point.pickled))
    return entry_point
