"""Carrying gymnasium's registry to another process, with what the launcher added to it."""

import dataclasses
import warnings
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rlkit.run.stored import dump_stored, load_stored

Registration = tuple[bytes, bytes | None]  # the entry, and its entry point if that is an object


def portable(spec: Any) -> Any:
    """A registration that does not depend on this process's `__main__`."""
    for name in ("entry_point", "vector_entry_point"):
        if isinstance(entry := getattr(spec, name), str) and entry.startswith("__main__:"):
            spec = dataclasses.replace(spec, **{name: load_env_creator(entry)})
    return spec


def export_registry() -> dict[str, Registration]:
    exported: dict[str, Registration] = {}
    for name, entry in gymnasium.registry.items():
        with suppress(Exception):  # then the id is unknown there, which matters only if it is used
            spec = dataclasses.replace(portable(entry), vector_entry_point=None)
            if callable(spec.entry_point):
                bare = dataclasses.replace(spec, entry_point=None)
                exported[name] = dump_stored(bare), dump_stored(spec.entry_point)
            else:
                exported[name] = dump_stored(spec), None
    return exported


def import_registry(exported: dict[str, Registration]) -> None:
    # A package such as ale_py registers its hundreds of ids again when it is imported here.
    warnings.filterwarnings("ignore", ".*Overriding environment", module="gymnasium")
    for name, (pickled, creator) in exported.items():
        with suppress(Exception):
            spec = load_stored(pickled)
            if creator is not None:
                spec.entry_point = _opened_on_use(creator)
            gymnasium.registry[name] = spec


def _opened_on_use(creator: bytes) -> Any:
    """Opening an entry point imports its module, and most entries are never used."""
    return lambda **kwargs: load_stored(creator)(**kwargs)
