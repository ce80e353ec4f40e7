"""A batch of tensors is processed where it is, and the host waits for it only a few times."""

from collections import Counter

import numpy as np
import pytest
import torch

from rlkit import (
    PPO,
    GaussianGRUPolicy,
    LinearFeatureBaseline,
    MLPBaseline,
    MLPPolicy,
    PathBatch,
    SharedBaseline,
    logger,
    make_env,
    minibatches,
    set_seed,
)
from rlkit.actors.base import STATE
from rlkit.arrays import all_on_host, map_leaves
from rlkit.data.episodes import EpisodeTracker
from rlkit.data.minibatches import begins_sequence, minibatch_rows, take_steps
from rlkit.networks.statistics import RunningStats
from rlkit.training.columns import MergedRow, recorded_apart
from rlkit.training.processing import update_obs_stats, updating_obs_stats
from tests.fake_gpu import fake_gpus
from tests.helpers import Recorder, count_calls, small
from tests.toy_envs import Walk

MODULES = ("rlkit.data", "rlkit.baselines", "rlkit.training", "rlkit.networks.statistics")


def own(counts):
    return Counter({line: n for line, n in counts.items() if line.startswith(MODULES)})


def made_up(n_paths, device=None, infos=("cost",), state_dim=0):
    """Whole episodes of 1 to 5 steps, with the shapes of `Walk`. Some steps lack each info."""
    rng, lengths = np.random.default_rng(n_paths), 1 + np.arange(n_paths) * 3 % 5
    n, times = lengths.sum(), np.concatenate([np.arange(length) for length in lengths])
    steps = {key: rng.normal(size=(n, 2)).astype("f") for key in ("observations", "actions")}
    steps |= {"rewards": rng.normal(size=n), "terminals": np.zeros(n, bool), "timesteps": times}
    steps["env_infos"] = {key: rng.choice([0, 1, np.nan], n) for key in infos}
    steps["agent_infos"] = {STATE: np.zeros((n, state_dim), "f")} if state_dim else {}
    endings = {"truncated": np.ones(n_paths, bool), "env_index": np.arange(n_paths)}
    endings["last_observation"] = rng.normal(size=(n_paths, 2)).astype("f")
    if device:
        steps, endings = map_leaves(lambda array: torch.tensor(array).to(device), (steps, endings))
    return PathBatch.from_arrays(steps, lengths, endings)


def on_gpu(kind):
    set_seed(0)
    env = make_env(Walk)
    policy = MLPPolicy(env, (4,), normalize_obs=True)
    if kind == "recurrent":
        policy = GaussianGRUPolicy(env, 4)
    of_env = {"linear": LinearFeatureBaseline, "mlp": MLPBaseline}.get(kind)
    return small(PPO, env, policy, of_env(env) if of_env else SharedBaseline(policy), device="cuda")


@pytest.mark.parametrize("kind", ["linear", "mlp", "shared", "recurrent"])
def test_reads_and_uploads_do_not_grow_with_paths_chunks_infos_or_minibatches(kind, monkeypatch):
    monkeypatch.setattr("rlkit.baselines.linear._CHUNK_NUMBERS", 32)
    monkeypatch.setattr("rlkit.baselines.neural._CHUNK_NUMBERS", 32)
    monkeypatch.setattr("rlkit.networks.statistics._GPU_CHUNK_NUMBERS", 32)

    def counts(n_paths, infos):
        algo = on_gpu(kind)
        state_dim = getattr(algo.policy, "recurrent_state_dim", 0)
        batches = [made_up(n_paths, "cuda", infos, state_dim) for _ in range(2)]
        gpus.reads.clear(), gpus.uploads.clear()
        for paths in batches:
            samples_data = algo.process_samples(0, paths)
            for batch in minibatches(samples_data, 8):
                assert batch["next_observations"].is_cuda
                algo.policy.distribution(batch)
            update_obs_stats(algo.policy, paths)
        return own(gpus.reads), own(gpus.uploads)

    with fake_gpus() as gpus:
        reads, uploads = counts(10, ["success"])
        assert counts(40, ["success", "is_success", "cost", "speed"]) == (reads, uploads)
    assert 0 < reads.total() <= 2 * 12


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_totals_of_tensors_are_those_of_a_loop_over_the_paths(device):
    infos = "cost", "success", "is_success"
    with fake_gpus() as gpus:
        episodes = EpisodeTracker().add(made_up(30, device, infos), 0.9, make_env(Walk))
    assert gpus.reads.total() == (device == "cuda")
    for path, episode in zip(made_up(30, None, infos), episodes, strict=True):
        cost, success, is_success = ([x for x in path["env_infos"][k] if x == x] for k in infos)
        discounted = sum(0.9**t * reward for t, reward in enumerate(path["rewards"]))
        assert episode["length"] == len(path["rewards"])
        assert episode["return"] == pytest.approx(sum(path["rewards"]))
        assert episode["discounted_return"] == pytest.approx(discounted)
        assert episode["info_sums"]["cost"] == sum(cost)
        assert episode["success"] == any(success + is_success[-1:])


def steps_of(n_paths, device="cpu"):
    paths = made_up(n_paths, device)
    steps = {key: paths.steps[key] for key in ("observations", "timesteps")}
    return steps | {"path_index": paths.path_index}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_minibatch_of_sequences_ends_with_the_one_that_fills_it(device):
    with fake_gpus():
        steps = steps_of(23, device)
        groups = minibatch_rows(steps, 7, whole_paths=True)
        assert {rows.device.type for rows in groups} == {device}
        assert sorted(torch.cat(groups).tolist()) == list(range(len(steps["timesteps"])))
        for rows in groups:
            times = (batch := take_steps(steps, rows))["timesteps"].tolist()
            assert begins_sequence(batch).tolist() == [t == 0 for t in times]
            assert len(times) - times[-1] - 1 < 7 and (len(times) >= 7 or rows is groups[-1])


def test_sequences_are_found_anew_in_steps_that_were_written_to():
    with fake_gpus():
        steps = steps_of(5, "cuda")
        assert begins_sequence(steps).sum() == 5
        steps["timesteps"].zero_()
        assert begins_sequence(steps).all()


def test_the_calls_that_group_sequences_do_not_grow_with_them():
    def n_calls(n_paths):
        steps = steps_of(n_paths)
        return count_calls(lambda: minibatch_rows(steps, 2 * n_paths, whole_paths=True))

    assert n_calls(1000) <= n_calls(10)


def test_statistics_of_many_chunks_keep_their_digits_beside_a_large_mean():
    rows = np.random.default_rng(0).normal([1e9, 0, 3], [1, 1e-3, 0], (50_000, 3))
    stats = RunningStats(3)
    stats.update(rows[:100]), stats.update(torch.tensor(rows[100:]))
    np.testing.assert_allclose(stats.mean, rows.mean(0), rtol=1e-9)
    np.testing.assert_allclose(stats.var, rows.var(0), rtol=1e-6)


def test_one_read_gives_each_tensor_its_own_shape_and_dtype():
    arrays = {
        "flags": np.array([[True], [False]]),
        "n": np.array(2**40 + 1),
        "x": np.float32([0.1]),
    }
    with fake_gpus() as gpus:
        found = all_on_host({k: torch.tensor(x).to("cuda") for k, x in arrays.items()} | {"s": "a"})
    assert gpus.reads.total() == 1 and found["s"] == "a"
    for key, array in arrays.items():
        np.testing.assert_array_equal(found[key], array, strict=True)


def test_a_merged_row_reads_the_columns_of_all_its_updates_at_once():
    with fake_gpus() as gpus, recorded_apart() as merged, MergedRow(()) as row:
        for update in row.repeat(3):
            for value in update, update + 1:
                logger.record_mean("Loss", torch.tensor(float(value)).to("cuda"))
        with recorded_apart() as columns:
            logger.record_mean("Loss", torch.tensor(4.0).to("cuda"))
        row.add(columns, times=2)
    assert merged["Loss"] == (0 + 1 + 1 + 2 + 2 + 3 + 2 * 4) / 8 and gpus.reads.total() == 1


def test_total_mean_kl_of_a_large_batch_is_close_to_the_mean_over_all_steps():
    set_seed(0)
    policy, paths = MLPPolicy(Walk, (4,), normalize_obs=True), made_up(20_000, "cpu")
    before = policy.distribution(paths.steps)
    with recorded_apart() as row, updating_obs_stats(lambda: policy, paths):
        policy.set_param_values(policy.get_param_values() + 0.1)
        logger.record_tabular("MeanKL", 0)
    exact = torch.distributions.kl_divergence(before, policy.distribution(paths.steps)).mean()
    assert row["TotalMeanKL"] == pytest.approx(exact.item(), rel=0.03)


def test_a_users_tensor_on_a_gpu_follows_the_paths_that_a_hook_keeps():
    with fake_gpus():
        (algo := small(Recorder, device="cuda")).init_opt()
        samples_data = algo.process_samples(0, paths := made_up(6, "cuda"))
        samples_data["own"] = samples_data["actions"] + 1
        algo.optimize_policy(0, samples_data | {"paths": paths[:2:-1]})
        (batch,) = algo.seen
        assert batch["timesteps"].tolist() == [0, 0, 1, 2, 0, 1, 2, 3, 4]
        assert batch["advantages"].is_cuda and batch["own"].equal(batch["actions"] + 1)
