import errno
import json
import os
import resource
import signal
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import pytest

from rlkit import load_progress, load_snapshot, logger, make_env, run_experiment
from rlkit.run.directory import RunDirectory
from tests.helpers import ROOT, files_of, python, small, table
from tests.toy_envs import Forgetful


def run(name, at_itr_2=lambda: None, n_parallel=1, **arguments):
    def disturb(algo, itr, row):
        if itr == 2:
            at_itr_2()

    def fn(variant):
        small(**{"n_itr": 4, "whole_paths": False} | arguments).train([disturb])

    return run_experiment(fn, log_dir=name, seed=1, n_parallel=n_parallel, resume=True)


@cache
def undisturbed():
    return table(run("whole"))


def metadata(name):
    return json.loads(Path(name, "metadata.json").read_text())


@pytest.mark.parametrize(
    ("ending", "raised", "recorded"),
    [
        (signal.SIGTERM, SystemExit, "Terminated: received SIGTERM"),
        (signal.SIGINT, KeyboardInterrupt, "KeyboardInterrupt"),
    ],
)
def test_a_signal_leaves_an_interrupted_run_that_resumes_exactly(ending, raised, recorded):
    with pytest.raises(raised) as caught:
        run("run", lambda: signal.raise_signal(ending), n_parallel=2)
    assert getattr(caught.value, "code", 143) == 143 and not psutil.Process().children()
    assert (metadata("run")["status"], metadata("run")["error"]) == ("interrupted", recorded)
    assert "Interrupted. The last good iteration is 1" in Path("run/debug.log").read_text()
    assert "`rlkit resume " in caught.value.__notes__[-1]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert table(run("run")) == undisturbed()
    assert metadata("run")["status"] == "finished" and "error" not in metadata("run")


def test_a_run_that_is_interrupted_as_it_starts_can_be_resumed(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            "rlkit.run.directory._git_commit", lambda: signal.raise_signal(signal.SIGTERM)
        )
        run("run")
    assert table(run("run")) == undisturbed()


def test_a_second_sigterm_does_not_cut_the_clean_up_short():
    def fn(variant):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            Path("cleaned").touch()

    with pytest.raises(SystemExit):
        run_experiment(fn)
    assert Path("cleaned").exists()


def test_a_programs_own_sigterm_handler_stays_in_force():
    received = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        run("run", lambda: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert received == [signal.SIGTERM] and metadata("run")["status"] == "finished"


@contextmanager
def file_size_limit():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda n_bytes: resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("place", ["row", "snapshot"])
def test_a_full_disk_names_the_last_good_iteration_and_damages_nothing(place, monkeypatch):
    earlier = {}

    def fill():
        earlier.update(files_of("run"))
        monkeypatch.setattr("builtins.print", lambda *_, **__: None)  # pytest's file is large
        Path("run/debug.log").write_text("")
        limit(len(earlier["rows.jsonl"]) + 20 if place == "row" else 8000)

    with file_size_limit() as limit, pytest.raises(OSError) as caught:
        run("run", fill)
    assert "lack of disk space" in str(caught.value)
    assert "The last good iteration is 1" in str(caught.value)
    left = files_of("run")
    assert left.keys() == earlier.keys() - {".holder"} and load_snapshot("run")["itr"] == 1
    assert left["progress.csv"].startswith(earlier["progress.csv"])
    assert len(table("run")) == 1 + (2 if place == "row" else 3)
    assert table(run("run")) == undisturbed()


def test_a_full_disk_still_has_room_for_the_status(monkeypatch):
    sync = os.fsync

    def full_until_something_is_deleted(descriptor):
        if Path("run/.holder").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with pytest.raises(OSError, match="No space left"):
        run("run", lambda: monkeypatch.setattr(os, "fsync", full_until_something_is_deleted))
    assert metadata("run")["status"] == "failed" and "iteration is 1" in metadata("run")["error"]


def test_a_second_process_is_told_the_present_holder_not_an_earlier_one():
    Path(run("run"), "metadata.json").write_text(json.dumps(metadata("run") | {"pid": 1}))
    holder = rf"in use by process {os.getpid()} on {os.uname().nodename}, since 2"
    with RunDirectory(Path("run"), resume=True):
        for _ in range(2):
            with pytest.raises(ValueError, match=holder):
                run("run")


class Unforgiving(Forgetful):
    """Refuses one step when it is told to, as an env whose mask has changed would."""

    def step(self, action):
        if Path("refuse").exists():
            Path("refuse").unlink()
            raise KeyError("not allowed")
        return super().step(action)


@pytest.mark.parametrize("refuses", [False, True])
def test_a_resume_that_does_not_replay_says_so_and_starts_new_episodes(refuses):
    settings = {"env": make_env(Unforgiving, stop_chance=0), "n_envs": 1, "batch_size": 20}
    run("run", n_itr=2, **settings)
    if refuses:
        Path("refuse").touch()
    with pytest.warns(UserWarning, match=r"envs \[0\] did not replay"):
        run("run", n_itr=3, **settings)
    assert "this resume is not exact" in Path("run/debug.log").read_text()
    # Episodes take 15 steps. The cut one had 10, so going on with it would end two in 20 steps.
    assert load_progress("run")["NumTrajs"].tolist() == [1, 1, 1]


def test_logging_a_row_waits_for_the_disk_once_and_reads_no_file(monkeypatch):
    def fn(variant):
        logger.record_tabular("Iteration", 0)
        logger.dump_tabular()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", syncs.append)
            patch.setattr(Path, "read_bytes", None)
            for itr in range(1, 50):
                logger.record_tabular("Iteration", itr)
                logger.dump_tabular()

    syncs = []
    assert len(table(run_experiment(fn))) == 51 and len(syncs) == 49


def test_runs_killed_at_random_moments_resume_exactly():
    out = python(ROOT / "scripts/check_kills.py", "--kills", 4)
    assert "snapshot half written): same" in out
    assert out.endswith("4 of 4 resumed runs equal the undisturbed\n")
