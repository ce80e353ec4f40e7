"""Write the cut runs of the format that the installed rlkit has, into tests/fixtures/cut-N.

    python -m tests.released.record [NAME...]

Run it once for each new format version. It never writes over a run.
"""

import copy
import json
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import rlkit
from tests.released import later_launchers, launchers

ROOT = Path(__file__).parents[2]
NAMES = [*launchers.ALGORITHMS, *later_launchers.ALGORITHMS, "own-loop", "script", "command"]
CUT_AT = 3  # the run dies after this iteration's row, and before its snapshot


def as_tensors(value):
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_tensors(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return torch.tensor(np.array(value))
    return copy.deepcopy(value)


def public_state(algo):
    """Weights, optimizer moments, counters, schedules and replay, as a user can read them."""
    counters = ("current_itr", "total_env_steps", "total_updates", "progress", "seed")
    counters += ("temperature", "total_imagined_steps", "real_paths", "adapted_weights")
    state = {name: getattr(algo, name, None) for name in counters}
    names = "policy target baseline optimizer scheduler replay dynamics critics target_critics"
    for name in [*names.split(), "target_policy", "policy_optimizer", "qf_optimizer"]:
        if hasattr(part := getattr(algo, name, None), "state_dict"):
            state[name] = part.state_dict()
    baseline = getattr(algo, "baseline", None)
    state["coefficients"] = getattr(baseline, "coefficients", None)
    if hasattr(baseline, "optimizer"):
        state["baseline optimizer"] = baseline.optimizer.state_dict()
    return as_tensors(state | {"torch": torch.get_rng_state()})


def start(name, directory):
    options = {"log_dir": directory, "seed": 1}
    if name == "command":
        sizes = {"batch_size": 24, "n_envs": 2, "n_itr": launchers.N_ITR, "n_parallel": 1}
        small = {"hidden_sizes": [4]}
        rlkit.train(
            "trpo", "FrozenLake-v1", policy_args=small, baseline_args=small, **sizes, **options
        )
    elif name == "script":
        source = Path(__file__).with_name("script.py").read_text()
        names = vars(sys.modules["__main__"])
        exec(compile(source, "script.py", "exec"), names)
        rlkit.run_experiment(names["experiment"], **options)
    elif name in later_launchers.ALGORITHMS:
        rlkit.run_experiment(later_launchers.experiment, {"name": name}, **options)
    else:
        function = launchers.own_loop if name == "own-loop" else launchers.experiment
        rlkit.run_experiment(function, {"name": name}, **options)


def start_and_die(name, directory, state_file):
    rows = []

    def die(row):
        rows.append(row)
        if len(rows) > CUT_AT:
            os._exit(0)

    for base in (rlkit.BatchPolopt, rlkit.OffPolicyPolopt):

        def state_dict(self, released=base.state_dict):
            torch.save(public_state(self), state_file)
            return released(self)

        base.state_dict = state_dict
    rlkit.logger.add_tabular_output(die)
    start(name, directory)


def in_a_process(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def forget_this_machine(run):
    for name in ("debug.log", ".lock", ".holder"):
        (run / name).unlink(missing_ok=True)
    metadata = json.loads((run / "metadata.json").read_text())
    metadata.update(command=["python"], host="host", pid=1, git_commit=None)
    (run / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
    launcher = pickle.loads((run / "launcher.pkl").read_bytes())
    own_ids = {key: entry for key, entry in launcher["registry"].items() if "Gusty" in key}
    launcher.update(sys_path=[], cwd=".", registry=own_ids)
    (run / "launcher.pkl").write_bytes(pickle.dumps(launcher))


def record(name):
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch, name)
        in_a_process(start_and_die, name, made / "run", made / "state.pt")
        forget_this_machine(made / "run")
        version = json.loads((made / "run/metadata.json").read_text())["format_version"]
        shutil.copytree(made, ROOT / f"tests/fixtures/cut-{version}" / name)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or NAMES:
        record(name)
