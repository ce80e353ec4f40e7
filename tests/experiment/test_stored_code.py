"""`rlkit resume` runs stored code only if it is told to trust the run."""

import json
import os
import pickle
import re
import shlex
import shutil
from pathlib import Path

import gymnasium
import pytest

from rlkit import resume_experiment, run_experiment
from rlkit.cli.main import main
from tests.experiment.quick import quick, variant_of
from tests.helpers import ROOT, files_of, small, table


class Marker:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("marker"),)


def with_own_id():
    cart = "gymnasium.envs.classic_control:CartPoleEnv"
    gymnasium.register("Short-v0", cart, max_episode_steps=5)
    try:
        return quick(env="Short-v0")
    finally:
        del gymnasium.registry["Short-v0"]


WITH_CODE = {
    "launcher": lambda: run_experiment(lambda _: small(n_itr=1).train(), log_dir="a run"),
    "wrapper": lambda: quick(wrapper="tests.toy_wrappers:Affine"),
    "module": lambda: quick(env="tests.toy_envs:CartPole-v1"),
    "registered": with_own_id,
    "schedule": lambda: quick(learning_rate=lambda progress: 0.01),
}


@pytest.mark.parametrize("name", WITH_CODE)
def test_a_run_with_code_is_refused_with_a_command_that_works(name, capsys):
    before = files_of(run := WITH_CODE[name]())
    assert main(["resume", str(run), "--n-itr", "2"]) == 2 and files_of(run) == before
    command = re.search(r"`rlkit (.*)`", capsys.readouterr().err)[1]
    assert main(shlex.split(command)) == 0 and len(table(run)) == 3
    assert main(shlex.split(command)) == 0
    advice = re.search(r"already finished.*`rlkit (.*)`", capsys.readouterr().out)[1]
    assert main(shlex.split(advice)) == 0 and len(table(run)) == 5
    gymnasium.registry.pop("Short-v0", None)


@pytest.mark.parametrize("stored", [None, "format-1", "cut-1/command/run", "cut-2/command/run"])
def test_a_run_of_train_resumes_without_its_pickle(stored):
    if stored:
        shutil.copytree(ROOT / "tests/fixtures" / stored, "run")
    else:
        quick(log_dir="run", wrapper='gymnasium.wrappers:TimeLimit={"max_episode_steps": 5}')
        assert not Path("run/launcher.pkl").exists()
    Path("run/launcher.pkl").write_bytes(pickle.dumps(Marker()))
    assert len(table(resume_experiment("run", n_itr=6))) == 7 and not Path("marker").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_launchers_run_needs_trust_though_its_variant_names_an_algorithm(version):
    shutil.copytree(ROOT / f"tests/fixtures/cut-{version}/acktr/run", "run")
    variant = {"algo": "acktr", "env": "CartPole-v1", "policy": "mlp"} | variant_of("run")
    Path("run/variant.json").write_text(json.dumps(variant))
    with pytest.raises(ValueError, match="--trusted"):
        resume_experiment("run")


@pytest.mark.parametrize(
    "edit",
    [
        {"env": "planted:CartPole-v1"},
        {"eval_env": "planted:CartPole-v1"},
        {"wrapper": ["planted:Wrapper"]},
        {"wrapper": "planted:Wrapper"},
        {"env_args": {"id": ["planted:CartPole-v1"]}},
    ],
)
def test_an_edited_variant_imports_no_module(edit, monkeypatch):
    run = quick()
    Path("planted.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    (run / "variant.json").write_text(json.dumps(variant_of(run) | edit))
    with pytest.raises(ValueError, match="--trusted"):
        resume_experiment(run, allow_changes=True)
    assert not Path("marker").exists()
