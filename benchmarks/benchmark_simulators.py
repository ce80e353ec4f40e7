"""rlkit on simulators and GPUs, beside rsl_rl and Stable-Baselines3, which must be installed.

cpu:   PPO on a cheap simulator of 4096 rows with 64-64 networks, on one core.
gpu:   the same with 512-256-128 networks in each precision, SAC on HalfCheetah-v5, and PPO on Pong.
mjlab: the steps and the time to a training return of 47 on Mjlab-Cartpole-Swingup.

Each measurement runs in a process of its own, and the libraries take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from statistics import fmean, median

import simulator_works

FREED = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
WARM_TICKS = 3  # in which programs are recorded and graphs captured


class Finished(BaseException):
    pass


def serve(work, arguments, seconds, target):
    """Run a work here, and print the time, the env steps and the return at each of its ticks."""
    import torch

    ticks, returns = [], []

    def tick(n_steps, new_returns=()):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        returns.extend(new_returns)
        score = fmean(returns[-100:]) if len(returns) >= 100 else 0
        ticks.append((time.time(), n_steps, score))
        timed = ticks[WARM_TICKS - 1 :]
        if (len(timed) > 2 and timed[-1][0] - timed[0][0] > seconds) or score >= target:
            raise Finished

    torch.set_num_threads(1)
    with redirect_stdout(sys.stderr), suppress(Finished):
        getattr(simulator_works, work)(tick, **arguments)
    print(json.dumps(ticks))


def ticks_of(work, seconds, target=1e30, **arguments):
    order = json.dumps([work, arguments, seconds, target])
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, os.path.abspath(__file__), "--serve", order]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=FREED)
    if done.returncode:
        sys.exit(f"{work} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def rate_of(work, **arguments):
    ticks = ticks_of(work, args.seconds, **arguments)[WARM_TICKS - 1 :]
    return median((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(ticks))


def compare(cases, n_rounds):
    print("| work | rlkit, steps/s | beside | steps/s | ratio | range |\n" + "| --- " * 6 + "|")
    for name, work, peer, arguments in cases:
        rounds = [
            [rate_of(f"{library}_{work}", **arguments) for library in ("rlkit", peer)]
            for _ in range(args.rounds or n_rounds)
        ]
        ours, theirs = map(median, zip(*rounds, strict=True))
        ratios = [a / b for a, b in rounds]
        cells = [name, f"{ours:,.0f}", peer, f"{theirs:,.0f}", f"{median(ratios):.2f}"]
        print("|", " | ".join(cells), f"| {min(ratios):.2f}-{max(ratios):.2f} |", flush=True)


def cpu():
    compare([("PPO, 64-64", "walkers", "rsl_rl", {"device": "cpu", "widths": [64, 64]})], 5)


def gpu():
    on = {"device": args.device}
    walkers = on | {"widths": [512, 256, 128], "n_envs": args.n_envs}
    cases = [
        (f"PPO, 512-256-128, {precision}", "walkers", "rsl_rl", walkers | {"precision": precision})
        for precision in ("float32", "tf32", "bfloat16")
    ]
    cases += [("SAC, HalfCheetah-v5", "sac", "sb3", on), ("PPO, Pong", "pong", "sb3", on)]
    compare(cases, 1)


def mjlab():
    print("| library | seed | env steps | seconds, start-up included | return |")
    print("| --- " * 5 + "|")
    for seed in args.seeds:
        for library in "rlkit", "rsl_rl":
            start = time.time()
            end, n_steps, score = ticks_of(f"{library}_swingup", 300, 47, seed=seed)[-1]
            cells = [library, str(seed), f"{n_steps:,}", f"{end - start:.0f}", f"{score:.1f}"]
            print("|", " | ".join(cells), "|", flush=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("part", nargs="?", choices=["cpu", "gpu", "mjlab"], default="gpu")
parser.add_argument("--device", default="cuda", help="for the part gpu")
parser.add_argument("--n-envs", type=int, default=4096, help="for the part gpu")
parser.add_argument("--rounds", type=int, help="default: 5 on a CPU, and 1 on a GPU")
parser.add_argument("--seconds", type=float, default=8, help="the least length of a turn")
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--serve", help=argparse.SUPPRESS)
args = parser.parse_args()
if args.serve:
    serve(*json.loads(args.serve))
else:
    {"cpu": cpu, "gpu": gpu, "mjlab": mjlab}[args.part]()
