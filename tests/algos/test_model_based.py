from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit import MBMPO, METRPO, DynamicsEnsemble, RandomPolicy, VectorizedSampler, make_env
from rlkit.algos.model_based.rules import TaskRules
from rlkit.cli.main import main
from rlkit.logger.state import state as logger_state
from tests.helpers import assert_same, rows_of, sample, small_model_based
from tests.toy_envs import Glide, Walk


def next_observations(path):
    return np.concatenate([path["observations"][1:], [path["last_observation"]]])


def test_the_models_learn_in_the_envs_units_from_last_steps_and_never_across_episodes():
    """Every path has one step, and actions far outside the bounds act as those on them."""
    paths = sample(Glide, 300, max_path_length=1)
    models = DynamicsEnsemble(Glide, 3, (), learning_rate=0.05, minibatch_size=64, patience=5)
    fit = models.fit(paths)
    assert fit["holdout_errors"].shape == (3,) and fit["holdout_errors"].max() < 1e-3
    assert fit["n_epochs"] < 100
    obs, actions = [[1000, 7], [1040, 7]], [[0.5], [-9]]
    predicted = models.predict(obs, actions)
    assert type(predicted) is np.ndarray
    np.testing.assert_allclose(predicted, [[[1005, 7], [1030, 7]]] * 3, atol=0.3)
    assert (predicted[:, :, 1] == 7).all()


def test_each_member_keeps_its_best_weights_on_steps_that_it_never_trains_on():
    """Changes are pure noise, so training can only learn them by heart."""
    rng = np.random.default_rng(0)
    obs = np.float32(rng.normal(size=(61, 2)))
    path = {"observations": obs[:-1], "last_observation": obs[-1], "actions": rng.random((60, 1))}
    models = DynamicsEnsemble(Glide, 4, (64,), learning_rate=0.03, patience=60, max_epochs=60)
    errors = models.fit([path])["holdout_errors"]
    held_out = models._held_out(60).numpy()
    misses = (models.predict(obs[:-1], path["actions"]) - obs[1:]) / np.diff(obs, axis=0).std(
        0, ddof=1
    )
    by_hand = [np.mean(its[rows] ** 2) for its, rows in zip(misses, held_out, strict=True)]
    np.testing.assert_allclose(errors, by_hand, rtol=1e-4)
    assert errors.min() > 0.15 and errors.max() < 1.5
    assert len({rows.tobytes() for rows in held_out}) == 4
    np.testing.assert_array_equal(models._held_out(200)[:, :60], held_out)


def shifting(*shifts):
    """Member k adds shifts[k] to the position, whatever the action."""
    models = DynamicsEnsemble(Glide, len(shifts), ())
    models.weights[0].data.zero_()
    models.biases[0].data[:, 0, 0] = torch.tensor(shifts)
    models.input_mean[0], models.input_std[0] = 1000, 50
    return models


def imagined(models, batch_size=40, call=None, n_envs=4, **arguments):
    env = models.as_env(Glide, **arguments)
    with VectorizedSampler(env, RandomPolicy(Glide), batch_size, n_envs=n_envs) as sampler:
        return sampler.obtain_samples(**call or {})


def moves(path):
    return (next_observations(path) - path["observations"])[:, 0].round(2)


def test_a_row_draws_a_member_at_each_step_or_keeps_that_of_its_task():
    models = shifting(1.0, 2.0, 3.0)
    paths = imagined(models, 600)
    assert {len(path["rewards"]) for path in paths} == {10} and all(p["truncated"] for p in paths)
    assert len({path["observations"][0, 0] for path in paths}) == 60  # from real resets
    steps = np.array(list(map(moves, paths)))
    np.testing.assert_allclose([(steps == k).mean() for k in (1, 2, 3)], 1 / 3, atol=0.06)
    assert (steps[:, 1:] == steps[:, :-1]).mean() == pytest.approx(1 / 3, abs=0.06)
    np.testing.assert_allclose(
        paths[0]["rewards"], -abs(next_observations(paths[0])[:, 0] - 1000) / 50
    )
    by_task = imagined(models, call={"reset_args": [2, 0], "return_dict": True})
    assert [set(np.concatenate(list(map(moves, its)))) for its in by_task.values()] == [{3}, {1}]
    assert {"PolicyExecTime", "EnvExecTime", "ProcessExecTime"} <= set(logger_state().row)


def test_paths_from_given_starts_keep_their_time_steps_and_end_at_the_limit_or_the_horizon():
    paths = imagined(shifting(1.0), starts=([[990, 7], [1010, 7]], [0, 8]), horizon=4)
    seen = {(path["observations"][0, 0], *path["timesteps"], path["truncated"]) for path in paths}
    assert seen == {(990, 0, 1, 2, 3, True), (1010, 8, 9, True)}
    ended = imagined(shifting(1.0), starts=([[990, 7]], [0]), done_fn=lambda obs: obs[:, 0] > 992)
    assert {tuple(path["terminals"]) for path in ended} == {(False, False, True)}


@pytest.mark.parametrize("shift", [np.nan, np.inf, 1e6])
def test_a_prediction_that_blows_up_ends_its_path_and_never_reaches_the_policy(shift):
    good, bad = imagined(
        shifting(1.0, shift), call={"reset_args": [0, 1], "return_dict": True}
    ).values()
    assert not any(path["env_infos"]["blew_up"][-1] == 1 for path in good)
    for path in bad:
        assert path["env_infos"]["blew_up"].tolist() == [1] and path["truncated"]
        np.testing.assert_array_equal(path["last_observation"], path["observations"][0])


def test_imagined_paths_are_the_same_on_workers_and_after_a_restore():
    env, policy = shifting(1.0, 2.0).as_env(Glide, n_shards=2, horizon=4), RandomPolicy(Glide)
    make = partial(VectorizedSampler, env, policy, 12, n_envs=4, whole_paths=False, seed=1)
    with make() as here, make(n_parallel=2) as there:
        here.obtain_samples()
        here.set("dynamics", shifting(5.0))
        there.load_state_dict(here.state_dict())
        assert_same(paths := there.obtain_samples(), here.obtain_samples())
    assert paths[0]["timesteps"].tolist() == [3] and moves(paths[0]) == 5


@pytest.mark.parametrize(
    ("name", "arguments", "tolerance"),
    [
        ("Pendulum-v1", {}, 0),
        ("InvertedPendulum-v5", {}, 0),
        ("rlkit/PointEnvRandGoal-v0", {}, 0),
        ("HalfCheetah-v5", {}, 0.3),
        ("Swimmer-v5", {}, 0.3),
        ("Hopper-v5", {}, 0.1),
        ("Walker2d-v5", {"forward_reward_weight": 2.0, "healthy_reward": 3.0}, 0.1),
        ("Hopper-v5", {"exclude_current_positions_from_observation": False}, 0),
    ],
)
def test_the_known_rewards_and_endings_are_those_of_real_steps(name, arguments, tolerance):
    """The tolerance is a share of the rewards' standard deviation."""
    env = rlkit.normalize(make_env(name, **arguments))
    paths = sample(env, 1500, rlkit.MLPPolicy(env, ()), max_path_length=100)
    obs, actions, rewards, terminals = (
        np.concatenate([path[key] for path in paths])
        for key in ("observations", "actions", "rewards", "terminals")
    )
    next_obs = np.concatenate(list(map(next_observations, paths)))
    imagined_rewards, endings = TaskRules(env, None, None).outcomes(obs, actions, next_obs)
    np.testing.assert_array_equal(endings, terminals)
    assert np.sqrt(np.mean((imagined_rewards - rewards) ** 2)) <= tolerance * rewards.std() + 1e-5


def test_missing_or_misshapen_rewards_are_refused():
    with pytest.raises(ValueError, match=r"(?s)those of Walk.*def reward\(observations, actions"):
        small_model_based(env=Walk)
    with pytest.raises(ValueError, match=r"one value for each of 5 rows, not the shape \(\)"):
        small_model_based(reward_fn=lambda obs, actions, next_obs: obs.sum())
    with pytest.raises(ValueError, match="cannot predict Discrete"):
        DynamicsEnsemble(rlkit.EnvSpec(spaces.Discrete(3), spaces.Discrete(2)))


@pytest.mark.parametrize("algo", [METRPO, MBMPO])
def test_it_learns_in_the_models_and_counts_real_steps_apart(algo):
    sizes = {"n_itr": 2, "batch_size": 100, "policy_steps": 6, "imagined_batch_size": 1000}
    algo = small_model_based(algo, step_size=0.1, discount=0.7, **sizes)

    def score():
        """The median, since on one seed in ten a few episodes run off and spoil the mean."""
        return np.median(rlkit.evaluate(algo.policy, Glide, 30, seed=1)["returns"])

    before, (first, second) = score(), rows_of(algo)
    assert before < -4 and score() > -2
    assert (second["TotalEnvSteps"], second["NumTrajs"]) == (200, 10)
    n_batches = 13 if isinstance(algo, MBMPO) else 6
    assert (first["ImaginedSteps"], second["TotalImaginedSteps"]) == (
        1000 * n_batches,
        2000 * n_batches,
    )
    assert 0 < second["ModelHoldoutError"] < 0.05 and 0 < second["ModelDisagreement"] < 0.2


def test_me_trpo_stops_and_goes_back_when_too_few_members_see_a_gain():
    class Scripted(METRPO):
        def scores(self, itr):
            self.weights.append(self.policy.get_param_values())
            return np.array(next(self.script))

    algo = small_model_based(Scripted, n_itr=1, policy_steps=20, validation_interval=2, patience=4)
    algo.weights, algo.script = [], iter([[0, 0], [1, -1], [1, 1], [2, 0], [0, 2]])
    assert rows_of(algo)[0]["PolicySteps"] == 8
    np.testing.assert_array_equal(algo.policy.get_param_values(), algo.weights[2])
    assert not np.array_equal(algo.weights[2], algo.weights[4])


def test_a_members_score_has_shaped_rewards_and_no_gain_from_a_blow_up():
    class Shaped(METRPO):
        def shape_rewards(self, itr, path):
            return np.full(len(path["rewards"]), -2.0)

    algo = small_model_based(Shaped)
    algo.dynamics = shifting(1.0, np.nan)
    assert algo.scores(0).tolist() == [-20, -20]


def test_in_mb_mpo_each_members_adapted_policy_collects_real_paths():
    algo = small_model_based(MBMPO, n_itr=1, inner_lr=0.5)
    algo.train()
    paths = algo.obtain_samples(1)
    for path in paths:
        weights = algo.adapted_weights[path["env_index"]]
        mean, own = (algo.policy.distribution(path, w).mean.detach() for w in (weights, None))
        np.testing.assert_allclose(path["agent_infos"]["mean"], mean, atol=1e-5)
        assert not np.allclose(mean, own, atol=1e-3)


def test_the_command_line_trains_and_its_snapshot_holds_the_models():
    sizes = ["--n-itr", "1", "--batch-size", "50", "--policy-steps", "1", "--n-parallel", "1"]
    sizes += ["--imagined-batch-size", "250", "--dynamics-args", '{"n_models": 2}']
    assert main(["train", "mb-mpo", "Pendulum-v1", "--log-dir", "run", *sizes]) == 0
    models = rlkit.load_snapshot("run")["dynamics"]
    assert models.predict(np.zeros((2, 3)), np.zeros((2, 1))).shape == (2, 2, 3)
    assert gymnasium.make("Pendulum-v1").action_space == rlkit.load_policy("run").action_space


def test_the_real_paths_of_a_run_of_train_come_back_without_trust():
    sizes = {"batch_size": 20, "max_path_length": 10, "policy_steps": 1, "imagined_batch_size": 20}
    models = {"max_epochs": 1, "hidden_sizes": [4]}
    rlkit.train("me-trpo", "Pendulum-v1", log_dir="run", n_itr=1, dynamics_args=models, **sizes)
    rlkit.resume_experiment("run", n_itr=2)
    assert rlkit.load_progress("run")["TotalEnvSteps"].tolist() == [20, 40]
