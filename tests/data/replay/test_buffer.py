import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from rlkit import EnvSpec, ReplayBuffer
from tests.helpers import assert_same, sample
from tests.toy_envs import SPACES, Echo

SPEC = EnvSpec(spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,)))


def path(frames, end="cut", env=0, start=0, rewards=None):
    n = len(frames) - 1
    return {
        "observations": np.float32(frames[:-1])[:, None],
        "last_observation": np.float32(frames[-1:]),
        "actions": -np.float32(frames[:-1])[:, None],
        "rewards": np.ones(n) if rewards is None else np.array(rewards),
        "terminals": (np.arange(n) == n - 1) & (end == "terminated"),
        "truncated": end == "truncated",
        "timesteps": start + np.arange(n),
        "env_index": env,
    }


def filled(paths, capacity=20, **arguments):
    buffer = ReplayBuffer(SPEC, capacity, **arguments)
    buffer.add_paths(paths)
    return buffer


def contents(buffer):
    """Every step that many draws turn up."""
    if not len(buffer):
        return set()
    steps = buffer.sample(40 * buffer.capacity)
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "discounts")
    columns = [steps[key].reshape(len(steps[key]), -1).tolist() for key in keys]
    return {tuple(map(tuple, row)) for row in zip(*columns, strict=True)}


def stacks(buffer):
    return {(step[0], step[3]) for step in contents(buffer)}


@dataclass
class Episode:
    frames: list
    rewards: list
    end: str = "cut"


def naive_contents(episodes, held, n_step, stack):
    """From whole lists, and the set of the frames that are still held. The discount is 0.5."""
    steps = set()
    for episode in episodes:
        padded = episode.frames[:1] * (stack - 1) + episode.frames
        for t in range(len(episode.rewards)):
            if not held.issuperset(padded[t : t + stack + 1]):
                continue
            ahead = episode.rewards[t : t + n_step]
            total = sum(0.5**i * reward for i, reward in enumerate(ahead))
            stop = t + len(ahead)
            terminal = stop == len(episode.rewards) and episode.end == "terminated"
            step = (padded[t : t + stack], [-episode.frames[t]], total, padded[stop : stop + stack])
            steps.add(tuple(map(tuple, (*step, [terminal], [0.5 ** len(ahead) * (not terminal)]))))
    return steps


@pytest.mark.parametrize("seed", range(24))
def test_it_agrees_with_lists_over_wraps_truncations_and_interleaved_envs(seed):
    rng = np.random.default_rng(seed)
    capacity, n_step, stack, n_envs = map(int, rng.integers((6, 1, 1, 1), (40, 5, 4, 4)))
    arguments = {"n_step": n_step, "frame_stack": stack, "priority_exponent": seed % 2}
    buffer = ReplayBuffer(SPEC, capacity, discount=0.5, **arguments)
    episodes, running, stored, frames = [], {}, [], iter(range(1, 10_000))
    for _ in range(25):
        paths, held = [], set(stored[-capacity:])
        for env in rng.integers(n_envs, size=rng.integers(1, 4)).tolist():
            if env not in running:
                episodes.append(running.setdefault(env, Episode([next(frames)], [])))
            episode, n = running[env], int(rng.integers(1, 7))
            start = len(episode.rewards)
            if episode.frames[-1] not in held:
                stored.append(episode.frames[-1])
            episode.frames += [next(frames) for _ in range(n)]
            episode.rewards += list(rng.integers(-8, 8, (n, 2)))
            episode.end = rng.choice(["cut", "cut", "terminated", "truncated"])
            stored += episode.frames[-n:]
            held.add(stored[-1])
            own = episode.frames[start:], episode.end, env, start, episode.rewards[start:]
            paths.append(path(*own))
            if episode.end != "cut":
                del running[env]
        buffer.add_paths(paths)
        expected = naive_contents(episodes, set(stored[-capacity:]), n_step, stack)
        assert contents(buffer) == expected and len(buffer) == len(expected)


def test_stacks_mix_neither_episodes_nor_envs():
    first = [path([1, 2], env=0), path([21, 22], env=1), path([2, 3, 4], "truncated", start=1)]
    buffer = filled(first, capacity=8, frame_stack=3)
    (last,) = (step for step in contents(buffer) if step[3] == (2, 3, 4))
    assert last[0] == (1, 2, 3) and last[4] == (False,)
    buffer.add_paths([path([11, 12]), path([22, 23], env=1, start=1)])  # the frame 1 has to go
    assert stacks(buffer) == {
        ((21, 21, 21), (21, 21, 22)),
        ((21, 21, 22), (21, 22, 23)),
        ((11, 11, 11), (11, 11, 12)),
    }


def test_a_path_that_does_not_continue_the_last_is_not_joined_to_it():
    buffer = filled([path([1, 2])], n_step=3)
    buffer.add_paths([path([7, 8], start=1)])
    assert stacks(buffer) == {((1,), (2,)), ((7,), (8,))}


def test_stacked_frames_are_stored_once_as_bytes():
    spec = EnvSpec(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(6))
    buffer = ReplayBuffer(spec, 10_000, frame_stack=4)
    buffer.add_paths(sample(lambda: Echo(spec.observation_space, spec.action_space), 5))
    assert 70.5e6 < buffer.nbytes < 71.5e6
    observations = buffer.sample(2)["observations"]
    assert observations.dtype == np.uint8 and observations.shape == (2, 4 * 84 * 84)


def test_nested_observations_stack_as_in_gymnasium_and_keep_images_as_bytes():
    space = spaces.Dict(image=spaces.Box(0, 255, (30, 30), np.uint8), rest=SPACES["nested"]["z"])
    env = lambda: Echo(space, spaces.Discrete(2))  # noqa: E731
    buffer = ReplayBuffer(env, 1000, frame_stack=2)
    buffer.add_paths(sample(env, 5, seed=1))
    (expected,) = sample(lambda: FrameStackObservation(env(), 2), 5, seed=1)
    steps = buffer.sample(30)
    assert_same(steps["observations"], expected["observations"][steps["indices"] - 1])
    assert buffer.nbytes < 1.1 * 1000 * 30 * 30 + 1000 * 100


def test_steps_are_drawn_by_priority_and_weights_undo_that():
    buffer = filled([path([0, 1, 2, 3])], priority_exponent=0.5)
    buffer.update_priorities([1, 2, 3], [1, 4, 25])
    buffer.add_paths([path([3, 4], start=3)])  # gets the highest priority so far
    steps = buffer.sample(13_000, importance_exponent=0.5)
    drawn = steps["observations"][:, 0].astype(int)
    assert np.bincount(drawn) == pytest.approx([1000, 2000, 5000, 5000], abs=2)
    assert steps["weights"] == pytest.approx(np.array([1, 2, 5, 5])[drawn] ** -0.5, rel=1e-5)


def test_the_priority_of_a_step_that_has_left_is_not_given_to_its_successor():
    buffer = filled([path([0, 1, 2, 3])], capacity=4, priority_exponent=1)
    old = buffer.sample(8)["indices"]
    buffer.add_paths([path([5, 6, 7, 8])])
    buffer.update_priorities(old, np.arange(8.0))
    assert set(buffer.sample(50)["weights"]) == {1}


def test_merging_adds_the_others_steps_and_joins_no_episodes():
    own = filled([path([1, 2])], n_step=2, priority_exponent=1)
    other = filled([path([5, 6, 7, 8], "terminated")], capacity=3, priority_exponent=0.5)
    other.update_priorities([2, 3], [2, 7])
    own.merge(other)
    own.add_paths([path([2, 3], start=1)])
    assert stacks(own) == {((1,), (3,)), ((2,), (3,)), ((6,), (8,)), ((7,), (8,))}
    drawn = own.sample(1700)["observations"][:, 0].astype(int)
    assert np.bincount(drawn)[[1, 2, 6, 7]] == pytest.approx([100, 700, 200, 700], abs=2)
    assert len(other) == 2


@pytest.mark.parametrize("exponent", [0, 0.6])
def test_a_loaded_buffer_goes_on_as_the_saved_one(exponent):
    paths = [path(range(9)), path(range(20, 26), env=1)]
    paths = [own | {"cost": own["rewards"] * 2} for own in paths]
    buffer = filled(paths, 12, n_step=2, frame_stack=2, priority_exponent=exponent)
    buffer.update_priorities([7, 12], [3, 0.1])
    buffer.save("buffer")
    loaded = ReplayBuffer.load("buffer")
    for own in buffer, loaded:
        own.add_paths([path([25, 26], env=1, start=5) | {"cost": [2]}])
    assert_same(loaded.sample(40), steps := buffer.sample(40))
    assert set(steps["cost"]) == {2}
    with np.load("buffer", allow_pickle=False) as file:
        assert all(file[name].dtype != object for name in file)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    filled([path(range(9))]).save("whole")
    data = (tmp_path / "whole").read_bytes()
    flipped = data.replace(np.float32([5, 6]).tobytes(), np.float32([5, 9]).tobytes())
    np.save("array.npy", np.ones(3))
    zipfile.ZipFile("empty.zip", "w").close()
    foreign = [(tmp_path / name).read_bytes() for name in ("array.npy", "empty.zip")]
    for content in data[:-99], flipped, b"", b"text", *foreign:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match="damaged or is not a replay buffer"):
            ReplayBuffer.load("file")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [np.nan]}, "rewards must be finite"),
        ({"rewards": [[1, 2]]}, r"'rewards' has the shape \(\) at each step, but"),
        ({"observations": np.zeros((1, 2))}, r"shape \(T, 1\)"),
        ({"last_observation": np.float32([np.inf])}, "observations must be finite"),
        ({"terminals": [[True]]}, "only the last may be true"),
        ({"cost": [1]}, "'cost' has been missing"),
        ({"weights": [1]}, "uses the name 'weights'"),
    ],
)
def test_a_bad_path_is_refused_and_changes_nothing(change, message):
    buffer = filled([path([1, 2])], n_step=2)
    with pytest.raises(ValueError, match=message):
        buffer.add_paths([path([2, 9], start=1) | change])
    buffer.add_paths([path([2, 3], start=1)])
    assert stacks(buffer) == {((1,), (3,)), ((2,), (3,))}


def test_a_path_that_goes_on_past_a_terminal_is_refused():
    with pytest.raises(ValueError, match="only the last may be true"):
        filled([path([1, 2, 3]) | {"terminals": [True, False]}])


def test_an_empty_buffer_says_so():
    with pytest.raises(ValueError, match="no step to sample"):
        filled([]).sample(1)
