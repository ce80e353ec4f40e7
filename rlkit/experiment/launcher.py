"""launcher.pkl: the experiment function, with what it needs to run again in a new process."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlkit.checks import InputError
from rlkit.envs.registry import export_registry, import_registry
from rlkit.experiment.presets import train_variant
from rlkit.experiment.stored_code import has_own_code
from rlkit.run.directory import LAUNCHER
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.launcher import upgrade_launcher
from rlkit.run.stored_pickles import Destination, dump_stored, load_stored

Experiment = Callable[[dict[str, Any]], Any]


def is_train(fn: Experiment) -> bool:
    """Whether this is the function of `rlkit train`, which builds all from the variant."""
    return (fn.func if isinstance(fn, partial) else fn) is train_variant


def needs_launcher(fn: Experiment, variant: dict[str, Any]) -> bool:
    """Whether the run has code of the user's, so that variant.json is not enough to resume it."""
    return not is_train(fn) or has_own_code(variant)


def pack_launcher(fn: Experiment, variant: dict[str, Any]) -> bytes:
    return pickle.dumps(
        {
            "format_version": FORMAT_VERSION,
            # `rlkit train` is stored as None, so that its code is free to move.
            "call": dump_stored((None if is_train(fn) else fn, variant)),
            "registry": export_registry(),
            "sys_path": [os.path.abspath(entry) for entry in sys.path],
            "cwd": os.getcwd(),
        }
    )


def unpack_launcher(
    packed: bytes, device: str | None = None
) -> tuple[Experiment, dict[str, Any], str]:
    """The function, its variant and its working directory. This adds to `sys.path`."""
    stored = upgrade_launcher(pickle.loads(packed))
    sys.path += [entry for entry in stored["sys_path"] if entry not in sys.path]
    import_registry(stored["registry"])
    gpu_tensors = Destination(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    fn, variant = load_stored(stored["call"], gpu_tensors)
    return fn or train_variant, variant, stored["cwd"] if os.path.isdir(stored["cwd"]) else "."


@contextmanager
def open_launcher(
    directory: Path, device: str | None
) -> Iterator[tuple[Experiment, dict[str, Any]]]:
    """The function and its variant, among the launcher's modules and in its working directory."""
    advice = "run the launcher again with resume=True instead"
    path = list(sys.path)
    try:
        try:
            fn, variant, cwd = unpack_launcher((directory / LAUNCHER).read_bytes(), device)
        except FileNotFoundError:
            raise InputError(f"{directory} has no {LAUNCHER}; {advice}") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"cannot open {directory / LAUNCHER} ({cause}); {advice}") from error
        with chdir(cwd):
            yield fn, variant
    finally:
        sys.path[:] = path
