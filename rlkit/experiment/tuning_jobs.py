"""Running a search's trials, each run in a process of its own as in a sweep."""

import math
import time
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

import filelock

from rlkit.experiment.sweep_processes import (
    GRACE_SECONDS,
    POLL_SECONDS,
    LocalProcess,
    RunRequest,
    end_all,
)
from rlkit.experiment.tuning_study import Trial
from rlkit.logger.progress import read_record
from rlkit.run.directory import LOCK, METADATA, ROWS, describe_error, read_metadata
from rlkit.run.nested import Settings
from rlkit.training.scoring import SCORES, missing_metric, score_in


class Job:
    """Starts or resumes a trial's runs, one after another, until one is pruned or fails.

    error: why the trial has no runs, if its settings could not be built.
    """

    def __init__(
        self, trial: Trial, requests: list[RunRequest], metric: str, error: str | None = None
    ) -> None:
        self.trial, self.requests = trial, requests
        self.process: LocalProcess | None = None
        self._metric = metric
        self._status: str | None = None
        self._scores: list[float] = []
        self._error = error
        self._steps = self._run_all()

    def poll(self) -> bool:
        """Do what is due, and tell whether the job has ended."""
        next(self._steps, None)
        return self._status is not None

    def clock(self) -> int:
        """The time that the job has reached on the search's clock. Its end is no earlier."""
        n_checks = sum(len(_checks(request.directory)) for request in self.requests)
        return self.trial.clock + n_checks + len(self._scores)

    def conclude(self) -> Trial:
        """Write the outcome into the trial, which until then may be saved as running."""
        trial = self.trial
        trial.clock, trial.status = self.clock(), str(self._status)
        trial.scores, trial.error = self._scores, self._error
        trial.checks = _checks(self.requests[0].directory) if self.requests else []
        return trial

    def _run_all(self) -> Iterator[None]:
        for request in self.requests:
            failure = yield from self._run(request)
            if _metadata(request.directory).get("status") == "pruned":
                self._status = "pruned"
                return
            self._error = failure or self._take_score(request.directory)
            if self._error:
                break
        self._status = "failed" if self._error else "finished"

    def _run(self, request: RunRequest) -> Generator[None, None, str | None]:
        """Yield while the run goes on, and return its failure, if any."""
        request.directory.mkdir(parents=True, exist_ok=True)
        # The runs of a search that has just been killed may still be ending.
        with filelock.FileLock(request.directory / LOCK, GRACE_SECONDS + 5):
            pass
        for _ in range(2):  # a kill need not be the settings' fault, so it gets one resume
            if _metadata(request.directory).get("status") in ("finished", "pruned"):
                return None
            self.process = process = LocalProcess(request)
            while not process.is_done():
                yield
            if not process.has_died:
                break
        return process.failure

    def _take_score(self, directory: Path) -> str | None:
        """Keep a finished run's last value of the metric, or say why that is no score."""
        rows = read_record(directory / ROWS) if (directory / ROWS).exists() else []
        scores = [score for row in rows if (score := score_in(row, self._metric)) is not None]
        if not scores:
            return describe_error(missing_metric(self._metric, rows[-1] if rows else {}))
        if not math.isfinite(scores[-1]):
            return f"its last {self._metric} is {scores[-1]}"
        self._scores.append(scores[-1])
        return None


def run_jobs(jobs: Iterator[Job], n_jobs: int, by_clock: bool) -> Generator[Trial, None, None]:
    """Run `n_jobs` at once, and yield each trial that has ended before taking the next job.

    by_clock: a job counts as ended only once the others have reached its time on the search's
        clock. The order is then the same in every repeat, however fast each process is.
    """
    running: list[Job] = []
    try:
        while running := [*running, *islice(jobs, n_jobs - len(running))]:
            ended = [job for job in running if job.poll()]
            if ended and (first := min(running if by_clock else ended, key=Job.clock)) in ended:
                running.remove(first)
                yield first.conclude()
            else:
                time.sleep(POLL_SECONDS)
    finally:
        end_all([job.process for job in running if job.process])


def _metadata(directory: Path) -> Settings:
    return read_metadata(directory) if (directory / METADATA).exists() else {}


def _checks(directory: Path) -> list[float]:
    return [score for _, score in _metadata(directory).get(SCORES, [])]
