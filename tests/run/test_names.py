"""Stored runs know nothing of where rlkit's code lives, or of what its attributes are called."""

import importlib
import pickletools
import pkgutil
import re
import shutil
from collections import deque
from pathlib import Path

import gymnasium
import pytest
import torch

import rlkit
from rlkit import load_snapshot, logger, run_experiment
from rlkit.run import names
from rlkit.run.keys import keys_of
from tests.helpers import ROOT, python, table, write_script
from tests.released import later_launchers, launchers

ALGORITHMS = launchers.ALGORITHMS | later_launchers.ALGORITHMS
OF_LIBRARIES = {*vars(torch.nn.Module()), "_np_random", "_np_random_seed", "_shape"} | {
    *vars(gymnasium.Wrapper(gymnasium.Env()))
}


def our_classes():
    found = pkgutil.walk_packages(rlkit.__path__, "rlkit.")
    skipped = (
        "rlkit.__main__",
        "rlkit.cli",
        "rlkit.results",
        "rlkit.logger",
        "rlkit.envs.tasks.cheetah",
    )
    modules = [name for _, name, _ in found if not name.startswith(skipped)]
    values = (value for name in modules for value in vars(importlib.import_module(name)).values())
    return {value for value in values if isinstance(value, type) and names.is_ours(value)}


def declared(cls):
    keys = keys_of(cls)
    return {*keys.saved.values(), *keys.fixed.values(), *keys.transient, *keys.parts}


def parts_of(value, seen):
    """Every instance of a class of rlkit's that a pickle of `value` would hold."""
    if id(value) in seen:
        return
    seen[id(value)], children = value, []
    if names.is_ours(type(value)):
        yield value
    if isinstance(value, dict | list | tuple | deque):
        children = value.values() if isinstance(value, dict) else value
    elif names.is_ours(type(value)) or isinstance(value, torch.nn.Module):
        transient = keys_of(type(value)).transient
        children = [item for name, item in vars(value).items() if name not in transient]
    for child in children:
        yield from parts_of(child, seen)


def pickles_in(data):
    if isinstance(data, bytes) and data.startswith(b"\x80\x05\x95"):
        yield data
        for _, argument, _ in pickletools.genops(data):
            yield from pickles_in(argument)
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from pickles_in(item)


def test_every_listed_name_leads_to_code_that_goes_by_it():
    for name in names._LOCATIONS:
        assert names.stable_name(names.find_by_name(name)) == name


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"subclass"}))
def test_a_built_in_part_is_stored_without_a_private_name_or_a_module_path(name):
    algo = ALGORITHMS[name]()
    algo.n_itr = 2
    if name != "a3c":  # its workers are slow to start
        algo.train()
    for part in parts_of(algo, {}):
        is_optimizer = isinstance(part, torch.optim.Optimizer)  # which leaves most of itself out
        attributes = part.__getstate__() if is_optimizer else getattr(part, "__dict__", ())
        private = {key for key in attributes if key.startswith("_")}
        assert private - OF_LIBRARIES <= declared(type(part)), type(part)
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
    assert rlkit.MLPPolicy.__module__.startswith("rlkit.moved_policies.")
    for run in sys.argv[1:]:
        rlkit.resume_experiment(run, n_itr=4)
"""


def test_a_run_goes_on_exactly_after_private_attributes_are_renamed_and_modules_moved():
    runs = ["ppo-extra-losses", "ppo-lstm-shared", "dqn-prioritized"]
    for name in runs:
        for folder, n_itr in (name, 2), (f"whole/{name}", 4):
            run_experiment(launcher, {"name": name, "n_itr": n_itr}, log_dir=folder, seed=1)

    paths = (path for cls in our_classes() for path in declared(cls))
    private = {name for path in paths for name in path.split(".") if re.match("_[a-z]", name)}
    attribute = re.compile(rf"\b({'|'.join(private)})\b(?! import|\.py)")
    package = re.compile(r'(rlkit\.|")(policies|replay|optimizers|envs)(?=\.\w)')
    shutil.copytree(ROOT / "rlkit", "rlkit", ignore=shutil.ignore_patterns("__pycache__"))
    for file in Path("rlkit").rglob("*.py"):
        source = package.sub(r"\1moved_\2", file.read_text())
        file.write_text(source if file.stem == "migration" else attribute.sub(r"\1_2", source))
    for name in ("policies", "replay", "optimizers", "envs"):
        Path("rlkit", name).rename(f"rlkit/moved_{name}")

    python(write_script(RESUME), *runs)
    for name in runs:
        assert table(name) == table(f"whole/{name}")
