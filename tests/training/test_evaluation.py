import numpy as np
import pytest

from rlkit import (
    MLPBaseline,
    evaluate,
    load_policy,
    load_progress,
    load_snapshot,
    run_experiment,
)
from tests.helpers import Recorder, small, table
from tests.toy_envs import Count, Walk
from tests.training.helpers import counting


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
