"""The copy that was built to read an env's spaces, and when a sampler takes it over."""

import os
import random
import subprocess
import sys
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

import rlkit
from rlkit import RandomPolicy, VectorizedSampler, make_env, normalize, with_action_mask
from tests.helpers import small, small_dqn, small_maml

LEVEL = 1.0


class Paying(gymnasium.Env):
    """Each step is an episode, and pays what the env was built with."""

    observation_space = spaces.Box(-1, 1, (1,))
    max_path_length = 5

    def __init__(self, pay=1.0, is_discrete=False):
        self.pay = float(pay)
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(0, 2, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {}

    def sample_tasks(self, n):
        return [0] * n

    def set_task(self, task):
        pass


class Connection:
    is_open = True


@pytest.fixture
def arm():
    """An env whose copies all share one connection, which closing any of them ends."""
    robot = Connection()

    class Arm(Paying):
        connection = robot

        def reset(self, *, seed=None, options=None):
            assert robot.is_open, "the connection is closed"
            return super().reset()

        def close(self):
            robot.is_open = False

    return Arm


@pytest.fixture
def logged():
    class Logged(Paying):
        events: ClassVar = []

        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.events.append("open")

        def action_masks(self):
            return [1, 1]

        def close(self):
            self.events.append("close")

    return Logged


def pay_of(env, **options):
    with VectorizedSampler(env, RandomPolicy(env), 2, n_envs=2, seed=0, **options) as sampler:
        return [path["rewards"].item() for path in sampler.obtain_samples(log=False)]


@pytest.mark.parametrize(
    "build",
    [
        lambda arm: small(rlkit.VPG, arm, n_envs=1, batch_size=6),
        lambda arm: small(rlkit.VPG, normalize(arm), batch_size=6, eval_interval=1),
        lambda arm: small(
            rlkit.VPG, arm, batch_size=6, eval_interval=1, eval_env=make_env(arm, pay=2)
        ),
        lambda arm: small(rlkit.VPG, lambda: arm(np.random.rand()), batch_size=6),
        lambda arm: small_maml(rlkit.MAMLVPG, arm, n_itr=1),
        lambda arm: small_dqn(make_env(arm, is_discrete=True)),
        lambda arm: rlkit.VPG(
            arm, rlkit.MLPPolicy(arm), rlkit.ZeroBaseline(arm), n_itr=1, batch_size=6
        ),
    ],
)
def test_a_connection_that_all_copies_share_is_open_until_the_training_ends(build, arm):
    algo = build(arm)
    algo.train()
    assert not arm.connection.is_open


@pytest.mark.parametrize("opened_in", ["__init__", "reset"])
def test_a_connection_that_the_first_copy_opens_is_not_closed_early(opened_in):
    class Arm(Paying):
        connection = None

        def __init__(self):
            super().__init__(np.random.rand())
            if opened_in == "__init__":
                Arm.connection = Arm.connection or Connection()

        def reset(self, *, seed=None, options=None):
            Arm.connection = Arm.connection or Connection()
            assert Arm.connection.is_open, "the connection is closed"
            return super().reset()

        def state(self):
            return [0.0]

        def close(self):
            if Arm.connection:
                Arm.connection.is_open = False

    env = make_env(Arm)
    env.spec.find_state_space()
    assert len(pay_of(env)) == 2
    assert not Arm.connection.is_open


@pytest.mark.parametrize("is_discrete", [False, True])
def test_train_leaves_a_shared_connection_open(is_discrete, arm, monkeypatch):
    entry = EnvSpec("Arm-v0", arm, kwargs={"is_discrete": is_discrete})
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)
    run = rlkit.train("vpg", entry.id, n_itr=2, batch_size=6, n_envs=1, n_parallel=1)
    assert rlkit.load_progress(run)["AverageReturn"].tolist() == [1, 1]


def test_run_experiment_leaves_a_shared_connection_open(arm):
    def launch(variant):
        small(rlkit.VPG, arm, n_itr=2, batch_size=6).train()

    run = rlkit.run_experiment(launch, n_parallel=1)
    assert rlkit.load_progress(run)["AverageReturn"].tolist() == [1, 1]


def test_recipes_share_the_spare_and_the_last_one_to_go_closes_it(logged):
    env = make_env(logged, is_discrete=True)
    spec = with_action_mask(normalize(make_env(logged, is_discrete=True))).spec
    del env
    assert logged.events == ["open"]
    del spec
    assert logged.events == ["open", "close"]


def test_another_build_and_the_start_of_workers_close_the_spare(logged):
    first, second = make_env(logged), make_env(logged, pay=2)
    assert logged.events == ["open", "close", "open"]
    assert pay_of(second, n_parallel=2) == [2, 2]
    assert logged.events == ["open", "close"] * 2
    assert pay_of(first) == [1, 1]


def test_a_copy_that_was_reset_is_not_stepped(logged):
    logged.state = lambda self: [0.0]
    make_env(logged).spec.find_state_space()
    assert logged.events == ["open", "close"]


def test_the_spare_is_closed_when_the_process_ends():
    program = (
        "import rlkit\n"
        "class Env(rlkit.PointEnvRandGoal):\n"
        "    def close(self): print('closed')\n"
        "env = rlkit.make_env(Env)\n"
        "print('made')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["made", "closed"]


@pytest.mark.parametrize("draw", [np.random.rand, lambda: random.random(), lambda: torch.rand(1)])
def test_what_a_constructor_draws_follows_the_samplers_seed(draw):
    env = make_env(lambda: Paying(draw()))
    with_spare, without = pay_of(env), pay_of(env)
    assert with_spare == without


def test_a_constructor_draws_anew_from_a_generator_of_the_launchers():
    generator = np.random.default_rng(0)
    env = make_env(lambda: Paying(generator.random()))
    assert pay_of(env) == pytest.approx(np.random.default_rng(0).random(3)[1:])


def test_a_sampler_sees_what_the_launcher_has_changed_since_make_env(monkeypatch):
    class Levelled(Paying):
        bonus = 0

        def __init__(self):
            super().__init__(LEVEL + self.bonus)

    level, settings, array = 1, {"pay": [1]}, np.ones(1)
    env = make_env(lambda: Paying(level))
    level = 2
    assert pay_of(env) == [2, 2]
    env = make_env(lambda settings: Paying(settings["pay"][0]), settings=settings)
    settings["pay"][0] = 3
    assert pay_of(env) == [3, 3]
    env = make_env(lambda: Paying(array[0]))
    array[0] = 4
    assert pay_of(env) == [4, 4]
    monkeypatch.setitem(gymnasium.registry, "Levelled-v0", EnvSpec("Levelled-v0", Levelled))
    env = make_env(lambda: gymnasium.make("Levelled-v0"))
    monkeypatch.setitem(globals(), "LEVEL", 5)
    assert pay_of(env) == [5, 5]
    monkeypatch.setenv("PAY", "1")
    env = make_env(lambda: Paying(os.environ["PAY"]))
    monkeypatch.setenv("PAY", "7")
    assert pay_of(env) == [7, 7]
    model = rlkit.PointEnvRandGoal()
    env = make_env(lambda: Paying(model.goal[0]))
    model.set_task((8, 8))
    assert pay_of(env) == [8, 8]
    env = make_env(Levelled)
    Levelled.bonus = 1
    assert pay_of(env) == [6, 6]


def test_a_spare_that_was_left_open_makes_way_for_a_build_that_fails(tmp_path):
    robot = Connection()

    class Licensed(Paying):
        def __init__(self):
            super().__init__(np.random.rand())
            self.robot = robot
            (tmp_path / "licence").touch(exist_ok=False)

        def close(self):
            (tmp_path / "licence").unlink()

    env = make_env(Licensed)
    with_spare, without = (rlkit.evaluate(RandomPolicy(env), env, 1, seed=0) for _ in range(2))
    assert with_spare["returns"] == without["returns"]
    assert not (tmp_path / "licence").exists()
