"""Runs that each format's release cut in mid-run open, come back whole, and go on."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkit
from rlkit import load_policy, load_progress, load_snapshot, resume_experiment
from tests.helpers import ROOT, table
from tests.released.launchers import N_ITR
from tests.released.record import (
    BASES,
    CUT_AT,
    PICKLED,
    as_tensors,
    own_values,
    public_state,
    running_episodes,
)

FIXTURES = sorted(ROOT.glob("tests/fixtures/cut-*/*"))
# Format 2 lacks the statistics of a single env's normalisers. The others' physics may give other
# bits on another CPU model.
MAY_NOT_REPLAY = ("env-normalizers", "mujoco", "command-sac", "command-dqn", "command-wrapper")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def fixture(request, monkeypatch):
    if request.param.name in ("script", "ppo-lstm-shared") and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds pickled code of Python 3.11")
    if request.param.name == "mujoco":
        pytest.importorskip("mujoco")
    if request.param.name in MAY_NOT_REPLAY:
        warnings.filterwarnings("ignore", ".*did not replay")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(request.param / "datasets"))
    shutil.copytree(request.param / "run", "run")
    return request.param


@pytest.fixture
def trained(monkeypatch):
    """The state of each algorithm at the end of its train(), with the run's generators."""
    states = []
    for base in BASES:

        def train(self, *arguments, original=base.train):
            original(self, *arguments)
            states.append(public_state(self))

        monkeypatch.setattr(base, "train", train)
    return states


def go_on(**arguments):
    """A run of `rlkit train` needs no trust, whatever its format."""
    is_of_train = "algo" in json.loads(Path("run/variant.json").read_text())
    resume_experiment("run", trusted=not is_of_train, **arguments)


def resumed(monkeypatch):
    """The algorithm and the callbacks of "run", as a resume has restored them."""
    calls = []
    for base in BASES:

        def train(self, callbacks=(), original=base.train):
            calls.append((self, callbacks))
            original(self, callbacks)

        monkeypatch.setattr(base, "train", train)
    go_on(n_itr=CUT_AT)
    return calls[0]


def having(file):
    found = [path for path in FIXTURES if (path / file).exists()]
    ids = [f"{path.parent.name}/{path.name}" for path in found]
    return pytest.mark.parametrize("fixture", found, ids=ids, indirect=True)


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
        task = {"task": "windy"} if fixture.name == "tasks" else {}
        assert rlkit.make_env(snapshot["env"], **task).build().reset(seed=0)
    for file in fixture.glob("run/*.pt"):
        policy = load_policy(file, trusted=True)
        policy = policy["a"] if fixture.name in ("dqn-team", "unlike-agents") else policy
        observation = policy.observation_space.sample()
        if fixture.name == "masks":
            observation["action_mask"][:] = 1
        action, _ = policy.get_action(observation)
        assert policy.action_space.contains(action)
    if fixture.name == "script":
        assert snapshot["doubled"].get_action([0.5, 0.5])[0].shape == (2,)


def test_its_state_comes_back_whole(fixture, trained):
    if fixture.name == "own-loop":
        pytest.skip("it has no algorithm")
    go_on(n_itr=CUT_AT)
    (state,) = trained
    assert_holds(state, torch.load(fixture / "state.pt"))


@having("values.pt")
def test_the_values_of_its_envs_callbacks_and_subclasses_come_back(fixture, monkeypatch):
    found = own_values(fixture.name, *resumed(monkeypatch))
    assert_holds(found, torch.load(fixture / "values.pt"))


@having("episodes.pt")
def test_its_running_episodes_go_on(fixture, monkeypatch):
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", ".*did not replay")
        found = running_episodes(resumed(monkeypatch)[0])
    if said and fixture.name in MAY_NOT_REPLAY:
        pytest.skip("its episodes do not replay to the same bits here")
    saved = torch.load(fixture / "episodes.pt")
    assert saved and found.keys() == saved.keys()
    assert_holds(found, saved)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", PICKLED)
def test_a_whole_algorithm_opens_with_all_its_values(name, version):
    folder = ROOT / f"tests/fixtures/format-{version}-algorithms"
    algo = load_snapshot(folder / f"{name}.pt", trusted=True)["algo"]
    saved = torch.load(folder / f"{name}-values.pt")
    assert saved["state"]["current_itr"] == 2
    assert_holds(public_state(algo), saved["state"])
    attributes = {key: getattr(algo, key) for key in saved["attributes"]}
    assert_holds(as_tensors(attributes), saved["attributes"])


def test_it_goes_on(fixture):
    before, weights = table("run")[: 1 + CUT_AT], load_snapshot("run", trusted=True)["policy"]
    if fixture.name != "own-loop":
        go_on(n_itr=CUT_AT + 1)  # so that the last row needs today's format too
    go_on(n_itr=None if fixture.name == "own-loop" else N_ITR)
    after, columns = table("run"), load_progress("run")
    assert [row[: len(before[0])] for row in after[: 1 + CUT_AT]] == before
    assert len(after) == 1 + N_ITR
    if fixture.name != "own-loop":
        assert columns["Iteration"].tolist() == list(range(N_ITR))
        work = columns["TotalUpdates" if fixture.name == "iql" else "TotalEnvSteps"]
        assert (np.diff(work) > 0).all()
        moved = load_policy("run", trusted=True).state_dict()
        assert any(not moved[name].equal(old) for name, old in weights.state_dict().items())
    if (fixture / "run/best.pt").exists():
        assert load_snapshot("run/best.pt")["itr"] == np.nanargmax(columns["EvalAverageReturn"])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_command_that_began_a_run_goes_on_with_the_presets_of_its_day(version):
    run = shutil.copytree(ROOT / f"tests/fixtures/cut-{version}/command/run", "run")
    command = {"log_dir": run, "resume": True, "seed": 1, "n_parallel": 1, "n_itr": N_ITR}
    with pytest.raises(ValueError, match="step_size was"):
        rlkit.train("trpo", "FrozenLake-v1", step_size=0.5, **command)
    rlkit.train("trpo", "FrozenLake-v1", **command)
    assert np.diff(load_progress(run)["TotalEnvSteps"]).tolist() == [24] * (N_ITR - 1)
