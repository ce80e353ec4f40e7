"""rlkit beside Stable-Baselines3, Tianshou and SBX, on an otherwise idle Linux machine.

speed: env steps a second for the same work, peak memory and start-up time.
own:   on one core, a researcher's own code beside Stable-Baselines3.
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

ROOT = Path(__file__).resolve().parent.parent
PEERS = {
    "sb3": ["stable-baselines3==2.9.2", "sb3-contrib==2.9.2"],
    "tianshou": ["tianshou==2.1.0"],
    "sbx": ["sbx-rl==0.28.0"],
}
LIBRARIES = {"trpo": ["rlkit", "sb3", "tianshou"], "ppo": ["rlkit", "sb3", "tianshou", "sbx"]}
# Our work, its env, and the library and the work that it is held to.
USER_CODE_CASES = [
    *((work, "HalfCheetah-v5", "sb3", "ppo") for work in ("ppo-subclass", "ppo-policy")),
    *((work, "HalfCheetah-v5", "sb3", "ppo") for work in ("ppo-scratch", "ppo")),
]
SAC_CASES = [
    (work, "HalfCheetah-v5", peer, work)
    for work in ("sac", "sac-single", "sac-wide", "sac-wide-single")
    for peer in (["sb3"] if "single" in work else ["sb3", "sbx"])
]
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


@contextmanager
def learner(mode, library, *arguments, prefix=()):
    """Gives a function that passes on an order, if there is one, and waits for the answer."""
    script = ROOT / "benchmarks/peer_learners.py"
    command = [*prefix, python_of(library), script, mode, library, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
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


def compare_on_one_core(cases):
    print("| work | steps/s | beside | steps/s | ratio | quartiles | MB | first update, s |")
    print("| --- " * 8 + "|")
    for work, env, other, their_work in cases:
        if args.works and work not in args.works:
            continue
        with ExitStack() as stack:
            asks, starts, peaks = [], [], []
            for library, algo in ("rlkit", work), (other, their_work):
                prefix, start = ("taskset", "-c", CORES[-1]), time.perf_counter()
                ask = stack.enter_context(learner("serve", library, algo, env, prefix=prefix))
                ask(subprocesses=False)
                starts.append(f"{time.perf_counter() - start:.1f}")
                peaks.append(f"{ask(threads=1, seconds=args.seconds)['peak_mb']:.0f}")
                asks.append(ask)
            rounds = [[rate(ask, 1) for ask in asks] for _ in range(args.rounds)]
        ours, theirs = (f"{median(rates):,.0f}" for rates in zip(*rounds, strict=True))
        low, ratio, high = (f"{x:.2f}" for x in quantiles([a / b for a, b in rounds]))
        cells = [f"{work}, {env}", ours, other, theirs, ratio, f"{low}-{high}"]
        print("|", " | ".join([*cells, ", ".join(peaks), ", ".join(starts)]), "|", flush=True)


def race():
    free = queue.SimpleQueue()
    for core in CORES:
        free.put(core)

    def run(library, seed):
        core, start = free.get(), time.perf_counter()
        arguments = "HalfCheetah-v5", seed, args.target, args.limit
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
parser.add_argument("parts", nargs="+", choices=["install", "speed", "own", "sac", "race"])
parser.add_argument("--peers", type=Path, default=ROOT / "data/peers", help="their environments")
parser.add_argument("--algos", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "HalfCheetah-v5"])
parser.add_argument(
    "--works", nargs="+", choices=sorted({work for work, *_ in USER_CODE_CASES + SAC_CASES})
)
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--seconds", type=float, default=1.5, help="the least length of a turn")
parser.add_argument("--target", type=float, default=2500)
parser.add_argument("--limit", type=float, default=1800, help="seconds, for one run of the race")
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--sb3-seeds", type=int, nargs="+", default=[1, 2, 3])
args = parser.parse_args()

for name in (
    PEERS if {"install", "speed"} & set(args.parts) else ["sb3"] + ["sbx"] * ("sac" in args.parts)
):
    install(name)
if "speed" in args.parts:
    speed()
if "own" in args.parts:
    compare_on_one_core(USER_CODE_CASES)
if "sac" in args.parts:
    compare_on_one_core(SAC_CASES)
if "race" in args.parts:
    race()
