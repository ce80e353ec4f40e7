"""Opening a run without trust imports and runs nothing that its files name."""

import pickle
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from rlkit import (
    MLPPolicy,
    VectorizedSampler,
    load_policy,
    load_snapshot,
    logger,
    make_env,
    resume_experiment,
    run_experiment,
    save_policy,
    train,
)
from rlkit.cli.main import main
from tests.helpers import small, small_maml
from tests.toy_envs import Walk

NAME = "planted:CartPole-v1"
ESCAPE = "\x1b]0;title\x07"
COMMANDS = [
    ["eval", "--episodes", "1"],
    ["adapt", "--n-tasks", "1", "--paths-per-task", "1", "--steps", "0"],
]


class Nesting(Walk):
    """Builds whatever env its argument names, as compatibility wrappers do."""

    def __init__(self, inner=None):
        super().__init__()
        while inner is not None and not isinstance(inner, str):
            inner = next(iter(inner))
        if inner is not None and not Path(inner).is_absolute():
            gymnasium.make(inner)


@pytest.fixture(autouse=True)
def planted(tmp_path, monkeypatch):
    """A module that can be imported, and an env with an id."""
    Path("planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec("Nesting-v0", Nesting, max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    yield
    sys.modules.pop("planted", None)


def stored_run(algo=small_maml, env="Nesting-v0"):
    run_experiment(lambda _: algo(env=env, n_itr=1).train(), log_dir="run", seed=1)
    return torch.load("run/params.pt")


def open_in_every_way(content):
    torch.save(content, "edited.pt")
    for load in (load_policy, load_snapshot):
        with suppress(ValueError):
            load("edited.pt")
    return [main([name, "edited.pt", *flags]) for name, *flags in COMMANDS]


def as_numpy(kind, text, shape):
    return {"__rlkit__": kind, "data": [text], "dtype": "<U40", "shape": shape}


@pytest.mark.parametrize(
    "text", [NAME, "planted:/x", "planted://x", "planted.a/b:x", as_numpy("scalar", NAME, ())]
)
def test_stored_text_in_the_place_of_an_env_imports_nothing(text, capsys):
    content = stored_run()
    params = content["params"]
    assert open_in_every_way(content) == [0, 0]
    for holder, key in (params, "env"), (params["policy"]["data"], "env_spec"):
        holder[key] = text
        assert open_in_every_way(content) == [2, 2]
        assert "planted" not in sys.modules
    assert main(["export", "edited.pt", "-o", "policy.onnx"]) == 2
    assert "planted" not in sys.modules
    assert capsys.readouterr().err.count("--trusted") == 5


def test_no_entry_of_a_snapshot_can_name_a_module():
    def edits(data):
        if isinstance(data, dict):
            for key, item in list(data.items()):
                data[key] = NAME
                yield key
                data[key] = item
                if key not in ("state", "low", "high"):
                    yield from edits(item)

    content = stored_run() | {"resume": {}}
    for key in edits(content["params"]):
        torch.save(content, "edited.pt")
        with suppress(Exception):
            load_policy("edited.pt")
        with suppress(Exception):
            make_env(load_snapshot("edited.pt")["env"]).build()
        assert "planted" not in sys.modules, key


@pytest.mark.parametrize(
    "inner",
    [
        NAME,
        [(NAME,)],
        {NAME},
        {NAME: 1},
        {"__rlkit__": "deque", "items": [NAME], "maxlen": None},
        as_numpy("scalar", NAME, ()),
        as_numpy("array", NAME, (1,)),
    ],
)
def test_an_envs_stored_arguments_import_nothing(inner):
    content = stored_run()
    content["params"]["env"]["data"]["kwargs"] = {"inner": inner}
    assert open_in_every_way(content) == [2, 2]
    assert "planted" not in sys.modules
    assert main(["eval", "edited.pt", "--trusted"]) == 0
    assert "planted" in sys.modules


def test_text_within_an_algorithms_stored_state_imports_nothing_either():
    content = stored_run()
    policy = content["params"]["policy"]
    policy["data"] = {"__rlkit__": "encoded", "data": policy["data"] | {"env_spec": NAME}}
    assert open_in_every_way(content) == [2, 2]
    assert "planted" not in sys.modules


def test_a_path_with_a_colon_needs_no_trust(tmp_path):
    stored_run(small, make_env("Nesting-v0", inner=str(tmp_path / "12:30.xml")))
    assert main(["eval", "run"]) == 0


def test_text_with_a_colon_is_read_and_stored_again_as_it_was():
    algo = small()
    algo.note = "at 12:30"
    (other := small()).note = None
    notes = {"text": "a:b", "keys": {"a:b": deque(["c:d"])}, "state": algo.state_dict()}
    for folder in ("first", "second"):
        logger.set_snapshot_dir(folder)
        logger.save_itr_params(0, notes | {"array": np.array(["a:b", "c"])})
        notes = load_snapshot(folder)
    assert (notes["text"], notes["keys"]) == ("a:b", {"a:b": deque(["c:d"])})
    assert notes["array"].tolist() == ["a:b", "c"]
    other.load_state_dict(notes["state"])
    assert other.note == "at 12:30"


def test_an_escape_sequence_in_a_column_name_stays_text(capsys):
    def record(algo, itr, row):
        logger.record_tabular(f"Column{ESCAPE}", itr)
        logger.record_tabular("Text", ESCAPE)

    run_experiment(lambda _: small(n_itr=2).train([record]), log_dir="run")
    assert main(["compare", "run", "-y", "Missing"]) == 2
    assert main(["compare", "run", "-y", f"Column{ESCAPE}"]) == 0
    shown = "".join(capsys.readouterr()) + Path("run/debug.log").read_text()
    assert r"Column\x1b]0;title\x07" in shown and "\x1b" not in shown


@pytest.mark.parametrize("node", ["part", "pickle"])
def test_an_escape_sequence_in_a_snapshot_stays_text(node, capsys):
    content = torch.load(save_policy(MLPPolicy(Walk, ()), "policy.pt"))
    content["params"]["policy"] = {"__rlkit__": node, "name": ESCAPE, "type": ESCAPE}
    assert open_in_every_way(content) == [2, 2]
    shown = capsys.readouterr().err
    assert r"\x1b]0" in shown and "\x1b" not in shown


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("place", ["algorithm", "env", "calls"])
def test_a_resume_without_trust_opens_no_code_in_the_saved_state(place, monkeypatch):
    code = pickle.dumps({("self",): {"changed": {"extra": Touching()}, "new": ["extra"]}})
    released = VectorizedSampler.state_dict

    def state_dict(sampler):
        state = released(sampler)
        if place == "env":
            state["envs"][0]["now"]["links"]["data"] = code
        elif place == "calls":
            state["calls"]["messages"] = [code]
        return state | {"extra": Touching()} if place == "algorithm" else state

    with monkeypatch.context() as patch:
        patch.setattr(VectorizedSampler, "state_dict", state_dict)
        train("vpg", "CartPole-v1", n_itr=1, batch_size=20, n_parallel=1, log_dir="run")
    with pytest.raises(ValueError, match=r"could run code.*--trusted"):
        resume_experiment("run", n_itr=2)
    assert not Path("ran").exists()
