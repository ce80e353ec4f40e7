"""Write the cut runs of the format that the installed rlkit has, into tests/fixtures/cut-N.

    python -m tests.released.record [NAME...]

Run it once for each new format version. It never writes over a run. With the name `algorithms`
it writes whole pickled algorithms, into tests/fixtures/format-N-algorithms.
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
from rlkit.envs.wrappers.learned import learned_with
from tests.released import format_3_launchers, later_launchers, launchers, stateful_launchers

ROOT = Path(__file__).parents[2]
MODULES = launchers, later_launchers, stateful_launchers, format_3_launchers
EXPERIMENTS = {name: module.experiment for module in MODULES for name in module.ALGORITHMS}
NAMES = [*EXPERIMENTS, *stateful_launchers.COMMANDS, "own-loop", "script", "command", "algorithms"]
PICKLED = ["trpo", "ppo-extra-losses", "acktr", "maml-ppo", "dqn-prioritized", "sac-her", "me-trpo"]
BASES = rlkit.BatchPolopt, rlkit.OffPolicyPolopt, rlkit.CEM, rlkit.CMAES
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
    counters += ("std", "value_range", "seen_range")
    state = {name: getattr(algo, name, None) for name in counters}
    names = "policy target baseline optimizer scheduler replay dynamics critics target_critics"
    names += " target_policy policy_optimizer qf_optimizer vf embedding"
    for name in names.split():
        if hasattr(part := getattr(algo, name, None), "state_dict"):
            state[name] = part.state_dict()
    if isinstance(algo, rlkit.CMAES):
        state["search"] = [algo.search.es.stds, algo.search.es.sm.covariance_matrix]
    state["normalizers"] = dict(learned_with(algo.policy).statistics)
    baseline = getattr(algo, "baseline", None)
    state["coefficients"] = getattr(baseline, "coefficients", None)
    if hasattr(baseline, "optimizer"):
        state["baseline optimizer"] = baseline.optimizer.state_dict()
    return as_tensors(state | {"torch": torch.get_rng_state()})


def own_values(name, algo, callbacks):
    """What the envs and the user's objects hold. Reading it changes them."""
    read = stateful_launchers.OWN_VALUES.get(name)
    return as_tensors(read and read(algo, callbacks))


def running_episodes(algo):
    """The step and the observation with which each env that was cut goes on."""
    paths = algo.sampler.obtain_samples(CUT_AT)
    cut = [path for path in paths if path["timesteps"][0]]
    return as_tensors({int(p["env_index"]): [p["timesteps"][0], p["observations"][0]] for p in cut})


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
    elif name in stateful_launchers.COMMANDS:
        rlkit.train(**stateful_launchers.COMMANDS[name], n_parallel=1, **options)
    elif name == "own-loop":
        rlkit.run_experiment(launchers.own_loop, {"name": name}, **options)
    else:
        if name == "iql":
            os.environ["MINARI_DATASETS_PATH"] = str(directory.with_name("datasets"))
            format_3_launchers.write_dataset()
        rlkit.run_experiment(EXPERIMENTS[name], {"name": name}, **options)


def start_and_die(name, directory, state_file):
    rows, callbacks = [], []

    def save(read, file):
        torch.save(read(), state_file.with_name(file))

    def die(row):
        rows.append(row)
        if len(rows) > CUT_AT:
            os._exit(0)

    for base in BASES:

        def state_dict(self, released=base.state_dict):
            torch.save(public_state(self), state_file)
            # Normalisers get their statistics from the policy, when the next batch begins.
            has_values = name in stateful_launchers.OWN_VALUES and name != "vector-normalizers"
            if self.current_itr == CUT_AT and has_values:
                in_a_process(save, lambda: own_values(name, self, *callbacks), "values.pt")
            if self.current_itr == CUT_AT and not self.whole_paths and name not in ("a3c", "iql"):
                in_a_process(save, lambda: running_episodes(self), "episodes.pt")
            return released(self)

        def train(self, given=(), released=base.train):
            callbacks.append(given)
            released(self, given)

        base.state_dict, base.train = state_dict, train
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
    if not (run / "launcher.pkl").exists():
        return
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


def pickle_algorithm(name):
    """The algorithm after two iterations, and beside it the values that it had."""
    rlkit.set_seed(1)
    algo = (launchers.ALGORITHMS | later_launchers.ALGORITHMS)[name]()
    algo.n_itr = 2
    algo.train()
    with tempfile.TemporaryDirectory() as scratch:
        rlkit.logger.set_snapshot_dir(scratch)
        rlkit.logger.save_itr_params(1, {"algo": algo})
        file = Path(scratch, "params.pt")
        version = torch.load(file)["format_version"]
        (folder := ROOT / f"tests/fixtures/format-{version}-algorithms").mkdir(exist_ok=True)
        with open(folder / f"{name}.pt", "xb") as kept:
            kept.write(file.read_bytes())
    torch.save(values_of(algo), folder / f"{name}-values.pt")


def values_of(algo):
    """The state of a whole algorithm, and its public attributes that are numbers or text."""
    plain = int | float | str | None
    public = {k: v for k, v in vars(algo).items() if k[0] != "_" and isinstance(v, plain)}
    state = {key: value for key, value in public_state(algo).items() if key != "torch"}
    return {"state": state, "attributes": as_tensors(public)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or NAMES:
        if name == "algorithms":
            for algorithm in PICKLED:
                in_a_process(pickle_algorithm, algorithm)
        else:
            record(name)
