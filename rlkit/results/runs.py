"""Finding and reading runs."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rlkit.checks import InputError, printable
from rlkit.results.columns import MONITOR_COLUMNS, NothingYet, unknown
from rlkit.results.labels import natural_order, spelt, spelt_wrappers
from rlkit.results.progress import PROGRESS, ProgressTable, progress_file, read_columns
from rlkit.run.files import StrPath, read_json
from rlkit.run.nested import Settings, leaves
from rlkit.run.searches import place_in_search


@dataclass(eq=False)
class Run:
    """What `load_runs` gives for each run."""

    path: Path  # its directory, or a CSV file that was named by itself
    variant: Settings = field(repr=False)
    metadata: Settings = field(repr=False)
    progress: ProgressTable = field(repr=False)
    _names: list[str] = field(default_factory=list, repr=False)

    @property
    def status(self) -> str | None:
        """The run is "running", "finished", "failed", "interrupted" or "pruned", or else None."""
        status = self.metadata.get("status")
        return status if isinstance(status, str) else None

    @cached_property
    def flat_settings(self) -> dict[str, str]:
        """The variant and any place in a search as text, with nested keys joined by dots."""
        settings = _as_text({"search": place} if (place := place_in_search(self.path)) else {})
        settings |= _as_text(self.variant)
        # A launcher need not put these in its variant, yet they tell its runs from others'.
        for key, name in (
            ("env", _env_name(self.metadata)),
            ("algo", self.metadata.get("algorithm")),
        ):
            if name and not settings.keys() & set(SYNONYMS[key]):
                settings[key] = spelt(name)
        return settings

    def column_names(self) -> list[str]:
        """The names of all the file's columns, although `progress` may hold only some."""
        return self._names or list(self.progress)


_Item = TypeVar("_Item")
SYNONYMS = {"algo": ("algo", "algorithm"), "env": ("env", "env_id", "env_name")}
_SPINNING_UP_LOG = "progress.txt"
Sources = StrPath | Run | Iterable[StrPath | Run]
Where = Mapping[str, Any] | None


def load_runs(runs: Sources, where: Where = None) -> list[Run]:
    """The runs at any depth below one path or several; a path may also be a CSV file.

    Each has a `path`, a `variant`, `metadata`, a `status` and its `progress`. `where` keeps those
    with a given value, or one of a list of values, for each of its variant keys. A run that cannot
    be read is named in a warning and left out.
    """
    return read_runs(runs, where)


def is_unfinished(run: Run) -> bool:
    """Whether a run has not finished. Another program's has no status, and counts as finished."""
    return run.status not in (None, "finished")


def listed(sources: Sources) -> list[StrPath | Run]:
    many = isinstance(sources, Iterable) and not isinstance(sources, str | Mapping)
    items: list[Any] = list(sources) if many else [sources]  # type: ignore[arg-type]
    for item in items:
        if not isinstance(item, str | os.PathLike | Run):
            raise InputError(
                f"runs are given as paths or by load_runs, not as a {type(item).__name__}"
            )
    return items


def read_runs(
    sources: Sources,
    where: Where,
    wanted: Callable[[str], bool] = lambda name: True,
    problems: list[str] | None = None,
) -> list[Run]:
    """Read the runs that match `where`. `problems` is told why each unreadable one is left out."""
    found = find_runs(sources)
    problems = [] if problems is None else problems
    opened = {}
    for source in found:
        try:
            opened[source if isinstance(source, Run) else _open(source)] = source
        except (InputError, OSError) as error:
            problems.append(str(error))
    runs = []
    for run in _matching(list(opened), where) if opened else []:
        try:
            if isinstance(file := opened[run], Path) and file.exists():
                names, columns = read_columns(file, wanted)
                added = _from_monitor(columns)
                run = Run(run.path, run.variant, run.metadata, columns | added, [*names, *added])
            runs.append(run)
        except (InputError, OSError) as error:
            problems.append(str(error))
    return with_problems(runs, problems)


def _from_monitor(columns: ProgressTable) -> ProgressTable:
    """Derive our columns from a Monitor's episodes. Any other log gives none."""
    if not all(name in columns and columns[name].dtype.kind == "f" for name in MONITOR_COLUMNS):
        return {}
    returns, lengths, times = (columns[name] for name in MONITOR_COLUMNS)
    order = times.argsort(kind="stable")  # a spreadsheet may have sorted the rows
    steps = np.nancumsum(lengths[order])[order.argsort()]
    derived = {"AverageReturn": returns, "TotalEnvSteps": steps, "Time": times}
    return {name: column for name, column in derived.items() if name not in columns}


def with_problems(usable: list[_Item], problems: list[str]) -> list[_Item]:
    """Name the runs that are left out; if none is left, that is an error."""
    if problems and not usable:
        others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise InputError(printable(problems[0]) + others)
    for problem in problems:
        warnings.warn(f"left out {printable(problem)}", stacklevel=4)
    return usable


def find_runs(sources: Sources) -> list[Path | Run]:
    """The CSV file of each run, once. A run that has just begun has not written it yet."""
    found: dict[Path | Run, Path | Run] = {}
    empty = []
    for source in listed(sources):
        if isinstance(source, Run):
            found[source] = source
            continue
        path = Path(source).expanduser()
        if not path.exists():
            raise NothingYet(f"there is no {path}")
        files = list(_walk(path)) if path.is_dir() else [path]
        if not files:
            loose = min(path.glob("*.[cC][sS][vV]"), default=None)
            hint = f"; to read another file, name it, as in {loose}" if loose else ""
            empty.append(printable(f"there is no {PROGRESS} in or below {path}{hint}"))
        for file in files:
            found.setdefault(file.resolve(), file)
    if not found:
        raise NothingYet(empty[0] if empty else "no runs were given")
    for message in empty:
        warnings.warn(message, stacklevel=4)
    return list(found.values())


def _walk(root: Path) -> Iterator[Path]:
    seen = set()

    def warn(error: OSError) -> None:
        warnings.warn(printable(f"left out {error.filename}: {error.strerror}"), stacklevel=2)

    for directory, folders, files in os.walk(root, onerror=warn, followlinks=True):
        if (real := os.path.realpath(directory)) in seen:  # links may form a loop
            folders.clear()
            continue
        seen.add(real)
        # Hidden folders hold copies, such as Jupyter's checkpoints.
        folders[:] = sorted((name for name in folders if name[0] != "."), key=natural_order)
        if PROGRESS in map(str.lower, files) or {"variant.json", "metadata.json"} <= set(files):
            yield progress_file(Path(directory))
        elif {_SPINNING_UP_LOG, "config.json"} <= set(files):
            yield Path(directory, _SPINNING_UP_LOG)
        elif monitor := _only_monitor(Path(directory)):
            yield monitor


def _only_monitor(directory: Path) -> Path | None:
    """Find a folder's Monitor file. Several are not seeds, but as a rule the envs of one run."""
    files = list(directory.glob("*monitor.csv"))
    return files[0] if len(files) == 1 else None


def _open(file: Path) -> Run:
    """Read a run's variant and metadata, but not yet its columns."""
    is_spinning_up = file.name == _SPINNING_UP_LOG and file.with_name("config.json").is_file()
    if file.name.lower() != PROGRESS and not is_spinning_up and file != _only_monitor(file.parent):
        return Run(file, {}, {}, {})

    def first_of(*names: str) -> Settings:
        files = (file.with_name(name) for name in names)
        return next((read_json(candidate) for candidate in files if candidate.is_file()), {})

    try:
        # rllab writes params.json for a run without a variant.
        run = Run(
            file.parent, first_of("variant.json", "params.json"), first_of("metadata.json"), {}
        )
        run.flat_settings  # noqa: B018  (flattens the variant, which may recurse too deeply)
    except RecursionError:
        raise InputError(f"{file.parent}: its JSON is nested too deeply") from None
    return run


def _env_name(metadata: Settings) -> object:
    """The name that the env was given by. A nameless function's env has its id, or its class."""
    recorded = dict(leaves(metadata))
    name = recorded.get(("arguments", "env", "name"))
    if name not in ("<lambda>", "partial"):
        return name
    classes = recorded.get(("identity", "env", "classes")) or [name]
    return recorded.get(("identity", "env", "id")) or classes[-1]


def _as_text(settings: Settings) -> dict[str, str]:
    return {
        ".".join(keys): spelt_wrappers(value) if keys[-1] == "wrapper" else spelt(value)
        for keys, value in leaves(settings)
    }


def _is_value(text: str | None, value: Any) -> bool:
    if text is None:
        return False
    try:
        return text == spelt(value) or float(text) == float(value)
    except (TypeError, ValueError):
        if isinstance(value, str) and value.startswith("["):  # a list, from the command line
            with suppress(ValueError):
                value = json.loads(value)
        other = spelt(value).replace(" ", "")
        python = {"True": "true", "False": "false", "None": "null"}
        return text.replace(" ", "") in (other, python.get(other))


def _matching(runs: list[Run], where: Where) -> list[Run]:
    if not isinstance(where, Mapping | None):
        raise InputError(f"where must be a dict such as {{'algo': 'trpo'}}, not {where!r}")
    for key, value in (where or {}).items():
        settings = {run: run.flat_settings for run in runs}
        present = sorted({settings[run][key] for run in runs if key in settings[run]})
        if not present:
            raise unknown("key", key, list({k: 0 for run in runs for k in settings[run]}))
        values = [value, *value] if isinstance(value, list | tuple | set | range) else [value]
        runs = [run for run in runs if any(_is_value(settings[run].get(key), v) for v in values)]
        if not runs:
            raise NothingYet(
                printable(f"no run has {key}={value!r}; its values are {', '.join(present[:20])}")
            )
    return runs
