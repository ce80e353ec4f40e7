"""Runs that each format's release cut in mid-run open, come back whole, and go on as the uncut."""

import shutil
import sys

import numpy as np
import pytest
import torch

import rlkit
from rlkit import load_policy, load_progress, load_snapshot, resume_experiment
from tests.helpers import ROOT, table
from tests.released.launchers import N_ITR
from tests.released.record import CUT_AT, public_state

FIXTURES = sorted(ROOT.glob("tests/fixtures/cut-*/*"))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def fixture(request):
    if request.param.name in ("script", "ppo-lstm-shared") and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds pickled code of Python 3.11")
    shutil.copytree(request.param / "run", "run")
    return request.param


@pytest.fixture
def trained(monkeypatch):
    """The algorithms whose train() was called."""
    algos = []
    for base in (rlkit.BatchPolopt, rlkit.OffPolicyPolopt):

        def train(self, *arguments, original=base.train):
            algos.append(self)
            original(self, *arguments)

        monkeypatch.setattr(base, "train", train)
    return algos


def assert_holds(found, saved, where="state"):
    """`found` may have more keys, as a later torch's optimizers do."""
    if isinstance(saved, dict):
        for key in saved:
            assert_holds(found[key], saved[key], f"{where}[{key!r}]")
    elif isinstance(saved, list):
        for index, pair in enumerate(zip(found, saved, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif torch.is_tensor(saved):
        assert found.dtype == saved.dtype and found.equal(saved), where
    else:
        assert found == saved, where


def test_its_snapshots_open(fixture):
    snapshot = load_snapshot("run", trusted=True)
    assert snapshot["itr"] == CUT_AT - 1
    if fixture.name != "own-loop":
        saved = torch.load(fixture / "state.pt")
        assert_holds(load_policy("run", trusted=True).state_dict(), saved["policy"])
        if "baseline" in saved:
            assert_holds(snapshot["baseline"].state_dict(), saved["baseline"])
        assert snapshot["env"].build().reset(seed=0)
    for file in fixture.glob("run/*.pt"):
        policy = load_policy(file, trusted=True)
        policy = policy["a"] if fixture.name == "dqn-team" else policy
        action, _ = policy.get_action(policy.observation_space.sample())
        assert policy.action_space.contains(action)
    if fixture.name == "script":
        assert snapshot["doubled"].get_action([0.5, 0.5])[0].shape == (2,)


def test_its_state_comes_back_whole(fixture, trained):
    if fixture.name == "own-loop":
        pytest.skip("it has no algorithm")
    resume_experiment("run", n_itr=CUT_AT)
    (algo,) = trained
    assert_holds(public_state(algo), torch.load(fixture / "state.pt"))


def test_it_goes_on_as_the_uncut_run_did(fixture):
    before = table("run")[: 1 + CUT_AT]
    if fixture.name != "own-loop":
        resume_experiment("run", n_itr=CUT_AT + 1)  # so that the last row needs today's format too
    resume_experiment("run", n_itr=None if fixture.name == "own-loop" else N_ITR)
    resumed, uncut = load_progress("run"), load_progress(fixture / "uncut.csv")
    assert [row[: len(before[0])] for row in table("run")[: 1 + CUT_AT]] == before
    # A3C begins new episodes. For the others, another CPU or a new rounding moves the last digits.
    columns = ["Iteration", "TotalEnvSteps"] if fixture.name == "a3c" else uncut
    for column in (column for column in columns if "Time" not in column):
        np.testing.assert_allclose(resumed[column], uncut[column], 2e-3, 1e-5, err_msg=column)
    if (fixture / "run/best.pt").exists():
        best = load_snapshot("run/best.pt")
        assert best["itr"] == uncut["EvalAverageReturn"].argmax()
