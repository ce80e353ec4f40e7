"""`encoder=` and `observation_keys=`."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rlkit
from rlkit import (
    A2C,
    ACKTR,
    PPO,
    TRPO,
    VPG,
    MLPBaseline,
    MLPPolicy,
    export_onnx,
    load_policy,
    run_experiment,
    save_policy,
    traceable,
)
from tests.helpers import rows_of, sample, small, small_dqn, small_maml, table
from tests.toy_envs import Catch, Walk
from tests.toy_states import Secret
from tests.tracing.helpers import refusals

NETWORKS = "MLPPolicy CategoricalMLPPolicy ConvPolicy CategoricalConvPolicy CategoricalGRUPolicy "
NETWORKS += "CategoricalLSTMPolicy MLPQPolicy ConvQPolicy MLPBaseline ConvBaseline"


class Spy(nn.Module):
    def forward(self, obs):
        self.shown = obs.tolist()
        return obs


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = nn.LazyLinear(3)

    @traceable
    def forward(self, obs):
        return torch.stack([self.angles(obs).sin(), self.angles(obs).cos()], 2)


def scrambled(policy):
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())))
    return policy


def run(network, observations):
    steps = {"observations": observations, "actions": np.zeros((len(observations), 3))}
    return network.predict(steps) if hasattr(network, "predict") else network.distribution(steps)


@pytest.mark.parametrize("name", NETWORKS.split())
def test_an_encoder_gets_the_chosen_columns_normalised_and_in_the_spaces_order(name):
    kind, spy = getattr(rlkit, name), Spy()
    network = kind(Secret, encoder=spy, observation_keys=["arm.grip", "seen"], normalize_obs=True)
    network.obs_stats.update([[0.0, 0, 1, 0], [4, 8, 1, 0]])
    run(network, np.float32([[4, -4, 0.5, 0.7, 0, 1, 1, 1, 1]]))
    assert spy.shown == [pytest.approx([1, -2, 0, 1])]
    with pytest.raises(ValueError, match=r"'sen', but .* 'seen', 'secret', 'arm'"):
        kind(Secret, observation_keys=["sen"])


def test_only_a_convolutional_network_scales_the_pixels_for_its_encoder():
    for kind, white in (rlkit.ConvPolicy, 1), (MLPPolicy, 255):
        run(kind(Catch, encoder=(spy := Spy())), np.full((1, 64), 255, np.uint8))
        assert spy.shown == [pytest.approx([white] * 64)]


@pytest.mark.parametrize("axis", [0, 2])
def test_an_encoder_gets_each_channel_scaled_by_its_own_bounds(axis):
    high = np.moveaxis(np.ones((6, 6, 3), np.float32) * [1, 10, 100], 2, axis).astype(np.float32)
    spec = rlkit.EnvSpec(spaces.Box(0 * high, high), spaces.Discrete(2))
    run(rlkit.ConvPolicy(spec, encoder=(spy := Spy())), high.reshape(1, -1))
    assert spy.shown == [pytest.approx([1] * 108)]


def test_hidden_sizes_follow_the_encoder_and_so_does_a_second_head():
    policy = rlkit.GaussianMLPPolicy(Walk, (5,), encoder=Waves(), adaptive_std=True)
    shapes = [tuple(w.shape) for name, w in policy.named_parameters() if "weight" in name]
    assert shapes == [(5, 6), (2, 5), (3, 2), (5, 6), (2, 5)]


@pytest.mark.parametrize("name", ["MLPPolicy", "CategoricalGRUPolicy", "MLPQPolicy"])
def test_a_policy_heeds_a_mask_that_it_does_not_see_and_needs_no_other_entry(name):
    policy = getattr(rlkit, name)(Secret, observation_keys=["arm"], normalize_obs=True)
    assert len(sample(Secret, 40, scrambled(policy))) == 10  # a barred action would raise
    policy = load_policy(save_policy(policy, "policy.pt"))
    obs = {"arm": {"angle": [0.3], "grip": 1}}
    actions = [policy.get_action(obs | {"action_mask": mask})[0] for mask in np.eye(3)]
    assert actions == [0, 1, 2]


def test_the_statistics_are_those_of_the_chosen_columns():
    policy = MLPPolicy(Secret, observation_keys=["secret"], normalize_obs=True)
    (row,) = rows_of(small(TRPO, Secret, policy, n_itr=1))
    assert policy.obs_stats.mean.tolist() == pytest.approx([row["AverageReturn"] / 4])


def test_an_onnx_file_has_the_encoder_and_only_the_inputs_that_the_policy_needs():
    keys = ["seen", "arm.grip"]
    policy = scrambled(MLPPolicy(Secret, encoder=Waves(), observation_keys=keys))
    session = onnxruntime.InferenceSession(export_onnx(policy, "policy.onnx"))
    obs = sample(Secret, 40)
    obs = policy.observation_space.unflatten_n(np.concatenate([p["observations"] for p in obs]))
    inputs = {
        "observation.seen": np.array([o["seen"] for o in obs]),
        "observation.arm.grip": np.array([o["arm"]["grip"] for o in obs]),
        "observation.action_mask": np.int64([o["action_mask"] for o in obs]),
    }
    assert [entry.name for entry in session.get_inputs()] == list(inputs)
    assert session.run(None, inputs)[0].tolist() == policy.get_actions(obs, True)[0].tolist()


def with_encoders(variant):
    seen = {"encoder": Waves(), "observation_keys": ["seen", "arm"], "normalize_obs": True}
    if variant["algo"] == "DQN":
        algo = small_dqn(Secret, rlkit.MLPQPolicy(Secret, (4,), dueling=True, **seen))
    elif variant["algo"] == "MAMLTRPO":
        algo = small_maml(env=Secret, policy=MLPPolicy(Secret, (4,), **seen))
    else:
        policy, baseline = MLPPolicy(Secret, (4,), **seen), MLPBaseline(Secret, (4,), **seen)
        algo = small(PPO, Secret, policy, baseline, whole_paths=False, minibatch_size=20)
    algo.n_itr = variant["n_itr"]
    algo.train()


@pytest.mark.parametrize("algo", ["PPO", "DQN", "MAMLTRPO"])
def test_a_traceable_encoder_is_traced_and_exact_through_a_resume_on_workers(algo, capsys):
    run_experiment(with_encoders, {"algo": algo, "n_itr": 3}, log_dir="whole", seed=1)
    run_experiment(with_encoders, {"algo": algo, "n_itr": 2}, log_dir="parts", seed=1)
    variant = {"algo": algo, "n_itr": 3}
    run_experiment(with_encoders, variant, log_dir="parts", seed=1, resume=True, n_parallel=2)
    assert table("parts") == table("whole") and not refusals(capsys)
    with pytest.raises(ValueError, match="trusted=True"):
        load_policy("parts")
    weights = [load_policy(run, trusted=True).get_param_values() for run in ("parts", "whole")]
    assert weights[0].tolist() == weights[1].tolist()


def sharing(algo, encoder, **arguments):
    policy, baseline = MLPPolicy(Walk, (), encoder=encoder), MLPBaseline(Walk, (), encoder=encoder)
    return small(algo, Walk, policy, baseline, n_itr=1, **arguments)


@pytest.mark.parametrize(
    ("algo", "arguments", "first_step"),
    [(PPO, {"n_epochs": 1, "minibatch_size": 999}, 1), (A2C, {"updates_per_itr": 1}, 10)],
)
def test_a_shared_encoder_takes_one_step_and_not_two(algo, arguments, first_step):
    """Adam's first step is the learning rate, and RMSprop's is that over sqrt(1 - 0.99)."""
    before = copy.deepcopy(encoder := nn.Linear(2, 3))
    sharing(algo, encoder, learning_rate=1e-3, max_grad_norm=None, **arguments).train()
    step = (encoder.weight - before.weight).abs().max().item()
    assert step == pytest.approx(first_step * 1e-3, rel=0.1)


def test_acktr_keeps_its_bound_with_a_shared_encoder():
    (row,) = rows_of(sharing(ACKTR, nn.Linear(2, 3), updates_per_itr=3))
    assert 0 < row["MeanKL"] <= 0.002


@pytest.mark.parametrize("algo", [TRPO, VPG])
def test_a_baseline_that_is_fitted_apart_may_share_only_a_frozen_encoder(algo):
    with pytest.raises(ValueError, match=f"share an encoder .* {algo.__name__} fits"):
        sharing(algo, nn.Linear(2, 3))
    before = copy.deepcopy(encoder := nn.Linear(2, 3).requires_grad_(False))
    assert rows_of(sharing(algo, encoder))[0]["MeanKL"] > 0
    assert encoder.weight.equal(before.weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"encoder": nn.Linear}, "must be a torch module"),
        (
            {"encoder": nn.Linear(5, 3)},
            r"Linear, failed on flat observations of the shape \(3, 2\)",
        ),
        ({"encoder": nn.Flatten(0)}, "a row of features for each"),
        ({"encoder": nn.GRU(2, 3)}, "GRU, must return a tensor"),
        ({"observation_keys": ["x"]}, "needs a Dict observation"),
    ],
)
def test_a_bad_encoder_or_key_is_refused_with_the_reason(arguments, message):
    with pytest.raises(ValueError, match=message):
        MLPPolicy(Walk, **arguments)


def test_the_log_says_which_entries_the_policy_sees_and_how_its_encoder_gets_them(capsys):
    class Filmed(Secret):
        observation_space = spaces.Dict(
            camera=spaces.Box(0, 200, (6, 6), np.uint8), **Secret.observation_space
        )

        def observe(self):
            return super().observe() | {"camera": np.eye(6, dtype=np.uint8)}

    policy = rlkit.ConvPolicy(
        Filmed(), encoder=Spy(), observation_keys=["camera", "seen"], normalize_obs=True
    )
    small(VPG, Filmed, policy, rlkit.ZeroBaseline(Filmed), n_itr=1, batch_size=4).train()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "are read as" in line)
    assert set(line.partition("read as ")[2].split("; ")) == {
        "camera: image (6, 6), flattened, divided by 200",
        "seen: vector (2,), standardised",
        "secret: not seen",
        "arm.angle: not seen",
        "arm.grip: not seen",
        "action_mask: a mask of the actions",
        "then passed to the policy's encoder",
    }
