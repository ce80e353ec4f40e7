"""The snapshot file."""

import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlkit.checks import InputError
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.snapshots import upgrade_snapshot
from rlkit.run.plain_data import Encoder

NEWEST = "params.pt"
BEST = "best.pt"
OTHER_LEARNERS = "other_learners"  # in `resume`: the `state` of learner 1 and of each after it
Snapshot = dict[str, Any]  # its `format_version` and `itr`, and its encoded `params` and `resume`


def check_version(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by rlkit: it has no format version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this rlkit reads versions up to "
            f"{FORMAT_VERSION}; upgrade rlkit"
        )


def pack_snapshot(
    itr: int, params: dict[str, Any], resume: dict[str, Any], left_out: Callable[[str], None]
) -> bytes:
    """Make a snapshot's bytes, with `params` for `load_snapshot` and `resume` for a resume.

    `left_out` is told of each entry of `params` that cannot be stored.
    """
    encoder, entries = Encoder(), {}
    for key, value in params.items():
        try:
            entries[key] = encoder.encode(value)
        except Exception as error:
            left_out(f"snapshots leave out {key!r}: {error}")
    content = {"format_version": FORMAT_VERSION, "itr": itr, "params": entries}
    stream = io.BytesIO()
    torch.save(content | {"resume": encoder.encode(resume)}, stream)
    return stream.getvalue()


def read_snapshot(path: Path) -> Snapshot:
    """The file's content in today's format, still encoded."""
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
    parts = {"itr": int, "params": dict, "resume": dict}
    if not all(isinstance(content.get(key), kind) for key, kind in parts.items()):
        raise InputError(f"{path} is damaged: a part of the snapshot is missing")
    with reporting_damage(path):
        return upgrade_snapshot(content)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn any error in making sense of a snapshot's content into one that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot open {path} ({type(error).__name__}: {error})") from error
