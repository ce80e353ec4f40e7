"""Settings as nested dicts, which is how a run's variant and its metadata hold them."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

# Arguments by their names. A value may be anything that a user passes, or such a dict itself.
Settings: TypeAlias = dict[str, Any]


def leaves(settings: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Give each value that is not a dict, with the keys that lead to it."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from (((str(key), *keys), leaf) for keys, leaf in leaves(value))
        else:
            yield (str(key),), value
