"""An env's life: the copies that are built, and episodes of any length."""

import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rlkit import (
    RandomPolicy,
    VectorizedSampler,
    evaluate,
    make_atari,
    make_env,
    normalize,
    resume_experiment,
    rollout,
    train,
)
from rlkit.cli.main import main
from rlkit.samplers import loop, playing
from tests.helpers import Recorder, rows_of, small, small_dqn
from tests.toy_envs import Count, Walk
from tests.toy_teams import Signals


class Logged(Count):
    """Its copies share a log, and it refuses more than `n_licences` live ones."""

    events, n_licences = None, None

    def __init__(self):
        super().__init__()
        if self.events.count("open") - self.events.count("close") >= self.n_licences:
            raise OSError("the port is in use")
        self.events.append("open")

    def close(self):
        self.events.append("close")


@pytest.fixture
def events(monkeypatch):
    monkeypatch.setattr(Logged, "events", [])
    monkeypatch.setattr(Logged, "n_licences", 1)
    return Logged.events


def test_a_training_steps_the_copy_that_was_built_to_look_at(events):
    class Choice(Logged):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(2)

    small(Recorder, normalize(make_env(Logged)), n_envs=1, reward_metric="sum").train()
    assert events == ["open", "close"]
    events.clear()
    small_dqn(make_env(Choice), n_envs=1).train()
    assert events == ["open", "close"]


@pytest.mark.parametrize(
    ("options", "which"),
    [
        ({"n_envs": 2}, "2 of 2 for sampling"),
        ({"n_envs": 1, "eval_interval": 1}, "1 of 10 for eval"),
    ],
)
def test_a_copy_that_cannot_be_built_is_named_with_the_way_to_do_without(events, options, which):
    message = f"OSError: the port is in use, when copy {which}.*n_envs=1.*eval_interval=None"
    with pytest.raises(ValueError, match=message):
        small(Recorder, make_env(Logged), **options).train()
    assert events.count("open") == events.count("close")


def test_looking_at_an_env_does_not_close_a_simulator_that_the_user_holds(events):
    robot = Logged()
    wrapped = lambda: gymnasium.wrappers.TimeLimit(robot, 5)  # noqa: E731
    registered = EnvSpec("Robot-v0", lambda: robot)
    for source in (robot, lambda: robot, wrapped, partial(lambda env: env, robot), registered):
        normalize(source)
    assert events == ["open"]


def test_an_evaluation_cannot_silently_take_over_the_env_of_a_running_episode():
    robot = Count(end=50)
    sizes = {"n_envs": 1, "batch_size": 2, "whole_paths": False, "eval_episodes": 1}
    with pytest.raises(ValueError, match="has used this very env"):
        small(Recorder, lambda: robot, n_itr=2, eval_interval=1, **sizes).train()


def test_an_env_that_ends_by_itself_needs_no_time_limit(tmp_path):
    policy = RandomPolicy("Blackjack-v1")
    assert set(evaluate(policy, "Blackjack-v1", 400, False, seed=0)["returns"]) == {-1, 0, 1}
    paths = VectorizedSampler("Blackjack-v1", policy, 20).obtain_samples(log=False)
    assert all(path["terminals"][-1] for path in paths)
    (row,) = rows_of(small_dqn(make_env("Blackjack-v1"), n_itr=1, eval_interval=1))
    assert row["EvalNumTrajs"] == 10


def test_an_episode_that_reaches_the_cap_is_an_error_unless_it_has_a_limit(monkeypatch):
    monkeypatch.setattr(loop, "MAX_EPISODE_STEPS", 50)
    policy, message = RandomPolicy(Count), "not ended in 50 steps; set max_path_length"
    assert evaluate(policy, Count(end=50), 1)["lengths"] == [50]
    assert evaluate(policy, Count(end=None), 1, max_path_length=60)["lengths"] == [60]
    with pytest.raises(ValueError, match=message):
        evaluate(policy, Count(end=51), 1)
    with pytest.raises(ValueError, match=message):
        VectorizedSampler(Count(end=51), policy, 1).obtain_samples()
    monkeypatch.setattr(loop, "MAX_EPISODE_BYTES", 80)
    with pytest.raises(ValueError, match="not ended in 20 steps"):
        rollout(Count(end=51), policy)


class Film(Count):
    def __init__(self, end):
        super().__init__(end)
        self.observation_space = spaces.Box(0, 255, (200, 200), np.uint8)

    def observe(self):
        return np.zeros((200, 200), np.uint8)

    def step(self, action):
        return *super().step(action)[:4], {"depth": np.zeros(1000)}


def test_an_evaluation_does_not_keep_its_steps():
    env = make_env(Film, end=1000)  # 48 MB of pictures and infos
    policy = RandomPolicy(env.spec)
    tracemalloc.start()
    try:
        assert evaluate(policy, env, 1)["returns"] == [1000]
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("env", [Walk, Signals, gymnasium.make_vec("CartPole-v1", 1)])
def test_totals_that_are_added_up_in_pieces_are_those_of_the_whole_path(env, monkeypatch):
    monkeypatch.setattr(playing, "steps_per_piece", lambda env: 2)
    policy = RandomPolicy(env)
    for seed in range(4):
        paths = rollout(env, policy, seed=seed)
        paths = paths if isinstance(paths, list) else [paths]
        result = evaluate(policy, env, 1, False, seed)
        assert result["returns"] == pytest.approx(np.mean([p["rewards"].sum() for p in paths]))
        assert result["lengths"] == max(len(path["rewards"]) for path in paths)


def test_an_evaluation_ends_an_atari_game_in_which_nothing_is_earned(monkeypatch):
    class Idle:
        def get_actions(self, observations):
            return [0] * len(observations), {}

    monkeypatch.setattr(playing, "ATARI_PATIENCE", 40)
    assert evaluate(Idle(), make_atari("ALE/Breakout-v5"), 1)["lengths"] == [40]
    # Skiing has a reward at every step.
    assert evaluate(Idle(), make_atari("ALE/Skiing-v5", max_episode_steps=60), 1)["lengths"] == [60]


@pytest.mark.parametrize("flag", ["--vectorized", "--no-vectorized"])
def test_an_env_that_needs_a_missing_package_gets_one_line(flag, capsys, monkeypatch):
    entry = EnvSpec("Needy-v0", "not_installed:Env", vector_entry_point="not_installed:Envs")
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)
    assert main(["train", "ppo", entry.id, flag]) == 2
    said = capsys.readouterr().err
    assert said == "rlkit: error: cannot make Needy-v0: No module named 'not_installed'\n"


@pytest.mark.parametrize(("is_discrete", "n_copies"), [(False, 1), (True, 2)])
def test_train_reads_the_spaces_once_and_looks_for_a_mask_once(is_discrete, n_copies, monkeypatch):
    class Noted(Count):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(2) if is_discrete else self.action_space
            Path("copies").write_text(Path("copies").read_text() + "x")

        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {"action_mask": [0, 1]}

    monkeypatch.setitem(gymnasium.registry, "Noted-v0", EnvSpec("Noted-v0", Noted))
    Path("copies").write_text("")
    run = train("vpg", "Noted-v0", n_itr=1, batch_size=6, n_envs=1, n_parallel=1)
    assert len(Path("copies").read_text()) == n_copies
    resume_experiment(run, n_itr=2, trusted=True)
    # Opening the snapshot replaces a local class's methods, so the spare is not taken over.
    assert len(Path("copies").read_text()) == n_copies + 2


def test_a_policy_for_preprocessed_frames_is_evaluated_on_the_games_id():
    policy = RandomPolicy(make_atari("ALE/Pong-v5"))
    assert evaluate(policy, "ALE/Pong-v5", 1, max_path_length=3)["lengths"] == [3]
