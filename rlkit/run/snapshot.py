"""The snapshot file."""

import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from rlkit._checks import InputError
from rlkit.run.plain import Encoder

FORMAT_VERSION = 1
NEWEST = "params.pt"
BEST = "best.pt"


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by rlkit: it has no format version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this rlkit reads versions up to "
            f"{FORMAT_VERSION}; upgrade rlkit"
        )


def pack_snapshot(itr: int, params: dict[str, Any], **resume: Any) -> bytes:
    """`params` is what `load_snapshot` gives users; `resume` is what resuming needs besides."""
    encoder, entries = Encoder(), {}
    for key, value in params.items():
        try:
            entries[key] = encoder.encode(value)
        except Exception as error:
            warnings.warn(f"snapshots leave out {key!r}: {error}", stacklevel=2)
    content = {"format_version": FORMAT_VERSION, "itr": itr, "params": entries}
    stream = io.BytesIO()
    torch.save(content | {"resume": encoder.encode(resume)}, stream)
    return stream.getvalue()


def read_snapshot(path: Path) -> dict[str, Any]:
    """The file's content, still encoded."""
    stream = io.BytesIO(path.read_bytes())  # read once: a live run may replace the file
    try:
        # torch.load does not verify the checksums, and would hand back flipped bits as weights.
        if zipfile.ZipFile(stream).testzip() is not None:
            raise ValueError("a checksum does not match")
        stream.seek(0)
        content = torch.load(stream, weights_only=True, map_location="cpu")
    except Exception as error:
        cause = error if isinstance(error, ValueError) else type(error).__name__
        raise InputError(f"{path} is damaged or is not an rlkit snapshot ({cause})") from None
    check_version(content.get("format_version") if isinstance(content, dict) else None, path)
    if not {"itr", "params", "resume"} <= content.keys():
        raise InputError(f"{path} is damaged: a part of the snapshot is missing")
    return content
