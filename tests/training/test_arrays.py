"""The learner reads a batch's arrays, NumPy's or torch's, and does no work for each path."""

import numpy as np
import pytest
import torch

import rlkit
from rlkit import (
    A2C,
    DQN,
    PPO,
    SAC,
    TRPO,
    LinearFeatureBaseline,
    MLPBaseline,
    MLPPolicy,
    PathBatch,
    SharedBaseline,
    compute_advantages,
    make_env,
    make_vec_env,
    set_seed,
)
from rlkit.arrays import map_leaves
from tests.envs.test_batch import Slide
from tests.fake_gpu import fake_gpus
from tests.helpers import (
    Calls,
    Recorder,
    rows_of,
    sample,
    small,
    small_continuous,
    small_dqn,
    small_maml,
    small_model_based,
)
from tests.toy_envs import Walk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def counted(algo):
    """The calls from the last batch's sampling on."""
    calls, obtain = Calls(), algo.obtain_samples

    def obtain_samples(itr):
        calls.stop()
        paths = obtain(itr)
        calls.start()
        return paths

    algo.obtain_samples = obtain_samples
    return calls


@pytest.mark.parametrize(
    ("kind", "baseline"),
    [(PPO, MLPBaseline), (PPO, SharedBaseline), (TRPO, LinearFeatureBaseline), (A2C, MLPBaseline)],
)
def test_the_calls_of_an_update_do_not_grow_with_the_rows(kind, baseline):
    def n_calls(n_rows):
        set_seed(0)
        env = make_vec_env(Slide)  # its batches have a fixed size, so no run builds more programs
        policy = MLPPolicy(env, (4,), normalize_obs=True)
        arguments = {"n_itr": 2, "n_envs": n_rows, "batch_size": 32 * n_rows, "whole_paths": False}
        arguments |= {PPO: {"n_epochs": 2, "minibatch_size": 16 * n_rows}, TRPO: {}}.get(
            kind, {"updates_per_itr": 1}
        )
        algo = kind(
            env, policy, baseline(policy if baseline is SharedBaseline else env), **arguments
        )
        calls = counted(algo)
        algo.train([calls.stop])
        return calls.n

    assert n_calls(128) < 1.05 * n_calls(16)


def test_nor_do_those_of_a_whole_iteration_with_its_sampling():
    def n_calls(n_rows):
        set_seed(0)
        env, calls = make_vec_env(Slide), Calls()
        sizes = {"n_envs": n_rows, "batch_size": 32 * n_rows, "minibatch_size": 8 * n_rows}
        algo = PPO(
            env, MLPPolicy(env, (4,)), MLPBaseline(env, (4,)), n_itr=3, whole_paths=False, **sizes
        )
        algo.train([lambda algo, itr, row: calls.start() if itr == 1 else calls.stop()])
        return calls.n

    assert n_calls(4096) < 1.2 * n_calls(64)


@pytest.mark.parametrize("kind", [DQN, SAC])
def test_nor_do_those_that_bring_a_batch_to_the_replay_buffer(kind):
    def n_calls(n_rows):
        sizes = {"n_itr": 2, "batches_per_itr": 1, "batch_size": 20 * n_rows, "n_envs": n_rows}
        sizes |= {"replay_capacity": 10_000, "warmup_steps": 10_000}
        if kind is DQN:
            algo = small_dqn(make_vec_env("CartPole-v1"), clip_rewards=True, **sizes)
        else:
            algo = small_continuous(max_path_length=10, **sizes)
        calls, conform = counted(algo), algo.replay.conform_paths
        algo.replay.conform_paths = lambda *arguments: calls.stop() or conform(*arguments)
        algo.train()
        return calls.n

    assert n_calls(64) < 1.1 * n_calls(8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: small_maml(eval_interval=1, eval_episodes=1, n_itr=1),
        lambda: small_model_based(n_itr=2),
        lambda: small_model_based(rlkit.MBMPO, n_itr=2, start_from_data=True),
    ],
    ids=["maml", "me-trpo", "mb-mpo"],
)
def test_meta_learning_and_learned_models_cut_no_sampled_batch(make, monkeypatch):
    def cut(paths, original=PathBatch._cut):
        assert "agent_infos" not in paths.steps  # so it is a copy in `real_paths`, not a sampler's
        return original(paths)

    algo = make()
    monkeypatch.setattr(PathBatch, "_cut", cut)
    algo.train()


def as_tensors(paths, device):
    def moved(columns):
        return map_leaves(lambda array: torch.tensor(array).to(device), dict(columns))

    endings = {"truncated": paths.truncated, "env_index": paths.env_indices}
    endings["last_observation"] = paths.last_observations
    return PathBatch.from_arrays(moved(paths.steps), paths.lengths, moved(endings))


@pytest.mark.parametrize(
    ("kind", "baseline"),
    [(PPO, MLPBaseline), (PPO, SharedBaseline), (TRPO, LinearFeatureBaseline), (TRPO, MLPBaseline)],
)
def test_a_batch_on_a_gpu_stays_there_and_teaches_the_same(kind, baseline):
    def rows(is_of_tensors):
        set_seed(0)
        policy = MLPPolicy(Walk, (4,), normalize_obs=True)
        critic = baseline(policy if baseline is SharedBaseline else make_env(Walk))
        passes = {"n_epochs": 2} if kind is PPO else {}
        algo = small(kind, Walk, policy, critic, n_itr=2, device="cuda", **passes)
        obtain, batches = algo.obtain_samples, []
        if is_of_tensors:
            algo.obtain_samples = lambda itr: as_tensors(obtain(itr), "cuda")
            algo.log_diagnostics = batches.append
        found = rows_of(algo)
        for batch in batches:
            assert all(
                batch.steps[key].is_cuda for key in ("advantages", "returns", "old_log_prob")
            )
        return [{key: v for key, v in row.items() if "Time" not in key} for row in found]

    with fake_gpus():
        for of_tensors, of_arrays in zip(rows(True), rows(False), strict=True):
            assert of_tensors == pytest.approx(of_arrays, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("form", ["arrays", "tensors", "dicts"])
@pytest.mark.parametrize("bootstrap", [True, False])
def test_advantages_equal_those_of_a_plain_loop(form, bootstrap):
    env = make_env(Walk, stop_chance=0.05)
    paths = sample(env, 400, n_envs=4, max_path_length=33, whole_paths=False)
    given = {"arrays": paths, "tensors": as_tensors(paths, "cpu")}.get(form) or list(paths)
    baseline = LinearFeatureBaseline(env)
    baseline.coefficients = weights = np.random.normal(size=8)
    found = compute_advantages(given, baseline, 0.9, 0.8, bootstrap_truncated=bootstrap)

    def value(obs, t):
        o, u = np.clip(np.float64(obs), -10, 10), t / 100
        return weights @ [*o, *o**2, u, u**2, u**3, 1]

    assert len({(path["terminals"][-1], path["truncated"]) for path in paths}) == 3
    for path, advantages, returns in zip(paths, *found, strict=True):
        has_ended = path["terminals"][-1] or (path["truncated"] and not bootstrap)
        after = 0 if has_ended else value(path["last_observation"], path["timesteps"][-1] + 1)
        advantage = 0
        for t in reversed(range(len(path["rewards"]))):
            now = value(path["observations"][t], path["timesteps"][t])
            advantage = path["rewards"][t] + 0.9 * after - now + 0.9 * 0.8 * advantage
            assert (advantages[t], returns[t]) == pytest.approx((advantage, advantage + now))
            after = now


@pytest.mark.parametrize("form", ["arrays", "tensors", "one dict"])
def test_writing_to_samples_data_leaves_the_paths_as_they_were(form):
    paths = sample(make_env(Walk, stop_chance=0), 5, max_path_length=5)
    paths = {"arrays": paths, "tensors": as_tensors(paths, "cpu")}.get(form) or list(paths)
    samples_data = small(Recorder).process_samples(0, paths)
    keys = "observations", "actions", "rewards", "timesteps", "returns", "old_log_prob"
    for key in (*keys, "advantages"):
        samples_data[key].fill_(77)
        assert not (paths[0][key] == 77).any()


def test_shape_rewards_may_be_set_on_the_object():
    algo = small(Recorder, n_itr=1)
    algo.shape_rewards = lambda itr, path: path["timesteps"]
    algo.train()
    assert algo.seen[0]["rewards"].tolist() == algo.seen[0]["timesteps"].tolist()


def processed():
    (algo := small(Recorder, n_itr=1)).train()
    return algo.process_samples(1, algo.obtain_samples(1))


def test_next_observations_is_not_looked_up_for_the_steps_of_another_batch():
    first = processed()
    with pytest.raises(ValueError, match="read it before you change"):
        (first | {"observations": first["observations"] + 1})["next_observations"]


def test_torch_maps_over_a_minibatch_as_over_any_dict():
    batch = next(rlkit.minibatches(processed(), 5))
    doubled = torch.func.vmap(lambda step: 2 * step["rewards"])(batch)
    assert doubled.equal(2 * batch["rewards"])
    assert (type(batch)(batch) | {"more": 1})["rewards"] is batch["rewards"]


def test_shape_rewards_may_reuse_its_array():
    class Reusing(Recorder):
        buffer = np.zeros(1000)

        def shape_rewards(self, itr, path):
            return np.add(path["rewards"], 1, out=self.buffer[: len(path["rewards"])])

    algo = small(Reusing)
    paths = algo.obtain_samples(0)
    expected = paths.steps["rewards"] + 1
    assert algo.process_samples(0, paths)["rewards"].numpy() == pytest.approx(expected)
