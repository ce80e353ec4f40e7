"""A change that is allowed takes effect, and one that could not is refused."""

import json
from pathlib import Path

import pytest
from gymnasium.wrappers import TransformObservation

import rlkit
from rlkit import load_progress, load_snapshot, logger, run_experiment
from tests.helpers import files_of, small, small_continuous, small_dqn
from tests.toy_envs import Walk


def run(build, *callbacks, seed=1, allow_changes=True):
    """The algorithm, as it is at the end."""
    built = []

    def fn(variant):
        built.append(build())
        built[0].train(callbacks)

    run_experiment(fn, log_dir="run", seed=seed, resume=True, allow_changes=allow_changes)
    return built[0]


def recorded():
    return json.loads(files_of("run")["metadata.json"])["changes"]


def with_critic(n_itr, rate):
    return small(n_itr=n_itr, baseline=rlkit.MLPBaseline(Walk, (4,), learning_rate=rate))


def with_temperature(n_itr, value):
    return small_continuous(n_itr=n_itr, temperature=value, learn_temperature=False)


def ppo(n_itr, rate):
    baseline = rlkit.MLPBaseline(Walk, (4,))
    return small(rlkit.PPO, n_itr=n_itr, baseline=baseline, learning_rate=rate)


@pytest.mark.parametrize(
    ("build", "read"),
    [
        (with_critic, lambda algo: algo.baseline.optimizer.param_groups[0]["lr"]),
        (ppo, lambda algo: algo.optimizer.param_groups[0]["lr"]),
        (
            lambda n_itr, rate: small_dqn(n_itr=n_itr, learning_rate=rate),
            lambda algo: algo.optimizer.param_groups[0]["lr"],
        ),
        (with_temperature, lambda algo: algo.temperature),
    ],
)
def test_a_setting_within_an_optimizer_or_a_tensor_takes_its_new_value(build, read):
    run(lambda: build(1, 0.01))
    assert read(run(lambda: build(2, 0.002))) == pytest.approx(0.002)
    assert read(run(lambda: build(3, 0.002), allow_changes=False)) == pytest.approx(0.002)


def test_other_numbers_of_envs_start_afresh():
    sizes = {"whole_paths": False, "eval_interval": 1}
    run(lambda: small(n_itr=1, n_envs=2, eval_episodes=1, **sizes))
    run(lambda: small(n_itr=2, n_envs=3, eval_episodes=2, **sizes))
    assert load_snapshot("run")["itr"] == 1 and recorded()[0]["from_iteration"] == 1


@pytest.mark.parametrize(
    ("arguments", "seed", "cause"),
    [({"n_itr": 2}, 2, "keeps its seed"), ({"n_itr": 1, "discount": 0.5}, 1, "has finished")],
)
def test_a_change_that_could_not_take_effect_is_refused(arguments, seed, cause):
    run(lambda: small(n_itr=1))
    before = files_of("run")
    with pytest.raises(ValueError, match=cause):
        run(lambda: small(**arguments), seed=seed)
    assert files_of("run") == before


class Noting:
    def __init__(self, value):
        self.value = value

    def __call__(self, algo, itr, row):
        logger.record_tabular("Value", self.value)


def test_a_callbacks_new_argument_is_named_in_the_log_or_taken_and_recorded():
    run(lambda: small(n_itr=1), Noting(1))
    run(lambda: small(n_itr=2), Noting(2), allow_changes=False)
    assert "callback Noting.value was 1 and is now 2" in Path("run/debug.log").read_text()
    run(lambda: small(n_itr=3), Noting(2))
    assert load_progress("run")["Value"].tolist() == [1, 1, 2]
    changed = {"callback Noting.value": {"old": 1, "new": 2}}
    assert recorded() == [{"from_iteration": 2, "changed": changed}]


def test_another_transform_of_the_observations_is_refused():
    def scaled(n_itr, factor):
        def env():
            return TransformObservation(Walk(), lambda obs: obs * factor, None)

        return small(rlkit.VPG, env, n_itr=n_itr)

    run(lambda: scaled(1, 1))
    with pytest.raises(ValueError, match=r"TransformObservation\.func was"):
        run(lambda: scaled(2, 0.5), allow_changes=False)


def test_comparing_a_finished_run_leaves_the_launchers_own_files_alone():
    def fn(variant):
        with open(logger.get_snapshot_dir() / "own.txt", "w") as file:
            small(n_itr=1).train()
            file.write("done")

    for _ in range(2):
        directory = run_experiment(fn, log_dir="run", seed=1, resume=True, snapshot_mode="none")
        assert (directory / "own.txt").read_text() == "done"
