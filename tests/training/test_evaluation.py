from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit import (
    MAMLVPG,
    MLPBaseline,
    evaluate,
    load_policy,
    load_progress,
    load_snapshot,
    resume_experiment,
    run_experiment,
    set_seed,
)
from rlkit.cli.main import main
from tests.experiment.quick import quick
from tests.helpers import Recorder, rows_of, small, small_maml, table
from tests.toy_envs import Count, Walk
from tests.training.helpers import counting, cut, resumed_exactly, run


def test_evaluation_keeps_the_best_policy_and_stops_at_the_target():
    class Drifting(Recorder):
        def optimize_policy(self, itr, samples_data):
            self.policy.network.layers[-1].bias.data[:] = [0, 0.5, 0, 0.2, 0, 0.9, 0, 1][itr]

    class Paying(Count):
        def step(self, action):
            self.pay = round(float(action[0]), 1)
            return super().step(action)

    def run(**arguments):
        return run_experiment(
            lambda v: counting(Drifting, Paying, eval_interval=2, **arguments).train()
        )

    progress = load_progress(directory := run(n_itr=4))
    np.testing.assert_allclose(progress["EvalAverageReturn"], [np.nan, 1.5, np.nan, 0.6])
    assert progress["EvalStdReturn"][1] == 0 < progress["EvalStochasticStdReturn"][1]
    assert load_snapshot(directory / "best.pt")["itr"] == 1
    assert load_policy(directory / "best.pt").get_action([0], True)[0] == pytest.approx(
        0.5, abs=0.05
    )
    assert len(load_progress(run(n_itr=8, target_return=2.5))["Iteration"]) == 6


def test_evaluation_changes_nothing_in_training():
    def peek(algo, itr, row):
        evaluate(algo.policy, algo.env, 2, deterministic=False, max_path_length=5)

    def run(callbacks, **arguments):
        def fn(variant):
            small(baseline=MLPBaseline(Walk), **arguments).train(callbacks)

        return table(run_experiment(fn, seed=1))

    plain, evaluated = run([]), run([peek], eval_interval=1)
    assert [row[: len(plain[0])] for row in evaluated] == plain


def test_evaluation_plays_eval_env_and_training_does_not():
    (row,) = rows_of(counting(eval_env=lambda: Count(end=7), eval_episodes=1))
    assert row["AverageReturn"] == 3
    assert row["EvalAverageReturn"] == row["EvalStochasticAverageReturn"] == 7


def test_maml_evaluates_on_the_tasks_of_eval_env():
    class Paying(Count):
        def sample_tasks(self, n):
            return [self.end] * n

    settings = {"eval_env": lambda: Paying(5), "eval_episodes": 2, "n_itr": 1}
    (row,) = rows_of(small_maml(MAMLVPG, Paying, **settings))
    assert (row["AverageReturn"], row["EvalAverageReturn"]) == (3 * 3, 5 * 5)


class Shaping(MAMLVPG):
    """Its bonus depends on every path that it has shaped."""

    def init_opt(self):
        self.calls, self.visits, self.rng = 0, {"steps": []}, np.random.default_rng(0)
        self.novelty = MLPBaseline(Walk, (), n_epochs=1)

    def count(self, path):
        self.calls += 1
        return self.calls

    def collect(self, path):
        self.visits["steps"].append(len(path["rewards"]))
        return sum(self.visits["steps"])

    def draw(self, path):
        return self.rng.random() + np.random.random() + torch.rand(()).item()

    def fit_a_built_in_model(self, path):
        self.novelty.fit([path | {"returns": path["rewards"]}])
        return self.novelty.predict(path)

    def shape_rewards(self, itr, path):
        return path["rewards"] + getattr(self, self.bonus)(path)


@pytest.mark.parametrize("bonus", ["count", "collect", "draw", "fit_a_built_in_model"])
def test_evaluating_maml_leaves_no_trace_in_what_its_hooks_remember(bonus):
    def weights(**arguments):
        set_seed(0)
        algo = small_maml(Shaping, n_itr=2, meta_batch_size=2, paths_per_task=2, **arguments)
        algo.bonus = bonus
        algo.train()
        return algo.policy.get_param_values().tolist()

    assert weights(eval_interval=1, eval_episodes=2) == weights()


def test_named_envs_have_their_columns_and_the_first_decides():
    def run_on(*names):
        envs = {name: lambda end=int(name): Count(end=end) for name in names}
        settings = {"eval_env": envs, "eval_episodes": 1, "n_itr": 2, "target_return": 6}
        run_dir = run_experiment(lambda _: counting(**settings).train())
        return load_progress(run_dir), load_snapshot(run_dir / "best.pt")["eval_return"]

    progress, best = run_on("5", "7")
    assert progress["5/EvalAverageReturn"].tolist() == [5, 5] and best == 5
    assert progress["EvalAverageReturn"].tolist() == [5, 5]
    assert progress["7/EvalStochasticAverageReturn"].tolist() == [7, 7]
    progress, best = run_on("7", "5")
    assert progress["EvalAverageReturn"].tolist() == [7] and best == 7


class Tiring(Walk):
    """Pays less with every step that it has ever taken, so a resume must restore it."""

    n_steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.n_steps += 1
        return observation, reward - self.n_steps, *rest


def test_named_envs_resume_exactly_and_give_what_each_gives_alone():
    both = resumed_exactly(cut(Walk, eval_env={"a": Walk, "b": Tiring}, eval_episodes=2))
    alone = load_progress(run("alone", 5, cut(Walk, eval_env=Tiring, eval_episodes=2)))
    assert np.array_equal(both["b/EvalAverageReturn"], alone["EvalAverageReturn"])
    assert np.array_equal(both["AverageReturn"], alone["AverageReturn"], equal_nan=True)
    for changed in {"a": Walk, "b": Walk}, {"b": Tiring, "a": Walk}, Walk:
        with pytest.raises(ValueError, match=r"cannot resume.*eval_env"):
            run("parts", 6, cut(Walk, eval_env=changed, eval_episodes=2))


def test_maml_adapts_to_each_named_env():
    class Paying(Count):
        def sample_tasks(self, n):
            return [self.end] * n

    envs = {"five": lambda: Paying(5), "two": lambda: Paying(2)}
    (row,) = rows_of(small_maml(MAMLVPG, Paying, eval_env=envs, eval_episodes=2, n_itr=1))
    assert (row["five/EvalAverageReturn"], row["two/EvalAverageReturn"]) == (5 * 5, 2 * 2)


def test_named_envs_come_from_a_config_or_a_flag_and_resume_without_trust():
    Path("c.toml").write_text(
        'eval_env = {short = "Pendulum-v1", long = "Pendulum-v1"}\neval_episodes = 1\n'
        "eval_env_args = {short = {max_episode_steps = 3}}\nenv_args = {max_episode_steps = 8}"
    )
    progress = load_progress(resume_experiment(quick(env="Pendulum-v1", config="c.toml"), n_itr=2))
    assert progress["short/EvalAveragePathLength"].tolist() == [3, 3]
    assert progress["long/EvalAveragePathLength"].tolist() == [8, 8]
    flags = [
        "--config",
        "c.toml",
        "--n-itr",
        "1",
        "--batch-size",
        "8",
        "--n-parallel",
        "1",
        "--log-dir",
        "flag",
    ]
    envs = '{"long": "Pendulum-v1", "short": "Pendulum-v1"}'
    main(["train", "vpg", "Pendulum-v1", *flags, "--eval-env", envs])
    progress = load_progress("flag")
    assert progress["EvalAverageReturn"] == progress["long/EvalAverageReturn"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eval_env": {}}, "a name for each"),
        ({"eval_env": {"": Count}}, "a name for each"),
        ({"eval_env": {"a": Count}, "eval_env_args": {"end": 2}}, "under its name"),
        ({"eval_env": {"a": Count, "b": "Nothing-v0"}}, "'b'.*Nothing"),
    ],
)
def test_bad_named_envs_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        counting(**settings)
