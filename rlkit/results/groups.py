"""Which runs are seeds of one experiment, and what to call them."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rlkit.checks import InputError, printable
from rlkit.results.columns import listing, unknown
from rlkit.results.labels import natural_order
from rlkit.results.runs import SYNONYMS, Run

Keys = str | Sequence[str] | None
T = TypeVar("T")

# These do not change what is learnt. The last three are in rllab's params.json.
_INCIDENTAL = {"seed", "exp_name", "n_parallel", "backend", "log_dir", "args_data", "variant_data"}
# A label shows these keys' values alone: "trpo", not "algo=trpo".
SELF_EVIDENT = (*SYNONYMS["algo"], *SYNONYMS["env"], "folder", "run")


def env_of(run: Run) -> str | None:
    settings = run.flat_settings
    return next((settings[key] for key in SYNONYMS["env"] if key in settings), None)


def seeds_repeat(runs: list[Run]) -> bool:
    seeds = [settings["seed"] for run in runs if "seed" in (settings := run.flat_settings)]
    return len(set(seeds)) < len(seeds)


@dataclass
class Group:
    panel: str
    label: str
    runs: list[Run]

    @property
    def envs(self) -> list[str]:
        return sorted({env for run in self.runs if (env := env_of(run))}, key=natural_order)

    @property
    def noun(self) -> str:
        """What to call its runs: "seed", unless two of them share one."""
        return "run" if seeds_repeat(self.runs) else "seed"


def warn_of_pooled_envs(groups: list[Group]) -> None:
    """Warn of a group that averages the raw returns of envs, whose scales differ."""
    if pooled := [group for group in groups if len(group.envs) > 1]:
        others = f" ({len(pooled)} groups pool envs)" if len(pooled) > 1 else ""
        message = (
            f"the group {pooled[0].label!r} pools the raw values of {listing(pooled[0].envs)}"
            f"{others}; --aggregate (aggregate=True) normalises each env's scores first"
        )
        warnings.warn(printable(message), stacklevel=4)


def partition(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    parts: dict[Hashable, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


class Grouping:
    """Sorts runs into panels and groups: by default by their env, and by all else but the seed.

    With `across_envs` a group has the runs of all envs, and there is one panel by default.
    """

    def __init__(
        self,
        runs: list[Run],
        group_by: Keys = None,
        split_by: Keys = None,
        across_envs: bool = False,
    ) -> None:
        self.runs = runs
        self._across_envs = across_envs
        self.settings: dict[Run, dict[str, str]] = {}
        paths = [Path(os.path.abspath(run.path)) for run in runs]
        root = Path(os.path.commonpath([path.parent for path in paths]))
        for run, path in zip(runs, paths, strict=True):
            name = path.relative_to(root)
            folder = name.with_suffix("") if path.is_file() else name.parent
            place = {"folder": folder.as_posix() if folder.name else root.name}
            self.settings[run] = place | {"run": name.as_posix()} | run.flat_settings
        variant_keys = list(dict.fromkeys(key for run in runs for key in run.flat_settings))
        self.keys = list(dict.fromkeys([*variant_keys, "folder", "run"]))
        self._given = None if group_by is None else self._checked("group_by", group_by)
        if split_by is None:
            envs = [key for key in SYNONYMS["env"] if key not in (self._given or ())]
            split_by = [] if across_envs else self._distinguishing(runs, envs, [])
        self.split_by = self._checked("split_by", split_by)
        self._algo = [
            key for key in SYNONYMS["algo"] if key in variant_keys and key not in self.split_by
        ]
        meaningful = [key for key in variant_keys if key.rpartition(".")[2] not in _INCIDENTAL]
        # Other settings may follow from a wrapper or a saved policy, so those are tried before.
        self._candidates = sorted(
            meaningful,
            key=lambda key: (key not in SELF_EVIDENT, key not in ("wrapper", "init_from")),
        )
        if across_envs:
            for family in self._split(runs, self._algo):
                for key in (key for key in meaningful if key not in SELF_EVIDENT):
                    self._join_values_by_env(family, key)

    def _join_values_by_env(self, runs: list[Run], key: str) -> None:
        """If each env has just one value that not all of them have, such as its preset or its own
        saved policy, those values count as one."""
        by_env = [{self.settings[r].get(key) for r in part} for part in partition(runs, env_of)]
        common = set.intersection(*by_env)
        if common and all(len(values - common) == 1 for values in by_env):
            for run in runs:
                if self.settings[run].get(key) not in common:
                    self.settings[run][key] = "by env"

    def _checked(self, name: str, keys: str | Sequence[str]) -> list[str]:
        keys = [keys] if isinstance(keys, str) else keys
        if not isinstance(keys, Sequence) or not all(isinstance(key, str) for key in keys):
            raise InputError(f"{name} must be a variant key or a list of them, not {keys!r}")
        for key in keys:
            if key not in self.keys:
                raise unknown("key", key, self.keys)
        return list(keys)

    def _split(self, runs: list[Run], keys: list[str]) -> list[list[Run]]:
        return partition(runs, lambda run: tuple(map(self.settings[run].get, keys)))

    def _distinguishing(
        self, runs: list[Run], candidates: list[str], known: list[str]
    ) -> list[str]:
        """The candidates that tell more runs apart than the keys before them do.

        That leaves out what only follows from another key, as presets follow from the algorithm.
        """
        keys, parts = [], self._split(runs, known)
        for key in candidates:
            finer = [piece for part in parts for piece in self._split(part, [key])]
            if len(finer) > len(parts):
                keys.append(key)
                parts = finer
        return keys

    def families(self) -> list[tuple[list[Run], list[str]]]:
        """The runs of each algorithm, with the keys that group them."""
        if self._given is not None:
            return [(self.runs, self._given)]
        families, envs = [], self._distinguishing(self.runs, list(SYNONYMS["env"]), self.split_by)
        for runs in self._split(self.runs, self._algo):
            varied = self._distinguishing(runs, self._candidates, self.split_by + envs)
            keys = self._algo + envs + varied
            # Equal variants in two folders are two experiments, unless their seeds add up.
            for part in self._split(runs, self.split_by + keys):
                if len(self._split(part, ["seed"])) < len(part):
                    keys += self._distinguishing(part, ["folder"], keys)
            families.append((runs, [k for k in keys if not (self._across_envs and k in envs)]))
        return families

    def prefix(self, key: str) -> str:
        """What a label has before a key's value.

        Of a nested key that is the last part, unless another key ends in that too.
        """
        if key in SELF_EVIDENT:
            return ""
        last = key.rpartition(".")[2]
        is_unique = sum(other.rpartition(".")[2] == last for other in self.keys) == 1
        return f"{last if is_unique else key}="

    def _label(self, run: Run, keys: list[str]) -> str:
        settings = self.settings[run]
        parts = [self.prefix(key) + settings[key] for key in keys if key in settings]
        return ", ".join(parts) or ", ".join(f"no {key}" for key in keys)

    def groups(self) -> list[Group]:
        envs = [key for key in SYNONYMS["env"] if key in self.keys]
        # One env for all runs is the title of their only panel.
        titles = self.split_by or (envs if len(self._split(self.runs, envs)) == 1 else [])
        families = self.families()
        groups = []
        for runs, keys in families:
            if len(families) == 1 and self._given is None and keys != self._algo:
                keys = keys[len(self._algo) :]
            for part in self._split(runs, self.split_by + keys):
                label = self._label(part[0], keys) or self._name(part)
                groups.append(Group(self._label(part[0], titles), label, part))
        return sorted(groups, key=lambda g: (natural_order(g.panel), natural_order(g.label)))

    def _name(self, runs: list[Run]) -> str:
        if len(self.runs) == 1:
            return self.settings[runs[0]]["run"]
        folders = {self.settings[run]["folder"] for run in self.runs}
        return folders.pop() if len(folders) == 1 else "all"
