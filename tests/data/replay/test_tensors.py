"""A buffer that is given tensors keeps them on their device, and behaves as one of arrays does."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import EnvSpec, HindsightReplay, PathBatch, ReplayBuffer
from rlkit.arrays import as_array, map_leaves
from tests.data.replay.test_agreement import Reach, stored
from tests.data.replay.test_batches import vector_batch
from tests.data.replay.test_buffer import SPEC, path
from tests.fake_gpu import fake_gpus
from tests.helpers import assert_same


def held(paths, device=None):
    """Path dicts as a batch of arrays, or of tensors on a device."""

    def moved(array):
        return array.copy() if device is None else torch.tensor(array).to(device)

    batch = PathBatch(paths)
    endings = {"truncated": batch.truncated, "env_index": batch.env_indices}
    endings["last_observation"] = moved(batch.last_observations)
    if any("has_last_observation" in each for each in paths):
        known = [each.get("has_last_observation", True) for each in paths]
        endings["has_last_observation"] = np.array(known)
    return PathBatch.from_arrays(map_leaves(moved, dict(batch.steps)), batch.lengths, endings)


def on_host(steps):
    return map_leaves(as_array, steps)


def of_replay(counts):
    """How many of a fake GPU's reads or uploads the buffer has made."""
    return sum(n for line, n in counts.items() if line.startswith("rlkit.data.replay"))


def assert_same_sample(buffer, expected, size=20):
    steps, wanted = on_host(buffer.sample(size, 0.5)), expected.sample(size, 0.5)
    np.testing.assert_allclose(steps.pop("weights"), wanted.pop("weights"), rtol=1e-6)
    assert_same(steps, wanted)
    return wanted["indices"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("seed", range(6))
def test_tensors_give_the_samples_that_arrays_give(seed, device):
    """Dicts come before and between the tensors, and the ring wraps several times."""
    rng, clocks = np.random.default_rng(seed), [0] * 3
    settings = {"n_step": 3, "frame_stack": 1 + seed % 3, "priority_exponent": seed % 2, "seed": 0}
    buffer, expected = (ReplayBuffer(SPEC, 9 + 4 * seed, **settings) for _ in range(2))
    with fake_gpus():
        for call in range(14):
            paths = []
            for env in rng.integers(3, size=rng.integers(1, 4)).tolist():
                start, n = clocks[env], int(rng.integers(1, 4))
                end = rng.choice(["cut", "cut", "cut", "terminated", "truncated"])
                frames, rewards = 100 * env + np.arange(start, start + n + 1), rng.random((n, 2))
                paths.append(path(frames, end, env, start, rewards))
                paths[-1]["has_last_observation"] = end == "cut" or rng.random() < 0.5
                clocks[env] = (start + n) * (end == "cut")
            buffer.add_paths(held(paths, device) if call % 4 else paths)
            expected.add_paths(paths)
            assert len(buffer) == len(expected)
            if len(buffer):
                indices = assert_same_sample(buffer, expected) - rng.integers(3, size=20)
                for each in buffer, expected:
                    each.update_priorities(indices, np.arange(20) % 7)
        assert_same(buffer.state_dict(), expected.state_dict())
        assert {value.device.type for value in buffer.sample(2).values()} == {device}


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_a_batch_takes_few_reads_and_a_sample_none(exponent):
    def counts(n_envs):
        buffer, found = ReplayBuffer(Reach, 2000, n_step=3, priority_exponent=exponent), {}
        with fake_gpus() as gpus:
            for first in 0, 4, 8:
                batch = held(list(vector_batch(n_envs, first, PathBatch)), "cuda")
                gpus.reads.clear(), gpus.uploads.clear()
                buffer.add_paths(batch)
                len(buffer)
                found["add"] = of_replay(gpus.reads), of_replay(gpus.uploads)
                gpus.reads.clear(), gpus.uploads.clear()
                steps = buffer.sample(32)
                buffer.update_priorities(steps["indices"], steps["discounts"])
                found["sample"] = of_replay(gpus.reads), of_replay(gpus.uploads)
        return found

    few, many = counts(2), counts(100)
    assert few == many and few["sample"] == (0, 1) and few["add"][0] == (3 if exponent else 2)


def test_of_two_priorities_for_a_step_the_last_counts_and_a_lost_step_sets_none():
    buffer = ReplayBuffer(SPEC, 4, priority_exponent=1)
    with fake_gpus():
        buffer.add_paths(held([path(range(8))], "cuda"))  # it holds the steps 5, 6 and 7
        indices = torch.tensor([5, 6, 5, 7, 6, 2, 4], device="cuda")  # 2 had the slot of 6
        buffer.update_priorities(indices, torch.tensor([9, 1, 2, 4, 3, 50, 60], device="cuda"))
        buffer.add_paths(held([path([7, 8], start=7)], "cuda"))
        assert buffer.state_dict()["weights"] == pytest.approx([0, 3, 4, 9], abs=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_a_bad_priority_on_a_gpu_sets_nothing_and_is_refused_with_the_next_batch(bad):
    buffer = ReplayBuffer(SPEC, 9, priority_exponent=1)
    with fake_gpus():
        buffer.add_paths(held([path([0, 1, 2])], "cuda"))
        buffer.update_priorities([1, 2], torch.tensor([5.0, bad], device="cuda"))
        buffer.update_priorities([2], [0.5])
        with pytest.raises(ValueError, match="finite and not negative"):
            buffer.add_paths([path([5, 6])])
        assert buffer.state_dict()["weights"] == pytest.approx([0, 1, 0.5], abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.array([1, np.nan])}, "rewards must be finite"),
        ({"last_observation": np.float32([np.inf])}, "observations must be finite"),
        ({"observations": np.float32([[2], [0.5]])}, "whole numbers from 0 to 255"),
        ({"terminals": np.array([True, False])}, "only the last may be true"),
        ({"actions": np.float32([[1, 1], [0, 1]])}, "must be one-hot"),
        ({"own": np.ones(2, np.uint64)}, "'own' as uint64; make it int64"),
        ({"rewards": np.ones((2, 2))}, r"has the shape \(\) at each step, but .* \(2,\)"),
    ],
)
def test_bad_tensors_are_refused_and_change_nothing(change, message):
    buffer = ReplayBuffer(EnvSpec(spaces.Box(0, 255, (1, 1), np.uint8), spaces.Discrete(2)), 9)
    good = path([2, 3, 4]) | {"actions": np.array([1, 0])}
    with fake_gpus():
        buffer.add_paths(held([good], "cuda"))
        with pytest.raises(ValueError, match=message):
            buffer.add_paths(held([good | change], "cuda"))
        assert stored(buffer)["actions"].tolist() == [[0, 1], [1, 0]]


def test_stacks_of_tensors_are_checked_and_stored_as_frames():
    def stacks(first, last):
        whole = {"observations": np.float32([first, [1, 2]]), "last_observation": np.float32(last)}
        return held([path([1, 2, 3]) | whole], "cuda")

    buffer = ReplayBuffer(SPEC, 9, frame_stack=2)
    with fake_gpus():
        for first, last in ([0, 1], [2, 3]), ([1, 1], [1, 3]):
            with pytest.raises(ValueError, match="stores each frame once"):
                buffer.add_paths(stacks(first, last))
        buffer.add_paths(stacks([1, 1], [2, 3]))
        assert stored(buffer)["next_observations"].tolist() == [[1, 2], [2, 3]]


@pytest.mark.parametrize("dtype", [bool, np.int32, np.uint8, np.float16])
def test_a_users_key_on_a_gpu_is_kept_widened_and_filled_with_nan(dtype):
    buffer = ReplayBuffer(SPEC, 9)
    with fake_gpus():
        buffer.add_paths([path([1, 2]) | {"own": np.ones(1, dtype)}])
        buffer.add_paths(held([path([3, 4]) | {"own": np.zeros(1, dtype)}], "cuda"))
        later = held([path([5, 6]) | {"bonus": np.array([7])}], "cuda")
        buffer.add_paths(buffer.conform_paths(later, ["bonus"]))
        steps = on_host(stored(buffer))
    assert_same(steps["own"], np.float32([1, 0, np.nan]))
    assert_same(steps["bonus"], np.float32([np.nan, np.nan, 7]))


@pytest.mark.parametrize("exponent", [0, 1])
def test_a_buffer_on_a_gpu_is_saved_pickled_and_merged_as_arrays(exponent):
    buffer, expected, other = (
        ReplayBuffer(SPEC, 12, n_step=2, priority_exponent=exponent, seed=0) for _ in range(3)
    )
    other.add_paths([path([20, 21, 22], "terminated")])
    other.update_priorities([1], [8])
    with fake_gpus():
        for each, device in (buffer, "cuda"), (expected, None):
            each.add_paths(held([path(range(11))], device))
            each.update_priorities([9], [3])
            each.merge(other)
        buffer.save("buffer")
        copies = buffer, pickle.loads(pickle.dumps(buffer)), ReplayBuffer.load("buffer")
        for copy in copies:
            wanted = pickle.loads(pickle.dumps(expected))
            for each, device in (copy, "cuda"), (wanted, None):
                each.add_paths(held([path([10, 11], start=10)], device))
            assert_same_sample(copy, wanted)


def test_hindsight_replay_takes_tensors_to_the_host():
    buffer, expected = (HindsightReplay(Reach, 40, seed=1) for _ in range(2))
    with fake_gpus():
        buffer.add_paths(vector_batch(3, 0, convert=lambda x: torch.tensor(x, device="cuda")))
    expected.add_paths(vector_batch(3, 0))
    assert_same(buffer.sample(30), expected.sample(30))
