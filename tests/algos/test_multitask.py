"""One policy for several named tasks."""

import math
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from torch.testing import assert_close

import rlkit
from rlkit import PPO, SAC, MLPBaseline, make_env, make_multitask_env, run_experiment, set_seed
from rlkit.cli.main import main
from tests.helpers import (
    Recorder,
    rows_of,
    sample,
    small,
    small_continuous,
    small_maml,
    small_model_based,
)
from tests.toy_envs import Catch, Masked, Memory, Walk
from tests.toy_goals import Line
from tests.toy_teams import Signals
from tests.tracing.helpers import refusals

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Pays(gymnasium.Env):
    """It pays the same at each step, and only its attribute ends an episode."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, reward, length):
        self.reward, self.max_path_length = reward, length

    def reset(self, seed=None, options=None):
        return np.float32([0.5]), {}

    def step(self, action):
        return np.float32([0.5]), self.reward, False, False, {"success": self.reward > 0}


def three_tasks(**options):
    settings = {"up": (2.0, 3), "down": (-100.0, 5), "idle": (0.0, 1)}
    tasks = {name: make_env(Pays, reward=r, length=n) for name, (r, n) in settings.items()}
    return make_multitask_env(tasks, **options)


def pendulums(g=12.0):
    return make_multitask_env({"light": "Pendulum-v1", "heavy": make_env("Pendulum-v1", g=g)})


def test_the_tasks_share_the_envs_evenly_show_themselves_and_keep_their_time_limits():
    paths = sample(three_tasks(), 1, n_envs=4)
    assert paths.lengths.tolist() == [3, 5, 1] * 2
    assert np.array_equal(paths.last_observations, np.c_[[0.5] * 6, np.tile(np.eye(3), (2, 1))])
    (alone,) = sample(make_env(three_tasks(), task="down"), 1)
    assert alone["observations"].tolist() == [[0.5, 0, 1, 0]] * 5


@pytest.mark.parametrize("env", [Catch, Masked, Line, "Taxi-v4"])
def test_any_other_observation_gains_an_entry(env):
    tasks = make_multitask_env({"a": env, "b": env})
    tasks = rlkit.with_action_mask(tasks) if env == "Taxi-v4" else tasks
    assert tasks.observation_space["task"] == spaces.Discrete(2)
    steps = sample(tasks, 2, n_envs=2, max_path_length=1).steps
    assert steps["observations"][:, tasks.task_columns].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("build", [partial(small, PPO), partial(small_continuous, rlkit.TD3)])
def test_each_task_has_its_columns_in_training_and_in_evaluation(build):
    (row,) = rows_of(build(three_tasks(), n_itr=1, eval_interval=1, eval_episodes=2))
    for prefix in "", "Eval", "EvalStochastic":
        for name, expected in {"up": (6, 1), "down": (-500, 0), "idle": (0, 0)}.items():
            assert (
                row[f"{name}/{prefix}AverageReturn"],
                row[f"{name}/{prefix}SuccessRate"],
            ) == expected
    assert (row["EvalNumTrajs"], row["EvalAverageReturn"]) == (6, -494 / 3)


def test_the_name_of_an_evaluations_env_comes_before_the_tasks():
    (row,) = rows_of(small(PPO, three_tasks(), n_itr=1, eval_env={"test": three_tasks()}))
    assert row["test/up/EvalAverageReturn"] == 6


@pytest.mark.parametrize(("scales", "learnt"), [(True, [1, -1, 0]), (False, [2, -100, 0])])
def test_the_rewards_to_learn_from_by_hand(scales, learnt):
    env = three_tasks(scale_rewards=scales)
    (on_policy := small(Recorder, env, n_itr=1)).train()
    for steps in on_policy.seen[0], small_continuous(SAC, env).run_iteration(0):
        expected = steps["observations"][:, 1:] @ torch.tensor(learnt).float()
        assert_close(steps["rewards"], expected)


def test_advantages_are_centred_for_each_task_and_edited_paths_are_scaled_too():
    class Doubling(Recorder):
        def process_samples(self, itr, paths):
            samples_data = super().process_samples(itr, paths)
            samples_data["paths"][0]["rewards"] *= 2
            return samples_data

    (algo := small(Doubling, three_tasks(), n_itr=1)).train()
    (steps,) = algo.seen
    assert steps["rewards"][:4].tolist() == [2, 2, 2, 1]
    for column in 1, 2:
        advantages = steps["advantages"][steps["observations"][:, column] == 1]
        assert [advantages.mean(), advantages.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)


def sac(env):
    return small_continuous(SAC, env, learning_rate=1e-2)


def ppo(env):
    return small(PPO, env, baseline=MLPBaseline(env, (8,)), n_epochs=2, learning_rate=1e-2)


@pytest.mark.parametrize("build", [ppo, partial(small, rlkit.TRPO), sac])
def test_rewards_that_are_1000_times_as_large_in_one_task_change_nothing_that_is_learnt(build):
    def learnt(factor, **options):
        set_seed(0)
        tasks = {"small": Walk, "large": lambda: TransformReward(Walk(), lambda r: factor * r)}
        rows = rows_of(algo := build(make_multitask_env(tasks, **options)))
        return algo.policy.get_param_values(), np.nanmean(
            [row["large/AverageReturn"] for row in rows]
        ) / factor

    (weights, score), (with_large, large_score) = learnt(1), learnt(1000)
    np.testing.assert_allclose(with_large, weights, atol=2e-5)
    assert large_score == pytest.approx(score, rel=1e-3)
    assert np.abs(learnt(1000, scale_rewards=False)[0] - weights).max() > 1e-3


def test_sac_has_a_temperature_for_each_task_by_hand():
    algo = small_continuous(SAC, three_tasks(), target_entropy=-1)
    algo.temperature = {"down": 4.0, "up": 2.0, "idle": 1.0}
    obs = torch.tensor([[0.5, 1, 0, 0], [0.5, 0, 1, 0], [0.5, 0, 1, 0]])
    assert_close(algo.temperature_at(obs).float(), torch.tensor([2.0, 4, 4]))
    loss = algo.temperature_loss({"observations": obs, "log_prob": torch.tensor([4.0, 0, -1])})
    assert_close(torch.autograd.grad(loss, algo.log_temperature)[0], torch.tensor([-1.0, 1, 0]))
    steps = {"next_observations": obs, "rewards": torch.zeros(3), "discounts": torch.ones(3)}
    algo.draw_actions = lambda seen: (torch.zeros(3, 1), torch.ones(3))
    algo.target_critics = lambda *inputs: torch.zeros(2, 3)
    assert_close(algo.targets(steps), torch.tensor([-2.0, -4, -4]))


@pytest.mark.parametrize("algo", [SAC, rlkit.TQC, rlkit.CrossQ])
def test_the_temperatures_are_learnt_in_replayed_updates_and_logged(algo, capsys):
    set_seed(0)
    env = pendulums()
    options = {rlkit.TQC: {"n_quantiles": 5}, rlkit.CrossQ: {"batch_renorm": True}}.get(algo, {})
    policy, qf = (
        rlkit.TanhGaussianMLPPolicy(env, (4,)),
        rlkit.ContinuousMLPQFunction(env, (4,), **options),
    )
    sizes = {"n_itr": 1, "batches_per_itr": 2, "warmup_steps": 20, "minibatch_size": 8}
    (row,) = rows_of(learner := algo(env, policy, qf, **sizes))
    light, heavy = row["light/Temperature"], row["heavy/Temperature"]
    assert light != heavy and row["Temperature"] == pytest.approx((light + heavy) / 2)
    assert max(learner.temperature.values()) < 1 and not refusals(capsys)


class Counts(gymnasium.Wrapper):
    """It learns the env's reward, and pays the one that it knew at the reset."""

    known = 0.0

    def reset(self, **options):
        self.paid = self.known
        return self.env.reset(**options)

    def step(self, action):
        observation, self.known, *rest = self.env.step(action)
        return observation, self.paid, *rest


def test_what_a_wrapper_has_learnt_goes_to_the_evaluation_of_its_own_task():
    env = make_multitask_env({"a": lambda: Counts(Pays(1.0, 1)), "b": lambda: Counts(Pays(7.0, 1))})
    options = {"eval_interval": 1, "eval_episodes": 1, "sampler_args": {"n_parallel": 2}}
    (row,) = rows_of(small(PPO, env, n_itr=1, n_envs=2, **options))
    assert (row["a/EvalAverageReturn"], row["b/EvalAverageReturn"]) == (1, 7)


class Shifts(Counts):
    """It adds what it has learnt to the first observation."""

    def reset(self, **options):
        observation, info = super().reset(**options)
        return observation + self.known, info


def test_an_export_is_refused_for_what_a_wrapper_of_any_task_has_learnt():
    env = make_multitask_env({"a": lambda: Counts(Pays(1.0, 1)), "b": lambda: Shifts(Pays(0.1, 1))})
    (algo := small(PPO, env, n_itr=1, n_envs=2)).train()
    with pytest.raises(ValueError, match="depend on what Shifts"):
        rlkit.export_onnx(algo.policy, "policy.onnx", env)


def test_an_export_acts_in_the_units_of_tasks_that_were_normalized(capsys):
    def trained(name, **bounds):
        def task(high):
            pays = type("Wide", (Pays,), {"action_space": spaces.Box(0, high, (1,))})
            return rlkit.normalize(lambda: pays(1.0, 1))

        env = make_multitask_env({name: task(high) for name, high in bounds.items()})
        algo = small(PPO, env, n_itr=1, n_envs=2, learning_rate=0.0)
        algo.policy.set_param_values(0 * algo.policy.get_param_values())  # the middle of the range
        run_experiment(lambda _: algo.train(), log_dir=name)
        return algo

    def action():
        session = onnxruntime.InferenceSession("policy.onnx")
        return session.run(None, {"observation": np.float32([[0.5, 0, 1]])})[0].item()

    trained("alike", a=6, b=6)
    assert main(["export", "alike", "-o", "policy.onnx"]) == 0 and action() == 3
    algo = trained("unlike", a=6, b=10)
    assert main(["export", "unlike", "-o", "policy.onnx"]) == 2
    assert "different units" in capsys.readouterr().err
    rlkit.export_onnx(algo.policy, "policy.onnx", make_env(algo.env, task="b"))
    assert action() == 5


def test_an_evaluation_on_the_tasks_in_another_order_is_refused():
    swapped = make_multitask_env(dict(reversed((env := three_tasks()).tasks.items())))
    with pytest.raises(ValueError, match="knows each by its place"):
        small(PPO, env, eval_env={"same": env, "swapped": swapped})


def test_a_snapshot_plays_each_task_without_trust_and_a_resume_notices_a_changed_task(capsys):
    def run(g):
        return run_experiment(
            lambda _: small(PPO, pendulums(g), n_itr=1).train(), log_dir="run", resume=True
        )

    run(12.0)
    assert main(["eval", "run", "--episodes", "3"]) == 0
    total, light, heavy = capsys.readouterr().out.splitlines()[-3:]
    assert total.startswith("6 episodes") and "light" in light and "heavy" in heavy
    assert main(["eval", "run", "--env-args", '{"task": "heavy"}', "--episodes", "3"]) == 0
    assert capsys.readouterr().out.startswith("3 episodes")
    with pytest.raises(ValueError, match=r"heavy\.kwargs\.g was 12\.0 and is now 9\.0"):
        run(9.0)


def test_a_video_shows_each_task():
    env = pendulums()
    result = rlkit.record_video(rlkit.RandomPolicy(env), env, "tasks.gif", max_path_length=2)
    assert result["tasks"].tolist() == ["light", "heavy"]


def train_two_walks(variant):
    env = make_multitask_env({"near": Walk, "far": make_env(Walk, offset=3.0)})
    small_continuous(SAC, env, n_itr=2).train()


def test_several_learners_pool_the_tasks():
    progress = rlkit.load_progress(run_experiment(train_two_walks, seed=1, n_learners=2))
    assert math.isfinite(progress["far/Temperature"][-1])  # unequal weights would be refused


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"a": Walk, "b": Walk, "c": Memory}, "same observation_space, but that of 'c' .* of 'a'"),
        ({"a": Memory, "b": partial(Memory, True)}, "same action_space, but that of 'b'"),
        ({"a": Walk, "team": Signals}, "one agent, but 'team'"),
        ({}, "a dict from names to envs"),
        ([Walk], "a dict from names to envs"),
        ({1: Walk}, "a dict from names to envs"),
    ],
)
def test_tasks_that_do_not_fit_are_refused_by_name(tasks, message):
    with pytest.raises(ValueError, match=message):
        make_multitask_env(tasks)


def test_what_would_use_only_one_of_the_tasks_is_refused():
    env, goals = (make_multitask_env({"a": each, "b": each}) for each in (Walk, Line))
    for message, build in {
        "choose it": env.build,
        "one of a, b": partial(make_env, env, task="c"),
        "sample_tasks": partial(small_maml, env=env),
        "several tasks": partial(small_model_based, env=env),
        "use A2C": partial(small, rlkit.A3C, env, baseline=MLPBaseline(env)),
        "compute_reward": partial(small_continuous, SAC, goals, her=True),
    }.items():
        with pytest.raises(ValueError, match=message):
            build()
