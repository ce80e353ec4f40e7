"""Env steps a second and the time to a return, beside other libraries and beside bare envs."""

import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from itertools import product
from statistics import median

from benchmarks.processes import Process, compared, cores, ratio, speed, take_turns
from benchmarks.tables import ROOT
from benchmarks.workloads.others import WORKLOADS

PEERS = {
    "sb3": ["stable-baselines3==2.9.2", "sb3-contrib==2.9.2"],
    "tianshou": ["tianshou==2.1.0"],
    "sbx": ["sbx-rl==0.28.0"],
}
HOME = ROOT / "data/peers"
CHEETAH, CARTPOLE = "HalfCheetah-v5", "CartPole-v1"


def installed(peer, home):
    """The Python of a peer's own environment, which has our versions of torch and the envs."""
    names = "torch", "gymnasium[mujoco]", "mujoco"
    shared = [f"{name}=={version(name.split('[')[0]).split('+')[0]}" for name in names]
    wanted, stamp = [*shared, *PEERS[peer]], home / peer / "installed.txt"
    python = str(home.resolve() / peer / "bin/python")
    if not stamp.exists() or stamp.read_text().split() != wanted:
        subprocess.run([sys.executable, "-m", "venv", home / peer], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    query = "from importlib.metadata import version; print(version('torch'))"
    theirs = subprocess.check_output([python, "-c", query], text=True).strip()
    if theirs != version("torch"):
        sys.exit(f"{peer} has torch {theirs}, and rlkit {version('torch')}: install the same build")
    return python


def learner(library, name, env, peers, compiler="auto", checkout=None, **arguments):
    """A library that runs a workload on one core."""
    function = "others:run" if name in WORKLOADS else "core:run"
    arguments |= {"library": library, "name": name, "env_id": env, "compiler": compiler}
    python = installed(library, peers) if library in PEERS else sys.executable
    checkout = checkout and str(checkout.resolve())
    return Process(f"workloads.{function}", arguments, library, cores()[-1:], python, checkout)


def beside_peers(cases, rounds, seconds, only, compiler, peers, checkout, in_numpy=False):
    """For each (workload, env, peers), the row and the process of each peer, the fastest first."""
    for name, env, libraries in cases:
        if (only and name not in only) or not (libraries or checkout):
            continue
        ours = [learner("rlkit", name, env, peers, x) for x in [compiler, *["numpy"] * in_numpy]]
        others = {library: learner(library, name, env, peers) for library in libraries}
        if checkout:
            others["checkout"] = learner("rlkit", name, env, peers, compiler, checkout)
        take_turns([*ours, *others.values()], rounds, seconds)
        rows = []
        for peer, theirs in sorted(others.items(), key=lambda pair: -median(pair[1].rates)):
            rows.append(compared(f"{name}, {env}", ours[0], peer, theirs))
            if in_numpy:
                starts = ours[0].first_iteration, theirs.first_iteration
                rows[-1]["start-up, s"] = "{:.1f}, {:.1f}".format(*starts)
                rows[-1]["in NumPy"] = ratio(ours[1].rates, theirs.rates).split()[0]
        yield rows


def core(rounds=5, seconds=1, only=(), compiler="auto", peers=HOME, checkout=None):
    """PPO, TRPO and SAC beside Stable-Baselines3 and SBX, on one core."""
    cases = [("ppo", env, ["sb3", "sbx"]) for env in (CARTPOLE, CHEETAH)]
    cases += [("trpo", env, ["sb3"]) for env in (CARTPOLE, CHEETAH)]
    cases += [(name, CHEETAH, ["sb3", "sbx"]) for name in ("sac", "sac-wide")]
    for rows in beside_peers(cases, rounds, seconds, only, compiler, peers, checkout, True):
        yield from rows


def sac(rounds=9, seconds=1.5, only=(), compiler="auto", peers=HOME, checkout=None):
    """SAC with one env, and an update after each step."""
    cases = [(name, CHEETAH, ["sb3"]) for name in ("sac-single", "sac-wide-single")]
    for rows in beside_peers(cases, rounds, seconds, only, compiler, peers, checkout):
        yield from rows


def others(rounds=5, seconds=0.5, only=(), compiler="auto", peers=HOME, checkout=None):
    """DQN, TD3, A2C, pixels and more beside the fastest peer; with --only, beside each."""
    cases = [(name, workload.env, workload.peers) for name, workload in WORKLOADS.items()]
    for rows in beside_peers(cases, rounds, seconds, only, compiler, peers, checkout):
        yield from rows if only or checkout else rows[:1]


def own(rounds=7, seconds=1, compiler="auto", peers=HOME):
    """A researcher's own loss, policy and update, beside the stock PPOs."""
    names = {"own loss": "ppo-subclass", "own policy": "ppo-policy", "own update": "ppo-scratch"}
    ours = [learner("rlkit", name, CHEETAH, peers, compiler) for name in names.values()]
    stock = learner("rlkit", "ppo", CHEETAH, peers, compiler)
    *_, theirs = take_turns([*ours, stock, learner("sb3", "ppo", CHEETAH, peers)], rounds, seconds)
    for label, process in zip(names, ours, strict=True):
        row = {"code": label, "steps/s": speed(process.rates)}
        row["ratio to sb3"] = ratio(process.rates, theirs.rates)
        row["to stock PPO"] = ratio(process.rates, stock.rates).split()[0]
        yield row | {"MB": f"{process.peak_mb:.0f}"}


def all_cores(rounds=9, seconds=1.5, compiler="auto", peers=HOME):
    """PPO and TRPO, with each library's best choice of threads and workers."""
    n_cores = len(cores())

    def at_its_best(stack, library, name, env):
        trials = []
        for subprocesses in (False, True):
            process = learner(library, name, env, peers, compiler, subprocesses=subprocesses)
            process.on = None
            # SBX's threads and workers inherit the cores that it has at its start.
            stack.enter_context(process).warm_up(seconds, 1, n_cores if library == "sbx" else 1)
            for threads in {1, 1 if library == "rlkit" else n_cores}:
                rate = median(process.turn(seconds, threads=threads)["rate"] for _ in range(3))
                trials.append((rate, process, threads))
        return max(trials, key=lambda trial: trial[0])[1:]

    for name, env in product(("trpo", "ppo"), (CARTPOLE, CHEETAH)):
        libraries = ["rlkit", "sb3", "tianshou", *["sbx"] * (name == "ppo")]
        with ExitStack() as stack:
            best = [at_its_best(stack, library, name, env) for library in libraries]
            for _, (process, threads) in product(range(rounds), best):
                process.rates.append(process.turn(seconds, threads=threads)["rate"])
        for process, threads in best:
            row = compared(f"{name}, {env}", best[0][0], process.library, process)
            row |= {"its threads": threads, "its workers": process.arguments["subprocesses"]}
            yield row | {"its start-up, s": f"{process.first_iteration:.1f}"}


def races(libraries, process_of, seeds, places, **order):
    """A row for each library, of its time to a target. Runs go side by side, one in each place."""
    free = queue.SimpleQueue()
    for place in places:
        free.put(place)

    def run(process):
        process.on = free.get()
        try:
            with process:
                return process.turn(**order) | {"seconds": time.perf_counter() - process.launched}
        finally:
            free.put(process.on)

    processes = [process_of(library, seed) for seed in seeds for library in libraries]
    with ThreadPoolExecutor(len(places)) as pool:
        results = list(pool.map(run, processes))
    for number, library in enumerate(libraries):
        runs = results[number :: len(libraries)]
        marks = ["" if run["score"] >= order["target"] else ">" for run in runs]
        times = [f"{mark}{run['seconds']:.0f}" for mark, run in zip(marks, runs, strict=True)]
        row = {"library": library, "seconds": ", ".join(times)}
        row["env steps"] = "; ".join(f"{run['steps']:,}" for run in runs)
        print(library, "ended at returns of", [run["score"] for run in runs], file=sys.stderr)
        yield row


def race(seeds=(11, 12, 13, 14, 15), seconds=480, compiler="auto", peers=HOME):
    """TRPO's time to a return of 2500 on HalfCheetah-v5, beside sb3-contrib's."""

    def process_of(library, seed):
        return learner(library, "tuned", CHEETAH, peers, compiler, seed=seed)

    order = {"seconds": seconds, "episodes": 20, "target": 2500}
    return races(("rlkit", "sb3"), process_of, seeds, [[core] for core in cores()], **order)


def on_simulator(library, name, on=None, **arguments):
    return Process(f"workloads.simulators:{library}_{name}", arguments, library, on)


def mjlab(seeds=(1, 2, 3), seconds=300):
    """PPO's time to a return on mjlab, in the environment that scripts/check_mjlab makes."""

    def process_of(library, seed):
        return on_simulator(library, "swingup", seed=seed)

    order = {"seconds": seconds, "episodes": 100, "target": 47}
    return races(("rlkit", "rsl_rl"), process_of, seeds, [cores()[-1:]], **order)


def on_simulators(cases, rounds, seconds, on=None):
    for label, name, peer, arguments in cases:
        pair = [on_simulator(library, name, on, **arguments) for library in ("rlkit", peer)]
        # Programs are recorded and graphs captured in the first three iterations.
        ours, theirs = take_turns(pair, rounds, seconds, ticks=2)
        row = compared(label, ours, peer, theirs)
        del row["MB"]
        yield row


def simulator(rounds=3, seconds=5):
    """PPO on a simulator in torch, on one core. It needs rsl_rl."""
    case = "PPO, 64-64", "walkers", "rsl_rl", {"device": "cpu", "widths": [64, 64]}
    return on_simulators([case], rounds, seconds, cores()[-1:])


def gpu(rounds=1, seconds=3, device="cuda"):
    """PPO on that simulator and on Pong, and SAC. It needs rsl_rl and Stable-Baselines3."""
    wide = {"device": device, "widths": [512, 256, 128]}
    cases = [
        (f"PPO, {precision}", "walkers", "rsl_rl", wide | {"precision": precision})
        for precision in ("float32", "tf32", "bfloat16")
    ]
    cases.append((f"sac-wide, {CHEETAH}", "sac", "sb3", {"device": device}))
    cases.append(("PPO, Pong", "pong", "sb3", {"device": device}))
    return on_simulators(cases, rounds, seconds)


def sampling(function, on=None, **arguments):
    return Process(f"workloads.sampling:{function}", arguments, "rlkit", on)


def sampler(rounds=25, only=(CARTPOLE, "MountainCarContinuous-v0", CHEETAH, "Swimmer-v5")):
    """The sampler beside bare `env.step` calls, on the envs of --only."""
    for env in only:
        sizes = {"env_id": env, "n_envs": 16, "steps_each": 256}
        loops = {
            "bare": [sampling("bare", **sizes)],
            "in process": [sampling("sampler", **sizes)],
            "2 workers": [sampling("sampler", **sizes, n_parallel=2)],
            "bare, 2 processes": [sampling("bare", **sizes | {"n_envs": 8}) for _ in range(2)],
        }
        rates = {name: [] for name in loops}
        with ExitStack() as stack:
            for processes in loops.values():
                for process in processes:
                    stack.enter_context(process).warm_up(0)
            for _, (name, processes) in product(range(rounds), loops.items()):
                for process in processes:
                    process.order()
                clock = [moment for process in processes for moment in process.answer()["clock"]]
                rates[name].append(16 * 256 / (max(clock) - min(clock)))
        bare = rates.pop("bare")
        cells = {name: f"{speed(x)} ({ratio(x, bare).split()[0]})" for name, x in rates.items()}
        yield {"env": env, "bare": speed(bare)} | cells


def vector(rounds=5, seconds=0.5):
    """What a vector env gains, and what a batch of one step costs, on one core."""

    def cartpoles(n, vectorized=False):
        sizes = {"env_id": CARTPOLE, "n_envs": n, "steps_each": 128}
        return sampling("sampler", cores()[-1:], **sizes, vectorized=vectorized, then="read")

    def stored(n_envs, steps_each):
        sizes = {"env_id": CHEETAH, "n_envs": n_envs, "steps_each": steps_each}
        return sampling("sampler", cores()[-1:], **sizes, then="store")

    def maml(n_tasks, vectorized=False):
        return sampling("maml", cores()[-1:], n_tasks=n_tasks, vectorized=vectorized)

    pairs = [(f"{n} CartPoles", cartpoles(n, True), "list", cartpoles(n)) for n in (4, 16, 256)]
    pairs += [
        ("2560 CartPoles", cartpoles(2560, True), "256 CartPoles", cartpoles(256, True)),
        ("MAML, 40 tasks", maml(40, True), "list", maml(40)),
        ("MAML, 400 tasks", maml(400, True), "40 tasks", maml(40, True)),
        ("single steps", stored(1, 1), "batches on 16 envs", stored(16, 256)),
        ("single steps", stored(1, 1), "batches on 1 env", stored(1, 4096)),
    ]
    for workload, ours, name, theirs in pairs:
        take_turns([ours, theirs], rounds, seconds)
        yield compared(workload, ours, name, theirs)
