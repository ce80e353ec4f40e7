import re
from pathlib import Path
from unittest import mock

import pytest

from rlkit import load_progress, resume_experiment, run_experiment, run_sweep
from rlkit.cli.main import main
from rlkit.experiment import sweeps
from tests.experiment.quick import quick, variant_of
from tests.helpers import small, table


def logged_words(run):
    """The log without its numbers and rules, which depend on the clock."""
    return re.findall(r"[A-Z][A-Za-z]+", (run / "debug.log").read_text())


def test_the_console_changes_what_is_shown_and_no_file(capsys):
    runs, shown = {}, {}
    for console in ("table", "line", "none"):
        runs[console] = quick(n_itr=2, batch_size=100, console=console, log_dir=f"{console}/run")
        shown[console] = "".join(capsys.readouterr())
    for read in table, variant_of, logged_words:
        assert read(runs["table"]) == read(runs["line"]) == read(runs["none"])
    assert shown["table"].count("AverageReturn") == 2 and shown["none"] == ""
    last_return = load_progress(runs["line"])["AverageReturn"][-1]
    assert "AverageReturn" not in shown["line"] and shown["line"].count("\n") == 3
    assert shown["line"].rstrip().endswith(f"| 200 steps, return {last_return:.5g}, 00:00 left")


@pytest.mark.parametrize("console", ["table", "line", "none"])
def test_the_samplers_own_bar_goes_with_the_tables_alone(console, monkeypatch):
    monkeypatch.setattr("sys.stderr", mock.Mock(isatty=lambda: True))
    with mock.patch("rlkit.samplers.vectorized.tqdm") as bar:
        bar().__enter__().n = 0
        bar.reset_mock()
        quick(console=console)
    assert bar.called == (console == "table")


def test_a_resumed_bar_begins_where_the_run_stopped_unless_the_console_is_changed(capsys):
    run = quick(console="line")
    capsys.readouterr()
    resume_experiment(run, n_itr=4)
    assert re.search(r"\r 25%.* 32 steps", capsys.readouterr().out)
    assert main(["resume", str(run), "--n-itr", "5", "--console", "none"]) == 0
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("console", "n_lines"), [("table", 9), ("line", 3), ("none", 0)])
def test_a_sweeps_console_is_its_own_terminal(console, n_lines, capsys, monkeypatch):
    class Ended:
        failure = None

        def __init__(self, request):
            assert request.options["console"] == "table"  # for output.log

        def is_done(self):
            return True

    monkeypatch.setattr(sweeps, "LocalProcess", Ended)
    run_sweep(print, {"a": [1, 2]}, console=console, n_jobs=2)
    shown = capsys.readouterr().out
    assert shown.count("\n") == n_lines and ("100%" in shown) == (console == "line")


def test_a_finished_algorithm_says_so_and_its_advice_works(capsys):
    algo = small(n_itr=1)
    algo.train()
    assert "finished" not in capsys.readouterr().out
    algo.train()
    exec(re.search(r"has already finished.* as in (.*?),", capsys.readouterr().out)[1])
    algo.train()
    assert algo.current_itr == 2


def test_a_finished_run_says_so_and_its_advice_works(capsys):
    run = quick(n_itr=None, n_timesteps=32)
    resume_experiment(run)
    command = re.search(r"has already finished.*`rlkit (.*)`", capsys.readouterr().out)[1]
    assert main(command.split()) == 0
    assert load_progress(run)["TotalEnvSteps"].tolist() == [32, 64]


def test_a_stopped_algorithm_and_a_run_without_a_snapshot_say_why(capsys):
    algo, stop = small(), [lambda *_: True]
    algo.train(stop)
    algo.train(stop)
    assert "a callback or target_return stopped it" in capsys.readouterr().out
    for _ in range(2):
        run_experiment(len, log_dir=Path("run"), resume=True)
    assert "has already finished. To go on, start a new run" in capsys.readouterr().out
