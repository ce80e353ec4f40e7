from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit import EnvSpec, load_policy, make_env, save_policy
from rlkit.cli.main import main
from rlkit.envs import observation_layout
from rlkit.experiment.presets import make_variant
from tests.helpers import ROOT, sample, table
from tests.toy_envs import Echo

TWO = spaces.Discrete(2)
PICTURE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
TABLE = spaces.Box(0, 1e4, (30, 5))


def kinds(space, **keywords):
    return {e.name: e.kind for e in EnvSpec(space, TWO, **keywords).observation_entries()}


def registered(observations, actions=TWO):
    gymnasium.registry.pop("Shown-v0", None)
    gymnasium.register("Shown-v0", lambda: Echo(observations, actions), max_episode_steps=5)
    return "Shown-v0"


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (TABLE, "table"),
        (spaces.Box(0, 1, (30, 5)), "table"),
        (spaces.Box(0, 1e4, (4, 30, 5)), "table"),
        (spaces.Box(-np.inf, np.inf, (10, 10)), "table"),
        (spaces.Box(0, np.tile(np.float32(range(1, 9)), (8, 1))), "table"),
        (spaces.Box(0, 1, (10, 10)), "image"),
        (spaces.Box(0, 255, (10, 10, 3)), "image"),
        (spaces.Box(0, 1, (10, 10, 6), bool), "image"),
        (spaces.Box(0, 65535, (20, 20), np.uint16), "image"),
        (spaces.Box(-np.inf, np.inf, (3, 64, 64)), "image"),
        (spaces.Box(0, 255, (4, 9, 9, 3), np.uint8), "image"),
        (spaces.Box(0, 255, (2, 2, 3), np.uint8), "small image"),
        (spaces.Box(0, 255, (128,), np.uint8), "vector"),
    ],
)
def test_an_image_has_the_values_and_the_shape_of_one(space, kind):
    assert kinds(space) == {"observation": kind}


@pytest.mark.parametrize(
    ("shape", "read_as", "channels"),
    [
        ((8, 8, 12), None, 12),
        ((12, 8, 8), None, 12),
        ((3, 9, 11), None, 3),
        ((8, 6, 7), "channels_first", 8),
        ((6, 7, 8), "channels_last", 8),
        ((2, 6, 7, 8), "channels_last", 16),
    ],
)
def test_the_channel_axis_is_found_or_named(shape, read_as, channels):
    env = make_env(lambda: Echo(spaces.Box(0, 1, shape), TWO), read_as=read_as)
    policy = load_policy(save_policy(rlkit.CategoricalConvPolicy(env), "policy.pt"))
    for network in (policy.network, rlkit.ConvBaseline(env).network):
        assert network.convs[0].in_channels == channels


def test_entries_are_named_and_overruled_by_their_paths():
    space = spaces.Dict(arm=spaces.Tuple([PICTURE, TABLE]), legal=spaces.MultiBinary(2))
    assert kinds(space) == {"arm.0": "image", "arm.1": "table", "legal": "discrete"}
    overruled = kinds(space, read_as={"arm": "vector", "arm.1": "image", "legal": "mask"})
    assert overruled == {"arm.0": "table", "arm.1": "image", "legal": "mask"}
    with pytest.raises(ValueError, match=r"arm\.0.*leg"):
        kinds(space, read_as={"leg": "image"})
    with pytest.raises(ValueError, match="2 to 4 axes, but legal"):
        kinds(space, read_as={"legal": "image"})


def test_the_presets_and_the_log_follow_the_reading():
    for algo in ("ppo", "dqn"):
        variant = make_variant(algo, registered(TABLE), {})
        assert variant["policy"] == "mlp" and variant["policy_args"]["normalize_obs"]
    assert make_variant("ppo", registered(PICTURE), {"policy": "gru"})["policy_args"] == {
        "normalize_obs": True
    }
    seen = spaces.Dict(a=TABLE, b=PICTURE, mission=spaces.Text(9))
    command = f"train ppo {registered(seen, spaces.Box(-1, 1, (2,)))} --n-itr 1 --batch-size 16"
    command += ' --n-parallel 1 --log-dir run --read-as {"b":"channels_first"}'
    assert main(command.split()) == 0
    assert type(load_policy("run")) is rlkit.GaussianConvPolicy
    assert (
        "a: table (30, 5), flattened, standardised; b: image (8, 8, 3), 8 channels first, "
        "convolved, divided by 255; mission: text, ignored\n"
    ) in Path("run/debug.log").read_text()


def test_text_takes_no_columns_and_cannot_be_all_or_an_action():
    seen = spaces.Tuple([spaces.Text(5), spaces.Dict(say=spaces.Text(3), x=spaces.Discrete(3))])

    class Talks(Echo):
        def step(self, action):
            return ("go", {"say": "a", "x": 1}), 0.0, True, False, {}

    def rows(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: Talks(seen, TWO)] * num_envs)

    for env in (lambda: Talks(seen, TWO), rlkit.make_vec_env(rows)):
        assert sample(env, 2)[0]["last_observation"].tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="nothing but text"):
        EnvSpec(spaces.Dict(mission=spaces.Text(5)), TWO)
    with pytest.raises(ValueError, match="cannot choose text"):
        EnvSpec(TWO, seen)


CUBE = spaces.Box(0, 255, (8, 8, 12))
FLAGS = spaces.MultiDiscrete([2, 2])


@pytest.fixture
def change_rules(monkeypatch):
    """A function after which a Box with three axes has its channels first, as a later rule may."""
    decide = observation_layout._layout
    return lambda: monkeypatch.setattr(
        observation_layout,
        "_layout",
        lambda box, columns, _: decide(box, columns, "channels_first"),
    )


@pytest.mark.parametrize("keys", [None, ["board"]])
def test_a_saved_policy_keeps_its_layout_when_the_rules_change(keys, change_rules):
    seen = spaces.Dict(action_mask=FLAGS, board=CUBE, speed=spaces.Box(0, 1))
    policy = rlkit.CategoricalConvPolicy(EnvSpec(seen, TWO), observation_keys=keys)
    entries = policy.env_spec.observation_entries()
    save_policy(policy, "policy.pt")
    change_rules()
    assert rlkit.CategoricalConvPolicy(EnvSpec(seen, TWO)).network.convs[0].in_channels == 8
    loaded = load_policy(save_policy(load_policy("policy.pt"), "again.pt"))
    assert loaded.network.convs[0].in_channels == 12
    assert loaded.env_spec.observation_entries() == entries


def test_a_run_goes_on_with_its_layout_when_the_rules_change(change_rules):
    env = registered(CUBE, TWO)
    settings = {"batch_size": 16, "n_parallel": 1, "seed": 1, "baseline": "conv"}
    rlkit.train("ppo", env, log_dir="whole", n_itr=3, learning_rate=1e-3, **settings)
    rlkit.train("ppo", env, log_dir="cut", n_itr=1, learning_rate=1e-3, **settings)
    change_rules()
    for n_itr in 2, 3:
        rlkit.resume_experiment("cut", n_itr=n_itr, trusted=True)
    assert table("cut") == table("whole")


@pytest.mark.parametrize(("version", "channels", "scale"), [(1, 5, 1), (2, 7, 1 / 4)])
def test_a_policy_of_an_older_format_reads_a_board_as_it_did(version, channels, scale):
    network = load_policy(ROOT / f"tests/fixtures/cut-{version}/conv-board/run").network
    assert (network.convs[0].in_channels, network.image.scale) == (channels, scale)


class HigherHalf(gymnasium.Env):
    """Pays 1 for naming the half of a random table's rows whose numbers are higher."""

    observation_space, action_space = TABLE, TWO

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.table = self.np_random.uniform(0, 7e3, TABLE.shape).astype(np.float32)
        self.answer = self.np_random.integers(2)
        self.table.reshape(2, -1)[self.answer] += 3e3
        return self.table, {}

    def step(self, action):
        return self.table.copy(), float(action == self.answer), True, False, {}


def test_train_learns_from_a_table_of_large_numbers():
    gymnasium.register("HigherHalf-v0", HigherHalf, max_episode_steps=1)
    run = rlkit.train("ppo", "HigherHalf-v0", n_itr=3, batch_size=256, n_parallel=1, seed=0)
    assert rlkit.evaluate(load_policy(run), "HigherHalf-v0", 200)["returns"].mean() > 0.9


@pytest.mark.parametrize(
    ("space", "is_standardised"),
    [
        (spaces.Box(-10, 10, (3,)), False),
        (spaces.Box(0, 255, (128,), np.uint8), True),
        (spaces.Box(-np.inf, 0, (3,)), True),
        (spaces.Dict(a=spaces.Box(0, 1), b=spaces.Box(0, 1e4)), True),
    ],
)
def test_dqn_standardises_vectors_that_can_be_large(space, is_standardised):
    arguments = make_variant("dqn", registered(space), {})["policy_args"]
    assert arguments.get("normalize_obs", False) == is_standardised


def test_a_second_camera_does_not_make_the_first_step_large():
    cameras = spaces.Dict(a=PICTURE, b=spaces.Box(0, 255, (12, 12, 3), np.uint8))
    run = rlkit.train("ppo", registered(cameras), n_itr=1, batch_size=128, n_parallel=1, seed=0)
    assert rlkit.load_progress(run)["MeanKL"][0] < 0.1


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.filterwarnings("error")
def test_channels_whose_bounds_differ_are_each_scaled_by_their_own(axis):
    def image(*channels):
        return np.moveaxis(np.broadcast_to(np.float32(channels), (8, 8, 3)), 2, axis)

    def policy(box):
        torch.manual_seed(0)
        return rlkit.GaussianConvPolicy(EnvSpec(box, spaces.Box(-1, 1)))

    with_depth = spaces.Box(image(0, -2, 1000), image(255, 1, 5000))
    mean = policy(with_depth).get_action(image(51, -1, 4000))[1]["mean"]
    unit = policy(spaces.Box(-1, 1, with_depth.shape))
    assert mean == pytest.approx(unit.get_action(image(0.2, -0.5, 0.75))[1]["mean"], 1e-4)
    run = rlkit.train("ppo", registered(with_depth), n_itr=1, batch_size=16, n_parallel=1)
    assert "less (0, 0, 1000), divided by (255, 2, 4000)" in (run / "debug.log").read_text()
