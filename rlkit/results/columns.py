"""Finding a column under the names that rllab, garage and spreadsheets give it."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

from rlkit.checks import InputError, printable

AXES = {"steps": "TotalEnvSteps", "iteration": "Iteration", "time": "Time"}
AXIS_LABELS = {"TotalEnvSteps": "Environment steps", "Time": "Time (s)"}
_RETURN = re.compile(r"(\d*)averagereturn")


class NothingYet(InputError):
    """What was asked for is not there, but a live run may still write it."""


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold()).removeprefix("evaluation/")


def find_column(name: str, names: Iterable[str]) -> str | None:
    """The name itself, or else one that differs in case, spaces or garage's `Evaluation/`."""
    names = list(names)
    return name if name in names else next((n for n in names if _bare(n) == _bare(name)), None)


def selector(names: Iterable[str | None]) -> Callable[[str], bool]:
    """Which columns to read for these names. The axes and the returns are always among them."""
    bare = {_bare(name) for name in (*names, *AXES.values()) if name}
    return lambda name: _bare(name) in bare or bool(_RETURN.fullmatch(_bare(name)))


def return_column(names: Iterable[str]) -> str | None:
    """AverageReturn; in a MAML run, that after the last adaptation step."""
    steps = [match[1] for name in names if (match := _RETURN.fullmatch(_bare(name)))]
    if not steps:
        return None
    return ("" if "" in steps else max(steps, key=int)) + "AverageReturn"


def unknown(kind: str, name: str, known: Sequence[str]) -> NothingYet:
    lower = {word.lower(): word for word in known}
    near = [lower[word] for word in difflib.get_close_matches(name.lower(), lower, 3)]
    near = list(dict.fromkeys(near + [word for word in known if name.lower() in word.lower()]))
    if near:
        hint = f"did you mean {' or '.join(map(repr, near[:4]))}?"
    else:
        listed = printable(", ".join(word[:40] for word in known[:40]))
        hint = f"they have {listed or 'none'}{', ...' if len(known) > 40 else ''}"
    return NothingYet(f"no run has the {kind} {name!r}; {hint}")
