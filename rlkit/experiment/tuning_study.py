"""A search's trials: drawing their settings with Optuna, and the record from which it goes on."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlkit.checks import InputError, import_extra
from rlkit.experiment.tuning_spaces import Draw
from rlkit.run.arguments import changes_between, describe_changes, summarize
from rlkit.run.files import read_json, write_json
from rlkit.run.nested import Settings
from rlkit.run.seeds import derive_seed
from rlkit.training.scoring import N_CHECKS

RECORD = "search.json"
_FINISHED_BEFORE_PRUNING = 3


@dataclass
class Trial:
    """One setting of a search, and what became of its runs.

    The search's clock counts checks, not seconds, so that it is the same in every repeat.
    """

    number: int
    settings: Settings
    params: dict[str, float] = field(default_factory=dict)  # as Optuna holds what it suggested
    bars: list[float | None] = field(default_factory=list)  # those of its first run's `Scorer`
    clock: int = 0  # at its start, and once it has ended, at its end
    status: str = "running"  # and then "finished", "pruned" or "failed"
    checks: list[float] = field(default_factory=list)  # its first run's scores on the way
    scores: list[float] = field(default_factory=list)  # the last one of each finished run
    error: str | None = None

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores) if self.status == "finished" else math.nan


class Study:
    """The trials so far. Optuna's study is in memory, and is made again from the record.

    identity: all that must stay the same for the search to go on.
    """

    def __init__(self, directory: Path, draw: Draw, seed: int, identity: Settings) -> None:
        self.trials: list[Trial] = []
        self._file, self._draw, self._seed = directory / RECORD, draw, seed
        self._identity, self._ranges = summarize(identity), Settings()
        self._optuna = optuna = import_extra("optuna")
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(direction="maximize")
        optuna.logging.set_verbosity(verbosity)
        self._asked: list[Any] = []

    def ask(self, prune_after: float = 1) -> Trial:
        """Draw the next trial. It is a function of the seed and of the trials so far."""
        number = len(self.trials)
        seed = derive_seed(self._seed, "search", number) % 2**32
        trial = Trial(number, *self._drawn_by(self._optuna.samplers.TPESampler(seed=seed)))
        trial.clock = max((other.clock for other in self.trials), default=0)
        trial.bars = [self._bar(check, prune_after) for check in range(N_CHECKS)]
        self.trials.append(trial)
        return trial

    def tell(self, trial: Trial) -> None:
        """Let the sampler learn from a trial that has ended."""
        asked = self._asked[trial.number]
        if trial.status == "finished":
            self._study.tell(asked, trial.score)
            return
        # The sampler would ignore a failed trial, and so try the like again. A pruned one with
        # no score ranks last.
        if trial.status == "pruned":
            for step, score in enumerate(trial.checks):
                asked.report(score, step)
        self._study.tell(asked, state=self._optuna.trial.TrialState.PRUNED)

    def _bar(self, check: int, prune_after: float) -> float | None:
        """Give the finished trials' median score at a check, as Optuna's `MedianPruner` does."""
        scores = [x for t in self.ranked() for x in t.checks[check : check + 1] if math.isfinite(x)]
        if (check + 1) / N_CHECKS < prune_after or len(scores) < _FINISHED_BEFORE_PRUNING:
            return None
        return statistics.median(scores)

    def ranked(self) -> list[Trial]:
        """List the finished trials, best first."""
        return sorted((t for t in self.trials if t.status == "finished"), key=lambda t: -t.score)

    def save(self) -> None:
        trials = [asdict(trial) for trial in self.trials]
        write_json(
            self._file, summarize(self._identity | {"space": self._ranges, "trials": trials})
        )

    def load(self) -> None:
        """Take up the directory's search, if there is one, and refuse it if it is another."""
        if not self._file.exists():
            return
        record = read_json(self._file)
        try:
            trials, ranges = [Trial(**each) for each in record.pop("trials")], record.pop("space")
        except (KeyError, TypeError) as error:
            raise InputError(f"{self._file} is damaged: {error!r}") from None
        self._refuse_changes(record, self._identity)
        for trial in trials:
            settings, _ = self._drawn_by(self._sampler_of(trial.params))
            drawn_from = {name: ranges.get(name) for name in (*self._ranges, *trial.params)}
            self._refuse_changes({"space": drawn_from}, {"space": self._ranges})
            self._refuse_changes(trial.settings, summarize(settings))
            trial.settings = settings  # the record has only the names of objects
            self.trials.append(trial)
            if trial.status != "running":
                self.tell(trial)

    def _refuse_changes(self, old: Settings, new: Settings) -> None:
        if changes := changes_between(old, new):
            raise InputError(
                f"{self._file.parent} holds another search: {describe_changes(changes)}. Give this "
                "one a log_dir of its own"
            )

    def _drawn_by(self, sampler: Any) -> tuple[Settings, dict[str, float]]:
        self._study.sampler = sampler
        self._asked.append(asked := self._study.ask())
        settings, params = self._draw(asked), {}
        for name, distribution in asked.distributions.items():
            self._ranges.setdefault(name, summarize(vars(distribution)))
            params[name] = distribution.to_internal_repr(asked.params[name])
        return settings, params

    def _sampler_of(self, params: dict[str, float]) -> Any:
        """Make a sampler that suggests these again, or anything where the space has changed."""

        def suggest(study: Any, trial: Any, name: str, distribution: Any) -> Any:
            if choices := getattr(distribution, "choices", ()):
                return choices[int(params.get(name, 0)) % len(choices)]
            return distribution.to_external_repr(params.get(name, distribution.low))

        sampler = self._optuna.samplers.RandomSampler()
        sampler.sample_independent = suggest
        return sampler
