"""Stored runs know nothing of where rlkit's code lives."""

import pickletools
import re
import shutil
from pathlib import Path

import pytest
import torch

import rlkit
from rlkit import load_snapshot, logger, run_experiment
from rlkit.run import stable_names
from tests.helpers import ROOT, python, table, write_script
from tests.released import later_launchers, launchers

ALGORITHMS = launchers.ALGORITHMS | later_launchers.ALGORITHMS


def pickles_in(data):
    if isinstance(data, bytes) and data.startswith(b"\x80\x05\x95"):
        yield data
        for _, argument, _ in pickletools.genops(data):
            yield from pickles_in(argument)
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from pickles_in(item)


def test_every_listed_name_leads_to_code_that_goes_by_it():
    for name in stable_names._LOCATIONS.keys() - {
        "Encoded",
        "UntrustedEncoded",
    }:  # those are dicts now
        assert stable_names.stable_name(stable_names.find_by_name(name)) == name


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"subclass"}))
def test_a_built_in_part_is_stored_without_a_module_path(name):
    algo = ALGORITHMS[name]()
    algo.n_itr = 2
    if name != "a3c":  # its workers are slow to start
        algo.train()
    logger.set_snapshot_dir(".")
    logger.save_itr_params(0, {"algo": algo, "state": algo.state_dict()})
    pickles = list(pickles_in(torch.load("params.pt")))
    texts = {
        text for data in pickles for _, text, _ in pickletools.genops(data) if type(text) is str
    }
    assert "rlkit" in texts and not {text for text in texts if text.startswith("rlkit.")}
    assert type(load_snapshot(".", trusted=True)["algo"]) is type(algo)


def launcher(variant):
    def keep(algo, itr, row):  # so that snapshots hold pickles of built-in parts too
        algo.kept = rlkit.MLPPolicy(algo.env, (2,), hidden_nonlinearity=torch.nn.GELU)
        algo.kept_buffer = rlkit.ReplayBuffer(algo.env, 5)

    algo = ALGORITHMS[variant["name"]]()
    algo.n_itr = variant["n_itr"]
    algo.train([keep])


RESUME = """
    import sys, warnings
    import rlkit

    warnings.simplefilter("error", UserWarning)
    assert rlkit.MLPPolicy.__module__.startswith("rlkit.moved_networks.")
    for run in sys.argv[1:]:
        rlkit.resume_experiment(run, n_itr=4, trusted=True)
"""


def test_a_run_goes_on_exactly_after_modules_are_moved():
    runs = ["ppo-extra-losses", "ppo-lstm-shared", "dqn-prioritized"]
    for name in runs:
        for folder, n_itr in (name, 2), (f"whole/{name}", 4):
            run_experiment(launcher, {"name": name, "n_itr": n_itr}, log_dir=folder, seed=1)

    package = re.compile(r'(rlkit\.|")(networks|data|optimizers|envs)(?=\.\w)')
    shutil.copytree(ROOT / "rlkit", "rlkit", ignore=shutil.ignore_patterns("__pycache__"))
    for file in Path("rlkit").rglob("*.py"):
        file.write_text(package.sub(r"\1moved_\2", file.read_text()))
    for name in ("networks", "data", "optimizers", "envs"):
        Path("rlkit", name).rename(f"rlkit/moved_{name}")

    python(write_script(RESUME), *runs)
    for name in runs:
        assert table(name) == table(f"whole/{name}")
