import numpy as np
import pytest
import torch

from rlkit import (
    A2C,
    ACKTR,
    MAMLPPO,
    PPO,
    VPG,
    CategoricalGRUPolicy,
    GaussianGRUPolicy,
    GaussianMLPPolicy,
    ImitationLoss,
    LossTerm,
    MirrorLoss,
    MLPPolicy,
    collect_demonstrations,
    evaluate,
    make_env,
)
from tests.helpers import rows_of, sample, small, small_maml
from tests.toy_envs import Masked, Memory, Walk


class Homing:
    def get_actions(self, observations):
        return -np.tanh(observations), {}


class Remembering:
    cues = 0

    def get_actions(self, observations):
        self.cues = np.where(observations[:, 0], observations[:, 0] > 0, self.cues)
        return self.cues * (observations[:, 1] > 0), {}


def demonstrations(n=30, **arguments):
    return collect_demonstrations(Walk, Homing(), n, max_path_length=15, seed=0, **arguments)


@pytest.mark.parametrize(
    ("build", "algo"),
    [(small, VPG), (small, PPO), (small, A2C), (small, ACKTR), (small_maml, MAMLPPO)],
)
def test_an_extra_loss_is_followed_and_logged_with_its_scheduled_weight(build, algo):
    term = LossTerm("Wide", lambda policy, batch: -policy.log_std.sum(), weight=(3000, 0))
    several = {"updates_per_itr": 1} if issubclass(algo, A2C) else {}
    rows = rows_of(build(algo, extra_losses=[term], **several))
    assert [row["WideWeight"] for row in rows] == pytest.approx([3000, 2000, 1000])
    assert rows[0]["WideLoss"] > rows[1]["WideLoss"] > rows[2]["WideLoss"]


def test_demonstrations_take_the_noisy_action_and_keep_the_clean_one():
    paths = demonstrations(100, noise=0.3)
    obs, taken, labels = (
        np.concatenate([path[key] for path in paths])
        for key in ("observations", "actions", "expert_actions")
    )
    assert np.allclose(labels, -np.tanh(obs)) and (taken - labels).std() == pytest.approx(
        0.3, rel=0.1
    )
    returns = np.array([path["rewards"].sum() for path in paths])
    assert len(demonstrations(100, noise=0.3, min_return=np.median(returns))) == 50
    with pytest.raises(ValueError, match="no episode reached"):
        demonstrations(min_return=1)


def test_discrete_noise_is_a_random_allowed_action():
    paths = collect_demonstrations(Masked, MLPPolicy(Masked), 200, noise=0.5)
    changed = np.concatenate([(path["actions"] != path["expert_actions"]).any(1) for path in paths])
    assert 0.2 < changed.mean() < 0.4  # half of the steps, less those that draw the same action


def test_the_imitation_loss_by_hand_and_on_held_out_paths():
    policy = GaussianMLPPolicy(Walk)
    held, learnt = (
        {"observations": np.zeros((4, 2)), "actions": np.full((4, 2), a)} for a in (3, 1)
    )
    term = ImitationLoss([held, learnt], weight=0, validation_share=0.5)
    policy.set_param_values(0 * policy.get_param_values())
    row = rows_of(small(VPG, policy=policy, extra_losses=[term], learning_rate=0))[0]
    assert (row["ImitationLoss"], row["ImitationValidationLoss"]) == (2, 18)


def test_cloning_copies_the_expert_and_leaves_the_noise_alone():
    policy = GaussianMLPPolicy(Walk, normalize_obs=True)
    history = ImitationLoss(demonstrations(60), minibatch_size=64).pretrain(policy, 30, 1e-2)
    assert history["ImitationValidationLoss"][-1] < 0.01 and not policy.log_std.any()
    assert np.allclose(policy.get_action([1, -0.5], True)[0], -np.tanh([1, -0.5]), atol=0.1)


def test_a_recurrent_policy_clones_an_expert_that_remembers():
    paths, policy = collect_demonstrations(Memory, Remembering(), 60), CategoricalGRUPolicy(Memory)
    ImitationLoss(paths, minibatch_size=60).pretrain(policy, 25, 1e-2)
    assert evaluate(policy, Memory, 50)["returns"].mean() == 1


def test_the_mirror_loss_by_hand():
    policy = GaussianMLPPolicy(Walk, ())
    policy.network.layers[0].weight.data = torch.tensor([[1.0, 0], [0, 3]])
    term = MirrorLoss([1, 0], [1, 0], obs_signs=[-1, -1])
    # (1, 2) gives (1, 6), mirrored (6, 1). Its mirror image (-2, -1) gives (-2, -3).
    assert term.asymmetry(policy, {"observations": [[1.0, 2]]}).item() == 8**2 + 4**2


def test_mirroring_is_right_under_lopsided_observation_statistics():
    policy = GaussianMLPPolicy(Walk, (), normalize_obs=True)
    policy.obs_stats.update([[0, 10], [2, 16]])  # means 1 and 13, deviations 1 and 3
    term, batch = MirrorLoss([1, 0], [1, 0]), {"observations": torch.rand(9, 2) * 5}
    layer = policy.network.layers[0]
    layer.weight.data = torch.eye(2)  # symmetric in normalised observations alone
    assert term.asymmetry(policy, batch) > 1
    layer.weight.data, layer.bias.data = torch.tensor([1.0, 3]).diag(), torch.tensor([1.0, 13])
    assert term.asymmetry(policy, batch) < 1e-9


@pytest.mark.parametrize("policy", [GaussianMLPPolicy, GaussianGRUPolicy])
def test_training_with_the_mirror_loss_lowers_the_asymmetry(policy):
    env, policy = make_env(Walk, offset=0.5), policy(Walk, normalize_obs=True)
    policy.network.layers[-1].weight.data *= 100
    term, (path,) = MirrorLoss([1, 0], [1, 0], weight=10), sample(lambda: Walk(stop_chance=0), 1)
    before = term.asymmetry(policy, path)
    small(PPO, env, policy, n_itr=8, learning_rate=5e-3, extra_losses=[term]).train()
    assert term.asymmetry(policy, path) < before / 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MirrorLoss([1, 2, 0], [0]), "mirroring twice"),
        (lambda: MirrorLoss([0, 0], [0]), "each of 0 to 1 once"),
        (lambda: MirrorLoss([0], [0], obs_signs=[2]), "1 or -1"),
        (lambda: small(PPO, extra_losses=[MirrorLoss([0], [1, 0])]), "needs 2"),
        (lambda: small(PPO, Memory, extra_losses=[ImitationLoss(demonstrations(1))]), "leave none"),
        (lambda: small(PPO, Masked, extra_losses=[ImitationLoss(demonstrations(3))]), "shape"),
        (lambda: small(PPO, extra_losses=[print]), "LossTerm"),
    ],
)
def test_a_term_that_cannot_work_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
