"""launcher.pkl: the experiment function, with what it needs to run again in a new process."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path

import torch

from rlkit.checks import InputError
from rlkit.envs.registry import export_registry, import_registry, is_built_in
from rlkit.envs.wrappers.by_name import needs_trust
from rlkit.experiment.presets import train_variant
from rlkit.run.directory import LAUNCHER
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.pickles import upgrade_launcher
from rlkit.run.nested import Settings
from rlkit.run.pickling import dumps
from rlkit.run.stored_pickles import Destination, dump_stored, load_stored
from rlkit.run.trust import map_text, mark_untrusted, refuse_untrusted
from rlkit.tracing.marks import author_at, describe
from rlkit.training.progress import Callback

Experiment = Callable[[Settings], object]


def call_experiment(fn: Experiment, variant: Settings) -> None:
    """Call the experiment function, which may end itself with `sys.exit()`.

    In code that rlkit has called, such as an env's, that is an error, as the work is not done.
    """
    try:
        fn(variant)
    except SystemExit as ending:
        _, *frames = (frame for frame, _ in traceback.walk_tb(ending.__traceback__))
        if ending.code or not any(author_at(frame) == "rlkit" for frame in frames):
            raise
        raise InputError(
            f"{describe(frames[-1].f_code)} called sys.exit() before the run had finished; to stop "
            "a run early, return True from a callback"
        ) from ending


def is_train(fn: Experiment) -> bool:
    """Whether this is the function of `rlkit train`, which builds all from the variant."""
    return (fn.func if isinstance(fn, partial) else fn) is train_variant


def _callbacks_of(fn: Experiment) -> list[Callback]:
    """The callbacks that the function of `rlkit train` has been given."""
    return list(fn.keywords.get("callbacks", ())) if isinstance(fn, partial) else []


def needs_launcher(fn: Experiment, variant: Settings) -> bool:
    """Whether the run has code of the user's, so that variant.json is not enough to resume it."""
    return not is_train(fn) or bool(_callbacks_of(fn)) or _has_own_code(variant)


def _has_own_code(variant: Settings) -> bool:
    """Whether building from this variant needs a pickle, a user's module or a user's registration.

    The variant may come from a file that nobody trusts.
    """
    evaluated = variant.get("eval_env")
    ids = list(evaluated.values()) if isinstance(evaluated, dict) else [evaluated]
    ids = [variant.get("env"), *filter(None, ids)]
    wrappers = variant.get("wrapper", [])
    env_arguments = [variant.get("env_args"), variant.get("eval_env_args")]
    try:
        refuse_untrusted(map_text(mark_untrusted, env_arguments))
    except InputError:
        return True
    return not (
        _is_json(variant, (list, tuple))
        and _is_json(env_arguments, list)  # an env may tell a tuple from a list
        and all(isinstance(name, str) and is_built_in(name) for name in ids)
        and isinstance(wrappers, list)
        and all(isinstance(text, str) and not needs_trust(text) for text in wrappers)
    )


def _is_json(value: object, sequences: type[list] | tuple[type[list], type[tuple]]) -> bool:
    if isinstance(value, dict):
        return all(isinstance(k, str) and _is_json(v, sequences) for k, v in value.items())
    if isinstance(value, sequences):
        return all(_is_json(item, sequences) for item in value)
    return isinstance(value, int | float | str | None)


def check_sendable(function_and_variants: object) -> None:
    try:
        dumps(function_and_variants)
    except Exception as error:
        raise InputError(
            f"the function or a variant cannot be sent to another process ({error}); "
            "build such objects inside the function"
        ) from error


def pack_launcher(fn: Experiment, variant: Settings) -> bytes:
    return pickle.dumps(
        {
            "format_version": FORMAT_VERSION,
            # `rlkit train` is stored as its callbacks, so that its code is free to move.
            "call": dump_stored((_callbacks_of(fn) if is_train(fn) else fn, variant)),
            "registry": export_registry(),
            "sys_path": [os.path.abspath(entry) for entry in sys.path],
            "cwd": os.getcwd(),
        }
    )


def unpack_launcher(packed: bytes, device: str | None = None) -> tuple[Experiment, Settings, str]:
    """Load the function, its variant and its working directory. This adds to `sys.path`."""
    stored = upgrade_launcher(pickle.loads(packed))
    sys.path += [entry for entry in stored["sys_path"] if entry not in sys.path]
    import_registry(stored["registry"])
    gpu_tensors = Destination(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    fn, variant = load_stored(stored["call"], gpu_tensors)
    if not callable(fn):
        fn = partial(train_variant, callbacks=fn or ())
    return fn, variant, stored["cwd"] if os.path.isdir(stored["cwd"]) else "."


@contextmanager
def open_launcher(directory: Path, device: str | None) -> Iterator[tuple[Experiment, Settings]]:
    """Load a run's function and variant, and enter its `sys.path` and working directory."""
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
