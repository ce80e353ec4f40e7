"""Minari's datasets, with that library's own reader and writer as the other side."""

import json
import sys
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_allclose, assert_array_equal

import rlkit
from rlkit import RandomPolicy, ReplayBuffer, load_paths, normalize, rollout, save_paths
from tests.toy_envs import Walk


class Mixed(gymnasium.Env):
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),  # which Minari would store as a JPEG
        rest=spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2,))]),
    )
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {"arm": {"cost": 2}}


def in_batches(env, n_batches, size, **arguments):
    policy, arguments = RandomPolicy(env), arguments | {"n_envs": 2, "whole_paths": False}
    with rlkit.VectorizedSampler(env, policy, batch_size=size, seed=0, **arguments) as sampler:
        return [path for itr in range(n_batches) for path in sampler.obtain_samples(itr)]


def edit_metadata(dataset_id, edit):
    file = Path("datasets", dataset_id, "data/metadata.json")
    file.write_text(json.dumps(edit(json.loads(file.read_text()))))


def test_dicts_images_and_discrete_actions_are_stored_in_the_envs_form_and_come_back():
    path = rollout(Mixed, RandomPolicy(Mixed), 5)
    save_paths([path], Mixed, "toys/mixed-v0")
    assert list(minari.list_local_datasets()) == ["toys/mixed-v0"]
    (episode,), (first, _) = minari.load_dataset("toys/mixed-v0"), Mixed().reset()
    assert_array_equal(episode.observations["camera"][0], first["camera"])
    assert episode.observations["rest"][0][0] == first["rest"][0]
    assert_array_equal(episode.actions, path["rewards"])
    assert episode.truncations.tolist() == [0, 0, 0, 0, 1] and not episode.terminations.any()
    (loaded,) = load_paths("toys/mixed-v0", Mixed)
    for key in "observations", "last_observation", "actions", "rewards", "terminals", "truncated":
        assert_array_equal(loaded[key], path[key])
    assert loaded["env_infos"]["arm"]["cost"].tolist() == [2] * 5


def test_cut_paths_are_joined_and_only_a_true_ending_is_terminal():
    save_paths(in_batches("Pendulum-v1", 4, 6, max_path_length=5), "Pendulum-v1", "cut-v0")
    paths = load_paths("cut-v0")
    assert sorted(paths.lengths) == [2, 2, 5, 5, 5, 5]
    assert paths.truncated.all() and not paths.steps["terminals"].any()
    save_paths([rollout("CartPole-v1", RandomPolicy("CartPole-v1"))], "CartPole-v1", "fall-v0")
    (fall,) = load_paths("fall-v0")
    assert fall["terminals"][-1] and not fall["truncated"]


def test_the_datasets_folder_may_be_relative(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "here")
    save_paths([rollout(Walk, RandomPolicy(Walk), 1)], Walk, "one-v0")
    assert load_paths("one-v0").n_steps == 1 and Path("here/one-v0").is_dir()


def test_a_time_out_without_a_last_observation_loses_its_last_step():
    path = rollout("Pendulum-v1", RandomPolicy("Pendulum-v1"), 3)
    save_paths([path | {"has_last_observation": False}], "Pendulum-v1", "short-v0")
    (loaded,) = load_paths("short-v0")
    assert_array_equal(loaded["rewards"], path["rewards"][:2])
    assert_array_equal(loaded["last_observation"], path["observations"][2])


def test_actions_are_stored_as_the_env_without_normalize_got_them():
    env = normalize(rlkit.make_env("Pendulum-v1", g=3.0))
    path = rollout(env, RandomPolicy(env), 3) | {"actions": np.float32([[-0.5], [0.25], [7]])}
    save_paths([path], env, "unit-v0")
    assert_allclose(load_paths("unit-v0")[0]["actions"], [[-1], [0.5], [2]])
    assert_allclose(load_paths("unit-v0", env)[0]["actions"], [[-0.5], [0.25], [1]])
    assert minari.load_dataset("unit-v0").recover_environment().unwrapped.g == 3


def test_a_buffers_steps_come_through_a_dataset_even_if_it_has_lost_beginnings():
    def stacked():
        return gymnasium.wrappers.FrameStackObservation(Walk(), 2)

    old, new = (ReplayBuffer(Walk, size, frame_stack=2) for size in (27, 99))
    old.add_paths(in_batches(stacked, 8, 6))
    save_paths(old.to_paths(), stacked, "replay-v0")
    paths = load_paths("replay-v0")
    assert paths.n_steps == len(old) and any(path["timesteps"][0] for path in paths)
    new.add_paths(paths)

    def steps(buffer):
        (all_steps,) = buffer.steps_since(0)[1]
        keys = "observations", "actions", "rewards", "next_observations", "terminals"
        return set(map(tuple, np.column_stack([all_steps[key] for key in keys])))

    assert steps(new) <= steps(old) and len(new) >= len(old) - 2  # a stack in each env


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_recording_that_goes_on_after_an_ending_is_split_there():
    obs, flags = np.arange(8.0).reshape(4, 2), np.array([0, 1, 0], bool)
    episode = EpisodeBuffer(None, 0, None, obs, np.zeros((3, 2)), [1, 2, 3], flags, flags & False)
    minari.create_dataset_from_buffers("theirs-v0", [episode], env=Walk())
    first, second = load_paths("theirs-v0", Walk)
    assert first["rewards"].tolist() == [1, 2] and first["last_observation"].tolist() == [4, 5]
    assert second["truncated"] and second["last_observation"].tolist() == [6, 7]


@pytest.mark.parametrize("bad", ["../up-v0", "/tmp/a-v0", "aa/../b-v0", "a", "a-v0\n", "", 12])
def test_an_id_is_text_that_stays_in_the_datasets_folder(bad):
    for call in lambda: load_paths(bad), lambda: save_paths([], Walk, bad):
        with pytest.raises(ValueError, match="id is text"):
            call()


def test_opening_a_dataset_makes_no_env():
    Path("named_by_dataset.py").write_text("open('ran', 'w').close()")
    save_paths([rollout("Pendulum-v1", RandomPolicy("Pendulum-v1"), 3)], "Pendulum-v1", "a-v0")
    spec = gymnasium.envs.registration.EnvSpec("Pendulum-v1", "named_by_dataset:Env").to_json()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        edit_metadata("a-v0", lambda old: old | {"env_spec": spec})
        assert load_paths("a-v0", "Pendulum-v1").n_steps == 3
        edit_metadata("a-v0", lambda old: {k: v for k, v in old.items() if k != "action_space"})
        with pytest.raises(ValueError, match="would run code"):
            load_paths("a-v0")
    assert not Path("ran").exists() and "named_by_dataset" not in sys.modules


def test_what_does_not_fit_or_is_not_there_is_refused_by_name():
    paths = [rollout("Pendulum-v1", RandomPolicy("Pendulum-v1"), 3)]
    for name in "a-v0", "other-v0", "torn-v0":
        save_paths(paths, "Pendulum-v1", name)
    edit_metadata("other-v0", lambda old: old | {"env_id": "Swing-v2"})
    Path("datasets/torn-v0/data/main_data.hdf5").write_text("torn")
    wider = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), *np.float32([-5, 5]))
    scaled = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
    for message, call in {
        "a-v0 does not fit Walk: its observations": lambda: load_paths("a-v0", Walk),
        "a-v0 does not fit .*: its actions": lambda: load_paths("a-v0", wider),
        "recorded on Swing": lambda: load_paths("other-v0", "Pendulum-v1"),
        "running statistics": lambda: load_paths("a-v0", scaled),
        "torn-v0 cannot be read": lambda: load_paths("torn-v0"),
        "minari download b-v0": lambda: load_paths("b-v0"),
        "a-v0 exists": lambda: save_paths(paths, "Pendulum-v1", "a-v0"),
        "need the shapes": lambda: save_paths(paths, Walk, "b-v0"),
        "at least one step": lambda: save_paths([], Walk, "b-v0"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert len(list(Path("datasets").iterdir())) == 3


def toy(observations=None, actions=None, info=None):
    class Toy(gymnasium.Env):
        observation_space = spaces.Box(0, 0.7, (1,)) if observations is None else observations
        action_space = actions or spaces.Discrete(3)

        def reset(self, seed=None, options=None):
            self.observation_space.seed(0)
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, True, False, dict(info or {})

    return Toy


def save_episode(env, dataset_id):
    save_paths([rollout(env, RandomPolicy(env), 3, seed=0)], env, dataset_id)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (spaces.Discrete(3, start=-1), spaces.Discrete(3)),
        (spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiDiscrete([2, 3])),
        (spaces.Box(0, 5, (1,), int), spaces.Box(0, 5, (1,))),
        (spaces.Tuple([spaces.Box(-1, 1, (1,))]), spaces.Tuple([spaces.Box(0, 1, (1,))])),
    ],
)
@pytest.mark.parametrize("role", ["observations", "actions"])
def test_a_space_of_the_same_shape_with_other_values_is_refused(own, other, role):
    save_episode(env := toy(**{role: own}), "a-v0")
    assert load_paths("a-v0", env).n_steps == 1
    with pytest.raises(ValueError, match=f"its {role} are in"):
        load_paths("a-v0", toy(**{role: other}))


def test_the_precision_of_floats_may_differ():
    save_episode(toy(), "a-v0")
    assert load_paths("a-v0", toy(spaces.Box(0, 0.7, (1,), np.float64))).n_steps == 1


def test_other_arguments_are_refused_and_the_advised_copy_keeps_the_actions():
    save_episode(rlkit.make_env("Pendulum-v1", g=1.6, max_episode_steps=9), "moon-v0")
    load_paths("moon-v0", lambda: gymnasium.make("Pendulum-v1", g=1.6, render_mode="rgb_array"))
    with pytest.raises(ValueError, match=r"g was 1.6 and is now 10.0\. .* without normalize"):
        load_paths("moon-v0", normalize("Pendulum-v1"))
    save_paths(paths := load_paths("moon-v0"), "Pendulum-v1", "copy-v0")
    copied = load_paths("copy-v0", normalize(rlkit.make_env("Pendulum-v1", g=10)))
    assert_allclose(copied.steps["actions"], paths.steps["actions"] / 2)


def test_an_infos_key_comes_back_as_it_was():
    save_episode(toy(info=(info := {"a/b": 1, "a": 2, ".": 3, "a%2Fb": 4})), "a-v0")
    assert {key: value[0] for key, value in load_paths("a-v0")[0]["env_infos"].items()} == info


def test_names_that_cannot_be_stored_are_refused():
    save_episode(toy(), "a-v0")
    for message, env, dataset_id in (
        ("inside the dataset a-v0", toy(), "a-v0/data/b-v0"),
        ("not a name", toy(spaces.Dict({0: spaces.Discrete(2)})), "b-v0"),
        ("key is empty", toy(info={"": 1}), "b-v0"),
    ):
        with pytest.raises(ValueError, match=message):
            save_episode(env, dataset_id)


def test_loaded_paths_are_views_of_the_flat_steps_whose_stated_total_must_be_right():
    save_paths(in_batches("Pendulum-v1", 1, 6), "Pendulum-v1", "a-v0")
    paths = load_paths("a-v0")
    assert np.shares_memory(paths.steps["observations"], paths[1]["observations"])
    for total in 5, 7:
        edit_metadata("a-v0", lambda old, total=total: old | {"total_steps": total})
        with pytest.raises(ValueError, match="total of steps"):
            load_paths("a-v0")
