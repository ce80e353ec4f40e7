import io
import itertools
import sys

import numpy as np
import pytest
from gymnasium import spaces

from rlkit import (
    CategoricalMLPPolicy,
    GaussianMLPPolicy,
    RandomPolicy,
    VectorizedSampler,
    evaluate,
    load_progress,
    logger,
    make_env,
    normalize,
    rollout,
)
from rlkit.samplers import vectorized
from tests.helpers import assert_same, sample
from tests.toy_envs import Count, Echo, Forgetful, Remembering, Walk


def lengths(paths):
    return [len(path["rewards"]) for path in paths]


def counting(batch_size=4, end=3, **arguments):
    env = make_env(Count, end=end)
    arguments = {"max_path_length": 50, "n_envs": 2} | arguments
    return VectorizedSampler(env, RandomPolicy(env), batch_size, **arguments)


def test_whole_paths_finish_their_episodes_past_the_quota():
    paths = sample(Count, 7, n_envs=2)  # a quota of 4
    assert lengths(paths) == [3, 3, 3, 3]
    assert [path["env_index"] for path in paths] == [0, 0, 1, 1]


def test_a_cut_path_goes_on_in_the_next_batch():
    with counting(4, n_envs=1, whole_paths=False) as sampler:
        first, second = sampler.obtain_samples(0), sampler.obtain_samples(1)
    assert [path["timesteps"].tolist() for path in first + second] == [
        [0, 1, 2],
        [0],
        [1, 2],
        [0, 1],
    ]
    assert not first[1]["truncated"] and not first[1]["terminals"].any()
    assert first[1]["last_observation"] == second[0]["observations"][0] == 1


def test_max_path_length_counts_across_batches():
    with counting(2, end=None, n_envs=1, max_path_length=5, whole_paths=False) as sampler:
        paths = [path for itr in range(3) for path in sampler.obtain_samples(itr)]
    assert lengths(paths) == [2, 2, 1, 1]
    assert [path["truncated"] for path in paths] == [False, False, True, False]


def test_default_n_envs_rounds_up_and_ignores_the_workers():
    env = make_env("Pendulum-v1")
    for n_parallel in (1, 7):
        assert VectorizedSampler(env, RandomPolicy(env), 500, n_parallel=n_parallel).n_envs == 3
    assert VectorizedSampler(env, RandomPolicy(env), 10**6).n_envs == 100


def test_no_two_envs_seeds_or_samplers_share_a_stream():
    seeds = (0, 1, None, None)
    paths = [p for s in seeds for p in sample("Pendulum-v1", 4, n_envs=4, seed=s)]
    assert len({path["observations"][0].tobytes() for path in paths}) == 16
    assert len({path["actions"][0].tobytes() for path in paths}) == 16


def test_batch_size_and_n_paths_hold_for_one_call():
    with counting(whole_paths=False) as sampler:
        assert sum(lengths(sampler.obtain_samples(0, batch_size=10))) == 10
        paths = sampler.obtain_samples(0, n_paths=3)
        assert lengths(paths) == [3, 3, 3] and [p["env_index"] for p in paths] == [0, 0, 1]
        by_env = sampler.obtain_samples(0, n_paths=[0, 2], return_dict=True)
        assert {env: len(own) for env, own in by_env.items()} == {0: 0, 1: 2}
        assert sum(lengths(sampler.obtain_samples(0))) == 4


@pytest.mark.parametrize("n_parallel", [1, 3])
def test_each_task_has_its_own_envs_and_weights(n_parallel):
    policy = GaussianMLPPolicy(Count, hidden_sizes=())
    params = [
        {"network.layers.0.bias": [bias], "network.layers.0.weight": [[0]]} for bias in (3, 4)
    ]
    call = {"reset_args": [5, 7], "params": params, "return_dict": True, "n_paths": 6}
    by_task = sample(Count, 1, policy, n_envs=4, n_parallel=n_parallel, call=call)
    for task, (pay, bias) in enumerate([(5, 3), (7, 4)]):
        assert len(by_task[task]) == 3
        for path in by_task[task]:
            assert (path["rewards"] == pay).all() and (path["agent_infos"]["mean"] == bias).all()


def test_reset_options_are_given_or_drawn_for_each_episode():
    assert lengths(sample(Count, 2, call={"reset_options": {"start": 2}})) == [1, 1]
    drawn = {"reset_options": lambda rng: {"start": int(rng.integers(3))}}
    assert set(lengths(sample(Count, 60, call=drawn))) == {1, 2, 3}


def test_another_policy_can_act_without_noise():
    call = {"policy": GaussianMLPPolicy(Walk), "deterministic": True}
    for path in sample(Walk, 20, call=call):
        assert np.array_equal(path["actions"], path["agent_infos"]["mean"])


def test_times_are_recorded_under_a_prefix_or_not_at_all():
    logger.add_tabular_output("t.csv")
    with counting() as sampler:
        sampler.obtain_samples(0, log=False)
        sampler.obtain_samples(0, log_prefix="0")
    logger.dump_tabular()
    times = load_progress("t.csv")
    assert list(times) == ["0PolicyExecTime", "0EnvExecTime", "0ProcessExecTime"]
    assert all(seconds > 0 for seconds in times.values())


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_call_reaches_every_env(n_parallel):
    with counting(n_parallel=n_parallel) as sampler:
        assert sampler.call("raise_pay") == [2, 2]
        assert all((path["rewards"] == 2).all() for path in sampler.obtain_samples(0))
        with pytest.raises(ValueError, match="no method 'rase_pay'"):
            sampler.call("rase_pay")
        assert sampler.call("pay") == [2, 2]


@pytest.mark.parametrize("env", [Walk, Remembering])
@pytest.mark.parametrize("whole_paths", [True, False])
def test_a_restored_sampler_goes_on_exactly_from_any_batch(env, whole_paths):
    policy = GaussianMLPPolicy(env)

    def batch(sampler, itr):
        for _ in range(itr % 3):
            sampler.call("add_wind", 0.01 * itr)
        shift = lambda rng: {"shift": rng.random()}  # noqa: E731
        return sampler.obtain_samples(itr, batch_size=(9, 70)[itr % 4 == 0], reset_options=shift)

    def build():
        return VectorizedSampler(env, policy, 1, 30, 3, whole_paths)

    original, state = build(), None
    for itr in range(16):
        with build() as restored:  # a chain of restorations, each from the one before
            restored.load_state_dict(state or original.state_dict())
            assert_same(batch(restored, itr), batch(original, itr))
            state = restored.state_dict()


def test_an_episode_that_does_not_replay_is_reported_and_begun_again():
    env = make_env(Forgetful, stop_chance=0)
    original, restored = (
        VectorizedSampler(env, RandomPolicy(env), 23, 5, 1, False) for _ in range(2)
    )
    original.obtain_samples(0)
    original.obtain_samples(1)
    restored.load_state_dict(original.state_dict())
    with pytest.warns(UserWarning, match="did not replay"):
        assert restored.obtain_samples(2)[0]["timesteps"][0] == 0


def test_a_possible_overshoot_of_gigabytes_is_warned_of():
    image = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    with pytest.warns(UserWarning, match=r"2\.8 GB"):
        sample(lambda: Echo(image, spaces.Discrete(2)), 1, max_path_length=100_000)


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_shows_on_a_terminal_only(terminal, monkeypatch):
    screen, tqdm = io.StringIO(), vectorized.tqdm
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(vectorized, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    sample(Count, 30)
    assert ("itr #0" in screen.getvalue()) == terminal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_envs": 0}, "n_envs must be"),
        ({"backend": "gpu"}, "backend must be"),
        ({"policy": CategoricalMLPPolicy("CartPole-v1")}, "built for the observation_space"),
        ({"policy": "policy"}, "get_actions"),
        ({"call": {"n_paths": [1, 2]}}, "2 counts for 1 envs"),
        ({"call": {"n_paths": 1, "batch_size": 1}}, "not both"),
        ({"n_envs": 3, "call": {"reset_args": [1, 2]}}, "split evenly"),
    ],
)
def test_an_impossible_request_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        sample(Count, 3, **arguments)


def test_a_policy_for_the_normalized_env_is_refused_on_the_raw_one():
    with pytest.raises(ValueError, match="normalize"):
        sample("Pendulum-v1", 1, RandomPolicy(normalize("Pendulum-v1")))


def test_evaluation_does_not_favour_short_episodes():
    ends = itertools.cycle([2, 10])
    env = make_env(lambda: Count(next(ends)))
    result = evaluate(RandomPolicy(env), env, n_episodes=4, max_path_length=20)
    assert result["returns"].mean() == 6 and sorted(result["lengths"]) == [2, 2, 10, 10]
    assert np.mean(lengths(sample(env, 1, n_envs=2, call={"n_paths": 4}))) == 6


def test_rollout_gives_one_path():
    path = rollout(make_env(Count, end=None), RandomPolicy(Count), 4)
    assert path["rewards"].tolist() == [1] * 4 and path["truncated"]
