"""A vector env gives the paths that a list of the same envs gives."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import TransformReward
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from rlkit import (
    CategoricalMLPPolicy,
    GaussianGRUPolicy,
    GaussianMLPPolicy,
    PointEnvRandGoal,
    RandomPolicy,
    VectorizedSampler,
    make_env,
    make_vec_env,
    normalize,
)
from tests.helpers import assert_same, sample
from tests.toy_envs import SPACES, Echo
from tests.toy_vectors import (
    DISABLED,
    MODES,
    NEXT_STEP,
    SAME_STEP,
    Clock,
    Menu,
    Reusing,
    sync,
    vector_of,
)

every_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)


class Repeating:
    """Takes the actions of some paths again, env by env."""

    def __init__(self, paths, space, n_envs):
        self.space, self.step = space, 0
        self.actions = [
            [action for path in paths if path["env_index"] == env for action in path["actions"]]
            for env in range(n_envs)
        ]

    def get_actions(self, observations):
        idle = np.zeros(self.space.flat_dim)
        flats = [own[self.step] if self.step < len(own) else idle for own in self.actions]
        self.step += 1
        return self.space.unflatten_n(np.array(flats)), {}


def check_agent_infos(policy, path):
    """The actor's distribution is the one that torch gives for the whole path."""
    infos = path["agent_infos"]
    if "mean" in infos:
        np.testing.assert_allclose(
            infos["mean"], policy.distribution(path).mean.detach(), atol=1e-5
        )
    if "recurrent_state" in infos:
        assert not infos["recurrent_state"][path["timesteps"] == 0].any()


def check_against_list(vector, single, policy, **arguments):
    """A list that takes the same actions has the same two batches. Returns the first."""
    call, firsts = arguments.pop("call", {}), []
    with (
        VectorizedSampler(vector, policy, 60, n_envs=5, seed=3, **arguments) as sampler,
        VectorizedSampler(single, policy, 60, n_envs=5, seed=3, **arguments) as of_list,
    ):
        for _ in range(2):
            firsts.append(paths := sampler.obtain_samples(log=False, **call))
            again = Repeating(paths, sampler.env.action_space, 5)
            expected = of_list.obtain_samples(log=False, policy=again, **call)
            for path, other in zip(paths, expected, strict=True):
                check_agent_infos(policy, path)
                other["agent_infos"] = path["agent_infos"]
                for key in path.keys() & {"old_log_prob", "scored_actions"}:
                    del path[key]  # a scripted policy gives neither
                for each in path, other:
                    each["env_infos"] = dict(sorted(each["env_infos"].items()))
            assert_same(paths, expected)
    return firsts[0]


@every_mode
@pytest.mark.parametrize("limit", [None, 3, 1])
@pytest.mark.parametrize("call", [{}, {"n_paths": 23}, {"n_paths": [0, 0, 4, 0, 9]}])
def test_whole_paths_are_those_of_a_list(mode, limit, call):
    vector, policy = vector_of(Clock, mode, n_shards=2), GaussianMLPPolicy(Clock, (4,))
    for path in check_against_list(vector, Clock, policy, max_path_length=limit, call=call):
        steps = np.arange(len(path["rewards"]))
        assert_same([path["observations"][:, 0], path["rewards"]], [np.float32(steps), steps + 1.0])
        assert path["last_observation"][0] == len(steps) and "at_reset" not in path["env_infos"]


def test_the_clock_gives_episodes_of_one_step_terminations_and_time_limits():
    paths = check_against_list(vector_of(), Clock, GaussianMLPPolicy(Clock, (4,)))
    kinds = {(len(path["rewards"]), path["truncated"]) for path in paths}
    assert kinds >= {(1, False), (2, False), (6, True)}


@every_mode
def test_episodes_that_all_take_one_step_are_those_of_a_list(mode):
    single = partial(Clock, edge=-9)
    assert len(check_against_list(vector_of(single, mode), single, RandomPolicy(single))) == 60


@every_mode
def test_an_env_may_reuse_its_arrays(mode):
    vector = make_vec_env(lambda n: Reusing(sync(n, Clock, mode)))
    check_against_list(vector, Clock, GaussianMLPPolicy(Clock, (4,)))


@every_mode
@pytest.mark.parametrize("limit", [None, 2])
def test_nested_observations_and_masks_are_those_of_a_list(mode, limit):
    policy = CategoricalMLPPolicy(Menu, (4,))
    check_against_list(vector_of(Menu, mode), Menu, policy, max_path_length=limit)


@every_mode
def test_a_recurrent_policy_forgets_where_it_does_in_a_list(mode):
    policy = GaussianGRUPolicy(Clock, hidden_dim=4)
    check_against_list(vector_of(Clock, mode, n_shards=2), Clock, policy, max_path_length=4)


@every_mode
def test_normalize_maps_the_actions_as_in_a_list(mode):
    single = normalize(Clock)
    paths = check_against_list(normalize(vector_of(Clock, mode)), single, RandomPolicy(single))
    assert paths[0]["last_observation"][1] == pytest.approx(1 + 3 * paths[0]["actions"][-1, 0])


@every_mode
def test_a_vector_reward_is_reduced_as_in_a_list(mode):
    class Paired(VectorWrapper):
        def step(self, actions):
            obs, rewards, *rest = self.env.step(actions)
            return obs, np.stack([rewards, 2 * rewards], 1), *rest

    single = make_env(lambda: TransformReward(Clock(), lambda r: [r, 2 * r]), reward_metric="sum")
    vector = make_vec_env(lambda n: Paired(sync(n, Clock, mode)), reward_metric="sum")
    assert check_against_list(vector, single, RandomPolicy(single))[0]["rewards"][0] == 3


@every_mode
@pytest.mark.parametrize("name", SPACES)
def test_every_space_reaches_the_env_and_comes_back(mode, name):
    space = SPACES[name]
    env = vector_of(partial(Echo, space, space), mode)
    for path in sample(env, 20, n_envs=2):
        seen = np.vstack([path["observations"][1:], path["last_observation"]])
        np.testing.assert_allclose(seen, path["env_infos"]["observation"], rtol=1e-6)
        np.testing.assert_allclose(path["actions"], path["env_infos"]["action"], rtol=1e-6)


def test_reset_options_reach_an_env_without_autoreset():
    call = {"reset_options": {"start": 3}}
    paths = check_against_list(vector_of(Clock, DISABLED), Clock, RandomPolicy(Clock), call=call)
    assert {path["observations"][0, 0] for path in paths} == {3}


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode is not NEXT_STEP])
@pytest.mark.parametrize("limit", [None, 3])
def test_cut_paths_are_those_of_a_list_where_no_step_is_only_a_reset(mode, limit):
    vector, policy = vector_of(Clock, mode, n_shards=2), GaussianGRUPolicy(Clock, hidden_dim=4)
    check_against_list(vector, Clock, policy, max_path_length=limit, whole_paths=False)


@every_mode
@pytest.mark.parametrize("limit", [None, 3, 1])
@pytest.mark.parametrize("batch_size", [4, 22])
def test_cut_paths_join_up_to_whole_episodes(mode, limit, batch_size):
    """Under next-step autoreset the rows differ in length, so a list would cut them elsewhere."""
    policy, by_env = GaussianGRUPolicy(Clock, hidden_dim=4), [[], [], [], []]
    with VectorizedSampler(vector_of(Clock, mode), policy, batch_size, limit, 4, False) as sampler:
        for _ in range(200 // batch_size):
            paths = sampler.obtain_samples(log=False)
            n_steps = sum(len(path["rewards"]) for path in paths)
            assert 0 <= n_steps - 4 * -(-batch_size // 4) < 4
            for path in paths:
                by_env[path["env_index"]].append(path)
    for paths in by_env:
        expected = np.float32([0, 0])
        for path in paths:
            seen = np.vstack([path["observations"], path["last_observation"]])
            assert_same([seen[0], seen[1:]], [expected, path["env_infos"]["pair"]])
            assert_same(path["timesteps"], path["env_infos"]["t"] - 1)
            is_blank = ~path["agent_infos"]["recurrent_state"].any(1)
            assert (
                not is_blank[path["timesteps"] > 1].any() and is_blank[path["timesteps"] == 0].all()
            )
            step, action = seen[-1]
            assert path["terminals"][-1] == (action > 0.6)
            assert path["truncated"] == (action <= 0.6 and step == (limit or 6))
            expected = np.float32([0, 0]) if action > 0.6 or path["truncated"] else seen[-1]


def test_the_vector_point_task_gives_the_paths_of_the_single_one():
    policy, batches = GaussianMLPPolicy(PointEnvRandGoal, (4,), init_std=0.1), []
    goals = [(0, 0), (0.3, -0.2), (0.01, 0)]  # two are near enough to be reached
    for env in make_vec_env("rlkit/PointEnvRandGoal-v0", 2), PointEnvRandGoal:
        with VectorizedSampler(env, policy, 1, 9, n_envs=6, seed=1) as sampler:
            tasks = [*goals, *sampler.sample_tasks(3)]
            again = Repeating(batches[0], policy.action_space, 6) if batches else None
            batches.append(sampler.obtain_samples(n_paths=18, reset_args=tasks, policy=again))
    for vector, single in zip(*batches, strict=True):
        single["agent_infos"] = vector["agent_infos"]
        del vector["old_log_prob"], vector["scored_actions"]
        np.testing.assert_allclose(vector.pop("rewards"), single.pop("rewards"), rtol=1e-12)
    assert_same(*batches)
    assert {path["truncated"] for path in batches[0]} == {True, False}


class Counting:
    """A policy with state of its own: it acts by the steps since each env's reset."""

    def reset(self, dones):
        self.steps = np.zeros(len(dones)) if dones.all() else np.where(dones, 0, self.steps)

    def get_actions(self, observations):
        self.steps = self.steps + 1
        return self.steps[:, None] / 5, {}


@every_mode
@pytest.mark.filterwarnings("error")
def test_a_policy_with_state_of_its_own_acts_as_in_a_list(mode):
    for path in check_against_list(vector_of(Clock, mode, n_shards=2), Clock, Counting()):
        np.testing.assert_allclose(path["actions"][:, 0], (path["timesteps"] + 1) / 5)
    with VectorizedSampler(vector_of(Clock, mode), Counting(), 6, None, 2, False) as sampler:
        for path in (path for _ in range(5) for path in sampler.obtain_samples(log=False)):
            np.testing.assert_allclose(path["actions"][:, 0], (path["timesteps"] + 1) / 5)


def test_such_a_policy_is_refused_cut_episodes_in_shards_that_share_a_process():
    with pytest.raises(ValueError, match=r"Counting.*several shards"):
        sample(vector_of(n_shards=2), 12, Counting(), n_envs=4, whole_paths=False)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_what_a_vector_wrapper_reports_of_an_episodes_end_is_in_its_last_step(mode):
    env = make_vec_env(lambda n: RecordEpisodeStatistics(sync(n, Clock, mode)))
    for path in sample(env, 30, n_envs=3, seed=1):
        assert path["env_infos"]["episode"]["r"][-1] == path["rewards"].sum()
        assert "at_reset" not in path["env_infos"]
