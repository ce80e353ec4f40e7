"""Making a pickle of an older format one that `load_stored` opens. unpickling.py does the rest."""

from collections.abc import Callable
from typing import Any

from rlkit.run.stable_names import find_by_name
from rlkit.run.stored_pickles import Destination, dump_stored


def upgrade_pickle(data: bytes, version: int) -> bytes:
    """Wrap a pickle of format 1 in one that calls `load_format_1`. Later ones need no change."""
    return dump_stored(_OldPickle(data)) if version == 1 else data


def upgrade_launcher(launcher: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the pickles within a launcher.pkl."""
    version = launcher.get("format_version", 1)
    registry = {
        name: tuple(part and upgrade_pickle(part, version) for part in registration)
        for name, registration in launcher["registry"].items()
    }
    return launcher | {"call": upgrade_pickle(launcher["call"], version), "registry": registry}


class _OldPickle:
    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Callable[..., object], tuple[Destination, bytes]]:
        return find_by_name("load_format_1"), (Destination(), self.data)
