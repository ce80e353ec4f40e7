"""What the presets learn. A case is a row of a table, and keeps its runs as CASE-seedN."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

import rlkit
from benchmarks.costs import wide_networks
from benchmarks.tables import ROOT, hardware
from rlkit import evaluate, load_policy, load_progress, make_env, run_experiment, train
from rlkit.experiment.presets import build_algorithm, make_variant

CARTPOLE, ACROBOT, PENDULUM = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"
RUNNERS = {"cheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker": "Walker2d-v5"}
CHEETAH, HOPPER, WALKER = RUNNERS.values()
BLIND, FETCH = "CartPoleWithoutVelocities-v1", "gymnasium_robotics:FetchReach-v4"
SPREAD, SPEAKER = "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"
BANDIT, POINT = "rlkit/BernoulliBandit-v0", "rlkit/PointEnvRandGoal-v0"
TOYS = {
    "BitFlipping-v0": {"entry_point": "tests.toy_goals:BitFlipping"},
    "Catch-v0": {"entry_point": "tests.toy_envs:Catch"},
    BLIND: {
        "entry_point": "tests.toy_cartpole:CartPoleWithoutVelocities",
        "max_episode_steps": 500,
    },
}
WINDOW = 20_000  # env steps for each point of a thinned curve
# Walker2d-v5 observes the torso, then each leg's three joints; and then the same for velocities.
WALKER_MIRROR = [0, 1, 5, 6, 7, 2, 3, 4, 8, 9, 10, 14, 15, 16, 11, 12, 13], [3, 4, 5, 0, 1, 2]


# Ways to train, where `train` is not enough. They take its arguments.


def train_tasks(algo, env, n_timesteps, device, tasks, **options):
    """One policy for a task with each of these arguments of the env."""
    envs = rlkit.make_multitask_env({name: make_env(env, **its) for name, its in tasks.items()})
    variant = make_variant(algo, env, {"n_timesteps": n_timesteps, "device": device})
    run_experiment(lambda variant: build_algorithm(variant, envs).train(), variant, **options)


def train_imitating(algo, env, log_dir, seed, target_return, **options):
    expert = train(algo, env, log_dir=log_dir.with_name("expert-seed0"), seed=0, **options)
    noisy = {"noise": 0.3, "min_return": -400, "seed": 0}
    paths = rlkit.collect_demonstrations(env, load_policy(expert), 20, **noisy)
    options["extra_losses"] = [rlkit.ImitationLoss(paths, weight=(1, 0))]
    train(algo, env, log_dir=log_dir, seed=seed, target_return=target_return, **options)


def train_mirrored(algo, env, **options):
    train(algo, env, extra_losses=[rlkit.MirrorLoss(*WALKER_MIRROR, weight=4)], **options)


def train_wide(algo, env, device, n_itr, **options):
    if device != "cpu":
        sys.exit("the learners of this case run on CPUs")
    run_experiment(wide_networks, {"name": algo, "n_itr": n_itr}, compiler="numba", **options)


def record_replay(variant):
    """Keep the replay of a SAC run that stops at a middling return."""
    env = make_env(variant["env"])
    policy = rlkit.TanhGaussianMLPPolicy(env, (128, 128), normalize_obs=True)
    qf = rlkit.ContinuousMLPQFunction(env, (128, 128), normalize_obs=True)
    length = {"n_timesteps": variant["steps"], "target_return": variant["target"]}
    settings = {"learning_rate": 1e-3, "temperature": 0.2, "eval_interval": 5}
    settings["warmup_steps"] = min(5000, variant["steps"] // 2)
    algo = rlkit.SAC(env, policy, qf, **length, **settings)
    algo.train()
    rlkit.save_paths(algo.replay.to_paths(), env, variant["dataset"])


def train_offline(algo, env, log_dir, dataset, recording, **options):
    datasets = log_dir.with_name("datasets").resolve()
    os.environ["MINARI_DATASETS_PATH"] = str(datasets)
    if not (datasets / dataset).exists():
        run = {"log_dir": log_dir.with_name("replay-seed1"), "seed": 1, "resume": True}
        variant = {"env": env, "dataset": dataset} | recording
        run_experiment(record_replay, variant, **run, console="none", n_parallel=1)
    train(algo, env, log_dir=log_dir, dataset=dataset, **options)


# Ways to score a run. Each gives a number, or several, for each column of its table.


def played(run, case, deterministic=True, seed=0):
    return evaluate(load_policy(run), case.env, case.episodes, deterministic, seed=seed)


def standard_error(returns):
    return returns.std(ddof=1) / len(returns) ** 0.5


def evaluated(run, case, seed):
    return {"result": played(run, case)["returns"].mean()}


def sampled(run, case, seed, **task):
    """The mean return; or for a goal env, the share of the episodes that end in success."""
    snapshot = rlkit.load_snapshot(run, trusted=True)
    parts = make_env(snapshot["env"], **task), snapshot["policy"], 1, snapshot["max_path_length"]
    with rlkit.VectorizedSampler(*parts, n_envs=10, seed=0) as sampler:
        paths = sampler.obtain_samples(n_paths=case.episodes, deterministic=True, log=False)
    if "is_success" in paths[0]["env_infos"]:
        return {"result": np.mean([path["env_infos"]["is_success"][-1] for path in paths])}
    returns = np.array([path["rewards"].sum() for path in paths])
    return {"result": returns.mean(), "standard error": standard_error(returns)}


def timed(run, case, seed):
    return sampled(run, case, seed) | {"seconds": load_progress(run)["Time"][-1]}


def on_tasks(run, case, seed):
    tasks = [{"task": name} for name in case.settings.get("tasks", ())] or [{}]
    returns = [sampled(run, case, seed, **task)["result"] for task in tasks]
    return {"for each task": returns}


def against_random(outcome, run, case, seed):
    snapshot = rlkit.load_snapshot(run, trusted=True)
    games = evaluate(snapshot["policy"], snapshot["env"], case.episodes, seed=0)
    return {"result": games[outcome].mean()}


def best_and_final(run, case, seed):
    policies = {"best": run / "best.pt", "final": run}
    return {name: played(file, case)["returns"].mean() for name, file in policies.items()}


def as_team(run, case, seed):
    returns = played(run, case)["returns"]
    random = evaluate(rlkit.RandomPolicy(make_env(case.env)), case.env, case.episodes, seed=0)
    scores = {"result": returns.mean(), "standard error": standard_error(returns)}
    return scores | {"random play": random["returns"].mean()}


def both_ways(run, case, seed):
    greedy, noisy = (played(run, case, mode, seed)["returns"] for mode in (True, False))
    scores = {"deterministic": greedy.mean(), "stochastic": noisy.mean()}
    return scores | {"standard error": standard_error(noisy)}


def in_trials(run, case, seed):
    result = played(run, case, False, seed)
    episodes = [result[f"{which}_episode_returns"].mean() for which in ("first", "last")]
    scores = {"trial": result["returns"].mean(), "first, last episode": episodes}
    return scores | {"standard error": standard_error(result["returns"])}


def adapted(run, case, seed):
    own, plain = (
        rlkit.adapt(load_policy(run), case.env, seed=seed, gae_lambda=value).mean(0)
        for value in (None, 1)
    )
    return {"after 0 to 3 steps": own, "with `gae_lambda=1`": plain}


def steps_to_target(run, case, seed):
    log = load_progress(run)
    has_reached = log["EvalAverageReturn"][-1] >= case.settings["target_return"]
    return {"steps to -250": log["TotalEnvSteps"][-1] if has_reached else np.inf}


def symmetry(run, case, seed):
    policy, episodes = load_policy(run), range(case.episodes)
    paths = [rlkit.rollout(case.env, policy, deterministic=True, seed=n) for n in episodes]
    batch = {"observations": np.concatenate([path["observations"] for path in paths])}
    asymmetry = rlkit.MirrorLoss(*WALKER_MIRROR).asymmetry(policy, batch).item()
    return {"result": np.mean([path["rewards"].sum() for path in paths]), "asymmetry": asymmetry}


def in_training(run, case, seed):
    return {"result": np.nanmean(load_progress(run)["AverageReturn"][-3:])}


def beside_dataset(run, case, seed):
    paths = rlkit.load_paths(case.settings["dataset"])
    data = {"the data's return": paths.steps["rewards"].sum() / len(paths)}
    return evaluated(run, case, seed) | data | {"its steps": paths.n_steps}


def thinned(run):
    """Rows of: the steps so far, the mean return of the episodes that ended, and their number."""
    log = load_progress(run)
    steps, counts = log["TotalEnvSteps"], log["NumTrajs"]
    sums = np.nan_to_num(log["AverageReturn"]) * counts
    windows = np.minimum((steps - 1) // WINDOW, steps[-1] // WINDOW - 1)
    for window in np.unique(windows[counts > 0]):
        rows = windows == window
        yield steps[rows][-1], sums[rows].sum() / counts[rows].sum(), counts[rows].sum()


def with_peak(run, case, seed):
    modes = {"deterministic": True, "stochastic": False}
    scores = {name: played(run, case, mode)["returns"].mean() for name, mode in modes.items()}
    scores["peak"] = max(row[1] for row in thinned(run))
    return {name: round(float(score), 1) for name, score in scores.items()}


# Ways to show a number, and the seeds' numbers in one cell.


def number(value, small=".3g"):
    return format(value, small if abs(value) < 60 else ".0f")


def percent(share):
    return f"{100 * share:.4g}%"


def each(values, form):
    return ", ".join(map(form, values))


def mean(values, form):
    return each(np.atleast_1d(np.mean(values, 0)), form)


def both(values, form):
    return mean(values, form) + f" ({each(values, form)})" * (len(values) > 1)


def most(values, form):
    return f"{max(values):.0f}"


# The cases, by their tables.


class Case(NamedTuple):
    algo: str
    env: str
    steps: int | None  # or the preset's
    episodes: int  # to score it on
    settings: dict = {}  # noqa: RUF012
    score: Callable = sampled
    trainer: Callable = train
    form: Callable = number
    seeds: tuple[int, ...] = (1, 2, 3)  # until the manual has its row


class Table(NamedTuple):
    takes: str  # roughly, for the rows that the manual shows
    columns: dict[str, Callable]
    cases: dict[str, Case]
    shows_steps: bool


TABLES, TABLE_OF = {}, {}


def table(name, takes, columns, shows_steps=True, **shared):
    """Gives a function that adds a case to the table. `shared` are its defaults for the fields."""
    TABLES[name] = Table(takes, columns, {}, shows_steps)

    def add(case, *fields, **own):
        TABLES[name].cases[case], TABLE_OF[case] = Case(*fields, **shared | own), name

    return add


MUJOCO = [*RUNNERS.values(), "Ant-v5", "Humanoid-v5", "HumanoidStandup-v5"]
MUJOCO += [f"{name}-v5" for name in ("InvertedDoublePendulum", "InvertedPendulum", "Pusher")]
MUJOCO += ["Reacher-v5", "Swimmer-v5"]
LONG, SHORT = {"n_parallel": None, "snapshot_gap": 20}, {"max_path_length": 200}
GRAVITIES = {f"g{g}": {"g": float(g)} for g in (4, 7, 10, 13)}
PAPER = {"n_itr": 100, "meta_batch_size": 40, "paths_per_task": 20, "inner_lr": 0.5}
PAPER |= {"gae_lambda": 1.0, "step_size": 0.01}
PAPER["optimizer_args"] = {"reg_coeff": 1e-5, "subsample_factor": 1.0}
PAPER["policy_args"] = {"hidden_sizes": [100, 100], "hidden_nonlinearity": "relu"}
OFFLINE = {"dataset": "medium-replay-v0", "offline_updates": 100_000}
OFFLINE["recording"] = {"steps": 300_000, "target": 1500}
TWO_PLACES, TARGET = "{:.2f}".format, {"target_return": -250}

columns = {"deterministic": both, "stochastic": mean}
add = table("mujoco", "4 h", columns, False, score=with_peak, form=partial(number, small=".1f"))
for algo, env in product(("trpo", "ppo"), MUJOCO):
    has_goals = env in ("Pusher-v5", "Reacher-v5")  # the return depends much on the goal's place
    add(f"{algo}-{env}", algo, env, None, 500 if has_goals else 20, LONG)

add = table("control", "6 h", {"result": both})
for algo, steps in ("sac", 10_000), ("td3", 20_000), ("ddpg", 20_000):
    add(f"{algo}-pendulum", algo, PENDULUM, steps, 100)
for algo in "sac", "td3":
    add(f"{algo}-cheetah", algo, CHEETAH, 100_000, 20)
for algo, name in product(("tqc", "crossq", "td7"), RUNNERS):
    add(f"{algo}-{name}", algo, RUNNERS[name], 100_000, 20)

add = table("classic", "10 min", {"result": each}, score=evaluated)
for algo in "trpo", "vpg":
    add(f"{algo}-cartpole", algo, CARTPOLE, 150_000, 20)
for algo in "ppo", "a2c", "acktr":
    add(f"{algo}-cartpole", algo, CARTPOLE, 200_000, 20)
add("a3c-cartpole", "a3c", CARTPOLE, 200_000, 20, {"n_parallel": 2})
add("trpo-acrobot", "trpo", ACROBOT, 200_000, 20)
add("ppo-pendulum", "ppo", PENDULUM, 300_000, 500)
add("pqn-cartpole", "pqn", CARTPOLE, 500_000, 100, score=sampled)
add("pqn-acrobot", "pqn", ACROBOT, 500_000, 100, score=sampled)
add("pqn-memory", "pqn", BLIND, 500_000, 100, {"policy": "lstm"}, score=sampled)

add = table("atari", "3 h", {"result": each, "standard error": mean}, seeds=(1,))
# These are the first three quarters of the preset's run, with its 500,000 steps of exploration.
PONG = {"vectorized": True, "epsilon": [1.0, 0.001, 0.1 / 0.75]}
add("pqn-pong", "pqn", "ALE/Pong-v5", 3_750_000, 30, PONG)

add = table("dqn", "5 min", {"best": each, "final": each}, score=best_and_final)
add("dqn-cartpole", "dqn", CARTPOLE, None, 100)
add("dqn-acrobot", "dqn", ACROBOT, None, 100)
add("dqn-pixels", "dqn", "Catch-v0", 20_000, 100, form=TWO_PLACES)

add = table("hindsight", "10 min", {"result": each}, form=percent)
add("dqn-her-bits", "dqn", "BitFlipping-v0", 10_000, 200, {"her": True})
add("dqn-bits", "dqn", "BitFlipping-v0", 10_000, 200)
add("sac-her-fetch", "sac", FETCH, 20_000, 100, {"her": True})
add("sac-fetch", "sac", FETCH, 20_000, 100)

add = table("tasks", "5 min", {"for each task": mean}, score=on_tasks)
add("sac-pendulum-tasks", "sac", PENDULUM, 40_000, 100, {"tasks": GRAVITIES}, trainer=train_tasks)
for name, arguments in GRAVITIES.items():
    add(f"sac-pendulum-{name}", "sac", PENDULUM, 10_000, 100, {"env_args": arguments})

add = table("evolution", "5 min", {"result": both})
for algo in "cem", "cma-es":
    add(f"{algo}-swimmer", algo, "Swimmer-v5", 2_000_000, 20)

add = table("model-based", "40 min", {"result": both, "seconds": most}, score=timed)
for algo in "me-trpo", "mb-mpo", "trpo":
    add(f"{algo}-pendulum", algo, PENDULUM, 10_000, 100)
for algo in "me-trpo", "mb-mpo", "trpo", "sac":
    add(f"{algo}-short-cheetah", algo, CHEETAH, 100_000, 20, SHORT)

columns = {"result": both, "the data's return": mean, "its steps": mean}
add = table("offline", "45 min", columns, False, score=beside_dataset, trainer=train_offline)
add("cloning", "td3-bc", HOPPER, None, 20, OFFLINE | {"alpha": 0}, seeds=(101, 102, 103))
for algo in "iql", "td3-bc":
    add(algo, algo, HOPPER, None, 20, OFFLINE, seeds=(101, 102, 103))

add = table("games", "1 h", {"result": each})
LOSSES, WINS = ({"score": partial(against_random, x), "form": percent} for x in ("losses", "wins"))
add("ppo-tictactoe", "ppo", "classic/tictactoe-v3", 1_000_000, 4000, **LOSSES)
add("ppo-connect-four", "ppo", "classic/connect_four-v3", 3_000_000, 4000, **WINS)
add("ppo-speaker", "ppo", SPEAKER, 1_000_000, 500)
add("ppo-muted-speaker", "ppo", SPEAKER, 1_000_000, 500, {"wrapper": "tests.toy_teams:Muted"})

columns = {"deterministic": both, "stochastic": mean}
add = table("mappo", "20 min", columns, score=both_ways, form=TWO_PLACES)
add("mappo-central", "mappo", SPREAD, None, 200)
add("mappo-local", "mappo", SPREAD, None, 200, {"baseline_args": {"inputs": "observations"}})

columns = {"result": both, "standard error": mean, "random play": mean}
add = table("teams", "2 min", columns, score=as_team, form="{:.1f}".format)
add("ppo-spread", "ppo", SPREAD, 40_000, 100, {"discount": 0.9, "batch_size": 1000})
add("dqn-spread", "dqn", SPREAD, 40_000, 100, {"per_agent": True})

columns = {"after 0 to 3 steps": mean, "with `gae_lambda=1`": mean}
add = table("navigation", "30 min", columns, False, score=adapted, form=TWO_PLACES)
add("maml-preset", "maml-trpo", POINT, None, 40)
add("maml-paper", "maml-trpo", POINT, None, 40, PAPER)

columns = {"trial": both, "first, last episode": mean}
add = table("rl2", "20 min", columns, score=in_trials, form=TWO_PLACES)
add("rl2-10-pulls", "rl2", BANDIT, None, 5000, {"episodes_per_trial": 10})
add("rl2-100-pulls", "rl2", BANDIT, None, 2000, {"episodes_per_trial": 100})
add("rl2-navigation", "rl2", POINT, None, 500)

add = table("imitation", "2 min", {"steps to -250": each}, False, score=steps_to_target)
add("ppo-alone", "ppo", PENDULUM, 300_000, 0, TARGET)
add("ppo-imitating", "ppo", PENDULUM, 300_000, 0, TARGET, trainer=train_imitating)

add = table("mirror", "2 min", {"result": each, "asymmetry": each}, score=symmetry)
add("ppo-unmirrored", "ppo", WALKER, 80_000, 10)
add("ppo-mirrored", "ppo", WALKER, 80_000, 10, trainer=train_mirrored)

add = table("learner-returns", "10 min", {"result": each}, False, score=in_training)
for name, n in ("ppo-one-learner", 1), ("ppo-two-learners", 2):
    add(name, "PPO", CHEETAH, None, 0, {"n_itr": 24, "n_learners": n}, trainer=train_wide)


def show_seeds(seeds):
    is_range = len(seeds) > 1 and list(seeds) == list(range(seeds[0], seeds[-1] + 1))
    return f"{seeds[0]}-{seeds[-1]}" if is_range else each(seeds, str)


def read_seeds(text):
    seeds = [int(seed) for seed in re.findall(r"\d+", text)]
    return list(range(seeds[0], seeds[1] + 1)) if "-" in text else seeds


def trained_and_scored(case, run, seed, device, n_parallel):
    """Train what is left of a run. Its scores say `on` what it first reached its end."""
    if case.env in TOYS and case.env not in gymnasium.registry:
        gymnasium.register(case.env, **TOYS[case.env])
    options = {"seed": seed, "log_dir": run, "resume": True, "console": "none", "device": device}
    options |= {"n_parallel": 1} | case.settings
    given = {"n_timesteps": case.steps, "n_parallel": n_parallel}
    case.trainer(case.algo, case.env, **options | {k: v for k, v in given.items() if v})
    if not (note := run / "hardware.txt").exists():
        note.write_text(hardware(device))
    name = note.read_text()
    family = re.search(r"EPYC|Xeon|Ryzen|\b[ABH]\d00\b", name)
    return case.score(run, case, seed) | {"on": family[0] if family else name}


def keep(run, scores, folder):
    """Put a run's thinned curve, its variant and its scores where the repository has them."""
    folder.mkdir(parents=True, exist_ok=True)
    curve, header = list(thinned(run)), "TotalEnvSteps,AverageReturn,NumTrajs"
    np.savetxt(folder / "progress.csv", curve, "%d,%.1f,%d", header=header, comments="")
    shutil.copyfile(run / "variant.json", folder / "variant.json")
    (folder / "scores.json").write_text(json.dumps(scores) + "\n")


def measure(
    name, seeds=None, device="cpu", out=Path("data/returns"), kept=ROOT / "benchmarks", n_parallel=0
):
    """The row of a case. A MuJoCo run whose scores are in `kept` is not made again."""
    table, results = TABLES[TABLE_OF[name]], []
    case = table.cases[name]
    for seed in (seeds := seeds or case.seeds):
        run, folder = out / f"{name}-seed{seed}", kept / case.env / f"{case.algo}-seed{seed}"
        is_kept = TABLE_OF[name] == "mujoco"
        if is_kept and (folder / "scores.json").exists():
            results.append(json.loads((folder / "scores.json").read_text()))
            continue
        results.append(trained_and_scored(case, run, seed, device, n_parallel))
        print(f"{run}: {json.dumps(results[-1], default=lambda x: x.tolist())}", file=sys.stderr)
        if is_kept:
            keep(run, results[-1], folder)
    row = {"case": name}
    if table.shows_steps:
        steps = json.loads((run / "variant.json").read_text())["n_timesteps"]
        row["steps"] = f"{steps / 1e6:g}M" if steps >= 1e6 else f"{steps / 1e3:g}k"
    row["seeds"] = show_seeds(seeds)
    row |= {x: show([its[x] for its in results], case.form) for x, show in table.columns.items()}
    return row | {"on": ", ".join(sorted({its.get("on", "unknown") for its in results}))}


def search(seeds=(1,), n_trials=40, n_timesteps=200_000):
    """What `rlkit tune` finds in poor ranges of PPO's settings, and what pruning saves."""
    space = {
        "learning_rate": {"low": 1e-5, "high": 0.01, "log": True},
        "discount": {"low": 0.6, "high": 1.0},
        "gae_lambda": {"low": 0.0, "high": 1.0},
        "clip_range": {"low": 0.02, "high": 1.0, "log": True},
        "n_epochs": {"low": 1, "high": 10},
    }
    variant = {"algo": "ppo", "env": PENDULUM, "n_timesteps": n_timesteps, "eval_episodes": 20}

    def steps_of(runs):
        return np.array([run.progress["TotalEnvSteps"][-1] for run in runs])

    for seed in seeds:
        with tempfile.TemporaryDirectory() as root:
            options = {"log_dir": root, "seed": seed, "n_trials": n_trials, "prune_after": 0.125}
            best = rlkit.tune(train, space, variant, **options)
            runs = sorted(rlkit.load_runs(Path(root, "trials")), key=lambda x: x.variant["seed"])
            steps, is_pruned = steps_of(runs), np.array([run.status == "pruned" for run in runs])
            final = steps_of(rlkit.load_runs(root)).sum() - steps.sum()
            # All trials have the same batches, so each would end where the finished ones do.
            taken, unpruned = steps.sum(), np.where(is_pruned, steps.max(), steps).sum()
            # The first ten trials were drawn at random, and show how poor the ranges are.
            ended = [rlkit.resume_experiment(run.path, console="none") for run in runs[:10]]
            random = [
                played(run, Case("ppo", PENDULUM, None, 20))["returns"].mean() for run in ended
            ]
        yield {
            "seed": seed,
            "random: median, best": each([np.median(random), max(random)], number),
            "winner": both(best.scores, number),
            "pruned": is_pruned.sum(),
            "steps taken": f"{taken / unpruned:.0%}",
            "with the final runs": f"{(taken + final) / (unpruned + final):.0%}",
        }
