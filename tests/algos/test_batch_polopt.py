import gc
import sys

import numpy as np
import psutil
import pytest
import torch

from rlkit import (
    TRPO,
    BatchPolopt,
    MLPBaseline,
    MLPPolicy,
    RandomPolicy,
    VectorizedSampler,
    evaluate,
    load_policy,
    load_progress,
    load_snapshot,
    logger,
    make_env,
    minibatches,
    run_experiment,
    set_seed,
)
from tests.helpers import FixedBaseline, Recorder, files_of, rows_of, small, table
from tests.toy_envs import Bandit, Count, Scripted, Walk


def counting(algo=Recorder, env=Count, **arguments):
    defaults = {"baseline": FixedBaseline(), "discount": 0.5, "batch_size": 3, "n_envs": 1}
    return small(algo, env, **defaults | {"n_itr": 1} | arguments)


def test_the_hooks_run_in_order_under_the_iterations_prefix(capsys):
    class Talking(Recorder):
        pass

    hooks = ["obtain_samples", "process_samples", "log_diagnostics", "optimize_policy"]
    for name in ["init_opt", *hooks]:
        inherited = getattr(Recorder, name)
        setattr(Talking, name, lambda *a, n=name, f=inherited: logger.log(n) or f(*a))
    counting(Talking).train([lambda *_: logger.log("callback")])
    lines = [line.split(" | ", 1)[1] for line in capsys.readouterr().out.splitlines()]
    assert lines[:6] == ["init_opt", *(f"itr #0 | {name}" for name in [*hooks, "callback"])]


def test_the_columns_of_a_batch_worked_out_by_hand():
    ends = iter([9, 2, 4])
    (row,) = rows_of(counting(env=lambda: Count(next(ends)), batch_size=2, n_envs=2))
    expected = {
        "TotalEnvSteps": 6,
        "NumTrajs": 2,
        "AverageReturn": 3,
        "StdReturn": 1,
        "MinReturn": 2,
        "MaxReturn": 4,
        "AveragePathLength": 3,
        "AverageDiscountedReturn": (1.5 + 1.875) / 2,
        "Entropy": 0.5 * np.log(2 * np.pi * np.e),
        "Perplexity": np.sqrt(2 * np.pi * np.e),
        "AveragePolicyStd": 1,
    }
    returns, values = np.array([1.5, 1, 1.875, 1.75, 1.5, 1]), np.array([10, 12, 10, 12, 14, 16])
    expected["ExplainedVariance"] = 1 - (returns - values).var() / returns.var()
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_returns_count_whole_episodes_across_batches():
    script = {1: {"info": {"cost": 2, "success": True}}, 5: {"info": {"cost": 3, "success": False}}}
    env = make_env(Scripted, script=script, end=5)
    rows = rows_of(counting(env=env, batch_size=2, whole_paths=False, n_itr=3, log_infos=["cost"]))
    assert np.isnan([rows[0]["AverageReturn"], rows[1]["costAverage"]]).all()
    assert [row["NumTrajs"] for row in rows] == [0, 0, 1]
    keys = ("AverageReturn", "AverageDiscountedReturn", "costAverage", "SuccessRate")
    assert [rows[2][key] for key in keys] == [5, 1.9375, 5, 1]


def test_is_success_counts_at_the_last_step():
    script = {1: {"info": {"is_success": True}}, 3: {"info": {"is_success": False}}}
    assert rows_of(counting(env=lambda: Scripted(script)))[0]["SuccessRate"] == 0


def test_shaping_changes_what_is_learnt_and_not_what_is_logged():
    class Scaled(Recorder):
        def shape_rewards(self, itr, path):
            path["rewards"] *= 100
            path["own"] = np.arange(3)
            return path["rewards"]

    algo = counting(Scaled, baseline=MLPBaseline(Count), center_adv=False)
    assert rows_of(algo)[0]["AverageReturn"] == 3
    (samples,) = algo.seen
    assert samples["returns"].tolist() == pytest.approx([175, 150, 100])
    assert samples["paths"][0]["rewards"].tolist() == [1, 1, 1]
    assert samples["own"].tolist() == [0, 1, 2] and samples["episodes"][0]["return"] == 3


@pytest.mark.parametrize("positive", [False, True])
def test_advantages_are_centred_and_may_be_shifted(positive):
    algo = counting(positive_adv=positive)
    algo.train()
    raw = np.array([1.75, 1.5, 1]) - [10, 12, 14]
    centred = (raw - raw.mean()) / raw.std()
    assert np.allclose(algo.seen[0]["advantages"], centred - positive * centred.min(), atol=1e-6)


def test_the_baseline_is_fitted_after_it_has_predicted():
    algo = counting(baseline=None, n_itr=2, center_adv=False)
    algo.train()
    assert algo.seen[0]["advantages"].tolist() == [1.75, 1.5, 1]
    assert algo.seen[1]["advantages"].abs().max() < 1e-2


def test_minibatches_cover_every_step_once_and_keep_rows_together():
    algo = small(Recorder, n_itr=1, whole_paths=False)
    algo.train()
    parts = list(minibatches(algo.seen[0], 25))
    assert [len(part["actions"]) for part in parts] == [25, 25, 10]
    pairs = [(p["rewards"].tolist(), p["env_infos"]["x"].tolist()) for p in [algo.seen[0], *parts]]
    whole, *pieces = (list(zip(*pair, strict=True)) for pair in pairs)
    assert sorted(whole) == sorted(step for piece in pieces for step in piece) != whole


def test_the_length_is_n_timesteps_or_whichever_comes_first():
    env = make_env(Count)
    parts = env, RandomPolicy(env), FixedBaseline()
    sizes = {"batch_size": 1, "whole_paths": False}
    assert len(rows_of(Recorder(*parts, n_timesteps=501, **sizes))) == 501
    assert len(rows_of(Recorder(*parts, n_timesteps=501, n_itr=2, **sizes))) == 2


def test_a_callback_adds_a_column_changes_the_batch_and_stops_the_run():
    def callback(algo, itr, row):
        logger.record_tabular("Twice", 2 * row["TotalEnvSteps"])
        algo.batch_size = 6
        return itr == 1

    run = run_experiment(lambda v: counting(n_itr=9).train([callback]), snapshot_gap=5)
    assert load_progress(run)["Twice"].tolist() == [6, 18] and load_snapshot(run)["itr"] == 1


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


def test_outside_a_run_set_seed_decides_and_no_file_is_written(tmp_path):
    def weights(seed):
        set_seed(seed)
        (algo := small()).train()
        return algo.policy.get_param_values().tobytes()

    assert weights(1) == weights(1) != weights(2)
    assert not list(tmp_path.iterdir())


def test_a_nan_from_the_env_changes_no_statistic_and_no_snapshot():
    class Spoiling(TRPO):
        def obtain_samples(self, itr):
            if itr == 2:
                before.update(files=files_of("run"), count=self.policy.obs_stats.count.item())
                self.sampler.call("add_wind", np.nan)
            return super().obtain_samples(itr)

    before, algo = {}, small(Spoiling)
    with pytest.raises(ValueError, match="observation from env 0 at step 0"):
        run_experiment(lambda v: algo.train(), log_dir="run")
    assert algo.policy.obs_stats.count == before["count"]
    assert all(
        files_of("run")[name] == before["files"][name] for name in ("params.pt", "progress.csv")
    )


@pytest.mark.parametrize("fault", ["raise", "diverge"])
def test_a_failed_update_leaves_no_worker_and_the_last_good_snapshot(fault):
    class Failing(Recorder):
        def optimize_policy(self, itr, samples_data):
            assert psutil.Process().children()
            if itr == 2 and fault == "raise":
                raise ValueError("iteration 2")
            if itr == 2:
                self.policy.log_std.data.fill_(torch.nan)

    with pytest.raises(ValueError, match="iteration 2"):
        run_experiment(lambda v: small(Failing).train(), log_dir="run", n_parallel=2)
    assert not psutil.Process().children()
    assert len(table("run")) == 3 and load_snapshot("run")["itr"] == 1


def test_the_sampler_follows_a_policy_that_replaces_the_first():
    class Replacing(Recorder):
        def optimize_policy(self, itr, samples_data):
            super().optimize_policy(itr, samples_data)
            self.policy = MLPPolicy(self.env, init_std=np.e)

    (algo := counting(Replacing, n_itr=2)).train()
    assert [seen["agent_infos"]["log_std"][0].item() for seen in algo.seen] == [0, 1]


def test_memory_levels_off_over_100000_one_step_episodes():
    blocks = []

    def count(algo, itr, row):
        algo.seen.clear()
        gc.collect()
        blocks.append(sys.getallocatedblocks())

    sizes = {"n_itr": 10, "batch_size": 10_000, "n_envs": 10, "whole_paths": False}
    small(Recorder, Bandit, **sizes).train([count])
    assert blocks[-1] - blocks[2] < 1000


def test_a_users_sampler_class_gets_its_arguments():
    class Repeating(VectorizedSampler):
        def __init__(self, *args, times, **kwargs):
            super().__init__(*args, **kwargs)
            self.times = times

        def obtain_samples(self, itr):
            return super().obtain_samples(itr, n_paths=self.times)

    assert rows_of(counting(sampler_cls=Repeating, sampler_args={"times": 4}))[0]["NumTrajs"] == 4


@pytest.mark.parametrize(
    "arguments",
    [
        {"n_itr": 0},
        {"batch_size": 2.5},
        {"discount": 1.1},
        {"gae_lambda": -0.1},
        {"step_size": float("nan")},
        {"whole_paths": "no"},
        {"eval_interval": 0},
        {"seed": -1},
        {"device": "cuda:99"},
        {"baseline": MLPBaseline},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_impossible_value_is_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        small(**arguments)


def test_a_misspelt_argument_or_hook_is_a_type_error():
    with pytest.raises(TypeError, match="step_sise"):
        small(step_sise=0.1)
    with pytest.raises(TypeError, match="must define optimize_policy"):
        small(type("Empty", (BatchPolopt,), {}))
