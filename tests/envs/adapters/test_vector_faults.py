"""A vector env that breaks the contract is refused, with the row and the cause."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformReward

from rlkit import RandomPolicy, VectorizedSampler, evaluate, make_env, make_vec_env
from rlkit.envs.tasks.point import PointVectorEnv
from tests.helpers import sample, small, small_maml
from tests.toy_vectors import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    Broken,
    Clock,
    Drift,
    Menu,
    sync,
    vector_of,
)

OBS, REWARDS, TERMINATIONS, TRUNCATIONS, INFOS = range(5)


def put(value, *keys):
    def fault(result):
        for key in keys[:-1]:
            result = result[key]
        result[keys[-1]] = value

    return fault


def sample_from(source, **arguments):
    return sample(make_vec_env(source), 90, n_envs=3, **arguments)


ROW = r"env 1 \(row 1\) at step"
FAULTS = {
    rf"bad observation from {ROW} 2 .*: it is nan in flat column 1": (put(np.nan, OBS, (1, 1)),),
    rf"bad reward from {ROW} 2 .*: it is inf": (put(np.inf, REWARDS, 1),),
    r"observations from .* envs 0 to 2: .* shape \(2, 2\) .* \(3, 2\)": (
        put(np.ones((2, 2)), OBS),
    ),
    r"observations .* shape \(3,\)": (put(np.ones(3), OBS),),
    r"observation from env 0 .*<U1": (put(np.full((3, 2), "x"), OBS),),
    r"bad reward from env 0 .* is not one number": (put(np.ones((3, 2)), REWARDS),),
    r"bad terminated flags .* shape \(\)": (put(False, TERMINATIONS),),
    rf"bad terminated flag from {ROW} 2 .*nan": (put(np.array([0, np.nan, 0]), TERMINATIONS),),
    r"bad final_obs .* it has 1 rows, but needs all 3": (
        put(np.ones((1, 2)), INFOS, "final_obs"),
        6,
        SAME_STEP,
    ),
    r"bad truncated flag from env 0 .*'no'": (put(["no"] * 3, TRUNCATIONS),),
    r"bad info from .* is not a dict": (put([{}] * 3, INFOS),),
    r"must return \(observations, rewards, terminations": (lambda result: result[:4],),
    rf"{ROW} 2 .* mode SAME_STEP: .* no 'final_obs'": (
        put(True, TERMINATIONS, 1),
        3,
        SAME_STEP,
    ),
    rf"bad final_obs from {ROW} 5 .*: it is nan": (
        put(np.full(2, np.nan), INFOS, "final_obs", 1),
        6,
        SAME_STEP,
    ),
    rf"bad final_obs from {ROW} 5 .*None": (put(None, INFOS, "final_obs", 1), 6, SAME_STEP),
    rf"{ROW} 0 .* mode NEXT_STEP: .* should only have reset": (put(True, TRUNCATIONS, 1), 7),
}


@pytest.mark.parametrize("message", FAULTS, ids=range(len(FAULTS)))
def test_a_bad_step_is_refused(message):
    with pytest.raises(ValueError, match=message):
        sample_from(lambda n: Broken(n, *FAULTS[message]))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (put(7, OBS, "t", 1), rf"{ROW} 0 .*: in entry 't', the value 7 does not fit"),
        (put({}, OBS), "entry 't' is missing"),
        (put(np.ones(3), OBS, "action_mask"), r"in entry 'action_mask', .* shape \(3,\)"),
    ],
)
def test_a_bad_member_of_an_observation_is_named(fault, message):
    class Lenient(Menu):
        def step(self, action):
            return super().step(1)

    with pytest.raises(ValueError, match=message):
        sample_from(lambda n: Broken(n, fault, 1, single=Lenient))


def test_the_error_names_the_env_and_its_row_in_a_later_shard():
    env = make_vec_env(lambda n: Broken(n, put(np.nan, REWARDS, 1), at=3 if n == 3 else 0), 2)
    with pytest.raises(ValueError, match=r"env 3 \(row 1\)"):
        sample(env, 50, n_envs=5)


class Claiming(VectorWrapper):
    def __init__(self, env, mode):
        super().__init__(env)
        self.autoreset_mode = mode


@pytest.mark.parametrize("claimed", [NEXT_STEP, DISABLED])
def test_same_step_resets_under_another_name_are_refused(claimed):
    with pytest.raises(ValueError, match=rf"row \d.* mode {claimed.name}: .* have a 'final_obs'"):
        sample_from(lambda n: Claiming(sync(n, Clock, SAME_STEP), claimed))


def test_an_env_that_claims_next_step_but_pays_for_that_step_is_refused():
    class ResetsAtOnce(Drift):
        def step(self, actions):
            self.t = (self.t + 1) % 3
            never = np.zeros(self.num_envs, bool)
            return self.t[:, None], np.ones(self.num_envs), self.t == 0, never, {}

    with pytest.raises(ValueError, match=r"ResetsAtOnce gave a reward .* mode is SAME_STEP"):
        sample_from(ResetsAtOnce)


@pytest.mark.filterwarnings("error")
def test_a_wrapper_may_add_to_the_reward_of_a_reset():
    paths = sample_from(lambda n: TransformReward(sync(n), lambda rewards: rewards - 3))
    assert {path["rewards"][0] for path in paths} == {-2}


@pytest.mark.filterwarnings("error")
def test_a_reward_metric_may_add_to_the_reward_of_a_reset():
    env = make_vec_env(sync, reward_metric=lambda rewards: rewards.sum() - 3)
    assert {path["rewards"][0] for path in sample(env, 30, n_envs=3)} == {-2}


def test_last_observations_that_a_reset_has_overwritten_are_refused():
    class OneArray(Clock):
        def reset(self, **keywords):
            self.array = getattr(self, "array", np.zeros(2, np.float32))
            self.array[:], info = super().reset(**keywords)
            return self.array, info

        def step(self, action):
            self.array[:], *rest = super().step(action)
            return self.array, *rest

    with pytest.raises(ValueError, match=r"final_obs .* always been the next episode's first"):
        sample(vector_of(partial(OneArray, edge=3), SAME_STEP), 200, n_envs=3, seed=1)


@pytest.mark.parametrize("metadata", [{}, {"autoreset_mode": "sometimes"}])
def test_an_unknown_mode_is_refused_at_once(metadata):
    with pytest.raises(ValueError, match=r"Odd has the autoreset mode (None|'sometimes')"):
        make_vec_env(type("Odd", (Drift,), {"metadata": metadata}))


def test_a_bad_reset_is_refused():
    class Nan(Drift):
        def reset(self, **keywords):
            return np.where(np.arange(3)[:, None] == 2, np.nan, 0), {}

    with pytest.raises(ValueError, match=r"the reset of env 2 \(row 2\): it is nan"):
        sample_from(Nan)
    with pytest.raises(ValueError, match=r"reset must return \(observation, info\)"):
        sample_from(type("Old", (Drift,), {"reset": lambda self, **keywords: np.zeros((3, 1))}))


def test_a_reset_that_moves_other_rows_is_refused():
    env, message = make_vec_env(CartPoleVectorEnv), r"ignores reset_mask: .*moved row \d"
    with pytest.raises(ValueError, match=message):
        VectorizedSampler(env, RandomPolicy(env), 10, max_path_length=5)  # before any step
    with pytest.raises(ValueError, match=message):
        sample_from(lambda n: Claiming(Drift(n), DISABLED))


def test_the_limit_that_an_id_was_made_with_cannot_be_raised():
    env = make_vec_env("CartPole-v1")
    with VectorizedSampler(env, RandomPolicy(env), 10, max_path_length=5) as sampler:
        assert {len(path["rewards"]) for path in sampler.obtain_samples()} == {5}
        sampler.max_path_length = 8
        with pytest.raises(ValueError, match="max_episode_steps=5, so max_path_length cannot"):
            sampler.obtain_samples()


def test_episodes_do_not_go_on_in_an_instance_that_something_else_has_reset():
    env = Drift(20)
    with VectorizedSampler(env, RandomPolicy(env), 20, whole_paths=False, seed=1) as sampler:
        sampler.obtain_samples()
        evaluate(sampler.policy, env, 2)
        with pytest.raises(ValueError, match="another sampler or an evaluation has used"):
            sampler.obtain_samples()


def call_missing(env):
    with VectorizedSampler(env, RandomPolicy(env), 10) as sampler:
        sampler.call("missing")


MISUSES = {
    "Pendulum-v1 has no native vector form": lambda: make_vec_env("Pendulum-v1"),
    "cannot make CartPole-v1 with": lambda: make_vec_env("CartPole-v1", colour=1),
    "must return a gymnasium.vector.VectorEnv or an EnvBatch, not a Clock": lambda: make_vec_env(
        lambda n: Clock()
    ),
    "asked for 1 envs, but made 2": lambda: make_vec_env(lambda n: Drift(2)),
    "must take num_envs": lambda: make_vec_env(lambda: Drift(2)),
    "must set its attribute num_envs": lambda: make_vec_env(lambda n: object.__new__(Drift)),
    "Clock is a single env": lambda: make_vec_env(Clock()),
    "use make_vec_env": lambda: make_env(partial(Drift, 2)),
    "the sampler chooses num_envs": lambda: make_vec_env(Drift, num_envs=3),
    "n_shards must": lambda: make_vec_env(Drift, 0),
    "cannot be split into shards": lambda: make_vec_env(Drift(2), 2),
    "has 2 rows, but n_envs is 3": lambda: sample(Drift(2), 9, n_envs=3),
    "runs in this process": lambda: sample(Drift(1), 9, max_restarts=1),
    "evaluation cannot share": lambda: small(env=Drift(3), eval_interval=1),
    "one dict of reset_options": lambda: sample_from(Drift, call={"reset_options": {"a": 1}}),
    "Drift has no tasks: add sample_tasks.*set_tasks": lambda: small_maml(env=make_vec_env(Drift)),
    "4 rows, which cannot be split evenly among 3 tasks": lambda: small_maml(env=Drift(4)),
    "4 rows, which cannot be split evenly among 10 tasks": lambda: small_maml(
        env=Drift(3), eval_env=Drift(4), eval_interval=1, eval_episodes=10
    ),
    "max_episode_steps must be a whole number .* not array": lambda: make_vec_env(
        PointVectorEnv, max_episode_steps=np.array([5, 6])
    ),
    "no method 'missing'": lambda: call_missing(make_vec_env(Drift)),
    "has no method 'missing'": lambda: call_missing(vector_of()),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_refused(message):
    with pytest.raises(ValueError, match=message):
        MISUSES[message]()


@pytest.mark.parametrize("through_a_function", [False, True])
def test_ales_endings_without_a_reset_are_refused(through_a_function):
    def build(num_envs):
        return AtariVectorEnv("breakout", num_envs, life_loss_info=True)

    by_id = partial(make_vec_env, "ALE/Breakout-v5", life_loss_info=True)
    with pytest.raises(ValueError, match="life_loss_info"):
        sample(make_vec_env(build) if through_a_function else by_id(), 200, max_path_length=None)


@pytest.mark.parametrize(("mode", "limit"), [(DISABLED, None), (DISABLED, 12), (NEXT_STEP, 12)])
def test_a_wrapper_keeps_its_other_rows_through_a_masked_reset(mode, limit):
    def build(n):
        env = gymnasium.make_vec("CartPole-v1", n, "sync", vector_kwargs={"autoreset_mode": mode})
        return RecordEpisodeStatistics(RecordEpisodeStatistics(env, stats_key="inner"))

    paths = sample(make_vec_env(build), 400, n_envs=4, max_path_length=limit)
    ended = [path for path in paths if path["terminals"][-1]]
    assert len(ended) >= 3
    for key in "episode", "inner":
        assert [p["env_infos"][key]["l"][-1] for p in ended] == [len(p["rewards"]) for p in ended]
