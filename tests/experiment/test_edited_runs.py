"""A resume destroys no rows, trains on no other run's files, and changes nothing if it refuses."""

import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from rlkit import load_progress, run_experiment
from rlkit.cli.main import main
from tests.helpers import ENVIRONMENT, ROOT, small, small_dqn, table, write_script

PROGRESS = Path("run/progress.csv")


def run(name="run", n_itr=3, make=small, callbacks=(), seed=1, options=None, **arguments):
    def fn(variant):
        make(n_itr=n_itr, **arguments).train(callbacks)

    return run_experiment(fn, log_dir=name, seed=seed, resume=True, **options or {})


def every_file():
    files = (file for file in Path("run").rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


def assert_refused(capsys, message, *flags):
    before = every_file()
    capsys.readouterr()
    assert main(["resume", "run", "--n-itr", "6", "--trusted", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and every_file() == before


@pytest.mark.parametrize("other", [{"seed": 2}, {"discount": 0.5}, {}])
def test_another_runs_snapshot_is_refused(other, capsys):
    run()
    shutil.copy(run("sibling", **other) / "params.pt", "run")
    assert_refused(capsys, "written by another run")


def test_another_runs_snapshot_of_format_1_is_refused(capsys):
    shutil.copytree(ROOT / "tests/fixtures/cut-1/ppo/run", "run")
    shutil.copy(ROOT / "tests/fixtures/cut-1/ppo-extra-losses/run/params.pt", "run")
    assert_refused(capsys, "another run")


def test_another_runs_replay_file_is_refused(capsys):
    own = min(run(make=small_dqn).glob("replay/*"))
    shutil.copy(min(run("sibling", make=small_dqn, seed=2).glob("replay/*")), own)
    assert_refused(capsys, f"{own.name} is not the file that this run wrote")


def test_a_runs_own_earlier_snapshot_takes_it_back_and_the_later_rows_are_kept():
    before = table(run(options={"snapshot_mode": "all"}))
    shutil.copy("run/itr_0.pt", "run/params.pt")
    assert table(run(n_itr=2)) == before[:3]
    assert load_progress("run/dropped_rows_1.csv")["Iteration"].tolist() == [1, 2]


def test_the_rows_of_a_run_that_lost_its_snapshot_are_kept_in_a_named_file(capsys):
    def interrupt(algo, itr, row):
        if itr == 7:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        run(n_itr=9, callbacks=[interrupt])
    before = PROGRESS.read_bytes()
    Path("run/params.pt").unlink()
    run(n_itr=1)
    assert "run/dropped_rows_1.csv" in capsys.readouterr().out
    assert Path("run/dropped_rows_1.csv").read_bytes() == before and before.count(b"\n") == 8


@pytest.mark.parametrize("text", ['{"format_version": 1}', '{"format_version": 2}', "[]", "{"])
def test_damaged_metadata_is_refused_in_one_line(text, capsys):
    (run(n_itr=1) / "metadata.json").write_text(text)
    assert_refused(capsys, "metadata.json")


def test_a_refused_flag_or_argument_changes_no_file(capsys):
    run(n_itr=1)
    assert_refused(capsys, "device", "--device", "cuda:99")
    before = every_file()
    with pytest.raises(ValueError, match="discount"):
        run(discount=0.5)
    assert every_file() == before


WAITING = """
    import pathlib, sys, time
    from rlkit import run_experiment
    from tests.helpers import small

    def wait(algo, itr, row):
        print("waiting", flush=True)
        while not pathlib.Path("closed").exists():
            time.sleep(0.01)
        print("nobody reads this", file=sys.stderr)

    run_experiment(lambda _: small().train([wait]), log_dir="run", seed=1)
"""
OWN_TERMINAL = "import fcntl, termios; fcntl.ioctl(1, termios.TIOCSCTTY, 0)\n"


@pytest.mark.parametrize("terminal", [False, True], ids=["pipe", "terminal"])
def test_a_run_whose_output_is_closed_goes_on_and_its_files_are_whole(terminal):
    script = Path(write_script(WAITING))
    script.write_text(OWN_TERMINAL * terminal + script.read_text())  # so that it gets SIGHUP
    reader, writer = pty.openpty() if terminal else os.pipe()
    options = {"stdout": writer, "stderr": writer, "start_new_session": True}
    with subprocess.Popen([sys.executable, script], env=ENVIRONMENT, **options) as process:
        os.close(writer)
        try:
            with open(reader, "rb") as output:
                assert any(b"waiting" in line for line in output)
        finally:
            Path("closed").touch()
    assert process.returncode == 0
    assert table("run") == table(run("whole"))
    assert Path("run/debug.log").read_text().count("TotalEnvSteps") == 3
    assert '"finished"' in Path("run/metadata.json").read_text()
