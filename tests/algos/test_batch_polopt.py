import numpy as np
import pytest

from rlkit import (
    PPO,
    BatchedBaseline,
    BatchPolopt,
    MLPBaseline,
    logger,
)
from tests.helpers import Recorder, rows_of, small
from tests.toy_envs import Count
from tests.training.helpers import counting


def test_the_hooks_run_in_order_under_the_iterations_prefix(capsys):
    class Talking(Recorder):
        pass

    hooks = ["obtain_samples", "process_samples", "log_diagnostics", "optimize_policy"]
    for name in ["init_opt", *hooks]:
        inherited = getattr(Recorder, name)
        setattr(Talking, name, lambda *a, n=name, f=inherited: logger.log(n) or f(*a))
    counting(Talking).train([lambda *_: logger.log("callback")])
    lines = [line.split(" | ", 1)[1] for line in capsys.readouterr().out.splitlines()]
    assert lines.pop(1).startswith("Observations are read as")
    assert lines[:6] == ["init_opt", *(f"itr #0 | {name}" for name in [*hooks, "callback"])]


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


def test_rewards_are_transformed_and_then_shaped():
    class Both(Recorder):
        def transform_rewards(self, rewards):
            return 3 * rewards

        def shape_rewards(self, itr, path):
            return path["rewards"] + 1

    algo = counting(Both)
    assert rows_of(algo)[0]["AverageReturn"] == 3
    assert algo.seen[0]["rewards"].tolist() == [4, 4, 4]


def test_a_batched_baseline_values_all_paths_in_one_call():
    class Clock(BatchedBaseline):
        n_calls = 0

        def fit(self, paths):
            pass

        def predict_steps(self, steps):
            self.n_calls += 1
            return 2.0 * steps["timesteps"]

    algo = counting(baseline=Clock(), batch_size=6, center_adv=False)
    algo.train()
    # The returns are 1.75, 1.5 and 1, and the values 0, 2 and 4.
    assert algo.seen[0]["advantages"].tolist() == [1.75, -0.5, -3] * 2
    assert algo.baseline.n_calls == 1


def test_the_baseline_is_fitted_after_it_has_predicted():
    algo = counting(baseline=None, n_itr=2, center_adv=False)
    algo.train()
    assert algo.seen[0]["advantages"].tolist() == [1.75, 1.5, 1]
    assert algo.seen[1]["advantages"].abs().max() < 1e-2


def test_each_prefit_carries_rewards_one_step_further_back():
    class Memorizing:
        values = np.zeros(3)

        def fit(self, paths):
            self.values = paths[0]["returns"]

        def predict(self, path):
            return self.values

    # With gae_lambda=0 the values go from 0, 0, 0 to 1, 1, 1 and then to 1.5, 1.5, 1.
    for prefits, advantages in enumerate([[1, 1, 1], [0.5, 0.5, 0], [0.25, 0, 0]]):
        settings = {"baseline_prefits": prefits, "gae_lambda": 0, "center_adv": False}
        algo = counting(baseline=Memorizing(), **settings)
        algo.train()
        assert algo.seen[0]["advantages"].tolist() == advantages
    assert algo.baseline.values.tolist() == [1.75, 1.5, 1]


def test_prefits_are_refused_where_the_baseline_is_never_fitted():
    with pytest.raises(ValueError, match="baseline_prefits does not apply"):
        counting(PPO, baseline=MLPBaseline(Count), baseline_prefits=1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"n_itr": 0},
        {"batch_size": 2.5},
        {"baseline_prefits": -1},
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
