"""From a trial's settings to its runs, and from the winner's to a config."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.checks import InputError
from rlkit.experiment.config import Config, check_path
from rlkit.experiment.launcher import check_sendable, needs_launcher, pack_launcher
from rlkit.experiment.presets import train_variant
from rlkit.experiment.runs import CompareOnly
from rlkit.experiment.settings import ArgumentError, checked_variant
from rlkit.experiment.sweep_processes import RunRequest, run_to_end
from rlkit.experiment.training import train
from rlkit.experiment.tuning_jobs import Job
from rlkit.experiment.tuning_spaces import with_drawn
from rlkit.experiment.tuning_study import Study, Trial
from rlkit.run.arguments import summarize
from rlkit.run.context import Context
from rlkit.run.directory import METADATA, describe_error, read_metadata
from rlkit.run.files import write_json
from rlkit.run.nested import Settings
from rlkit.training.scoring import Scorer

TRIALS, FINAL, BEST = "trials", "final", "best.json"
PATIENCE = 10  # a search ends if it begins with so many failures


@dataclass
class Runs:
    """Holds what all the runs of a search share."""

    fn: Callable[..., object]
    fixed: Settings
    config: Config
    trusted: bool
    options: Settings  # of run_experiment
    root: Path
    metric: str
    seed: int
    own_names: Iterable[str]  # the search's arguments, which a misspelt setting may be meant for

    def places(self, number: int, n_seeds: int, is_final: bool = False) -> dict[int, Path]:
        """Give the directories of a trial's runs, by seed.

        No two trials share a seed, but the best ones all get the same fresh seeds at the end.
        """
        first = 1000 * self.seed + (0 if is_final else 100 + number * n_seeds)
        folder = self.root / (FINAL if is_final else TRIALS)
        return {s: folder / f"trial={number},seed={s}" for s in range(first, first + n_seeds)}

    def call(self, settings: Settings, directory: Path | None) -> tuple[Any, Settings]:
        """Give a run's function and its whole variant. A preset run is built once, as a check."""
        variant = with_drawn(self.fixed, settings)
        if self.fn is not train:
            return self.fn, variant
        checked = checked_variant(
            variant, self.config, Context(), directory, self.own_names, self.trusted
        )
        return train_variant, checked[0]

    def job(self, trial: Trial, places: dict[int, Path]) -> Job:
        """Make a trial's job, in which only the first run may be pruned."""
        requests: list[RunRequest] = []
        try:
            for seed, directory in places.items():
                launcher = pack_launcher(*self.call(trial.settings, directory))
                scorer = Scorer(self.metric, () if requests else trial.bars)
                options = self.options | {"seed": seed}
                requests.append(RunRequest(directory, launcher, options, scorer=scorer))
        except ArgumentError:
            raise
        except InputError as error:
            return Job(trial, [], self.metric, describe_error(error))
        return Job(trial, requests, self.metric)

    def check_start(self, study: Study) -> None:
        """Refuse a new search whose directory is taken, or none of whose first trials can start."""
        if taken := [name for name in (METADATA, TRIALS, FINAL) if (self.root / name).exists()]:
            raise InputError(f"{self.root} holds {taken[0]} but no search; choose another log_dir")
        for n_left in reversed(range(PATIENCE)):
            settings = study.ask().settings
            try:
                return check_sendable(self.call(settings, None))
            except InputError as error:
                if isinstance(error, ArgumentError) or not n_left:
                    raise

    def refuse_other_code(self, study: Study, n_seeds: int) -> None:
        """Refuse to go on if the user's code no longer builds the run of the best trial."""
        for trial in study.ranked()[:1]:
            seed, directory = min(self.places(trial.number, n_seeds).items())
            if not (directory / METADATA).exists() or "algorithm" not in read_metadata(directory):
                return
            fn, variant = self.call(trial.settings, directory)
            if needs_launcher(fn, variant):
                launcher, options = pack_launcher(CompareOnly(fn), variant), self.options
                if failure := run_to_end(RunRequest(directory, launcher, options | {"seed": seed})):
                    raise InputError(
                        f"{self.root} holds a search of other code, so give this one a log_dir of "
                        f"its own. Trial {trial.number} says: {failure.partition('. Start')[0]}"
                    )

    def write_config(self, settings: Settings) -> str:
        """Write the settings without the presets, and say how to use the file."""
        path, advice = shlex.quote(str(self.root / BEST)), "Its variant is in"
        entries = with_drawn(self.fixed, settings)
        if self.fn is train:
            entries, advice = self.config.under(entries), "To train with it: rlkit train --config"
            path += " --trusted" * needs_launcher(*self.call(settings, None))
            if entries.get("init_from"):
                entries["init_from"] = check_path("init_from", entries["init_from"]).resolve()
            if self.config.repeats == (entries["algo"], entries["env"]):
                entries["exp_name"] = "best"  # which marks settings that need no presets
            for name, default in ("compiler", "auto"), ("n_learners", 1):
                if self.options[name] != default:
                    entries[name] = self.options[name]
        write_json(self.root / BEST, summarize(entries))
        return f"{advice} {path}"
