"""The files that commands write."""

import os
from collections.abc import Collection
from pathlib import Path

from rlkit.checks import InputError
from rlkit.run.files import StrPath, replace_file


def check_output(path: StrPath, suffixes: Collection[str]) -> Path:
    """Call this before the work, which may be long."""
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
