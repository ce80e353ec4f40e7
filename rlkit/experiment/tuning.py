"""A search over settings, which ends by running its best ones again on fresh seeds."""

import inspect
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from tabulate import tabulate

from rlkit import logger
from rlkit.checks import InputError, check_bool, check_choice, check_float, check_int, printable
from rlkit.experiment.config import check_path, read_config, with_config
from rlkit.experiment.runs import check_settings
from rlkit.experiment.sweep_processes import OUTPUT
from rlkit.experiment.training import train
from rlkit.experiment.tuning_jobs import Job, run_jobs
from rlkit.experiment.tuning_runs import BEST, FINAL, PATIENCE, TRIALS, Runs
from rlkit.experiment.tuning_spaces import Space, default_space, read_space, with_drawn
from rlkit.experiment.tuning_study import RECORD, Study, Trial
from rlkit.logger.console import progress_bar, using_console
from rlkit.logger.state import CONSOLES, state
from rlkit.run.arguments import summarize
from rlkit.run.context import current
from rlkit.run.directory import LOCK
from rlkit.run.files import StrPath
from rlkit.run.learners import torchrun_learners
from rlkit.run.nested import Settings, leaves
from rlkit.run.platforms import has_process_groups
from rlkit.run.signals import raising_on_sigterm
from rlkit.run.terminal import outliving_the_terminal

# A search ends if it begins with the same error twice, and that is of one of these kinds.
_MISTAKES = ("Metric", "Type", "Key", "Name", "Attribute", "Import", "ModuleNotFound")


class Best(NamedTuple):
    """A search's winner: its variant, its mean and its scores on the fresh seeds, and its file."""

    variant: Settings
    score: float
    scores: list[float]
    config: Path


@with_config
def tune(
    fn: Callable[..., object],
    space: Space | None = None,
    variant: Mapping[str, Any] | None = None,
    *,
    n_trials: int = 30,
    n_seeds: int = 1,
    n_best: int = 3,
    n_final_seeds: int = 3,
    metric: str = "EvalAverageReturn",
    prune_after: float = 0.25,
    seed: int = 1,
    log_dir: StrPath | None = None,
    n_jobs: int = 1,
    n_parallel: int = 1,
    n_learners: int = 1,
    snapshot_mode: str = "last",
    snapshot_gap: int = 1,
    compiler: str = "auto",
    console: str = "table",
    config: StrPath | None = None,
    trusted: bool = False,
) -> Best:
    """Search with Optuna for the settings with which `fn(variant)` scores highest.

    The same call goes on with a search that was stopped, or that now has more `n_trials`. It
    returns the winner's `variant`, its `score` and `scores` on fresh seeds, and its `config` file.

    fn: an experiment function; or `rlkit.train`, whose arguments the variant then holds.
    space: the ranges, as a dict or a TOML file; or a function from an Optuna trial to a dict of
        settings. For `rlkit.train`, it defaults to the algorithm's own.
    variant: the settings that all trials share. These are not searched.
    n_trials: settings to try (default: 30).
    n_seeds: runs of each trial, whose scores are averaged (default: 1).
    n_best: the best trials that are run again at the end (default: 3).
    n_final_seeds: the fresh seeds of each of those (default: 3).
    metric: the column whose last value is a run's score (default: EvalAverageReturn).
    prune_after: the share of a run from which it is stopped if it is behind the finished trials
        (default: 0.25; 1 for never).
    seed: seeds the search and its runs (default: 1).
    log_dir: by default `data/tune/ALGO_ENV`, or the function's name there.
    n_jobs: trials at once (default: 1).
    n_parallel: the workers of each run (default: 1).
    config, trusted: those of `train`. The file may also have these options, and a table `space`.
    """
    if not callable(fn):
        raise InputError(f"fn must be a function of the variant, not {fn!r}")
    if current().directory is not None or torchrun_learners() or not has_process_groups():
        raise InputError("tune needs Linux or macOS, and cannot be called in a run or by torchrun")
    if not isinstance(variant, Mapping | None):
        raise InputError(f"variant must be a dict of the fixed settings, not {variant!r}")
    if not isinstance(metric, str):
        raise InputError(f"metric must be the name of a column, not {metric!r}")
    n_trials, n_jobs = check_int("n_trials", n_trials), check_int("n_jobs", n_jobs)
    n_best, n_final_seeds = check_int("n_best", n_best), check_int("n_final_seeds", n_final_seeds)
    n_seeds, seed = check_int("n_seeds", n_seeds), check_int("seed", seed, at_least=0)
    n_learners = check_int("n_learners", n_learners)
    prune_after = check_float("prune_after", prune_after, 0, 1)
    check_choice("console", console, CONSOLES)
    options = check_settings(
        n_parallel, "process", snapshot_mode, snapshot_gap, "table", compiler, n_learners
    )
    fixed, file = dict(variant or {}), read_config(config)
    if "seed" in fixed:
        raise InputError("a search chooses its runs' seeds; give seed to tune, not in the variant")
    if fn is not train and file.entries:
        raise InputError(f"{min(file.entries)} in {file.file} is for a search of rlkit.train")
    shared = file.under(fixed)
    if space is None:
        # A run's variant has every setting, so only another kind of config can fix some.
        space = default_space(
            shared.get("algo") if fn is train else None, {} if file.repeats else shared
        )
    draw = read_space(space, fixed)
    name = f"{shared.get('algo')}_{shared.get('env')}" if fn is train else summarize(fn)
    name = re.sub(r"[^\w.-]", "-", name if isinstance(name, str) else "experiment")
    root = check_path("log_dir", Path("data/tune", name) if log_dir is None else log_dir).resolve()

    identity: Settings = {"seed": seed, "n_seeds": n_seeds, "metric": metric}
    identity["variant"] = {key: shared[key] for key in shared if key != "device"}
    trusted, own_names = check_bool("trusted", trusted), inspect.signature(tune).parameters
    runs = Runs(fn, fixed, file, trusted, options, root, metric, seed, own_names)
    if not (root / RECORD).exists():
        runs.check_start(Study(root, draw, seed, identity))
    with raising_on_sigterm(), outliving_the_terminal(), using_console(console), _locking(root):
        (study := Study(root, draw, seed, identity)).load()
        runs.refuse_other_code(study, n_seeds)
        _search(study, runs, n_trials, n_seeds, prune_after, n_jobs)
        return _choose(study, runs, n_best, n_final_seeds, n_jobs)


@contextmanager
def _locking(root: Path) -> Iterator[None]:
    root.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(root / LOCK, blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(f"{root} is in use by another search") from None
    with held:
        yield


def _search(
    study: Study, runs: Runs, n_trials: int, n_seeds: int, prune_after: float, n_jobs: int
) -> None:
    """Run the trials that have not ended."""
    unfinished = [trial for trial in study.trials if trial.status == "running"]
    n_ended, n_trials = len(study.trials) - len(unfinished), max(n_trials, len(study.trials))

    def jobs() -> Iterator[Job]:
        while unfinished or len(study.trials) < n_trials:
            trial = unfinished.pop(0) if unfinished else study.ask(prune_after)
            job = runs.job(trial, runs.places(trial.number, n_seeds))
            study.save()
            yield job

    def position() -> tuple[float, str]:
        best = "".join(f", best score {trial.score:.5g}" for trial in study.ranked()[:1])
        return n_ended / n_trials, f"{n_ended} of {n_trials} trials{best}"

    logger.log(f"Running {n_trials - n_ended} of {n_trials} trials in {runs.root}")
    with progress_bar(*position()) as update_bar, closing(run_jobs(jobs(), n_jobs, True)) as ended:
        for trial in ended:
            study.tell(trial)
            study.save()
            n_ended += 1
            if trial.error or state().console == "table":
                logger.log(f"Trial {trial.number} ({_describe(trial.settings)}) {_outcome(trial)}")
            update_bar(*position())
            if _is_hopeless(study.trials):
                break
    if not study.ranked():
        _give_up(study, runs.root)


def _is_hopeless(trials: list[Trial]) -> bool:
    errors = [trial.error or "" for trial in trials if trial.status != "running"]
    is_mistake = len(set(errors)) == 1 and errors[0].partition("Error:")[0] in _MISTAKES
    return all(errors) and len(errors) >= (2 if is_mistake else PATIENCE)


def _give_up(study: Study, root: Path) -> None:
    """Raise an error. The runs are set aside, so that the mended search starts afresh."""
    folders = (root / f"failed_{number}" for number in itertools.count(1))
    aside = next(folder for folder in folders if not folder.exists())
    if (root / TRIALS).exists():
        (root / TRIALS).rename(aside)
    (root / RECORD).unlink()
    ended = [trial for trial in study.trials if trial.status != "running"]
    raise InputError(
        f"none of the search's first {len(ended)} trials finished, so it ends. Each has its "
        f"{OUTPUT} in {aside}. Trial {ended[0].number} {_outcome(ended[0])}"
    )


def _choose(study: Study, runs: Runs, n_best: int, n_seeds: int, n_jobs: int) -> Best:
    """Run the best few settings on fresh seeds, and let those alone decide."""
    finalists: list[Trial] = []
    for trial in study.ranked():
        others = [other.params for other in finalists]
        if len(finalists) < n_best and trial.params not in others:
            finalists.append(trial)
    again = [
        (Trial(trial.number, trial.settings), {seed: directory})
        for trial in finalists
        for seed, directory in runs.places(trial.number, n_seeds, is_final=True).items()
    ]
    counts = Counter(trial.status for trial in study.trials)
    told = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    logger.log(f"Trials: {told}. Running the best {len(finalists)} on {n_seeds} fresh seeds")
    with closing(run_jobs(itertools.starmap(runs.job, again), n_jobs, False)) as ended:
        for run in ended:
            if run.error or state().console == "table":
                logger.log(f"Trial {run.number}, on a fresh seed, {_outcome(run)}")

    scores = {
        t.number: [run.score for run, _ in again if run.number == t.number] for t in finalists
    }
    means = {number: sum(each) / n_seeds for number, each in scores.items()}  # nan if one failed
    finalists.sort(key=lambda t: math.inf if math.isnan(means[t.number]) else -means[t.number])
    rows = [
        (
            t.number,
            _number(means[t.number]),
            ", ".join(map(_number, scores[t.number])),
            _number(t.score),
            _describe(t.settings),
        )
        for t in finalists
    ]
    headers = "trial", "score", "fresh seeds", "in the search", "settings"
    logger.log(tabulate(rows, headers, "plain", disable_numparse=True), with_timestamp=False)
    if math.isnan(mean := means[(winner := finalists[0]).number]):
        (runs.root / BEST).unlink(missing_ok=True)
        raise InputError(
            f"each of the best {len(finalists)} trials failed on a fresh seed; see the {OUTPUT} "
            f"files in {runs.root / FINAL}, or go on with a larger n_best"
        )
    advice = runs.write_config(winner.settings)
    logger.log(f"Trial {winner.number} is the best. {advice}", with_timestamp=False)
    variant = runs.config.under(with_drawn(runs.fixed, winner.settings))
    return Best(variant, mean, scores[winner.number], runs.root / BEST)


def _number(score: float) -> str:
    return "failed" if math.isnan(score) else f"{score:.5g}"


def _describe(settings: Settings) -> str:
    named = ((".".join(keys), value) for keys, value in leaves(summarize(settings)))
    parts = (f"{key}={x:.3g}" if isinstance(x, float) else f"{key}={x}" for key, x in named)
    return printable(", ".join(parts))


def _outcome(trial: Trial) -> str:
    if trial.status == "pruned" and trial.checks:
        return f"was pruned at {trial.checks[-1]:.5g}"
    if trial.status == "finished":
        return f"scored {trial.score:.5g}"
    return f"failed: {trial.error}" if trial.error else "was pruned"
