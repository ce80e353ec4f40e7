"""A buffer reads a `PathBatch` as arrays, and holds the same as if it had been given the dicts."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import EnvSpec, HindsightReplay, PathBatch, ReplayBuffer
from rlkit.arrays import map_leaves
from tests.data.replay.test_agreement import Reach, buffer_for, path_with, stored
from tests.data.replay.test_buffer import SPEC, path
from tests.helpers import assert_same, count_calls


class Uncut(PathBatch):
    def _cut(self):
        raise AssertionError("a path dict was made")


def vector_batch(n_envs, first, kind=Uncut, convert=np.asarray):
    """Each env takes the steps `first` to `first + 3`, in episodes of three steps.

    Its observations are its point and then a goal that is out of reach, as in `Reach`.
    """
    env, step = np.arange(n_envs).repeat(4), np.tile(np.arange(first, first + 4), n_envs)
    is_last = (step % 3 == 2) | (step == first + 3)

    def observed(steps):
        return np.float32(np.stack([env / n_envs, steps / 20, 0 * env - 1, 0 * env - 1], 1))

    steps = {
        "observations": observed(step),
        "actions": np.zeros((len(env), 2), np.float32),
        "rewards": np.full(len(env), -1.0),
        "terminals": np.zeros(len(env), bool),
        "timesteps": step % 3,
        "env_infos": {"wind": {"speed": step / 2}},
        "agent_infos": {},
    }
    endings = {
        "truncated": (step % 3 == 2)[is_last],
        "last_observation": observed(step + 1)[is_last],
        "env_index": env[is_last],
    }
    lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
    return kind.from_arrays(map_leaves(convert, steps), lengths, map_leaves(convert, endings))


def add(buffer, paths):
    buffer.add_paths(buffer.conform_paths(paths, ["bonus"]))


@pytest.mark.parametrize("kind", [ReplayBuffer, HindsightReplay])
def test_the_python_calls_do_not_grow_with_the_envs(kind):
    def n_calls(n_envs):
        buffer = kind(Reach, 100_000, n_step=2, priority_exponent=0.5)
        add(buffer, vector_batch(n_envs, 0))
        buffer.sample(64)
        batch = vector_batch(n_envs, 4)
        n = count_calls(lambda: (add(buffer, batch), buffer.sample(64)))
        assert len(buffer) == 8 * n_envs
        return n

    assert n_calls(4096) < 1.05 * n_calls(64)


@pytest.mark.parametrize("kind", [ReplayBuffer, HindsightReplay])
def test_arrays_tensors_and_dicts_are_stored_alike(kind):
    buffers = [kind(Reach, 40, n_step=3, discount=0.5, seed=1) for _ in range(3)]
    for first in 0, 4, 8:
        buffers[0].add_paths(vector_batch(3, first))
        buffers[1].add_paths(vector_batch(3, first, convert=torch.as_tensor))
        buffers[2].add_paths(list(vector_batch(3, first, PathBatch)))
    for other in buffers[1:]:
        assert_same(other.state_dict(), buffers[0].state_dict())
    steps = stored(buffers[0])
    if kind is ReplayBuffer:  # the sums reach to the episode's end, across the batches
        n_left = 3 - np.rint(20 * steps["observations"][:, 1]) % 3
        np.testing.assert_array_equal(steps["rewards"], -2 * (1 - 0.5**n_left))


@pytest.mark.parametrize("seed", range(8))
def test_it_makes_no_difference_when_the_buffer_is_read(seed):
    """Small buffers lose the rows that are continued, and copies of paths overlap."""
    rng = np.random.default_rng(seed)
    settings = {"n_step": 2, "frame_stack": 1 + seed % 3, "priority_exponent": seed % 2, "seed": 0}
    often, seldom = (ReplayBuffer(SPEC, 5 + 4 * seed, **settings) for _ in range(2))
    clocks = [0] * 3
    for _ in range(150):
        paths = []
        for env in rng.integers(3, size=rng.integers(1, 4)).tolist():
            start, n = clocks[env], int(rng.integers(1, 4))
            end = rng.choice(["cut", "cut", "cut", "terminated", "truncated"])
            own = path(100 * env + np.arange(start, start + n + 1), end, env, start)
            paths += [own] * (1 + (rng.random() < 0.1))
            clocks[env] = (start + n + (rng.random() < 0.1)) * (end == "cut")
        often.add_paths(paths)
        len(often)
        seldom.add_paths(paths)
        if rng.random() < 0.1:
            assert_same(seldom.state_dict(), often.state_dict())
    assert_same(pickle.loads(pickle.dumps(seldom)).sample(50), often.sample(50))


def test_a_batch_may_be_edited_once_it_has_been_added():
    buffer, expected = ReplayBuffer(Reach, 50), ReplayBuffer(Reach, 50)
    for first in 0, 4, 8:
        expected.add_paths(vector_batch(1, first))
        buffer.add_paths(batch := vector_batch(1, first, PathBatch))
        for edited in batch:
            for key in "observations", "last_observation", "actions", "rewards", "timesteps":
                edited[key] += 1
    assert_same(stored(buffer), stored(expected))


def test_the_paths_of_two_agents_in_one_env_are_joined_by_agent():
    buffer = buffer_for(n_step=2, discount=1)
    for t, agents in enumerate(["ab", "ba"]):
        one_step = path_with([[t], [t + 1]], timesteps=[t])
        buffer.add_paths([one_step | {"agent_id": a, "rewards": [ord(a)]} for a in agents])
    assert stored(buffer)["rewards"].tolist() == [2 * 97, 2 * 98, 98, 97]


def test_one_call_may_mix_frames_and_stacks_and_both_forms_of_actions():
    buffer = ReplayBuffer(EnvSpec(spaces.Box(-9, 9, (1,)), spaces.Discrete(2)), 9, frame_stack=2)
    frames = path_with([[1], [2]], actions=[1])
    buffer.add_paths([frames, path_with([[3, 3], [3, 4]], actions=[[1, 0]])])
    assert stored(buffer)["next_observations"].tolist() == [[1, 2], [3, 4]]
    assert stored(buffer)["actions"].tolist() == [[0, 1], [1, 0]]


def test_a_key_that_only_some_paths_have_is_refused_unless_they_are_conformed():
    paths, buffer = [path_with(), path_with(bonus=[1, 2, 3])], buffer_for()
    with pytest.raises(ValueError, match="only some of the paths have 'bonus'"):
        buffer.add_paths(paths)
    add(buffer, paths)
    assert_same(stored(buffer)["bonus"], np.float32([np.nan] * 3 + [1, 2, 3]))
    assert "bonus" not in paths[0]


def test_a_batch_of_arrays_gains_the_buffers_keys_as_nan():
    buffer = ReplayBuffer(Reach, 50)
    add(buffer, vector_batch(1, 0))
    add(buffer, vector_batch(1, 4).with_steps(bonus=np.arange(4.0)))
    add(buffer, vector_batch(1, 8))
    assert_same(stored(buffer)["bonus"], np.float32([np.nan] * 4 + [0, 1, 2, 3] + [np.nan] * 4))


def test_envs_with_numbers_and_with_names_are_each_joined_to_their_own():
    buffer = buffer_for(n_step=2, discount=1)
    for t, envs in enumerate([[10, 9], ["copy", 9, 10], [10], ["copy"]]):
        start = {"copy": t // 2}
        for env in envs:
            time = start.get(env, t)
            own = {"env_index": env, "rewards": [100 if env == "copy" else env]}
            buffer.add_paths([path_with([[time], [time + 1]], timesteps=[time]) | own])
        buffer = pickle.loads(pickle.dumps(buffer)) if t == 1 else buffer
    assert stored(buffer)["rewards"].tolist() == [20, 18, 200, 9, 20, 10, 100]
