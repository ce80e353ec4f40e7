"""The user's own texts for labels, titles and columns."""

import re
import warnings
from collections.abc import Mapping

from rlkit.checks import InputError, printable, suggestion
from rlkit.results.columns import listing

_PART = re.compile(r"[^, ](?:\[.*?\]|[^,])*")  # up to a comma outside brackets


class Renaming:
    """Renames texts, and remembers which of the old names it has met."""

    def __init__(self, rename: Mapping[str, str] | None) -> None:
        if not isinstance(rename, Mapping | None):
            raise InputError(f"rename must be a dict such as {{'trpo': 'TRPO'}}, not {rename!r}")
        self._names = {str(old): str(new) for old, new in (rename or {}).items()}
        self._unmatched = dict.fromkeys(self._names)
        self._seen: dict[str, None] = {}
        # A part may have commas of its own, as hidden_sizes=[64, 64] has.
        olds = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?:^|(?<=, ))({olds})(?=, |\Z)")

    def __call__(self, text: str, default: str | None = None) -> str:
        """The new name of the whole text, or else of each of its parts.

        `default` is what is shown for a text without a new name. It can be renamed too.
        """
        if default and text not in self._names:
            text = default
        self._seen[text] = None
        return self._pattern.sub(self._replacement, text)

    def _replacement(self, match: re.Match[str]) -> str:
        self._unmatched.pop(match[1], None)
        return self._names.get(match[1], match[1])

    def warn_of_unmatched(self) -> None:
        texts = [text for text in self._seen if text]
        parts = list(dict.fromkeys(part for text in texts for part in _PART.findall(text)))
        for old in self._unmatched:
            hint = suggestion(old, texts + parts) or f"; their parts are {listing(parts)}"
            message = f"rename: {old!r} matches no label, title or column{hint}"
            warnings.warn(printable(message), stacklevel=3)
