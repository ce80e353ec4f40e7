"""Carrying gymnasium's registry to another process, with what the launcher added to it."""

import dataclasses
import warnings
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rlkit.run.stored import dump_stored, load_stored

_ENTRY_POINTS = ("entry_point", "vector_entry_point")
Registration = tuple[bytes | None, ...]  # the entry, and then its entry points that are objects


def portable(spec: Any) -> Any:
    """A registration that does not depend on this process's `__main__`."""
    for name in _ENTRY_POINTS:
        if isinstance(entry := getattr(spec, name), str) and entry.startswith("__main__:"):
            spec = dataclasses.replace(spec, **{name: load_env_creator(entry)})
    return spec


def export_registry() -> dict[str, Registration]:
    exported: dict[str, Registration] = {}
    for name, entry in gymnasium.registry.items():
        with suppress(Exception):  # then the id is unknown there, which matters only if it is used
            spec = portable(entry)
            objects = {key: None for key in _ENTRY_POINTS if callable(getattr(spec, key))}
            creator = dump_stored(spec.entry_point) if "entry_point" in objects else None
            exported[name] = dump_stored(dataclasses.replace(spec, **objects)), creator
            if "vector_entry_point" in objects:
                exported[name] += (dump_stored(spec.vector_entry_point),)
    return exported


def import_registry(exported: dict[str, Registration]) -> None:
    # A package such as ale_py registers its hundreds of ids again when it is imported here.
    warnings.filterwarnings("ignore", ".*Overriding environment", module="gymnasium")
    for name, (pickled, *creators) in exported.items():
        with suppress(Exception):
            spec, known = load_stored(pickled or b""), gymnasium.registry.get(name)
            if known and known.entry_point == spec.entry_point:  # older runs stored no vector form
                spec.vector_entry_point = spec.vector_entry_point or known.vector_entry_point
            for key, creator in zip(_ENTRY_POINTS, creators, strict=False):
                if creator is not None:
                    setattr(spec, key, _opened_on_use(creator))
            gymnasium.registry[name] = spec


def _opened_on_use(creator: bytes) -> Any:
    """Opening an entry point imports its module, and most entries are never used."""

    def create(**kwargs: Any) -> Any:
        return load_stored(creator)(**kwargs)

    vars(create)["__rlkit_pickled__"] = creator
    return create


def creator_of(entry_point: Any) -> Any:
    """The class or the function that an entry point stands for."""
    if isinstance(entry_point, str):
        return load_env_creator(entry_point)
    pickled = getattr(entry_point, "__rlkit_pickled__", None)
    return entry_point if pickled is None else creator_of(load_stored(pickled))
