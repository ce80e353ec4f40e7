import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from rlkit import (
    AppendTaskContext,
    MLPPolicy,
    RandomPolicy,
    RL2Env,
    VectorizedSampler,
    evaluate,
    make_atari,
    make_env,
    normalize,
    with_action_mask,
)
from tests.helpers import sample
from tests.toy_envs import Count, Echo


def test_ids_functions_instances_and_recipes_give_one_spec():
    spec = make_env("CartPole-v1").spec
    instance = gymnasium.make("CartPole-v1")
    for env in (lambda: gymnasium.make("CartPole-v1"), instance, make_env(instance), instance.spec):
        assert make_env(env).spec == spec
    assert spec.max_path_length == 500
    assert make_env("CartPole-v1", max_episode_steps=7).spec.max_path_length == 7


def test_copies_of_a_mujoco_instance_have_what_was_set_on_it():
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.label = "set later"
    env.unwrapped.model.opt.gravity[2] = -1
    with VectorizedSampler(env, RandomPolicy(env), 10, n_envs=2, n_parallel=2) as sampler:
        assert sampler.call("label") == ["set later"] * 2
        assert [model.opt.gravity[2] for model in sampler.call("model")] == [-1, -1]
    copy = make_env(env).build()
    for one in (env, copy):
        one.reset(seed=1)
    for _ in range(5):
        assert np.array_equal(env.step(np.ones(3))[0], copy.step(np.ones(3))[0])


def test_an_instance_that_cannot_be_copied_is_refused():
    env = Count()
    env.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be copied.*pass a function"):
        make_env(env)


def test_a_function_that_returns_one_env_again_and_again_is_refused():
    env = Count()
    with pytest.raises(ValueError, match="a new env each time"):
        sample(lambda: env, 6, n_envs=2)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", {}, "unknown env.*CartPole"),
        ("MiniGrid-Empty-5x5-v0", {}, "write PACKAGE:MiniGrid-Empty-5x5-v0"),
        ("no_such_module:A-v0", {}, "unknown env.*no_such_module"),
        ("CartPole-v1", {"colour": 1}, "colour"),
        (3, {}, "an env is a gymnasium id"),
        (lambda: None, {}, "must return an env"),
        (Count(), {"end": 2}, "already made"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "not a vector env"),
    ],
)
def test_a_bad_env_gets_a_message(env, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_env(env, **kwargs)


def test_a_policy_in_the_place_of_the_env_is_named():
    with pytest.raises(ValueError, match=r"MLPPolicy for the env.*swapped"):
        evaluate("CartPole-v1", MLPPolicy("CartPole-v1"))


def test_normalize_maps_unit_actions_to_the_bounds():
    box = spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))
    actions = spaces.Tuple([box, spaces.Discrete(2)])
    env = normalize(normalize(lambda: Echo(spaces.Discrete(2), actions)))
    assert env.spec.action_space[0].low.tolist() == [-1, -np.inf]
    copy = env.build()
    copy.reset()
    assert copy.step((np.array([0.5, 7]), 1))[4]["action"].tolist() == [7.5, 7, 0, 1]
    assert copy.step((np.array([-3, 7]), 0))[4]["action"].tolist() == [0, 7, 1, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        lambda: gymnasium.make("rlkit/PointEnvRandGoal-v0", render_mode=None).unwrapped,
        lambda: gymnasium.make("rlkit/HalfCheetahRandDirec-v0", render_mode=None).unwrapped,
        lambda: AppendTaskContext(gymnasium.make("rlkit/PointEnvRandGoal-v0")),
        lambda: AppendTaskContext(gymnasium.make("rlkit/HalfCheetahRandVel-v0")),
        lambda: normalize(make_env("Pendulum-v1", reward_metric="sum")).build(),
        lambda: with_action_mask("Taxi-v4").build(),
        lambda: gymnasium.make("rlkit/BernoulliBandit-v0", render_mode=None).unwrapped,
        lambda: RL2Env(gymnasium.make("rlkit/BernoulliBandit-v0"), 10),
        lambda: RL2Env(gymnasium.make("rlkit/PointEnvRandGoal-v0"), 2),
    ],
)
def test_our_envs_and_wrappers_pass_gymnasiums_checks(build):
    check_env(build(), skip_render_check=True)


def test_an_atari_limit_counts_steps_and_a_game_need_not_be_able_to_idle():
    env = make_atari("ALE/Backgammon-v5", max_episode_steps=40)
    assert env.spec.max_path_length == 40
    assert evaluate(RandomPolicy(env), env, 1)["lengths"].tolist() == [40]


def test_a_stored_atari_id_is_registered_without_trust_whatever_it_observes(monkeypatch):
    env = make_env("ALE/Pong-v5", obs_type="ram")
    plain = env.to_plain_data() | {"source": None}  # as if the pickle was not opened
    entry = gymnasium.registry["ALE/Pong-v5"]
    monkeypatch.delitem(gymnasium.registry, entry.id)
    monkeypatch.setattr(
        "rlkit.envs.recipe.import_extra", lambda _: gymnasium.registry.update({entry.id: entry})
    )
    assert type(env).from_plain_data(plain).origin.source is entry
