"""rlkit beside Stable-Baselines3, Tianshou and SBX, on an otherwise idle Linux machine.

speed: env steps a second for the same work, peak memory and start-up time.
core:  on one core, PPO, TRPO and SAC beside those of Stable-Baselines3 and of SBX.
own:   on one core, a researcher's own code beside the stock PPO and Stable-Baselines3's.
sac:   on one core, SAC beside that of Stable-Baselines3 and of SBX.
race:  TRPO's time to a training return on HalfCheetah-v5, each library with its tuned settings.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PEERS = {
    "sb3": ["stable-baselines3==2.9.2", "sb3-contrib==2.9.2"],
    "tianshou": ["tianshou==2.1.0"],
    "sbx": ["sbx-rl==0.28.0"],
}
LIBRARIES = {"trpo": ["rlkit", "sb3", "tianshou"], "ppo": ["rlkit", "sb3", "tianshou", "sbx"]}
CHEETAH, CARTPOLE = "HalfCheetah-v5", "CartPole-v1"
# The parts that run on one core. A case is a work, its env, and the peers that do the same work.
CASES = {
    "core": [
        *(("ppo", env, ["sb3", "sbx"]) for env in (CARTPOLE, CHEETAH)),
        *(("trpo", env, ["sb3"]) for env in (CARTPOLE, CHEETAH)),
        *((work, CHEETAH, ["sb3", "sbx"]) for work in ("sac", "sac-wide")),
    ],
    "sac": [
        (work, CHEETAH, ["sb3"] if "single" in work else ["sb3", "sbx"])
        for work in ("sac", "sac-single", "sac-wide", "sac-wide-single")
    ],
}
OWN_WORKS = ["ppo-subclass", "ppo-policy", "ppo-scratch"]
# These two would keep OpenBLAS from choosing the kernels that are best for the CPU.
ENVIRON = {
    k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
}
CORES = sorted(os.sched_getaffinity(0))


def python_of(library):
    return args.peers.resolve() / library / "bin/python" if library in PEERS else sys.executable


def install(peer):
    """With our own versions of torch and of the simulators."""
    names = "torch", "gymnasium[mujoco]", "mujoco"
    shared = [f"{name}=={version(name.split('[')[0]).split('+')[0]}" for name in names]
    wanted, stamp = [*shared, *PEERS[peer]], args.peers / peer / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        subprocess.run([sys.executable, "-m", "venv", args.peers / peer], check=True)
        subprocess.run([python_of(peer), "-m", "pip", "install", "-q", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    query = "from importlib.metadata import version; print(version('torch'))"
    theirs = subprocess.check_output([python_of(peer), "-c", query], text=True).strip()
    if theirs != version("torch"):
        sys.exit(f"{peer} has torch {theirs}, and rlkit {version('torch')}: install the same build")


def print_setup():
    query = (
        "import numpy, threadpoolctl\n"
        "for blas in threadpoolctl.threadpool_info():\n"
        "    print(blas['internal_api'], blas['version'], blas.get('architecture'))"
    )
    blas = subprocess.check_output([sys.executable, "-c", query], env=ENVIRON, text=True)
    print(f"NumPy's BLAS kernel: {blas.strip()}. rlkit's compiler: {args.compiler}.", flush=True)


@contextmanager
def learner(mode, library, *arguments, prefix=()):
    """Gives a function that passes on an order, if there is one, and waits for the answer."""
    script = ROOT / "benchmarks/peer_learners.py"
    command = [*prefix, python_of(library), script, args.compiler, mode, library, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": ENVIRON}
    with (
        tempfile.TemporaryDirectory() as folder,
        open(log := Path(folder, "log"), "w") as file,
        subprocess.Popen(list(map(str, command)), cwd=folder, stderr=file, **pipes) as process,
    ):

        def ask(**order):
            if order:
                print(json.dumps(order), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                process.wait()
                sys.exit(f"{library} failed:\n{log.read_text()[-3000:]}")
            return json.loads(line)

        yield ask


def rate(ask, threads):
    answer = ask(threads=threads, seconds=args.seconds)
    return answer["steps"] / answer["seconds"]


def trial(ask, threads):
    return median(rate(ask, threads) for _ in range(3))


def prepare(library, ask):
    """Leave the learner warm, in its best setting. Memory is that with the envs in its process."""
    start = time.perf_counter()
    ask(subprocesses=False)
    first_iteration = time.perf_counter() - start
    peak_mb = ask(threads=1, seconds=args.seconds)["peak_mb"]
    trials = {(1, False): trial(ask, 1)}
    if library != "rlkit":
        trials[len(CORES), False] = trial(ask, len(CORES))
    threads, _ = max(trials, key=trials.get)
    ask(subprocesses=True)
    trials[threads, True] = trial(ask, threads)
    threads, subprocesses = max(trials, key=trials.get)
    if not subprocesses:
        ask(subprocesses=False)
    print(library, "(threads, subprocesses):", trials, file=sys.stderr)
    return threads, subprocesses, first_iteration, peak_mb


def speed():
    print("| work | library | threads, envs | steps/s | range | rlkit is | MB | first update, s |")
    print("| --- " * 8 + "|")
    for algo, env in ((algo, env) for algo in args.algos for env in args.envs):
        with ExitStack() as stack:
            asks, settings, rates = {}, {}, {library: [] for library in LIBRARIES[algo]}
            for library in rates:
                asks[library] = stack.enter_context(learner("serve", library, algo, env))
                settings[library] = prepare(library, asks[library])
            for _ in range(args.rounds):  # in turns, so that all meet the same drift of the machine
                for library, measured in rates.items():
                    measured.append(rate(asks[library], settings[library][0]))
        for library, measured in rates.items():
            threads, subprocesses, first_iteration, peak_mb = settings[library]
            ratio = median(a / b for a, b in zip(rates["rlkit"], measured, strict=True))
            cells = [
                f"{algo.upper()}, {env}" if library == "rlkit" else "",
                library,
                f"{threads}, {'subprocesses' if subprocesses else 'in process'}",
                f"{median(measured):,.0f}",
                f"{min(measured):,.0f}-{max(measured):,.0f}",
                "" if library == "rlkit" else f"{ratio:.1f}x",
                f"{peak_mb:.0f}",
                f"{first_iteration:.1f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)


class Result(NamedTuple):
    rates: list[float]  # steps a second, in each round
    peak_mb: float
    first_iteration: float  # seconds from the launch to its end


def take_turns(learners, env):
    """Time each (library, work) on one core, in turns. Gives a `Result` for each."""
    with ExitStack() as stack:
        asks, results = [], []
        for library, work in learners:
            prefix, start = ("taskset", "-c", CORES[-1]), time.perf_counter()
            asks.append(stack.enter_context(learner("serve", library, work, env, prefix=prefix)))
            asks[-1](subprocesses=False)
            seconds = time.perf_counter() - start
            peak_mb = asks[-1](threads=1, seconds=args.seconds)["peak_mb"]
            results.append(Result([], peak_mb, seconds))
        for _ in range(args.rounds):
            for ask, result in zip(asks, results, strict=True):
                result.rates.append(rate(ask, 1))
    return results


def print_header(*more):
    names = ["work", "steps/s", "beside", "steps/s", "ratio", "quartiles", "MB", "first update, s"]
    print("\n|", " | ".join([*names, *more]), "|")
    print("| --- " * (len(names) + len(more)) + "|")


def ratio_cells(ours, theirs):
    """The median of the rounds' ratios, and their quartiles."""
    low, ratio, high = quantiles(a / b for a, b in zip(ours.rates, theirs.rates, strict=True))
    return [f"{ratio:.2f}", f"{low:.2f}-{high:.2f}"]


def print_row(name, ours, peer, theirs, *more):
    cells = [name, f"{median(ours.rates):,.0f}", peer, f"{median(theirs.rates):,.0f}"]
    cells += [*ratio_cells(ours, theirs), f"{ours.peak_mb:.0f}, {theirs.peak_mb:.0f}"]
    cells.append(f"{ours.first_iteration:.1f}, {theirs.first_iteration:.1f}")
    print("|", " | ".join([*cells, *more]), "|", flush=True)


def is_chosen(work):
    return not args.works or work in args.works


def compare_on_one_core(cases):
    print_header()
    for work, env, peers in cases:
        ours, *others = take_turns([(library, work) for library in ("rlkit", *peers)], env)
        for peer, theirs in zip(peers, others, strict=True):
            print_row(f"{work}, {env}", ours, peer, theirs)


def own():
    works = [*filter(is_chosen, OWN_WORKS), "ppo"]
    *results, theirs = take_turns([*(("rlkit", work) for work in works), ("sb3", "ppo")], CHEETAH)
    print_header("of stock PPO", "quartiles")
    for work, ours in zip(works, results, strict=True):
        print_row(f"{work}, {CHEETAH}", ours, "sb3", theirs, *ratio_cells(ours, results[-1]))


def race():
    free = queue.SimpleQueue()
    for core in CORES:
        free.put(core)

    def run(library, seed):
        core, start = free.get(), time.perf_counter()
        arguments = CHEETAH, seed, args.target, args.limit
        try:
            with learner("race", library, *arguments, prefix=("taskset", "-c", core)) as ask:
                answer, seconds = ask(), time.perf_counter() - start
        finally:
            free.put(core)
        shown = f"{'' if answer['score'] >= args.target else 'over '}{seconds:.0f}"
        cells = [library, str(seed), shown, f"{answer['steps']:,}", f"{answer['score']:.0f}"]
        print("|", " | ".join(cells), "|", flush=True)

    print("| library | seed | seconds, start-up included | env steps | return |")
    print("| --- " * 5 + "|")
    theirs = [("sb3", seed) for seed in args.sb3_seeds]
    runs = [*theirs[:1], *(("rlkit", seed) for seed in args.seeds), *theirs[1:]]
    with ThreadPoolExecutor(len(CORES)) as pool:
        list(pool.map(run, *zip(*runs, strict=True)))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("parts", nargs="+", choices=["install", "speed", *CASES, "own", "race"])
parser.add_argument("--compiler", choices=["auto", "numba", "numpy", "none"], default="auto")
parser.add_argument("--peers", type=Path, default=ROOT / "data/peers", help="their environments")
parser.add_argument("--algos", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
parser.add_argument("--envs", nargs="+", default=[CARTPOLE, CHEETAH])
works = {work for cases in CASES.values() for work, *_ in cases}
parser.add_argument("--works", nargs="+", choices=sorted({*works, *OWN_WORKS}))
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--seconds", type=float, default=1.5, help="the least length of a turn")
parser.add_argument("--target", type=float, default=2500)
parser.add_argument("--limit", type=float, default=1800, help="seconds, for one run of the race")
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--sb3-seeds", type=int, nargs="+", default=[1, 2, 3])
args = parser.parse_args()

chosen = {
    part: [case for case in CASES[part] if is_chosen(case[0])]
    for part in args.parts
    if part in CASES
}
needed = {"sb3", *(peer for cases in chosen.values() for *_, peers in cases for peer in peers)}
for name in PEERS:
    if name in needed or {"install", "speed"} & set(args.parts):
        install(name)
print_setup()
for part in args.parts:
    if part in CASES:
        compare_on_one_core(chosen[part])
    elif part != "install":
        {"speed": speed, "own": own, "race": race}[part]()
