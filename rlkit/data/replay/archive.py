"""Arrays and a JSON header in one .npz file, with no pickle."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.run.files import replace_file

_VERSION = 1


def write_archive(path: Path, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    """Write the file in one piece, and return its checksum."""
    text = json.dumps({"replay_version": _VERSION, "names": list(arrays)} | header)
    stream = io.BytesIO()
    np.savez(stream, *arrays.values(), header=np.array(text), allow_pickle=False)
    replace_file(path, stream.getvalue())
    return zlib.crc32(stream.getbuffer())


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with path.open("rb") as stream:
        try:
            with np.load(stream, allow_pickle=False) as file:
                header = json.loads(str(file["header"]))
                if header["replay_version"] <= _VERSION:
                    return header, {n: file[f"arr_{i}"] for i, n in enumerate(header["names"])}
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            cause = type(error).__name__
            raise InputError(f"{path} is damaged or is not a replay buffer ({cause})") from None
    raise InputError(f"{path} was written by a newer rlkit; upgrade rlkit")
