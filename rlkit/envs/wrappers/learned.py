"""What an env's wrappers learn in training, and how that reaches other copies of the env.

gymnasium's `NormalizeObservation` and `NormalizeReward` keep statistics in each copy. A sampler
pools them: every copy begins a batch with the statistics of all earlier batches of all copies, so
the workers never wait for each other. Of any other wrapper, the state of env 0 stands for all.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.utils import RunningMeanStd, update_mean_var_count_from_moments

from rlkit.checks import InputError
from rlkit.envs.adapters.team import team_of
from rlkit.envs.copies.crawl import NORMALIZERS, EnvCrawl
from rlkit.envs.layers import UserEnv
from rlkit.envs.layers import layers as layers_of
from rlkit.envs.tasks.multitask import ShowsTask
from rlkit.run.object_contents import kind_of
from rlkit.run.trust import is_trusting, trusting
from rlkit.types import PlainData

Moments = tuple[np.ndarray, np.ndarray, float]  # a mean, a variance and a count
Batch = list[tuple[str, Moments, Moments]]  # a normaliser's name, its start, and what it then saw


@dataclass(frozen=True)
class Learned(PlainData):
    """What an env's wrappers have learned.

    statistics: those of each normaliser, under names such as "obs_rms 1".
    wrappers: the saved state of env 0's other wrappers, which runs code only if `is_trusted`.
        With several tasks, it has that of each one's first env under "by_task".
    """

    statistics: Mapping[str, Moments] = field(default_factory=dict)
    wrappers: dict[str, Any] | None = None
    is_trusted: bool = True

    def __bool__(self) -> bool:
        return bool(self.statistics or self.wrappers)

    def to_plain_data(self) -> dict[str, Any]:
        return {"statistics": dict(self.statistics), "wrappers": self.wrappers}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["statistics"], plain["wrappers"], is_trusting())


def learned_with(policy: Any) -> Learned:
    """What the wrappers learned while this policy was trained. It follows the policy to any env."""
    return getattr(policy, "__dict__", {}).get("learned_by_wrappers") or Learned()


def note_learned(policy: Any, learned: Learned) -> None:
    if (learned or learned_with(policy)) and hasattr(policy, "__dict__"):
        vars(policy)["learned_by_wrappers"] = learned


def refuse_unnormalized(trained: Iterable[str], now: Iterable[str]) -> None:
    """Refuse an env that lacks an observation normaliser of training. The arguments are names."""
    if any(name.startswith("obs") for name in set(trained) - set(now)):
        raise InputError(
            "the policy learns from what NormalizeObservation gives, but this env lacks that "
            "wrapper; put it around this env too, and it gets the statistics of training"
        )


def pooled(batches: Iterable[Batch]) -> dict[str, Moments]:
    """The statistics after a batch, from what each copy saw, in the envs' order."""
    found: dict[str, Any] = {}
    for name, start, seen in (entry for batch in batches for entry in batch):
        mean, var, count = found.get(name, start)
        found[name] = update_mean_var_count_from_moments(mean, var, count, *seen)
    return found


class PooledStatistics(RunningMeanStd):
    """A normaliser's statistics, which keep apart what they have seen in this batch."""

    def __init__(self, start: Moments, is_frozen: bool) -> None:
        self.mean, self.var, self.count = self.start = start
        self.is_frozen, self.last = is_frozen, np.zeros(0)
        self._n, self._sum, self._squares = 0, *np.zeros((2, *np.shape(self.mean)))

    def update(self, x: np.ndarray) -> None:
        self.last = x
        if not self.is_frozen:
            mean, var, count = self.start
            deviations = np.subtract(x, mean, dtype=float)
            self._n += len(x)
            self._sum = self._sum + deviations.sum(0)
            self._squares = self._squares + np.square(deviations).sum(0)
            self.count = count + self._n
            shift = self._sum / self.count
            self.mean = mean + shift
            self.var = np.maximum((count * var + self._squares) / self.count - shift**2, 0)

    def seen(self) -> Moments:
        shift = self._sum / max(self._n, 1)
        return (
            self.start[0] + shift,
            np.maximum(self._squares / max(self._n, 1) - shift**2, 0),
            self._n,
        )


def layers_within(env: UserEnv) -> list[UserEnv]:
    """List an env or a vector env, and then its wrappers from the inside out."""
    return layers_of(env)[::-1]


def _rows(env: UserEnv) -> Any:
    """The single envs within a vector env, if it has them in this process."""
    return getattr(env, "envs", ()) if isinstance(env, VectorEnv) else ()


def normalizers_of(env: UserEnv) -> Iterator[tuple[str, UserEnv, str]]:
    """Yield each normaliser's name, layer and attribute. A vector env's rows share their names."""
    layers = layers_within(env)
    counts = Counter[str]()
    for row in _rows(layers[0]):
        yield from (found := list(normalizers_of(row)))
        counts = Counter(attribute for _, _, attribute in found)
    for layer in layers:
        for attribute, classes in NORMALIZERS.items():
            if isinstance(layer, classes):
                counts[attribute] += 1
                yield f"{attribute} {counts[attribute]}", layer, attribute


def _may_learn(layer: UserEnv) -> bool:
    """Whether a wrapper, or a function that it calls, is the user's, and so may learn."""
    code = type(layer), vars(layer).get("func", type(layer))
    stock = "gymnasium.", "pettingzoo.", "rlkit."
    return not all(str(getattr(c, "__module__", "")).startswith(stock) for c in code)


def _chains(env: UserEnv) -> list[list[UserEnv]]:
    """The layers from the inside out, with a team's own; for a vector env, those of each row."""
    layers = layers_within(env)
    if rows := _rows(layers[0]):
        return [layers_within(rows[0]) + layers, *map(layers_within, rows[1:])]
    if team := team_of(env):
        outermost, base = team.inner_envs()[0], team.inner_envs()[-1]
        layers.insert(0, outermost)
        while layers[0] is not base and "env" in vars(layers[0]):
            layers.insert(0, layers[0].env)
    return [layers]


class _WrapperCrawl(EnvCrawl):
    """This crawl leaves out the other layers, and the generators, as each copy has its own."""

    def __init__(self, wrappers: list[UserEnv], layers: list[UserEnv]) -> None:
        self._others = set(map(id, layers)) - set(map(id, wrappers))
        super().__init__(wrappers)

    def kind_of(self, value: Any) -> str:
        is_left_out = id(value) in self._others or kind_of(value) == "generator"
        return "constant" if is_left_out else super().kind_of(value)

    def misfit(self, error: InputError) -> None:
        cause = str(error).replace(" from the snapshot", "")
        warnings.warn(f"this env's wrappers lack a part of what was learned: {cause}", stacklevel=1)


class Learners:
    """The layers of one new env, or vector env, that may learn."""

    def __init__(self, env: UserEnv) -> None:
        self.env, self.normalizers = env, list(normalizers_of(env))
        self.wrappers = [
            _WrapperCrawl(wrappers, layers)
            for layers in _chains(env)
            if (wrappers := list(filter(_may_learn, layers[1:])))
        ]
        self._task = next((x.task_name for x in layers_of(env) if isinstance(x, ShowsTask)), None)
        self._has_run = False

    def wrappers_state(self) -> dict[str, Any] | None:
        saved = self.wrappers[0].save() if self.wrappers else None
        return saved if saved and saved["roots"] else None

    @contextmanager
    def leaving_out(self, name: str | None) -> Iterator[None]:
        """An attribute that the block assigns, or has this name, was given and not learned."""
        layers = [crawl.objects[id(layer)] for crawl in self.wrappers for layer in crawl.layers]
        before = [anchor.read() for anchor in layers]
        yield
        for anchor, old in zip(layers, before, strict=True):
            given = {k for k, v in anchor.read().items() if k == name or v is not old.get(k)}
            anchor.skipped = {*anchor.skipped, *given}
            anchor.attributes = {
                k: v for k, v in (anchor.attributes or {}).items() if k not in given
            }

    def take(self, learned: Learned, is_frozen: bool) -> None:
        """Go on from what was learned. A normaliser that has learned nothing is not frozen."""
        if is_frozen:
            refuse_unnormalized(learned.statistics, (name for name, *_ in self.normalizers))
        for name, layer, attribute in self.normalizers:
            own = getattr(layer, attribute)
            start = own.mean, own.var, own.count
            if isinstance(own, PooledStatistics) or not self._has_run:  # else the user has set it
                start = learned.statistics.get(name, start)
            if np.shape(start[0]) != np.shape(own.mean):
                raise InputError(
                    f"{type(layer).__name__} has learned statistics of shape {np.shape(start[0])}, "
                    f"but this env's observations have shape {np.shape(own.mean)}"
                )
            setattr(
                layer, attribute, PooledStatistics(start, is_frozen and name in learned.statistics)
            )
        if saved := self.own_state_in(learned):
            with trusting(learned.is_trusted):
                for crawl in self.wrappers:
                    crawl.load(saved)

    def own_state_in(self, learned: Learned) -> dict[str, Any] | None:
        """The saved state of this env's wrappers. Of several tasks, each has its own."""
        saved = learned.wrappers
        return saved["by_task"].get(self._task) if saved and "by_task" in saved else saved

    def seen(self) -> Batch:
        self._has_run = True
        found = ((name, getattr(layer, attribute)) for name, layer, attribute in self.normalizers)
        return [(name, statistics.start, statistics.seen()) for name, statistics in found]

    def last_input(self) -> np.ndarray | None:
        """The newest observation before any normaliser, if one has been updated with it."""
        found = (
            layer.obs_rms for _, layer, attribute in self.normalizers if attribute == "obs_rms"
        )
        last = getattr(next(found, None), "last", ())
        return np.array(last) if len(last) else None
