"""Config files: TOML whose keys are the flags' names, or a run's variant.json."""

import inspect
import json
import os
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from rlkit.checks import InputError, check_bool
from rlkit.experiment.presets.tables import overlay
from rlkit.experiment.warm_start import source_to_repeat
from rlkit.run.arguments import LENGTHS, OFFLINE_LENGTH, SCHEDULE_LENGTH
from rlkit.run.decoding import decode_text
from rlkit.run.directory import VARIANT, read_metadata
from rlkit.run.nested import Settings
from rlkit.run.trust import map_text, mark_untrusted
from rlkit.types import Summarized

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MAY_NAME_MODULES = ("env", "eval_env", "env_args", "eval_env_args", "wrapper")
# By these, a stored file could have itself trusted, another directory resumed, or a run sent off.
_NOT_IN_A_VARIANT = ("log_dir", "resume", "vary", "track")
_NOT_IN_A_FILE = ("config", "trusted", "allow_changes")
_NAMED_SETTINGS = {"algo", "env", "wrapper", "init_from"}  # these belong to the variant


@dataclass(frozen=True)
class Config(Summarized):
    """The entries of a file, with underscores in their keys. By default there is no file."""

    file: Path | None = None
    entries: Settings = field(default_factory=dict)
    # The algorithm and the env, if this is a run's variant. It then holds their presets already.
    repeats: tuple[str, str] | None = None

    def under(self, given: Settings) -> Settings:
        """Lay `given` over the file's entries. Dicts of arguments are merged."""
        # With a length of its own, a new run's schedules span that, and not an extended run's.
        has_length = given.keys() & {*LENGTHS, OFFLINE_LENGTH}
        entries = (self.without(SCHEDULE_LENGTH) if has_length else self).entries
        # A file's policy_args apply to whichever policy is given, unless it names another itself.
        parts = {part: given[part] for part in ("policy", "baseline", "optimizer") if part in given}
        merged = overlay(parts | entries, given)
        return {key: merged[key] for key in {**given, **merged}}

    def without(self, *keys: str) -> "Config":
        return replace(self, entries={k: v for k, v in self.entries.items() if k not in keys})

    def summarize_settings(self) -> str | None:
        """What stands for the file in the name of a sweep's run."""
        if self.file is None:
            return None
        return self.file.resolve().parent.name if self.file.name == VARIANT else self.file.stem


def read_config(path: object, trusted: bool = False) -> Config:
    """Read a config file, or a run's variant. Its text names no module, unless `trusted`."""
    if path is None or isinstance(path, Config):
        return path or Config()
    file = check_path("config", path)
    file = file / VARIANT if file.is_dir() else file
    written, is_json = parse_file(file)
    entries: Settings = {}
    for spelling, value in written.items():
        if (key := spelling.replace("-", "_")) in entries:
            raise InputError(f"{file} gives {key} twice, with dashes and with underscores")
        if key in _NOT_IN_A_FILE or (is_json and key in _NOT_IN_A_VARIANT):
            raise InputError(f"{file} cannot set {key}; give it as a flag or a keyword")
        entries[key] = value
    if isinstance(log_dir := entries.get("log_dir"), str):
        check_path(f"log_dir in {file}", log_dir)
    if is_json and isinstance(env := entries.get("env"), str) and "," in env:
        raise InputError(f"the env in {file} has a comma; write several envs as a list")
    if is_json and not check_bool("trusted", trusted):
        entries |= {
            k: map_text(mark_untrusted, entries[k]) for k in entries.keys() & _MAY_NAME_MODULES
        }
    if not is_json or entries.pop("exp_name", None) is None:
        return Config(file, entries)
    if not {"algo", "env"} <= entries.keys():
        raise InputError(f"{file} is the variant of a launcher's run; run that launcher again")
    with suppress(FileNotFoundError):  # a run's numbers depend on these settings too
        settings = read_metadata(file.parent)["settings"]
        entries["compiler"] = settings["compiler"]
        if settings["n_learners"] > 1:
            entries["n_learners"] = settings["n_learners"]
    if "init_from" in entries:
        entries["init_from"] = source_to_repeat(
            check_path("init_from", entries["init_from"]), file.parent
        )
    return Config(file, entries, (entries["algo"], entries["env"]))


def parse_file(file: Path) -> tuple[Settings, bool]:
    """Read the file's entries, and tell whether it is JSON."""
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        raise InputError(f"there is no config file {file}") from None
    if (text := decode_text(data)) is None:
        raise InputError(f"{file} is not a text file; a config is TOML, or a run's {VARIANT}")
    is_json = file.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        written = (json.loads if is_json else tomllib.loads)(text)
    except (ValueError, RecursionError) as error:
        hint = "; write text with a backslash in single quotes" * ("\\" in text and not is_json)
        kind = "JSON" if is_json else "TOML"
        raise InputError(f"{file} is not valid {kind}: {error}{hint}") from None
    if not isinstance(written, dict):
        raise InputError(f"{file} must hold a JSON object of settings")
    return written, is_json


def check_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{name} must be a path, not {value!r}")
    if min(str(value)) < " ":  # as from "data\new" in TOML
        raise InputError(
            f"{name} is {str(value)!r}, which has a control character; in TOML, write a path "
            "with backslashes in single quotes"
        )
    return Path(value).expanduser()


def with_config(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let the file that `config` names supply the options that a call leaves out.

    The function gets, as `config`, a `Config` with the remaining entries: the variant's settings.
    """
    signature = inspect.signature(function)
    optional = {name for name, p in signature.parameters.items() if p.default is not p.empty}
    options = optional - _NAMED_SETTINGS

    @wraps(function)
    def call(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        bound = signature.bind(*args, **keywords)
        given = bound.arguments
        config = read_config(given.get("config"), given.get("trusted", False))
        for name in options:
            if name in config.entries and given.get(name) is None:
                given[name] = config.entries[name]
        given["config"] = config.without(*options)
        return function(*bound.args, **bound.kwargs)

    return call
