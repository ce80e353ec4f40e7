"""What changes in mid-run takes effect, survives a resume, and keeps snapshots small."""

import random
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from rlkit import (
    A3C,
    MLPBaseline,
    RandomPolicy,
    VectorizedSampler,
    load_progress,
    logger,
    make_env,
)
from rlkit.samplers.backends import request_log
from tests.helpers import assert_same, small
from tests.samplers.changing_envs import Levelled, Sampled, Scored, Wide
from tests.toy_envs import Count, Walk
from tests.training.helpers import cut, resumed_exactly, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sampler_of(env, batch_size=4, n_envs=2, **arguments):
    return VectorizedSampler(env, RandomPolicy(env), batch_size, None, n_envs, False, **arguments)


def stored_bytes(sampler):
    logger.set_snapshot_dir(".")
    logger.save_itr_params(0, {"sampler": sampler.state_dict()})
    return Path("params.pt").stat().st_size


@pytest.mark.parametrize("whole_paths", [False, True])
def test_an_env_that_samples_its_spaces_resumes_exactly(whole_paths):
    assert len(resumed_exactly(cut(Sampled, whole_paths=whole_paths))["Iteration"]) == 5


def test_an_endless_episode_is_stored_compactly_and_gets_a_warning():
    with sampler_of(Wide, 10_000, n_envs=1) as sampler:
        with pytest.warns(UserWarning, match="set max_path_length") as caught:
            for _ in range(4):
                sampler.obtain_samples()
        assert len(caught) == 1 and stored_bytes(sampler) < 10 * 40_000


def test_large_arguments_of_call_get_a_warning_that_names_set():
    with sampler_of(Count) as sampler, pytest.warns(UserWarning, match=r"sampler\.set") as caught:
        for _ in range(4):
            sampler.call("set_pay", np.zeros(2**17))
    assert len(caught) == 1


def curriculum(algo, itr, row):
    algo.sampler.set("wind", 0.1 * itr)
    algo.sampler.call("add_wind", 0.01)
    algo.sampler.set("model", np.full(1000, itr))


def test_a_curriculum_that_is_sent_by_set_resumes_exactly():
    make = cut(make_env(Scored, folder="."))
    columns = resumed_exactly(make, curriculum)
    unchanged = load_progress(run("unchanged", 5, make))
    assert columns["AverageReturn"][-1] != unchanged["AverageReturn"][-1]


def test_only_the_last_value_that_was_set_takes_room():
    sizes = []
    with sampler_of(Count) as sampler:
        for itr in range(40):
            sampler.set("model", np.random.random(10_000))
            sampler.set("pay", itr)
            assert sampler.obtain_samples()[0]["rewards"][0] == itr
            sizes.append(stored_bytes(sampler))
    assert max(sizes) < sizes[0] + 5000


def test_set_copies_the_value_to_the_layer_that_has_the_attribute():
    def wrapped():
        wrapper = gymnasium.Wrapper(Count())
        wrapper.level = 0
        return gymnasium.Wrapper(wrapper)

    with sampler_of(wrapped) as sampler:
        sampler.set("pay", 7)
        sampler.set("level", level := [1])
        level.append(2)
        first, second = sampler.call("level")
        assert first == second == [1] and first is not second
        assert sampler.obtain_samples()[0]["rewards"].tolist() == [7, 7]


def test_set_reaches_a_teams_env_and_survives_a_resume():
    with sampler_of(Levelled) as sampler, sampler_of(Levelled) as other:
        sampler.obtain_samples()
        sampler.set("level", 4)
        other.load_state_dict(sampler.state_dict())
        assert_same(paths := sampler.obtain_samples(), other.obtain_samples())
    assert {reward for path in paths for reward in path["rewards"]} == {4}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_workers_get_what_was_set_even_after_a_restart(checkpoints, monkeypatch, tmp_path):
    monkeypatch.setattr(request_log.RequestLog, "is_long", lambda self: checkpoints)

    def batches(disturb, **arguments):
        with sampler_of(make_env(Scored, folder=tmp_path), 8, seed=3, **arguments) as sampler:
            for itr in range(5):
                sampler.set("wind", 0.1 * itr)
                sampler.set("model", np.full(1000, itr))
                if disturb and itr == 3:
                    Path("a.exit").touch()
                yield sampler.obtain_samples()

    disturbed = list(batches(True, n_parallel=2, max_restarts=1))
    assert not Path("a.exit").exists()
    assert_same(disturbed, list(batches(False)))


def test_a3cs_workers_get_what_was_set_before_and_after_a_resume():
    def raise_pay(algo, itr, row):
        algo.sampler.set("pay", 0)
        algo.sampler.set("pay", itr + 2)

    def make(n_itr):
        sizes = {"n_itr": n_itr, "batch_size": 9, "updates_per_itr": 1}
        return small(A3C, Count, baseline=MLPBaseline(Count, ()), **sizes)

    run("run", 3, make, raise_pay)
    returns = load_progress(run("run", 4, make, raise_pay))["AverageReturn"]
    assert returns.tolist() == [3, 6, 9, 12]


class Helped(Walk):
    """Its generators are within a container and a helper object."""

    def __init__(self):
        super().__init__()
        self.noises = {"reward": [np.random.default_rng(0)]}
        self.helper = SimpleNamespace(space=gymnasium.spaces.Discrete(1000), env=self)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.noises["reward"][0].random() + self.helper.space.sample(), *rest


def test_the_generators_that_an_envs_containers_and_helpers_hold_are_restored():
    def make():
        return VectorizedSampler(Helped, RandomPolicy(Helped), 7, 5, whole_paths=False, seed=1)

    with make() as first, make() as second:
        first.obtain_samples()
        second.load_state_dict(first.state_dict())
        assert_same(*([p["rewards"] for p in own.obtain_samples()] for own in (first, second)))


@pytest.mark.parametrize(
    "kind",
    [np.random.RandomState, random.Random, lambda n: np.random.Generator(np.random.MT19937(n))],
)
def test_so_is_a_generator_that_the_env_has_replaced_by_one_of_another_kind(kind):
    class Replacing(Helped):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.noises["reward"][0] = kind(seed)
            return super().reset(seed=seed)

    def make():
        return VectorizedSampler(Replacing, RandomPolicy(Helped), 7, 5, whole_paths=False, seed=1)

    with make() as first, make() as second:
        first.obtain_samples()
        second.load_state_dict(first.state_dict())
        assert_same(*([p["rewards"] for p in own.obtain_samples()] for own in (first, second)))
