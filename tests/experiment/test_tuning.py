import itertools
import json
import math
import os
import random
import signal
import sys
from pathlib import Path

import filelock
import optuna
import pytest

import rlkit
from rlkit import load_progress, logger, run_experiment, train, tune
from rlkit.cli.main import main
from rlkit.experiment import sweep_processes, tuning_jobs
from rlkit.experiment.launcher import unpack_launcher
from rlkit.experiment.presets.algorithms import ALGORITHMS
from rlkit.experiment.sweep_processes import LocalProcess
from rlkit.experiment.tuning_spaces import DEFAULT_SPACES
from rlkit.run.context import current
from rlkit.run.directory import describe_error
from rlkit.training.scoring import score_in
from rlkit.training.signature import parameters_of
from tests.experiment.quick import variant_of
from tests.helpers import assert_same, python, small, small_maml, table, write_script

X = {"x": {"low": 0.0, "high": 1.0}}
BRIEF = {"n_best": 1, "n_final_seeds": 1, "log_dir": "s", "snapshot_mode": "none"}
VPG = "vpg CartPole-v1 --n-itr 2 --batch-size 32 --n-envs 2 --eval-episodes 1 --log-dir s"


class Here:
    """Stands in for a run's process, which would take seconds to import torch."""

    started = None
    polls = staticmethod(lambda: 0)  # for which it seems to wait before it runs
    has_died = False

    def __init__(self, request):
        self.request, self.failure, self.polls_left = request, None, self.polls()
        self.started.append(request.directory.name)

    def is_done(self):
        self.polls_left -= 1
        if self.polls_left >= 0:
            return False
        fn, variant, _ = unpack_launcher(self.request.launcher)
        options = self.request.options | {"console": "none", "resume": True}
        current().scorer = self.request.scorer
        try:
            run_experiment(fn, variant, log_dir=self.request.directory, **options)
        except Exception as error:
            self.failure = describe_error(error)
        finally:
            current().scorer = None
        return True

    def stop(self):
        pass

    def end(self, deadline):
        pass


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The names of the runs that have been started."""
    monkeypatch.setattr(Here, "started", [])
    monkeypatch.setattr(tuning_jobs, "LocalProcess", Here)
    monkeypatch.setattr(sweep_processes, "LocalProcess", Here)
    monkeypatch.setattr(tuning_jobs, "POLL_SECONDS", 0)
    monkeypatch.setattr("rlkit.run.directory._git_commit", lambda: None)
    monkeypatch.setattr("rlkit.run.directory._versions", dict)
    return Here.started


def trials(root="s"):
    return json.loads(Path(root, "search.json").read_text())["trials"]


def status(run):
    return json.loads(Path(run, "metadata.json").read_text())["status"]


def log_score(score):
    logger.record_tabular("EvalAverageReturn", score)
    logger.dump_tabular()


def hill(variant):
    log_score(-abs(variant["x"] - 0.3))


class Curve(rlkit.VPG):
    """It learns nothing, and its column Score is a known function of x and the iteration."""

    def run_iteration(self, itr):
        logger.record_tabular("Score", self.x * itr + math.sin(40 * self.x + itr))
        self.total_env_steps += 1
        return {}


def curve(variant):
    algo = small(Curve, n_itr=8)
    algo.x = variant["x"]
    algo.train()


def test_the_search_climbs_a_hill_and_a_failed_or_nan_trial_does_not_end_it():
    def rough_hill(variant):
        if variant["x"] > 0.8:
            raise RuntimeError("too steep")
        log_score(math.nan) if variant["x"] > 0.6 else hill(variant)

    best = tune(rough_hill, X, {"fixed": 7}, n_trials=30, **BRIEF)
    assert best.variant == json.loads(best.config.read_text()) and best.variant["fixed"] == 7
    assert best.score == -abs(best.variant["x"] - 0.3) > -0.02
    for trial in trials():
        x, error = trial["settings"]["x"], trial["error"] or ""
        assert (trial["status"] == "failed") == (x > 0.6)
        assert ("too steep" in error, "is nan" in error) == (x > 0.8, 0.6 < x <= 0.8)
    assert len({trial["error"] for trial in trials()}) == 3
    assert sum(trial["status"] == "failed" for trial in trials()[10:]) < 5  # 8 at random


def test_fresh_seeds_choose_the_winner_and_a_setting_that_fails_on_one_is_last():
    def luck(variant):
        seed, kind = current().seed, variant["kind"]
        in_search, fresh = {"frail": (9, 9), "lucky": (8, 1), "good": (5, 4), "bad": (0, 7)}[kind]
        assert (kind, seed) != ("frail", 1001)
        log_score((in_search if seed >= 1100 else fresh) + seed % 2)

    space = {"kind": ["frail", "lucky", "good", "bad"]}
    best = tune(luck, space, n_trials=12, n_seeds=2, n_final_seeds=2, log_dir="s")
    assert {trial["settings"]["kind"] for trial in trials()} == set(space["kind"])
    assert (best.variant, best.score, best.scores) == ({"kind": "good"}, 4.5, [4, 5])
    assert {tuple(trial["scores"]) for trial in trials()} == {(9, 10), (8, 9), (5, 6), (0, 1)}
    seeds = [variant_of(run)["seed"] for run in Path("s/trials").iterdir()]
    assert len(set(seeds)) == 24
    assert {variant_of(run)["seed"] for run in Path("s/final").iterdir()}.isdisjoint(seeds)


def test_trials_are_pruned_where_optunas_median_pruner_would_prune_them():
    tune(curve, X, n_trials=9, metric="Score", **BRIEF)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=1)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for run in sorted(Path("s/trials").iterdir()):
        x, asked, scores, state = variant_of(run)["x"], study.ask(), [], "finished"
        for itr in range(8):
            scores.append(x * itr + math.sin(40 * x + itr))
            asked.report(scores[-1], itr)
            if itr < 7 and asked.should_prune():
                state = "pruned"
                break
        if state == "finished":
            study.tell(asked, scores[-1])
        assert list(load_progress(run)["Score"]) == pytest.approx(scores)
        assert status(run) == trials()[asked.number]["status"] == state
    assert len({len(trial["checks"]) for trial in trials()}) > 2

    tune(curve, X, n_trials=5, metric="Score", prune_after=1, **BRIEF | {"log_dir": "all"})
    assert "pruned" in [trial["status"] for trial in trials()[:5]]
    assert {trial["status"] for trial in trials("all")} == {"finished"}


def test_a_search_repeats_whatever_the_speed_of_its_jobs_and_wherever_it_is_stopped(monkeypatch):
    arguments = {"n_trials": 12, "n_jobs": 3, "metric": "Score"} | BRIEF
    first = tune(curve, X, **arguments)
    assert "pruned" in [trial["status"] for trial in trials()]
    chance, n_calls = random.Random(0), itertools.count()

    def polls():
        if next(n_calls) in (5, 13):
            raise KeyboardInterrupt
        return chance.randrange(6)

    monkeypatch.setattr(Here, "polls", staticmethod(polls))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            tune(curve, X, **arguments | {"log_dir": "again"})
    assert tune(curve, X, **arguments | {"log_dir": "again"})[:3] == first[:3]
    assert trials("again") == trials()


def test_a_search_and_its_run_go_on_after_sigkill():
    script = write_script("""
        import os, signal, time
        from pathlib import Path
        import rlkit
        from tests.helpers import small

        def kill_once(algo, itr, row):
            if itr == 4 and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)

        def experiment(variant):
            small(rlkit.VPG, n_itr=8, eval_episodes=1, **variant).train([kill_once])

        if __name__ == "__main__":
            space = {"learning_rate": [0.1, 0.2]}
            rlkit.tune(experiment, space, n_trials=1, n_final_seeds=1, log_dir="s")
    """)
    python(script, status=-signal.SIGKILL)
    (run,) = Path("s/trials").iterdir()
    assert (trials()[0]["status"], len(table(run)) - 1) == ("running", 4)
    exec(Path(script).read_text(), names := {"__name__": "launcher"})
    for root in "s", "whole":
        options = {"n_trials": 1, "n_final_seeds": 1, "log_dir": root}
        tune(names["experiment"], {"learning_rate": [0.1, 0.2]}, **options)
    assert trials() == trials("whole") and len(trials()[0]["checks"]) == 8
    assert table(run) == table(Path("whole/trials", run.name))
    assert "Loaded the snapshot of iteration 3" in (run / "debug.log").read_text()


def test_a_run_whose_process_is_killed_is_started_again(monkeypatch):
    def fragile(variant):
        if not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        logger.record_tabular("EvalAverageReturn", 3)
        logger.dump_tabular()

    kinds = iter([LocalProcess, Here, Here])
    monkeypatch.setattr(tuning_jobs, "LocalProcess", lambda request: next(kinds)(request))
    monkeypatch.setattr(tuning_jobs, "POLL_SECONDS", 0.1)
    assert tune(fragile, X, n_trials=1, **BRIEF).score == 3


def test_a_search_is_extended_but_never_mixed_with_another(started):
    def space(trial):
        sizes = trial.suggest_categorical("sizes", [(1, 2), (3,)])
        return {"x": trial.suggest_float("x", 0, 1), "net.sizes": sizes}

    tune(hill, space, n_trials=2, **BRIEF)
    best = tune(hill, space, n_trials=4, **BRIEF)
    assert best.variant["net"]["sizes"] in [(1, 2), (3,)]
    assert len(started) == len(set(started))
    started.clear()
    assert tune(hill, space, n_trials=4, **BRIEF) == best and not started
    tune(hill, space, n_trials=4, **BRIEF | {"log_dir": "whole"})
    assert trials() == trials("whole")
    for other, cause in [
        ({"space": X}, "space.sizes"),
        ({"space": lambda t: space(t) | {"y": t.suggest_int("y", 1, 5)}}, "space.y"),
        ({"space": lambda t: space(t) | {"x": 5}}, "x was"),
        ({"variant": {"n_itr": 5}}, "n_itr"),
        ({"seed": 2}, "seed was 1"),
        ({"metric": "Other"}, "metric"),
    ]:
        with pytest.raises(ValueError, match=f"another search.*{cause}"):
            tune(hill, **{"space": space} | BRIEF | other)
    with filelock.FileLock("s/.lock"), pytest.raises(ValueError, match="in use"):
        tune(hill, space, **BRIEF)
    Path("s/search.json").unlink()
    with pytest.raises(ValueError, match="holds trials but no search"):
        tune(hill, space, **BRIEF)


def test_a_launcher_that_now_builds_something_else_is_refused():
    def launcher(discount):
        return lambda variant: small(n_itr=1, discount=discount, eval_episodes=1).train()

    for _ in range(2):
        tune(launcher(0.9), X, n_trials=1, **BRIEF)
    with pytest.raises(ValueError, match=r"other code.*discount was 0\.9"):
        tune(launcher(0.8), X, n_trials=1, **BRIEF)


@pytest.mark.parametrize(
    ("fn", "metric", "cause", "n_runs"),
    [
        (lambda variant: variant["y"], "EvalAverageReturn", "KeyError: 'y'", 2),
        (curve, "EvalAverageRetrun", "did you mean 'EvalAverageReturn'", 2),
        (curve, "Scor", "did you mean 'Score'", 2),
        (lambda variant: 1 / 0, "EvalAverageReturn", "ZeroDivisionError", 10),
    ],
)
def test_a_mistake_in_every_trial_ends_the_search_early(fn, metric, cause, n_runs, started):
    with pytest.raises(ValueError, match=cause):
        tune(fn, X, metric=metric, **BRIEF)
    assert len(started) == len(list(Path("s/failed_1").iterdir())) == n_runs
    assert tune(hill, X, n_trials=1, **BRIEF).score <= 0


def test_the_command_writes_a_config_that_repeats_the_winners_run(capsys):
    Path("space.toml").write_text(
        "learning-rate = { low = 1e-4, high = 0.1, log = true }\n"
        "discount = [0.5, 0.6]\n"
        "policy_args.hidden_sizes = [[4], [5, 5]]\n"
    )
    Path("base.toml").write_text("gae_lambda = 0.7\nlearning_rate = 5.0\nn_trials = 2")
    flags = "--space space.toml --config base.toml --discount 0.9 --n-best 1 --n-final-seeds 1"
    assert main(f"tune {VPG} {flags}".split()) == 0
    advice = capsys.readouterr().out.rpartition(": rlkit ")[2]
    assert main(f"{advice} --seed 1000 --n-parallel 1 --log-dir again".split()) == 0
    (final,) = Path("s/final").iterdir()
    variant = variant_of(final)
    assert variant_of("again") == variant | {"exp_name": "again"} and len(trials()) == 2
    assert (variant["discount"], variant["gae_lambda"]) == (0.9, 0.7)
    assert variant["learning_rate"] < 0.1 and variant["policy_args"]["hidden_sizes"][0] < 6
    assert_same(*(rlkit.load_policy(run).state_dict() for run in ("again", final)))
    assert not (final / "launcher.pkl").exists()


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ("lerning_rate = [0.1, 0.2]", "did you mean 'learning_rate'"),
        ("policy_args.hiden_sizes = [[1], [2]]", "hiden_sizes"),
        ("discount = { low = 2.0, high = 3.0 }", "discount must be from 0 to 1"),
        ("discount = { low = 0, high = 1 }", "write 0.0 and 1.0"),
        ("discount = { min = 0.1, max = 1 }", "takes low, high"),
        ("discount = { low = 0.9, high = 0.1 }", "low below high"),
        ("discount = { low = 0.0, high = 0.1, log = true }", "above 0"),
        ("discount = { low = '0.1', high = 0.2 }", "low of discount must be a finite number"),
        ("discount = []", "no values"),
        ("seed = [1, 2]", "cannot have a seed"),
        ("batch_size = [64, 128]", "nothing to search"),
        ("discount = [", "not valid TOML"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(space, cause, capsys):
    Path("space.toml").write_text(space)
    assert main(f"tune {VPG} --space space.toml".split()) == 2
    assert cause in capsys.readouterr().err and not Path("s").exists()


def test_a_value_that_cannot_be_built_fails_only_its_trial(started):
    variant = {"algo": "vpg", "env": "CartPole-v1", "n_itr": 1, "batch_size": 32}
    best = tune(train, {"discount": [0.9, 2.0]}, variant, n_trials=4, **BRIEF)
    failed = [trial for trial in trials() if trial["status"] == "failed"]
    assert best.variant["discount"] == 0.9 and "discount must be" in failed[0]["error"]
    assert len(started) == 4 - len(failed) + 1


def test_default_ranges_are_of_arguments_and_leave_fixed_settings_alone(capsys):
    for algo, space in DEFAULT_SPACES.items():
        assert space.keys() <= parameters_of(ALGORITHMS[algo].cls).keys()
    Path("base.toml").write_text("gae_lambda = 0.7")
    flags = "--config base.toml --discount 0.9 --n-trials 1 --n-final-seeds 1"
    assert main(f"tune {VPG} {flags}".split()) == 0
    assert trials()[0]["settings"].keys() == {"learning_rate"}
    assert main(["tune", "maml-trpo", "rlkit/PointEnvRandGoal-v0"]) == 2
    assert "--space FILE" in capsys.readouterr().err


def test_a_run_is_evaluated_at_each_eighth_and_scored_at_its_end():
    best = tune(lambda variant: small(n_itr=11, eval_episodes=1).train(), X, n_trials=1, **BRIEF)
    returns = load_progress(next(Path("s/final").iterdir()))["EvalAverageReturn"]
    evaluated = [itr for itr, value in enumerate(returns) if not math.isnan(value)]
    assert evaluated == [1, 2, 4, 5, 6, 8, 9, 10] and best.score == returns[-1]


def test_maml_is_scored_by_its_own_evaluation():
    best = tune(lambda variant: small_maml(n_itr=1).train(), X, n_trials=1, **BRIEF)
    final = next(Path("s/final").iterdir())
    run_experiment(lambda _: small_maml(n_itr=1, eval_interval=1).train(), log_dir="m", seed=1000)
    assert table(final) == table("m") and best.score == load_progress("m")["EvalAverageReturn"][0]


def test_the_first_of_several_named_envs_gives_the_score():
    row = {"b/EvalStochasticAverageReturn": 1, "b/EvalAverageReturn": 2, "a/EvalAverageReturn": 3}
    assert score_in(row, "EvalAverageReturn") == 2 and score_in(row, "a/EvalAverageReturn") == 3
    assert score_in(row | {"EvalAverageReturn": 4}, "EvalAverageReturn") == 4


def test_a_users_own_study_prunes_a_run_which_keeps_its_row_and_can_go_on():
    def experiment(variant, prunes_at=None):
        def report(algo, itr, row):
            if itr == prunes_at:
                raise optuna.TrialPruned

        small(n_itr=4).train([report, lambda *_: logger.record_tabular("Later", 1)])

    def objective(trial):
        run_experiment(lambda variant: experiment(variant, 1), log_dir="run", seed=1)

    (study := optuna.create_study()).optimize(objective, n_trials=1)
    assert study.trials[0].state == optuna.trial.TrialState.PRUNED and status("run") == "pruned"
    assert list(load_progress("run")["Later"]) == [1, 1] and rlkit.load_snapshot("run")["itr"] == 1
    assert "Traceback" not in Path("run/debug.log").read_text()
    for name in "run", "whole":
        run_experiment(experiment, log_dir=name, seed=1, resume=True)
    assert status("run") == "finished" and table("run") == table("whole")


def test_without_optuna_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ValueError, match="extra 'tune'"):
        tune(hill, X, **BRIEF)
