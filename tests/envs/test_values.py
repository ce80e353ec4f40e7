"""The values that `step` and `reset` may return, from single envs, teams and vector envs."""

import threading
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import RandomPolicy, VectorizedSampler, evaluate, make_env, make_vec_env, rollout
from tests.helpers import Recorder, rows_of, small
from tests.toy_envs import Count, Scripted

FIELDS = ("observation", "reward", "terminated", "truncated", "info")


def with_gradient(value):
    return torch.tensor(value, requires_grad=True) * 1


def single(field, value, space=None):
    """A registered env, so with gymnasium's wrappers, whose second step gives `value`."""

    def build():
        env = Scripted({2: {field: value}})
        if space is not None:
            env.observation_space, env.observe = space, space.sample
        return env

    return make_env(gymnasium.envs.registration.EnvSpec("Odd-v0", build, max_episode_steps=9))


class Alone:
    """An env as the only agent of a team."""

    possible_agents = agents = ("a",)

    def __init__(self, env):
        self.env = env.build().unwrapped

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None):
        return {"a": self.env.reset(seed=seed)[0]}, None

    def step(self, actions):
        return tuple({"a": value} for value in self.env.step(actions["a"]))


class Rows(gymnasium.vector.VectorEnv):
    """Copies of an env, whose values are given as lists."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, num_envs, env):
        self.num_envs, self.envs = num_envs, [env.build().unwrapped for _ in range(num_envs)]
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space

    def reset(self, seed=None, options=None):
        return [env.reset()[0] for env in self.envs], None

    def step(self, actions):
        *columns, _ = zip(*map(Scripted.step, self.envs, actions), strict=True)
        return *map(list, columns), None


KINDS = {
    "single": lambda env: env,
    "team": lambda env: make_env(lambda: Alone(env)),
    "vector": lambda env: make_vec_env(lambda num_envs: Rows(num_envs, env)),
}


@pytest.fixture(params=KINDS)
def path_with(request):
    def first_path(*args):
        env = KINDS[request.param](single(*args))
        with VectorizedSampler(env, RandomPolicy(env.spec), 2, n_envs=2) as sampler:
            return sampler.obtain_samples(log=False)[0]

    return first_path


def test_whatever_holds_one_number_is_a_reward(path_with):
    numpys = [np.float16(2), np.uint8(2), np.array(2), np.array([[2.0]]), np.array([2], object)]
    tensors = [torch.tensor([2]), with_gradient(2.0), torch.tensor(2, dtype=torch.bfloat16)]
    for value in [2, [2], (2.0,), Decimal(2), Fraction(2), *numpys, *tensors]:
        assert path_with("reward", value)["rewards"].tolist() == [1, 2, 1], value


@pytest.mark.parametrize("field", ["terminated", "truncated"])
def test_whatever_holds_one_truth_value_is_a_flag(path_with, field):
    for truth in (False, True):
        forms = [int(truth), float(truth), [truth], np.array([truth]), torch.tensor([[truth]])]
        for value in forms + [None] * (not truth):
            path = path_with(field, value)
            assert len(path["rewards"]) == 3 - truth, value
            assert path["truncated"] == (truth and field == "truncated")


def test_an_observation_may_be_a_list_or_a_tensor(path_with):
    for value in [[7], np.int8([7]), with_gradient([7.0]), torch.tensor([7], dtype=torch.bfloat16)]:
        assert path_with("observation", value)["observations"].ravel().tolist() == [0, 1, 7]


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("reward", "2", "'2'"),
        ("reward", None, "None"),
        ("reward", 1j, "1j"),
        ("reward", [1, 2], r"\[1, 2\].*one number"),
        ("reward", torch.tensor(np.inf), "inf"),
        ("terminated", np.array([True, False]), "True, False"),
        ("terminated", [False, False], "False, False"),
        ("terminated", "False", "'False'"),
        ("truncated", 0.5, "0.5"),
        ("truncated", np.nan, "nan"),
        ("truncated", [], r"\[\]"),
        ("observation", np.array([1j]), r"1\.j"),
        ("observation", np.array(["1"]), "'1'"),
    ],
)
def test_a_value_with_no_clear_meaning_is_named_with_its_env_and_step(
    path_with, field, value, named
):
    with pytest.raises(ValueError, match=rf"bad {field}.* from env 0 .*at step 1 .*{named}"):
        path_with(field, value)


PICTURE = spaces.Box(0, 255, (2, 2), np.uint8)


@pytest.mark.parametrize("pixel", [-1, 300, 0.9, np.nan, np.inf])
def test_a_pixel_is_never_wrapped_around_or_rounded(path_with, pixel):
    for picture in (np.array([[0, pixel], [0, 0]]), [[0, pixel], [0, 0]]):
        with pytest.raises(ValueError, match=rf"env 0 .*at step 1 .*value {pixel} does not fit"):
            path_with("observation", picture, PICTURE)


def test_pixels_may_come_in_another_dtype_and_are_checked_beside_a_vector_too(path_with):
    path = path_with("observation", np.array([[0.0, 255], [3, 4]]), PICTURE)
    assert path["observations"][2].tolist() == [0, 255, 3, 4]
    space = make_env(
        single("reward", 1, spaces.Dict(a=PICTURE, b=spaces.Box(0, 1)))
    ).observation_space
    with pytest.raises(ValueError, match="in entry 'a', the value 256"):
        space.flatten({"a": np.full((2, 2), 256), "b": [0.5]})


def test_an_info_is_any_mapping_or_none_and_its_tensors_become_arrays():
    def infos(value):
        env = single("info", value)
        return rollout(env, RandomPolicy(env.spec))["env_infos"]

    assert infos(None) == {}
    columns = infos(MappingProxyType({"a": with_gradient(2.0), "b": {"c": [torch.tensor(3)]}}))
    assert columns["a"][1] == 2 and columns["b"]["c"][1].tolist() == [3]
    with pytest.raises(ValueError, match=r"bad info from env 0 at step 1 .*'done' is not a dict"):
        infos("done")


@pytest.mark.parametrize("key", ["success", "is_success"])
@pytest.mark.parametrize("true", [np.array([True]), [1], torch.tensor(True), np.ones((1, 1))])
@pytest.mark.parametrize("before", [{}, False])
def test_an_info_that_holds_one_number_counts_in_the_log(key, true, before):
    script = {1: {"info": {key: before} if before is False else {}}, 3: {"info": {key: true}}}
    algo = small(Recorder, lambda: Scripted(script), n_itr=1, log_infos=[key], eval_interval=1)
    (row,) = rows_of(algo)
    assert row["SuccessRate"] == row["EvalSuccessRate"] == row[f"{key}Average"] == 1


def test_a_success_of_several_entries_is_left_out_with_a_warning():
    env = single("info", {"is_success": [True, False]})
    with pytest.warns(UserWarning, match=r"info\['is_success'\] is not one .* shape \(2,\)"):
        assert "SuccessRate" not in rows_of(small(Recorder, env, n_itr=1))[0]


class Locked(Count):
    def step(self, action):
        handles = {"lock": threading.Lock(), "deep": {"lines": (line for line in ()), "t": self.t}}
        return *super().step(action)[:4], handles | {"kept": {self.t}}


def test_an_info_entry_that_cannot_leave_a_worker_is_left_out_with_a_warning():
    sampler = VectorizedSampler(Locked, RandomPolicy(Locked), 2, n_envs=2, n_parallel=2)
    with sampler, pytest.warns(UserWarning, match="'(lock|lines)' in the infos of Locked") as said:
        infos = sampler.obtain_samples(log=False)[1]["env_infos"]
    assert len(said) == 2 and list(infos) == ["deep", "kept"] and list(infos["deep"]) == ["t"]
    assert infos["kept"].tolist() == [{1}, {2}, {3}]


def test_a_vector_reward_may_be_a_tensor():
    env = make_env(single("reward", with_gradient([1.0, 4.0])), reward_metric="sum")
    assert rollout(env, RandomPolicy(env.spec))["rewards"].tolist() == [1, 5, 1]
    env = make_env(single("reward", "1"), reward_metric="sum")
    with pytest.raises(ValueError, match=r"bad reward from env 0 at step 1 .*'1'"):
        rollout(env, RandomPolicy(env.spec))


# Older interfaces


class NoOptions(Count):
    def reset(self, seed=None):
        return super().reset(seed, {"start": 0})


class NoSeed(Count):
    def reset(self):
        self.pay = self.np_random.random()
        return super().reset()


@pytest.mark.parametrize(
    ("space", "value", "extra"),
    [
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 1, "goal": 0}, "'goal'"),
        (spaces.Tuple([spaces.Discrete(2)]), (1, 0), "1"),
    ],
)
def test_an_entry_that_the_space_lacks_is_left_out_with_a_warning(space, value, extra):
    env = single("observation", value, space)
    with pytest.warns(UserWarning, match=rf"entries \[{extra}\] are left out"):
        rollout(env, RandomPolicy(env))


def test_a_reset_gets_options_only_if_there_are_any_and_always_a_seed():
    assert evaluate(RandomPolicy(NoOptions), NoOptions, 2)["lengths"].tolist() == [3, 3]
    with pytest.raises(TypeError, match=r"NoSeed.reset.*'seed'"):
        evaluate(RandomPolicy(NoSeed), NoSeed, 2)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("n_steps", [0, 7])
def test_an_envs_stop_iteration_reaches_the_caller(n_envs, n_steps):
    class UsedUp(Count):
        def __init__(self):
            super().__init__()
            self.data = iter(range(n_steps))

        def step(self, action):
            next(self.data)
            return super().step(action)

    with pytest.raises(RuntimeError, match="StopIteration") as caught:
        VectorizedSampler(UsedUp, RandomPolicy(UsedUp), 99, 5, n_envs).obtain_samples()
    assert "raised by env 0" in caught.value.__cause__.__notes__[0]
