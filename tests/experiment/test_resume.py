import json
import shutil
import signal
from pathlib import Path

import pytest

from rlkit import (
    TRPO,
    VPG,
    MLPBaseline,
    MLPPolicy,
    RandomPolicy,
    VectorizedSampler,
    load_policy,
    load_progress,
    load_snapshot,
    logger,
    resume_experiment,
    run_experiment,
)
from tests.helpers import Reinforce, assert_same, files_of, python, small, table, write_script
from tests.toy_envs import Walk


class Crash(Exception):
    pass


def run(name, crash_at=None, options=None, callbacks=(), **arguments):
    def crash(algo, itr, row):
        if itr == crash_at:
            raise Crash

    def fn(variant):
        small(**arguments).train([crash, *callbacks])

    return run_experiment(fn, log_dir=name, **{"seed": 1, "resume": True} | (options or {}))


@pytest.mark.parametrize("algo", [TRPO, VPG, Reinforce])
def test_three_and_three_iterations_equal_six(algo):
    def go(name, n_itr):
        def fn(variant):
            baseline = MLPBaseline(Walk, (8,), minibatch_size=16, n_epochs=2)
            settings = {"whole_paths": False, "eval_interval": 2, "eval_episodes": 2}
            curriculum = lambda algo, itr, row: algo.sampler.call("add_wind", 0.01) is None  # noqa: E731
            small(algo, baseline=baseline, n_itr=n_itr, **settings).train([curriculum])

        return run_experiment(fn, log_dir=name, seed=1, resume=True)

    go("parts", 3)
    assert table(go("parts", 6)) == table(go("whole", 6))
    for file in ("params.pt", "best.pt"):
        assert_same(*(load_policy(f"{name}/{file}").state_dict() for name in ("parts", "whole")))
    assert (sorted(times := load_progress("parts")["Time"]) == times).all()


@pytest.mark.parametrize("half_row", ["", "7,48"])
def test_rows_after_the_snapshot_are_written_once(half_row):
    with pytest.raises(Crash):
        run("run", crash_at=7, n_itr=10, options={"snapshot_gap": 4})
    assert load_snapshot("run")["itr"] == 4 and len(table("run")) == 8
    with open("run/progress.csv", "a") as file:
        file.write(half_row)
    assert table(run("run", n_itr=10)) == table(run("whole", n_itr=10))
    assert load_progress("run")["Iteration"].tolist() == list(range(10))


def test_a_run_without_a_snapshot_starts_again():
    with pytest.raises(Crash):
        run("run", crash_at=2, options={"snapshot_mode": "none"})
    assert table(run("run", options={"seed": None})) == table(run("whole"))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"options": {"snapshot_mode": "none"}},
        {"callbacks": [lambda *_: True]},
        {"target_return": -1e9},
    ],
)
def test_a_finished_run_takes_no_further_step(arguments):
    before = files_of(run("run", **arguments))
    after = files_of(run("run", **arguments))
    assert all(after.get(name) == before.get(name) for name in ("progress.csv", "params.pt"))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"step_size": 0.02}, "step_size was 0.01 and is now 0.02"),
        ({"n_envs": 2}, "n_envs was 3"),
        ({"algo": VPG}, "algorithm was 'TRPO'"),
        ({"policy": MLPPolicy(Walk, (9,), normalize_obs=True)}, "policy.hidden_sizes"),
        ({"optimizer_args": {"cg_iters": 3}}, "cg_iters"),
        ({"options": {"seed": 2}}, "seed was 1"),
        ({"options": {"variant": {"x": 1}}}, "x was None"),
    ],
)
def test_a_changed_argument_is_refused_by_name_and_nothing_is_lost(changed, message):
    with pytest.raises(Crash):
        run("run", crash_at=2, options={"snapshot_gap": 5})
    before = files_of("run")
    with pytest.raises(ValueError, match=message):
        run("run", **changed)
    assert files_of("run") == before


def test_a_subclasss_own_changed_argument_is_refused():
    class Own(TRPO):
        def __init__(self, *args, bonus=0.1, **kwargs):
            super().__init__(*args, **kwargs)
            self.weight = bonus

    run("run", algo=Own)
    with pytest.raises(ValueError, match=r"bonus was 0\.1"):
        run("run", algo=Own, bonus=0.2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("params.pt", "junk", "params.pt is damaged"),
        ("rows.jsonl", "", "has 0 rows"),
        ("rows.jsonl", "junk\n", "line 1 of .* is damaged"),
        ("metadata.json", "{", "metadata.json is damaged"),
        ("metadata.json", '{"format_version": 99}', "upgrade rlkit"),
        ("launcher.pkl", "junk", "resume=True instead"),
    ],
)
def test_a_damaged_run_is_refused_and_left_as_it_is(name, content, message):
    (run("run") / name).write_text(content)
    before = files_of("run")
    with pytest.raises(ValueError, match=message):
        resume_experiment("run", n_itr=5, trusted=True)
    assert files_of("run") == before


def test_a_moved_run_resumes_to_a_new_length_that_then_holds():
    shutil.move(run("run", crash_at=4), "moved")
    for arguments in ({"n_itr": 5}, {}):
        with pytest.raises(Crash):
            resume_experiment("moved", trusted=True, **arguments)
    assert table("moved") == table(run("whole", n_itr=4))
    assert json.loads(Path("moved/metadata.json").read_text())["status"] == "failed"


@pytest.mark.parametrize("loads", [True, False])
@pytest.mark.parametrize("saves_first", [True, False])
def test_a_users_own_loop_resumes(loads, saves_first):
    def go(name, crash_at=None):
        def fn(variant):
            sampler, first = VectorizedSampler(Walk, RandomPolicy(Walk), 9, whole_paths=False), 0
            if loads and Path(name, "params.pt").exists():
                snapshot = load_snapshot(name)
                sampler.load_state_dict(snapshot["sampler"])
                first = snapshot["itr"] + 1
            for itr in range(first, 6):
                if itr == crash_at:
                    raise Crash
                logger.record_tabular("Sum", sampler.obtain_samples(itr)[0]["rewards"].sum())
                if not saves_first:
                    logger.dump_tabular()
                logger.save_itr_params(itr, {"sampler": sampler.state_dict()})
                logger.dump_tabular()

        return table(run_experiment(fn, log_dir=name, seed=1, snapshot_gap=2, resume=True))

    with pytest.raises(Crash):
        go("run", crash_at=4)
    assert go("run") == go("whole") == go("run") and len(table("run")) == 7
    assert load_snapshot("run")["itr"] == 5


def test_a_loop_that_resumes_from_its_own_file_keeps_its_rows():
    def fn(variant):
        mark = Path("mark")
        for itr in range(int(mark.read_text()) if mark.exists() else 0, 6):
            logger.record_tabular("Iteration", itr)
            logger.dump_tabular()
            mark.write_text(str(itr + 1))
            if itr == 2:
                raise Crash

    with pytest.raises(Crash):
        run_experiment(fn, log_dir="run")
    assert load_progress(resume_experiment("run", trusted=True))["Iteration"].tolist() == list(
        range(6)
    )


def test_save_itr_params_spares_the_snapshot_of_train():
    def fn(variant):
        small().train()
        logger.save_itr_params(2, {"n": 1})

    with pytest.warns(UserWarning, match="own_params"):
        resume_experiment(run_experiment(fn, log_dir="run"), n_itr=4, trusted=True)
    assert len(table("run")) == 5 and load_snapshot("run/own_params.pt")["n"] == 1


def hopper(variant, callbacks=()):
    algo = {"TRPO": TRPO, "Reinforce": Reinforce}[variant["algo"]]
    settings = {"batch_size": 150, "n_envs": 5, "max_path_length": 40, "n_itr": 5}
    small(algo, "Hopper-v5", whole_paths=variant["whole_paths"], **settings).train(callbacks)


KILLED = """
    import json, os, signal, sys
    from rlkit import run_experiment
    from tests.experiment.test_resume import hopper

    first_pid = os.getpid()

    def kill(algo, itr, row):
        if itr == 4 and os.getpid() == first_pid:
            os.kill(first_pid, signal.SIGKILL)

    variant = json.loads(sys.argv[1])
    run_experiment(lambda v: hopper(v, [kill]), variant, log_dir="killed", seed=7, snapshot_gap=2)
"""


@pytest.mark.parametrize(("algo", "whole_paths"), [("TRPO", False), ("Reinforce", True)])
def test_on_mujoco_neither_workers_nor_sigkill_change_a_digit(algo, whole_paths):
    variant = {"algo": algo, "whole_paths": whole_paths}
    one, two, three = (run_experiment(hopper, variant, seed=7, n_parallel=n) for n in (1, 2, 3))
    python(write_script(KILLED), json.dumps(variant), status=-signal.SIGKILL)
    killed = resume_experiment("killed", n_parallel=2, trusted=True)
    assert table(one) == table(two) == table(three) == table(killed)
    assert_same(load_policy(one).state_dict(), load_policy(killed).state_dict())


def test_the_command_resumes_a_launchers_own_classes_registrations_and_modules():
    Path("project").mkdir()
    write_script("PAY = 7", "project/sibling.py")
    launcher = """
        import enum, sys, gymnasium, sibling
        from rlkit import TRPO, logger, run_experiment
        from tests.helpers import small
        from tests.toy_envs import Count
        class Own(Count):
            def step(self, action):
                self.pay = sibling.PAY
                return super().step(action)
        class Phase(enum.Enum):
            EARLY, LATE = 1, 2
        class Algo(TRPO):
            phase = Phase.EARLY
            def log_diagnostics(self, paths):
                logger.record_tabular("Late", self.phase is Phase.LATE)
                self.phase = Phase.LATE
        gymnasium.register("Own-v0", Own)
        variant = {"n_itr": int(sys.argv[1])}
        run_experiment(
            lambda v: small(Algo, "Own-v0", **v).train(), variant, log_dir="run", resume=True
        )
    """
    python(write_script(launcher, "project/launcher.py"), 1)
    python("project/launcher.py", 2)
    python("-m", "rlkit", "resume", "run", "--n-itr", 3, "--n-parallel", 2, "--trusted")
    progress = load_progress("run")
    assert progress["AverageReturn"].tolist() == [21] * 3 and progress["Late"].tolist() == [0, 1, 1]
