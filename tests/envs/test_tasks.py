import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit import AppendTaskContext, PointEnvRandGoal, make_env
from tests.helpers import assert_same, sample


def test_the_point_moves_a_clipped_tenth_and_ends_near_its_goal():
    env = PointEnvRandGoal()
    env.set_task([0.4, 0.45])
    env.reset()
    observation, reward, terminated, _, _ = env.step([7, 0.5])
    assert observation.tolist() == pytest.approx([0.1, 0.05])
    assert reward == pytest.approx(-0.5) and not terminated
    env.set_task([0.205, 0.045])
    assert env.step([1, 0])[2]
    goals = np.array(env.sample_tasks(500))
    assert goals.shape == (500, 2) and 0.45 < abs(goals).max() <= 0.5


@pytest.mark.parametrize(
    ("name", "task", "pay"),
    [
        ("HalfCheetahRandDirec", -1, lambda v: -v),
        ("HalfCheetahRandVel", 1.5, lambda v: -abs(v - 1.5)),
    ],
)
def test_a_cheetah_is_paid_for_its_task_less_the_cost_of_its_actions(name, task, pay):
    env, plain = getattr(rlkit, name)(), gymnasium.make("HalfCheetah-v5")
    env.set_task(task)
    for one in (env, plain):
        one.reset(seed=0)
    velocity = plain.step(np.full(6, 0.5))[4]["x_velocity"]
    assert env.step(np.full(6, 0.5))[1] == pytest.approx(pay(velocity) - 0.05 * 1.5)
    assert make_env(env).build().task == task
    tasks = set(env.sample_tasks(50))
    assert tasks == {-1, 1} if task < 0 else 0 <= min(tasks) < 0.3 < 1.7 < max(tasks) <= 2


@pytest.mark.parametrize(
    ("name", "limit"),
    [("PointEnvRandGoal", 100), ("HalfCheetahRandDirec", 200), ("HalfCheetahRandVel", 200)],
)
def test_the_id_and_the_class_have_the_papers_horizon(name, limit):
    by_id, by_class = make_env(f"rlkit/{name}-v0").spec, make_env(getattr(rlkit, name)).spec
    assert by_id == by_class and by_id.max_path_length == limit


def test_the_context_is_the_task_that_was_set_or_else_a_new_one_each_episode():
    def env():
        return AppendTaskContext(PointEnvRandGoal())

    given = sample(env, 1, call={"reset_args": [[0.25, -0.5]], "n_paths": 2})
    assert all((path["observations"][:, 2:] == [0.25, -0.5]).all() for path in given)
    drawn = sample(env, 1, seed=1, call={"n_paths": 3})
    assert len({path["observations"][0, 2] for path in drawn}) == 3
    for path in drawn:
        position, goal = np.split(path["last_observation"], 2)
        assert path["rewards"][-1] == pytest.approx(-np.linalg.norm(position - goal), abs=1e-6)
    assert_same(drawn, sample(env, 1, seed=1, call={"n_paths": 3}))
