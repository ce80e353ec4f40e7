"""The pickles of older formats."""

from rlkit.run.migrations.format_1 import _wrapped


def upgrade_pickle(data: bytes, version: int) -> bytes:
    return _wrapped(data) if version == 1 else data
