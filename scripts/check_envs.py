"""Try `rlkit train`, `rlkit resume` and `rlkit eval` on envs from other packages.

    python scripts/check_envs.py --venvs /tmp/rlkit-envs --reuse
    python scripts/check_envs.py --venvs /tmp/rlkit-envs --reuse MiniGrid highway

It installs the envs' packages into virtual environments in `--venvs`, and prints their versions and
a Markdown table with a row for each env. The runs are too short to learn anything. The exit status
is 1 if any env does not do what is expected of it. Linux and macOS only.
"""

import argparse
import csv
import importlib.metadata
import math
import multiprocessing
import os
import re
import shlex
import site
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# The packages of each virtual environment. gymnasium-robotics fails an assertion on MuJoCo 4.2.
PACKAGES = {
    "most": [
        "gymnasium[box2d,jax,mujoco]",
        "pettingzoo[butterfly,sisl]",
        "mpe2",
        "ale-py",
        "opencv-python-headless",
        "minigrid",
        "highway-env",
        "shimmy[dm-control]",
        "dm-control",
        "mujoco",
    ],
    "robotics": ["gymnasium-robotics", "mujoco==3.3.0"],
}
SECONDS_PER_COMMAND = 300


class Trial(NamedTuple):
    env: str
    algo: str
    flags: str = ""  # what this env's users add to `rlkit train`
    limit: int | None = 10  # of an episode's steps, to save time; None leaves the env's own

    @property
    def venv(self):
        return "robotics" if self.env.startswith("gymnasium_robotics:") else "most"


TRIALS = [
    Trial("CartPole-v1", "trpo", limit=None),
    Trial("Pendulum-v1", "acktr", limit=None),
    Trial("Blackjack-v1", "dqn", limit=None),
    Trial("CliffWalking-v1", "vpg"),
    Trial("Taxi-v4", "dqn", limit=None),
    Trial("LunarLander-v3", "dqn", limit=None),
    Trial("BipedalWalker-v3", "trpo"),
    Trial("CarRacing-v3", "ppo"),
    Trial("Hopper-v5", "trpo", limit=None),
    Trial("Humanoid-v5", "ppo", limit=None),
    Trial("phys2d/Pendulum-v0", "trpo"),
    Trial("tabular/Blackjack-v0", "dqn"),
    Trial("ALE/Breakout-v5", "dqn"),
    Trial("ALE/Pong-v5", "ppo", "--vectorized"),
    Trial("ALE/Backgammon-v5", "a2c"),
    Trial("ALE/Seaquest-v5", "dqn", """--env-args '{"obs_type": "ram"}'"""),
    Trial("minigrid:MiniGrid-DoorKey-5x5-v0", "ppo", limit=None),
    Trial("minigrid:BabyAI-GoToRedBall-v0", "dqn", limit=None),
    Trial("highway_env:highway-fast-v0", "dqn", limit=None),
    Trial("highway_env:parking-v0", "ppo"),
    Trial("highway_env:racetrack-v0", "ppo"),
    Trial("gymnasium_robotics:FetchReach-v4", "ppo", limit=None),
    Trial("gymnasium_robotics:PointMaze_UMaze-v3", "trpo"),
    Trial("gymnasium_robotics:FrankaKitchen-v1", "ppo"),
    Trial("mpe/simple_spread-v4", "ppo", limit=None),
    Trial("mpe/simple_tag-v4", "dqn", "--per-agent", limit=None),
    Trial("mpe/simple_speaker_listener-v4", "ppo"),
    Trial("butterfly/knights_archers_zombies-v11", "ppo"),
    Trial("butterfly/pistonball-v6", "a2c", """--env-args '{"n_pistons": 2}'""", limit=4),
    Trial("sisl/multiwalker-v10", "trpo"),
    Trial("sisl/pursuit-v6", "dqn"),
    Trial("classic/rps-v2", "ppo", limit=None),
    Trial("classic/tictactoe-v3", "ppo"),
    Trial("shimmy:dm_control/cartpole-swingup-v0", "ppo", limit=None),
    Trial("shimmy:dm_control/walker-walk-v0", "trpo"),
]
SMALL = "--seed 1 --n-itr 1 --n-envs 2 --batch-size 8 --eval-interval 1 --eval-episodes 1"
SMALLER = {
    "dqn": "--batches-per-itr 2 --warmup-steps 8 --replay-capacity 200 --minibatch-size 8",
    "ppo": "--n-epochs 1",
}


def install(folder, packages, reuse):
    """Make the virtual environment, and return its Python. Nothing is installed anywhere else."""
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, symlinks=True, with_pip=True)
    link = next(folder.glob("lib/python*/site-packages")) / "reused.pth"
    link.write_text("\n".join(site.getsitepackages()) if reuse else "")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *packages]
    subprocess.run([python, "-m", "pip", "install", "-q", *needed], check=True, stdout=sys.stderr)
    return python


def rlkit_command(command, log):
    """Run a command in a fork, which has imported torch but no env's package, as if it were new."""
    from rlkit.cli.main import main

    def run():
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        os.chdir(log.parent)
        print("rlkit", command, flush=True)
        sys.exit(main(shlex.split(command)))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(SECONDS_PER_COMMAND)
    if process.is_alive():
        process.kill()
        process.join()
        return 1, f"no end after {SECONDS_PER_COMMAND} seconds"
    return process.exitcode, log.read_text()


def try_env(trial, folder):
    """How the observations were read, the result, and whether that is the expected one."""
    folder.mkdir(parents=True)
    train = f"train {trial.algo} {trial.env} {trial.flags} --log-dir run --n-parallel 2 {SMALL}"
    train += f" {SMALLER.get(trial.algo, '')}"
    train += f" --max-path-length {trial.limit}" if trial.limit else ""
    commands = {
        "train": train,
        "resume": "resume run --n-itr 2 --n-parallel 1" + " --trusted" * (":" in trial.env),
        "eval": "eval run --episodes 1" + " --trusted" * (":" in trial.env),
    }
    reading, outputs = "", {}
    for name, command in commands.items():
        status, outputs[name] = rlkit_command(command, folder / f"{name}.txt")
        if found := re.search(r"Observations are read as (observation: )?(.*)", outputs[name]):
            reading = found[2]
        if status:
            error = outputs[name].strip().splitlines()[-1].removeprefix("rlkit: error: ")
            return reading, f"{name} FAILED: {error}", False
    with (folder / "run" / "progress.csv").open() as file:
        returns = [float(row["EvalAverageReturn"]) for row in csv.DictReader(file)]
    returns += map(float, re.findall(r"noise: return (\S+)", outputs["eval"]))
    if len(returns) != 3 or not all(map(math.isfinite, returns)):
        return reading, f"FAILED: the three evaluations gave {returns}", False
    return reading, "runs", True


def try_envs(trials, out):
    import torch

    import rlkit

    torch.optim.Adam([torch.zeros(1)])  # the first optimizer imports for seconds
    rlkit.train  # noqa: B018
    names = sorted({re.split("[=[]", name)[0] for t in trials for name in PACKAGES[t.venv]})
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in names))
    print("\n| env | algorithm | observations | result |\n| --- | --- | --- | --- |", flush=True)
    start, n_unexpected = time.monotonic(), 0
    for trial in trials:
        reading, result, is_expected = try_env(trial, out / re.sub(r"[^\w-]", "-", trial.env))
        algo = f"{trial.algo} {trial.flags}".strip()
        print(f"| `{trial.env}` | `{algo}` | {reading} | {result} |", flush=True)
        n_unexpected += not is_expected
    minutes = (time.monotonic() - start) / 60
    print(f"\n{n_unexpected} of {len(trials)} were not as expected, in {minutes:.1f} minutes.")
    print(f"The runs and each command's output are in {out}")
    return int(n_unexpected > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="try only the envs whose ids hold one of these")
    add("--venvs", type=Path, metavar="DIR", help="default: install nothing, and use this Python")
    add(
        "--reuse", action="store_true", help="let --venvs use this Python's packages, such as torch"
    )
    args = parser.parse_args()
    trials = [t for t in TRIALS if not args.words or any(word in t.env for word in args.words)]
    if not trials:
        parser.error(f"no env's id holds {' or '.join(args.words)}")
    # Only a process with one thread forks safely.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    if args.venvs is None:
        return try_envs(trials, Path(tempfile.mkdtemp(prefix="rlkit-envs-")))
    statuses = []
    for name, packages in PACKAGES.items():
        if ids := [trial.env for trial in trials if trial.venv == name]:
            python = install(args.venvs.resolve() / name, packages, args.reuse)
            variables = os.environ | {"PYTHONPATH": str(ROOT)}
            statuses.append(subprocess.run([python, __file__, *ids], env=variables).returncode)
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
