"""Writing files so that a kill at any moment leaves the old one or the new one."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlkit.checks import InputError

StrPath = str | os.PathLike[str]


def replace_file(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def append_whole(path: Path, data: bytes, sync: bool = True) -> None:
    """Append all of the data or, as on a full disk, none of it. `sync` waits for the disk."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
            if sync:
                os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def write_json(path: Path, value: dict[str, Any]) -> None:
    replace_file(path, json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged: it does not hold a JSON object")
    return value


def check_output(path: StrPath, suffixes: Collection[str]) -> Path:
    """Refuse a file that a command could not write, before its work, which may be long."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in suffixes:
        raise InputError(f"the name of the output {file} must end in {' or '.join(suffixes)}")
    if file.is_dir():
        raise InputError(f"the output {file} is a directory")
    folder = next(parent for parent in file.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {file}: {folder} is not a directory that may be written to")
    return file


def write_output(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, data)
