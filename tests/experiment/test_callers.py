"""What a run does to the program that calls it, and what that program may do to a run."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkit
from rlkit import load_progress, resume_experiment, run_experiment
from tests.helpers import small
from tests.toy_envs import Walk


def experiment(variant):
    small(**{"n_itr": 2} | variant).train()


def metadata(run):
    return json.loads(Path(run, "metadata.json").read_text())


def test_the_caller_draws_what_it_would_have_drawn_without_the_run():
    def draws_after(action):
        rlkit.set_seed(5)
        action()
        return random.random(), np.random.random(), torch.rand(()).item()

    assert draws_after(lambda: run_experiment(experiment, seed=1)) == draws_after(lambda: None)


@pytest.mark.parametrize(
    "second",
    [
        lambda: run_experiment(experiment, log_dir="second"),
        lambda: rlkit.train("vpg", "CartPole-v1", n_itr=1, batch_size=20, log_dir="second"),
        lambda: resume_experiment("second"),
    ],
    ids=["run_experiment", "train", "resume_experiment"],
)
@pytest.mark.filterwarnings("ignore:.*(cannot be pickled|cannot hold thread)")
def test_a_second_threads_run_is_refused_while_one_is_going(second):
    def start_another(algo, itr, row):
        with pytest.raises(ValueError, match="another thread has a run going"):
            thread.submit(second).result()

    with ThreadPoolExecutor(1) as thread:
        run_experiment(lambda _: small(n_itr=2).train([start_another]), log_dir="first")
        assert not Path("second").exists()
        later = thread.submit(run_experiment, experiment).result()
    for run in "first", later:
        assert load_progress(run)["Iteration"].tolist() == [0, 1]


class Quits(Walk):
    def step(self, action):
        sys.exit()


def test_a_run_fails_if_its_env_exits_and_finishes_if_its_launcher_does():
    with pytest.raises(ValueError, match=r"Quits.step .* called sys.exit\(\) before"):
        run_experiment(lambda _: small(env=Quits).train(), log_dir="env")
    with pytest.raises(SystemExit):
        run_experiment(lambda variant: sys.exit(experiment(variant)), log_dir="launcher")
    assert [metadata(run)["status"] for run in ("env", "launcher")] == ["failed", "finished"]


def test_a_resume_records_each_change_of_versions_once():
    run = run_experiment(experiment)
    older = metadata(run)
    now, older["versions"]["numpy"] = older["versions"]["numpy"], "1.0"
    (run / "metadata.json").write_text(json.dumps(older))
    for n_itr in 3, 4:
        resume_experiment(run, n_itr=n_itr, trusted=True)
    assert (run / "debug.log").read_text().count(f"numpy {now} instead of 1.0") == 1
    assert metadata(run)["versions"] == older["versions"]
    assert metadata(run)["version_changes"] == [{"after_iteration": 1, "versions": {"numpy": now}}]
