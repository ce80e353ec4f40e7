import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlkit import (
    PPO,
    BernoulliBandit,
    CategoricalGRUPolicy,
    GaussianGRUPolicy,
    MLPPolicy,
    PointEnvRandGoal,
    RandomPolicy,
    RL2Env,
    evaluate,
    load_policy,
    make_env,
    make_vec_env,
    normalize,
    save_policy,
    with_action_mask,
)
from rlkit.experiment.presets import variant_and_env
from tests.helpers import assert_same, rows_of, sample, small

BANDIT, POINT = "rlkit/BernoulliBandit-v0", "rlkit/PointEnvRandGoal-v0"


class Rising(gymnasium.Env):
    """Each step of the k-th episode since `set_task` has the reward k. An episode has two steps."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)
    max_path_length, task, episode = 2, None, 0

    def sample_tasks(self, n):
        return self.np_random.random(n).tolist()

    def set_task(self, task):
        self.task, self.episode = task, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps, self.options = self.episode + 1, 0, options
        self.start = self.np_random.random()
        return self.observe(), {"action_mask": self.mask()}

    def step(self, action):
        self.steps += 1
        info = {"task": self.task, "action_mask": self.mask()}
        return self.observe(), self.episode, False, False, info

    def observe(self):
        return np.float32([self.steps])

    def mask(self):
        return np.int8([self.episode % 2, 1 - self.episode % 2])


class RisingWithMask(Rising):
    observation_space = spaces.Dict(steps=spaces.Box(0, 2), action_mask=spaces.MultiBinary(2))

    def observe(self):
        return {"steps": super().observe(), "action_mask": self.mask()}


def test_an_arm_rewards_with_its_probability_and_tasks_are_uniform():
    env = BernoulliBandit(3)
    env.reset(seed=0)
    env.set_task([0, 0.3, 1])
    means = [np.mean([env.step(arm)[1] for _ in range(2000)]) for arm in range(3)]
    assert means == [0, pytest.approx(0.3, abs=0.03), 1] and env.step(0)[2]
    tasks = np.array(BernoulliBandit().sample_tasks(20_000))
    assert tasks.mean() == pytest.approx(1 / 2, abs=0.01)
    assert tasks.max(1).mean() == pytest.approx(5 / 6, abs=0.01)


def test_the_last_action_reward_and_end_flag_are_zeroed_only_when_a_trial_starts():
    env = RL2Env(Rising(), 2)
    for _ in range(2):
        assert env.reset(options={"level": 1})[0].tolist() == [0, 0, 0, 0, 0]
        observations, rewards, terminated, truncated, _ = zip(
            *map(env.step, [0, 1, 1, 0]), strict=True
        )
        assert np.array(observations).tolist() == [
            [1, 1, 0, 1, 0],
            [0, 0, 1, 1, 1],
            [1, 0, 1, 2, 0],
            [2, 1, 0, 2, 1],
        ]
        assert rewards == (1, 1, 2, 2) and env.unwrapped.options == {"level": 1}
        assert terminated == (False, False, False, True) and not any(truncated)


def test_each_trial_has_one_new_task_until_a_task_is_set():
    def tasks(**call):
        paths = sample(lambda: RL2Env(Rising(), 3), 1, call={"n_paths": 4} | call)
        return [set(path["env_infos"]["task"]) for path in paths]

    drawn = tasks()
    assert list(map(len, drawn)) == [1] * 4 and len(set.union(*drawn)) == 4
    assert tasks(reset_args=[0.25]) == [{0.25}] * 4


def test_a_seed_decides_the_task_but_the_episodes_do_not_repeat_its_random_numbers():
    env, draws = RL2Env(Rising(), 2), []
    for seed in (1, 2, 1):
        env.reset(seed=seed)
        draws.append((env.unwrapped.task, env.unwrapped.start))
    assert draws[0] == draws[2] and len({*draws[0], *draws[1]}) == 4


def test_the_policy_cannot_see_the_task():
    """Under two tasks it has the same inputs and outputs, until a reward tells them apart."""
    env = make_env(lambda: RL2Env(BANDIT, 10))
    policy = CategoricalGRUPolicy(env.spec)
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 4)
    first, second = (
        sample(env, 1, policy, seed=1, call={"reset_args": [task], "n_paths": 50})
        for task in ([0.6, 0.4, 0.5, 0.5, 0.6], [0.4, 0.6, 0.5, 0.4, 0.5])
    )
    n_equal = []
    for a, b in zip(first, second, strict=True):
        n = np.append(a["rewards"] != b["rewards"], True).argmax() + 1
        assert_same(a["observations"][:n], b["observations"][:n])
        assert_same(a["agent_infos"]["prob"][:n], b["agent_infos"]["prob"][:n])
        assert n >= 10 or (a["agent_infos"]["prob"][n] != b["agent_infos"]["prob"][n]).any()
        n_equal.append(n)
    assert min(n_equal) < 5 and max(n_equal) > 10


def test_the_goal_reaches_a_navigating_policy_through_the_reward_alone():
    def observations(goal):
        env = RL2Env(make_env(POINT, max_episode_steps=2), 2)
        env.set_task(goal)
        return np.array([env.reset()[0], *(env.step([1, 0])[0] for _ in range(4))])

    up, down, left = map(observations, ([0.3, 0.4], [0.3, -0.4], [-0.3, 0.4]))
    assert (up == down).all()  # the two goals are equally far from every point of the path
    assert np.flatnonzero((up != left).any(0)).tolist() == [4]


@pytest.mark.parametrize(
    ("env", "length"),
    [
        (lambda: RL2Env(PointEnvRandGoal(), 3), 300),
        (lambda: RL2Env(gymnasium.make(POINT, max_episode_steps=4), 3), 12),
        (lambda: gymnasium.wrappers.TimeLimit(RL2Env(POINT, 3), 150), 150),
    ],
)
def test_a_time_limit_within_the_wrapper_ends_an_episode_and_not_the_trial(env, length):
    assert make_env(env).spec.max_path_length == length
    (path,) = sample(env, 1, max_path_length=None, call={"reset_args": [[50, 50]], "n_paths": 1})
    assert len(path["rewards"]) == length


@pytest.mark.parametrize("kind", [gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_a_vector_env_of_trials_has_the_trials_time_limit(kind):
    env = make_vec_env(lambda num_envs: kind([lambda: RL2Env(POINT, 3)] * num_envs))
    assert env.spec.max_path_length == 300


@pytest.mark.parametrize(
    "make",
    [lambda: make_env(RL2Env(RisingWithMask(), 3)), lambda: with_action_mask(RL2Env(Rising(), 3))],
)
def test_a_policy_heeds_the_mask_of_each_new_episode(make):
    env = make()
    for path in sample(env, 1, MLPPolicy(env.spec), call={"n_paths": 10}):
        assert path["actions"].argmax(1).tolist() == [0, 0, 1, 1, 0, 0]


@pytest.mark.filterwarnings("ignore:.*has an action mask")
@pytest.mark.parametrize("whole_paths", [True, False])
def test_the_columns_give_the_whole_trial_and_its_first_and_last_episode(whole_paths):
    sizes = {"batch_size": 15, "whole_paths": whole_paths, "eval_interval": 1}
    row = rows_of(small(PPO, lambda: RL2Env(Rising(), 3), **sizes))[-1]
    for prefix in ("", "Eval"):
        names = ("AverageReturn", "AverageFirstEpisodeReturn", "AverageLastEpisodeReturn")
        assert [row[prefix + name] for name in names] == [2 + 4 + 6, 2, 6]


def test_a_trial_that_is_cut_short_has_no_last_episode():
    env = make_env(RL2Env(Rising(), 3))
    result = evaluate(RandomPolicy(env), env, 2, max_path_length=5)
    assert result["first_episode_returns"].tolist() == [2, 2]
    assert np.isnan(result["last_episode_returns"]).all()


def test_a_saved_policy_plays_trials_of_its_own_length_unless_it_is_given_others():
    env = normalize(lambda: RL2Env(make_env(POINT, max_episode_steps=2), 3))
    policy = load_policy(save_policy(GaussianGRUPolicy(env.spec), "policy.pt"))
    bare = make_env(POINT, max_episode_steps=2)
    assert_same(evaluate(policy, bare, 3, seed=1), evaluate(policy, env, 3, seed=1))
    assert evaluate(policy, RL2Env(bare, 5), 1, seed=1)["lengths"].tolist() == [10]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RL2Env("CartPole-v1", 2), "CartPoleEnv has no tasks"),
        (lambda: RL2Env(BANDIT, 0), "n_episodes"),
        (lambda: RL2Env(RL2Env(BANDIT, 2), 2), "trials already"),
        (lambda: RL2Env(make_vec_env(POINT), 2), "vector env"),
        (lambda: RL2Env("mpe/simple_spread-v4", 2), "one agent"),
        (lambda: BernoulliBandit(0), "n_arms"),
        (lambda: BernoulliBandit(2).set_task([0.5, 1.5]), "2 probabilities"),
        (lambda: BernoulliBandit(2).set_task([0.5]), "2 probabilities"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


class Pushed(Rising):
    action_space = spaces.Box(2, 6, (1,))

    def mask(self):
        return None


@pytest.mark.parametrize(
    ("wrap", "task_env", "action", "recorded"),
    [(normalize, Pushed, np.float32([0.5]), [5]), (with_action_mask, Rising, 0, [1, 0])],
)
def test_rlkits_wrappers_give_the_same_trials_inside_and_outside(wrap, task_env, action, recorded):
    inside = make_env(lambda: RL2Env(wrap(task_env), 2))
    outside = wrap(lambda: RL2Env(task_env(), 2))
    assert inside.spec.raw_action_space == outside.spec.raw_action_space
    for recipe in inside, outside:
        (env := recipe.build()).reset(seed=0)
        flat = recipe.observation_space.flatten(env.step(action)[0])
        assert flat[1 : 3 + len(recorded)].tolist() == [*recorded, 1, 0]
    policy = MLPPolicy(inside.spec)
    assert_same(evaluate(policy, wrap(task_env), 1, seed=1), evaluate(policy, inside, 1, seed=1))


class Legal(Rising):
    observation_space = spaces.Dict(legal=spaces.MultiBinary(2), x=Rising.observation_space)

    def observe(self):
        return {"legal": self.mask(), "x": super().observe()}


def test_a_mask_that_read_as_names_is_heeded_in_trials(monkeypatch):
    registration = gymnasium.envs.registration.EnvSpec("Legal-v0", Legal, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Legal-v0", registration)
    named = {"read_as": {"legal": "mask"}}
    by_hand = make_env(lambda: RL2Env(make_env(Legal, **named), 3))
    by_preset = variant_and_env("rl2", "Legal-v0", named | {"episodes_per_trial": 3})[1]
    for env in by_hand, by_preset:
        for path in sample(env, 1, MLPPolicy(env.spec), call={"n_paths": 3}):
            assert path["actions"].argmax(1).tolist() == [0, 0, 1, 1, 0, 0]
