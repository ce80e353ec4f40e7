import json
from pathlib import Path

import pytest
import torch

from rlkit import load_progress, load_snapshot, logger, run_experiment
from tests.helpers import files_of, small, table


def train(variant):
    small(**variant).train()


def read(run, name):
    return json.loads((Path(run) / name).read_text())


def test_the_directory_holds_the_runs_files():
    run = run_experiment(train, {"step_size": 0.02}, "walk", "one", seed=4)
    assert run == Path("data/walk/one").resolve()
    names = {"progress.csv", "variant.json", "metadata.json", "params.pt", "launcher.pkl"}
    assert set(files_of(run)) == names | {"rows.jsonl"}
    assert read(run, "variant.json") == {"step_size": 0.02, "seed": 4, "exp_name": "one"}
    metadata = read(run, "metadata.json")
    assert (metadata["status"], metadata["algorithm"]) == ("finished", "TRPO")
    assert metadata["arguments"]["step_size"] == 0.02 and metadata["arguments"]["discount"] == 0.99
    assert metadata["versions"]["torch"] == torch.__version__
    assert "AverageReturn" in (run / "debug.log").read_text()


def test_a_drawn_seed_is_recorded_and_repeats_the_run():
    first, other = run_experiment(train), run_experiment(train)
    again = run_experiment(train, seed=read(first, "variant.json")["seed"])
    assert table(first) == table(again) != table(other)


def test_the_learner_has_one_thread_and_gives_the_others_back():
    torch.set_num_threads(2)
    run = run_experiment(lambda v: logger.save_itr_params(0, {"n": torch.get_num_threads()}))
    assert (load_snapshot(run)["n"], torch.get_num_threads()) == (1, 2)


def test_the_last_iteration_is_saved_whatever_the_gap():
    run = run_experiment(train, {"n_itr": 6}, snapshot_mode="gap", snapshot_gap=4)
    kept = {file.name: load_snapshot(file)["itr"] for file in run.glob("*.pt")}
    assert kept == {"itr_0.pt": 0, "itr_4.pt": 4, "params.pt": 5}


def test_a_run_is_never_overwritten():
    before = files_of(run_experiment(train, log_dir="run"))
    with pytest.raises(FileExistsError, match="already holds a run"):
        run_experiment(train, log_dir="run")
    assert files_of("run") == before


def test_another_programs_results_are_never_overwritten():
    Path("progress.csv").write_text("a\n1\n")
    with pytest.raises(FileExistsError, match=r"progress\.csv"):
        run_experiment(train, log_dir=".", resume=True)
    assert Path("progress.csv").read_text() == "a\n1\n"


def test_a_live_runs_directory_is_locked():
    from rlkit.run.directory import RunDirectory

    def fn(variant):
        with pytest.raises(ValueError, match=r"in use by process \d+"):
            RunDirectory(logger.get_snapshot_dir(), resume=True).__enter__()
        logger.log("checked")

    assert "checked" in (run_experiment(fn) / "debug.log").read_text()


def test_a_failure_is_recorded_and_a_run_that_never_began_may_start_again():
    with pytest.raises(ValueError, match="discount"):
        run_experiment(train, {"discount": 2}, log_dir="run")
    assert read("run", "metadata.json")["status"] == "failed"
    assert "Traceback" in Path("run/debug.log").read_text()
    assert len(load_progress(run_experiment(train, log_dir="run"))["Iteration"]) == 3


def test_a_run_has_one_train():
    with pytest.raises(ValueError, match="one train"):
        run_experiment(lambda v: [train(v), train(v)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exp_name": "../up"}, "exp_name"),
        ({"resume": True}, "log_dir or an exp_name"),
        ({"snapshot_mode": "every"}, "snapshot_mode"),
        ({"n_parallel": 0}, "n_parallel"),
        ({"seed": 1, "variant": {"seed": 2}}, "variant's seed"),
    ],
)
def test_a_bad_argument_leaves_no_directory(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_experiment(train, **arguments)
    assert not list(tmp_path.iterdir())
