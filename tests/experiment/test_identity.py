"""A resume or a repeated sweep is refused if what it builds differs, and only then."""

import itertools
import json
import secrets
import shutil
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

import rlkit
from rlkit import VPG, LossTerm, load_progress, make_env, run_experiment, run_sweep
from rlkit.cli.main import main
from rlkit.run.directory import RunDirectory
from tests.experiment.quick import quick, variant_of
from tests.helpers import ROOT, files_of, small, table
from tests.toy_envs import Walk


def run(env=Walk, n_itr=1, options=None, callbacks=(), **arguments):
    def fn(variant):
        small(VPG, env, n_itr=n_itr, **arguments).train(callbacks)

    return run_experiment(fn, **{"log_dir": "run", "seed": 1, "resume": True} | (options or {}))


def metadata(directory="run"):
    return json.loads(Path(directory, "metadata.json").read_text())


def pendulum(g=10.0):
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.g = g
    return env


def hopper(gravity):
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = gravity
    return env


def walk_with(**attributes):
    env = Walk()
    vars(env).update(attributes)
    return env


class Physics:
    def __init__(self, mass):
        self.mass = mass


def term(weight):
    return [LossTerm("Zero", lambda policy, batch: batch["advantages"].sum() * 0, weight)]


DIFFERENCES = {
    "instance": (lambda x: {"env": pendulum(x)}, "PendulumEnv.g was 1 and is now 2"),
    "function": (lambda x: {"env": lambda: pendulum(x)}, "PendulumEnv.g was 1 and is now 2"),
    "mujoco": (lambda x: {"env": lambda: hopper(-x)}, "opt.gravity"),
    "helper": (lambda x: {"env": lambda: walk_with(physics=Physics(x))}, "physics.mass was 1"),
    "array": (lambda x: {"env": lambda: walk_with(map=np.eye(30) * x)}, "Walk.map was"),
    "list": (lambda x: {"env": lambda: walk_with(map=[0] * 99 + [x])}, "Walk.map was"),
    "wrapper": (
        lambda x: {"env": lambda: Walk() if x == 1 else gymnasium.wrappers.ClipReward(Walk(), 0)},
        r"is now \['ClipReward', 'Walk'\]",
    ),
    "reward": (lambda x: {"env": lambda: TransformReward(Walk(), lambda r: r * x)}, "func was"),
    "timeout": (lambda x: {"env": make_env(lambda timeout: Walk(), timeout=x)}, "timeout was 1"),
    "eval_env": (lambda x: {"eval_env": lambda: walk_with(tilt=x)}, "eval_env.*tilt was 1"),
    "schedule": (lambda x: {"learning_rate": lambda p: x / 100}, "was 0.01 and is now 0.02"),
    "late": (lambda x: {"learning_rate": lambda p: 0.1 + (p < 0.8 + x / 20)}, "learning_rate was"),
    "weight": (lambda x: {"extra_losses": term(lambda p: x * p)}, "extra_losses was"),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_what_is_built_otherwise_is_refused_by_name(name, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    arguments, message = DIFFERENCES[name]
    run(**arguments(1))
    before = files_of(run(n_itr=2, **arguments(1)))
    with pytest.raises(ValueError, match=f"{message}.*allow_changes"):
        run(n_itr=3, **arguments(2))
    assert files_of("run") == before


def test_names_prints_and_the_form_of_a_schedule_are_no_change():
    def renamed_env():
        print("building")
        return Walk()

    def decay(progress):
        print(progress)
        return (1 - progress) / 100

    run(lambda: Walk(), learning_rate=(0.01, 0), options={"variant": {"f": hopper}})
    for n_itr, rate in (2, lambda p: 0.01 - 0.01 * p), (3, decay):
        with pytest.warns(UserWarning, match="nothing is learnt"):
            run(renamed_env, n_itr, learning_rate=rate, options={"variant": {"f": decay}})
    assert len(table("run")) == 4 and "changes" not in metadata()


class Served(Walk):
    def __init__(self):
        super().__init__()
        self.port, self.since = secrets.randbits(60), int(time.time())


@pytest.mark.parametrize("make", [lambda: Served, Served], ids=["class", "instance"])
def test_an_attribute_that_differs_between_any_two_builds_does_not_count(make):
    run(make())
    time.sleep(1)
    assert len(table(run(make(), 2))) == 3


def test_what_a_reset_overwrites_and_what_is_not_saved_do_not_count():
    for n_itr in 1, 2:
        env = pendulum()
        env.reset(seed=n_itr)
        vars(env.unwrapped).update(not_saved=("job",), job=n_itr)
        run(env, n_itr)
    assert len(table("run")) == 3


CALLS = []


def from_a_global(progress):
    CALLS.append(progress)
    return 1 / (9 + len(CALLS))


def stateful_schedules():
    counter, generator = itertools.count(10), (1 / n for n in itertools.count(10))
    CALLS.clear()
    return {
        "closure": lambda p: 1 / next(counter),
        "generator": lambda p: next(generator),
        "global": from_a_global,
        "partial": partial(lambda calls, p: calls.append(p) or 1 / len(calls), [0] * 9),
        "random": lambda p: np.random.random(),
    }


@pytest.mark.parametrize("name", list(stateful_schedules()))
@pytest.mark.filterwarnings("ignore:.*(pickled|snapshot)")
def test_finding_the_identity_advances_no_schedule(name):
    def rates():
        rows = []
        algo = small(VPG, n_itr=2, learning_rate=stateful_schedules()[name])
        algo.train([lambda algo, itr, row: rows.append(row["LearningRate"])])
        return rows

    in_a_run = []
    run_experiment(lambda _: in_a_run.extend(rates()), seed=1)
    rlkit.set_seed(1)
    assert in_a_run == rates()


def test_a_run_finished_without_a_snapshot_is_compared_too():
    before = files_of(run(options={"snapshot_mode": "none"}))
    with pytest.raises(ValueError, match="learning_rate was"):
        run(learning_rate=0.5)
    assert files_of(run()) == before


def test_a_run_of_an_older_format_is_compared_by_what_it_has():
    shutil.copytree(ROOT / "tests/fixtures/cut-2/command/run", "run")
    variant = variant_of("run") | {"env_args": {"is_slippery": False}}
    Path("run/variant.json").write_text(json.dumps(variant))
    with pytest.raises(ValueError, match=r"env\.kwargs\.is_slippery was None"):
        rlkit.resume_experiment("run")


def paying(reward):
    return lambda: gymnasium.wrappers.ClipReward(Walk(), reward - 1, reward)


def test_an_allowed_change_takes_effect_and_is_on_record_until_the_next_snapshot():
    def has_changed():
        with RunDirectory(Path("run"), resume=True) as directory:
            return directory.has_changed

    def crash(algo, itr, row):
        raise KeyError

    run(paying(101), 2)
    assert not has_changed()
    with pytest.raises(KeyError):
        run(paying(201), 4, {"allow_changes": True}, [crash])
    assert has_changed()
    progress = load_progress(run(paying(201), 4))
    assert not has_changed()
    assert (progress["AverageReturn"] / progress["AveragePathLength"]).round(-2).tolist() == [
        *(100, 100, 200, 200)
    ]
    (change,) = metadata()["changes"]
    assert change["from_iteration"] == 2 and {"old": 101, "new": 201} in change["changed"].values()
    assert Path("run/debug.log").read_text().count("From iteration 2 on: env.") == 1


def test_a_run_that_goes_back_before_a_change_has_it_from_there_on():
    run(paying(1), 3, {"snapshot_mode": "all"})
    run(paying(2), 4, {"allow_changes": True})
    shutil.copy("run/itr_0.pt", "run/params.pt")
    with RunDirectory(Path("run"), resume=True) as directory:
        assert directory.has_changed
    assert metadata(run(paying(2), 4))["changes"][0]["from_iteration"] == 1


def test_the_command_keeps_the_runs_settings_and_takes_an_allowed_change(capsys):
    command = "train vpg CartPole-v1 --n-parallel 1 --log-dir run --resume"
    assert main(f"{command} --n-itr 1 --batch-size 40 --n-envs 2 --no-whole-paths".split()) == 0
    assert main(f"{command} --n-itr 2".split()) == 0
    changed = f'{command} --n-itr 3 --env-args {{"sutton_barto_reward":true}}'.split()
    assert main(changed) == 2 and "--allow-changes" in capsys.readouterr().err
    assert main([*changed, "--allow-changes"]) == 0
    assert load_progress("run")["TotalEnvSteps"].tolist() == [40, 80, 120]
    assert variant_of("run")["env_args"] == {"sutton_barto_reward": True}
    assert main(["resume", "run", "--n-itr", "4"]) == 0


def test_an_envs_arguments_are_in_a_sweeps_names_whatever_they_are_called():
    variant = {"env_args": {"timeout": 1}, "sampler_args": {"timeout": 2}, "n_itr": 3}
    assert run_sweep(print, [variant], dry_run=True)[0].name == "env_args.timeout=1,seed=1"


def test_a_repeated_sweep_builds_its_finished_runs_and_does_no_more():
    def sweep(rate, n_itr=1, **options):
        def fn(variant):
            small(VPG, learning_rate=rate, **variant).train()
            with open("after", "a") as file:
                file.write("x")

        return run_sweep(fn, [{"n_itr": n_itr}], log_dir="s", **options)[0]

    before = files_of(directory := sweep(0.01))
    assert files_of(sweep(0.01)) == before and Path("after").read_text() == "x"
    with pytest.raises(RuntimeError, match=r"learning_rate was 0\.01 and is now 0\.5"):
        sweep(0.5)
    assert sweep(0.5, allow_changes=True) == directory and "changes" not in metadata(directory)
    assert metadata(sweep(0.5, 2, allow_changes=True))["changes"][0]["from_iteration"] == 1


@pytest.mark.parametrize("length", [{"n_itr": 4}, {"n_timesteps": 128}])
def test_an_extended_runs_variant_repeats_it(length):
    first = quick(n_itr=2, whole_paths=False, learning_rate=(0.04, 0.02))
    rlkit.resume_experiment(first, **length)
    rlkit.resume_experiment(first, n_itr=1)  # which takes nothing back
    assert variant_of(first).items() >= (length | {"schedule_length": {"n_itr": 2}}).items()
    assert table(rlkit.train(config=first, n_parallel=1)) == table(first)
    assert load_progress(first)["LearningRate"] == pytest.approx([0.04, 0.03, 0.02, 0.02])
    afresh = rlkit.train(config=first, n_itr=4, n_parallel=1)
    assert load_progress(afresh)["LearningRate"] == pytest.approx([0.04, 0.035, 0.03, 0.025])


@pytest.mark.parametrize(("factor", "recorded"), [(1, 5), (2, 1)])
def test_a_launchers_variant_follows_the_length_if_it_was_the_algorithms(factor, recorded):
    first = run_experiment(lambda v: small(n_itr=factor * v["n_itr"]).train(), {"n_itr": 1})
    assert variant_of(rlkit.resume_experiment(first, n_itr=5, trusted=True))["n_itr"] == recorded
