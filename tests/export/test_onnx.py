from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit import EnvSpec, export_onnx
from rlkit.cli.main import main
from tests.helpers import ROOT, OwnGaussian
from tests.toy_envs import Catch, Echo, Memory, Walk

onnxruntime.disable_telemetry_events()


def shaken(policy):
    """With weights that make actions differ and reach their bounds, and statistics that matter."""
    size = len(policy.get_param_values())
    policy.set_param_values(np.random.default_rng(0).normal(0, 0.5, size))
    if policy.obs_stats is not None:
        policy.obs_stats.update(2 + 3 * torch.randn(9, policy.observation_space.flat_dim))
    return policy


def exported(policy, env=None):
    session = onnxruntime.InferenceSession(export_onnx(policy, "policy.onnx", env))
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def observations(policy, n=40):
    policy.observation_space.seed(0)
    return [policy.observation_space.sample() for _ in range(n)]


def test_the_command_exports_a_runs_policy_for_any_batch():
    run = ROOT / "tests/fixtures/format-1"
    assert main(["export", str(run), "-o", "a.onnx"]) == 0
    policy, session = rlkit.load_policy(run), onnxruntime.InferenceSession("a.onnx")
    for n in (1, 7):
        obs = np.array(observations(policy, n))
        (actions,) = session.run(["action"], {"observation": obs})
        np.testing.assert_allclose(actions, policy.get_actions(obs, True)[0], atol=1e-6)
    assert str(ROOT).encode() not in Path("a.onnx").read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_run_on_normalized_actions_is_exported_in_the_envs_units(version):
    run = ROOT / f"tests/fixtures/cut-{version}/normalized-actions/run"
    assert main(["export", str(run), "-o", "a.onnx", "--trusted"]) == 0
    policy, obs = rlkit.load_policy(run), np.float32([[0.5, 0.1]])
    (actions,) = onnxruntime.InferenceSession("a.onnx").run(["action"], {"observation": obs})
    np.testing.assert_allclose(actions, 4 * policy.get_actions(obs, True)[0], rtol=1e-4)


def test_nested_spaces_have_a_tensor_for_each_member_in_the_envs_own_units():
    seen = spaces.Dict(
        x=spaces.Box(-50, 50, (2, 2), np.float64), k=spaces.MultiDiscrete([2, 3], start=[1, -1])
    )
    members = spaces.Box(10, 30, (2,)), spaces.Discrete(3, start=5), spaces.MultiBinary(2)
    env = rlkit.normalize(lambda: Echo(seen, spaces.Tuple(members)))
    policy = shaken(rlkit.MLPPolicy(env, (8,), normalize_obs=True))
    obs = observations(policy)
    inputs = {"observation.x": np.float32([o["x"] for o in obs])}
    got = exported(policy, env)(inputs | {"observation.k": np.array([o["k"] for o in obs])})
    unit, choice, bits = map(np.array, zip(*policy.get_actions(obs, True)[0], strict=True))
    assert 0 < (abs(unit) == 1).mean() < 1
    np.testing.assert_allclose(got["action.0"], 20 + 10 * unit, atol=1e-4)
    np.testing.assert_array_equal(got["action.1"], choice)
    np.testing.assert_array_equal(got["action.2"], bits)


@pytest.mark.parametrize("kind", [rlkit.TanhGaussianMLPPolicy, rlkit.DeterministicMLPPolicy])
def test_a_bounded_policy_gives_its_deterministic_action(kind):
    spec = EnvSpec(spaces.Box(-3, 3, (2,)), spaces.Box(np.float32([0, -9]), np.float32([1, -5])))
    policy = shaken(kind(spec, (8,), normalize_obs=True))
    obs = np.array(observations(policy))
    got = exported(policy)({"observation": obs})["action"]
    np.testing.assert_allclose(got, policy.get_actions(obs, True)[0], atol=1e-5)


@pytest.mark.parametrize("kind", [rlkit.CategoricalConvPolicy, rlkit.ConvQPolicy])
def test_a_convolutional_policy_takes_raw_pixels_and_keeps_to_its_mask(kind):
    seen = spaces.Dict(action_mask=spaces.MultiBinary(5), picture=Catch.observation_space)
    policy = shaken(kind(EnvSpec(seen, spaces.Discrete(5)), hidden_sizes=(8,)))
    obs = [o for o in observations(policy) if o["action_mask"].any()]
    pictures, masks = (np.array([o[key] for o in obs]) for key in ("picture", "action_mask"))
    inputs = {"observation.picture": pictures, "observation.action_mask": np.int64(masks)}
    actions = exported(policy)(inputs)["action"].tolist()
    assert actions == list(policy.get_actions(obs, True)[0]) and len(set(actions)) > 1
    assert masks[range(len(obs)), actions].all()


def test_a_users_policy_is_exported_without_dropout_and_left_as_it_was():
    policy = OwnGaussian(Walk, dropout=0.5)
    obs = np.float32(observations(policy))
    actions = exported(policy)({"observation": obs})["action"]
    np.testing.assert_allclose(actions, policy.get_actions(obs, True)[0], atol=1e-6)
    assert policy.training


@pytest.mark.parametrize(
    ("kind", "width"), [(rlkit.GaussianLSTMPolicy, 4 + 4 + 1), (rlkit.CategoricalGRUPolicy, 4 + 2)]
)
def test_a_recurrent_policy_passes_its_state_along(kind, width):
    policy = shaken(kind(Memory(continuous=kind is rlkit.GaussianLSTMPolicy), 4))
    act, state = exported(policy), np.zeros((5, width), np.float32)
    for obs in np.reshape(observations(policy), (8, 5, 2)):
        got = act({"observation": obs, "state": state})
        actions, infos = policy.get_actions(obs, True)
        np.testing.assert_allclose(state, infos["recurrent_state"], atol=1e-5)
        np.testing.assert_allclose(got["action"], actions, atol=1e-5)
        state = got["next_state"]


def test_what_cannot_be_exported_is_refused_and_leaves_no_file():
    class Branching(OwnGaussian):
        def forward(self, obs):
            return super().forward(obs if obs.sum() > 0 else -obs)

    spec = EnvSpec(Walk.observation_space, Walk.action_space)
    with pytest.raises(ValueError, match="Branching cannot be exported"):
        export_onnx(Branching(spec), "a.onnx")
    with pytest.raises(ValueError, match="not a RandomPolicy"):
        export_onnx(rlkit.RandomPolicy(spec), "a.onnx")
    assert not list(Path().iterdir())


def test_cameras_and_text_go_in_as_the_policy_reads_them_and_actions_come_out_in_bounds():
    boxes = (
        spaces.Box(0, 255, (6, 6, 3)),
        spaces.Box(0, 255, (5, 5), np.uint8),
        spaces.Box(0, 9, (2,)),
    )
    seen = spaces.Dict(dict(zip("abc", boxes, strict=True), mission=spaces.Text(4)))
    spec = EnvSpec(seen, spaces.Box(np.float32([100, -1e30]), np.float32([200, 1e30])))
    sizes = {"conv_filters": (2, 2), "hidden_sizes": ()}
    policy = shaken(
        rlkit.GaussianConvPolicy(spec, **sizes, normalize_obs=True, normalize_actions=True)
    )
    policy.network.head.layers[0].weight.data /= 50
    obs = observations(policy)
    got = exported(policy)({f"observation.{key}": np.array([o[key] for o in obs]) for key in "abc"})
    np.testing.assert_allclose(got["action"], policy.get_actions(obs, True)[0], atol=1e-3)
    assert got["action"][:, 0].min() >= 100 and got["action"][:, 0].std() > 0.1
