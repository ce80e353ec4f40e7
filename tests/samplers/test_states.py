"""Paths with the env's `state()`."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rlkit import MLPBaseline, RandomPolicy, VectorizedSampler, make_env, make_vec_env
from tests.helpers import assert_same, sample
from tests.toy_envs import Count
from tests.toy_states import CountWithState, ShiftsWithState, WalkWithState
from tests.toy_teams import Shifts, Signals
from tests.toy_vectors import DISABLED, NEXT_STEP, SAME_STEP


def counting(**arguments):
    return make_env(CountWithState, **arguments)


def rows(mode, kind=SyncVectorEnv, **arguments):
    def build(num_envs):
        return kind([lambda: CountWithState(**arguments)] * num_envs, autoreset_mode=mode)

    return make_vec_env(build)


class WithOwnState(SyncVectorEnv):
    def state(self):
        return np.array([[10 * env.t, -env.t] for env in self.envs])


@pytest.mark.parametrize("whole_paths", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        counting,
        lambda **arguments: rows(NEXT_STEP, **arguments),
        lambda **arguments: rows(DISABLED, **arguments),
        lambda **arguments: rows(NEXT_STEP, WithOwnState, **arguments),
    ],
)
@pytest.mark.parametrize(("end", "limit"), [(3, None), (9, 3), (9, None)])
def test_each_state_belongs_to_its_observation_however_a_path_ends(make, whole_paths, end, limit):
    env = make(end=end, limit=limit)
    with VectorizedSampler(env, RandomPolicy(env), 14, 4, 2, whole_paths, states=True) as sampler:
        paths = sampler.obtain_samples(0) + sampler.obtain_samples(1)
    for path in paths:
        assert path["states"].tolist() == (path["observations"] * [10, -1]).tolist()
        t = path["timesteps"][-1] + 1
        assert path["last_state"].tolist() == [10 * t, -t]


def test_states_change_nothing_else_and_are_the_same_on_workers():
    plain, here, there = (
        sample(WalkWithState, 40, n_envs=3, seed=1, states=states, n_parallel=n)
        for states, n in ((False, 1), (True, 1), (True, 2))
    )
    assert_same(here, there)
    assert_same(plain, [{k: v for k, v in path.items() if "state" not in k} for path in here])


def test_state_is_never_called_unless_it_is_asked_for():
    class Broken(Count):
        def state(self):
            raise KeyError

    assert "states" not in sample(Broken, 3)[0] and MLPBaseline(Broken)


def test_each_agent_gets_the_teams_states_for_its_own_stay():
    paths = sample(ShiftsWithState, 4, states=True)
    assert {p["agent_id"]: [*p["states"][:, 0], *p["last_state"]] for p in paths} == {
        "early": [100, 101, 102],
        "steady": [100, 101, 102, 103, 104],
        "late": [101, 102, 103, 104],
    }


class WithoutState(Shifts):
    def state(self):
        raise NotImplementedError


@pytest.mark.parametrize("env", [Shifts, WithoutState])
def test_a_team_without_a_state_gets_all_observations_joined(env):
    early, steady, late = sample(env, 4, states=True)
    joined = [[0, 0, 1, 0, 0, 0], [0, 1, 1, 1, 2, 1], [0, 0, 1, 2, 2, 2], [0, 0, 1, 3, 2, 3]]
    assert steady["states"].tolist() == joined and late["states"].tolist() == joined[1:]
    assert early["last_state"].tolist() == joined[2]
    assert steady["last_state"].tolist() == late["last_state"].tolist() == [0, 0, 1, 4, 2, 4]
    assert MLPBaseline(env, inputs="states").predict(steady).shape == (4,)


def test_the_state_past_a_time_limit_lacks_an_agent_that_terminated_in_the_last_step():
    class Ends(Shifts):
        def step(self, actions):
            observations, rewards, ended, truncated, infos = super().step(actions)
            return observations, rewards, ended | {"late": self.t == 4}, truncated, infos

    assert sample(Ends, 4, states=True)[1]["last_state"].tolist() == [0, 0, 1, 4, 0, 0]


class SignalsWithState(Signals):
    def state(self):
        return [self.signals.get(agent, -1) for agent in self.possible_agents]


@pytest.mark.parametrize("env", [WalkWithState, SignalsWithState, Signals])
def test_states_go_on_exactly_from_a_saved_sampler(env):
    def sampler(n_parallel=1):
        sizes = {"batch_size": 9, "n_envs": 3, "whole_paths": False, "n_parallel": n_parallel}
        return VectorizedSampler(env, RandomPolicy(env), seed=1, states=True, **sizes)

    with sampler() as first, sampler(2 if env is SignalsWithState else 1) as second:
        first.obtain_samples(log=False)
        second.load_state_dict(first.state_dict())
        paths = first.obtain_samples(log=False)
        assert any(path["timesteps"][0] for path in paths) and "last_state" in paths[0]
        assert_same(paths, second.obtain_samples(log=False))


def test_one_copy_is_reset_to_find_the_state_and_a_simulator_of_the_users_stays_open():
    events = []

    class Robot(CountWithState):
        def reset(self, seed=None):
            events.append("reset")
            return super().reset(seed)

        def close(self):
            events.append("close")

    robot = Robot()
    env = make_env(lambda: robot)
    MLPBaseline(env.spec, inputs="states")
    VectorizedSampler(env, RandomPolicy(env), 10, states=True)
    assert events == ["reset"]


def test_a_state_is_flattened_by_the_envs_state_space():
    class Nested(Count):
        state_space = spaces.Dict(parity=spaces.Discrete(2), t=spaces.Box(0, 9, (1,)))

        def state(self):
            return {"parity": self.t % 2, "t": [self.t]}

    assert sample(Nested, 3, states=True)[0]["states"].tolist() == [[1, 0, 0], [0, 1, 1], [1, 0, 2]]


@pytest.mark.parametrize("later", [[np.nan], [1, 2]])
def test_a_bad_state_is_an_error_that_names_the_env_and_the_step(later):
    class Bad(Count):
        def state(self):
            return np.array(later if self.t == 2 else [0.0])

    with pytest.raises(ValueError, match=r"bad state\(\) from env 0 at step 2"):
        sample(Bad, 3, states=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_env("CartPole-v1"), "CartPole-v1 has none"),
        (lambda: make_vec_env("CartPole-v1"), "CartPole-v1 has none"),
        (lambda: rows(SAME_STEP), "SAME_STEP"),
    ],
)
def test_an_env_that_cannot_give_states_is_refused_at_once(make, message):
    env = make()
    with pytest.raises(ValueError, match=message):
        MLPBaseline(env.spec, inputs="states")
    with pytest.raises(ValueError, match=message):
        VectorizedSampler(env, RandomPolicy(env), 10, 5, states=True)


def test_every_form_of_an_env_tells_a_baseline_the_size_of_its_state():
    for env in CountWithState, CountWithState(), pickle.loads(pickle.dumps(counting())).spec:
        assert MLPBaseline(env, inputs="states").obs_stats.mean.shape == (2,)
    assert b"CountWithState" not in pickle.dumps(counting().spec)
