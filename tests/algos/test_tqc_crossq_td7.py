"""TQC, CrossQ and TD7: their formulas by hand, and all that SAC can do."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rlkit
from rlkit import TD7, TQC, CrossQ, load_snapshot, run_experiment, set_seed, traceable
from rlkit.networks.encoders.batch_renorm import PLAIN_BATCHES, BatchRenorm
from rlkit.run.learners import Learners
from tests.experiment.quick import quick
from tests.experiment.test_warm_start import assert_same_weights, started
from tests.export.test_onnx import exported
from tests.fake_gpu import fake_gpus
from tests.helpers import rows_of, table
from tests.toy_envs import Aim, Walk
from tests.toy_goals import Line
from tests.toy_simulators import IsaacLab
from tests.tracing.helpers import counting_backward_passes, refusals

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KINDS = [TQC, CrossQ, TD7]
SIZES = {"n_itr": 2, "batch_size": 12, "n_envs": 3, "batches_per_itr": 2, "warmup_steps": 12}


def networks(kind, env, width):
    if issubclass(kind, TD7):
        classes = rlkit.TD7Policy, rlkit.TD7QFunction
        return [cls(env, (width,), width, normalize_obs=True) for cls in classes]
    renorm = {"batch_renorm": issubclass(kind, CrossQ)}
    qf = rlkit.ContinuousMLPQFunction(
        env, (width,), **renorm, n_quantiles=5 if kind is TQC else None
    )
    return rlkit.TanhGaussianMLPPolicy(env, (width,), **renorm), qf


def small(kind, env=Walk, width=8, **arguments):
    sizes = SIZES | {"minibatch_size": 8, "replay_capacity": 2000}
    sizes |= {"target_interval": 5} if kind is TD7 else {}
    return kind(env, *networks(kind, env, width), **sizes | arguments)


def batch(**columns):
    """Two steps, of which the second is terminal and has half the weight."""
    plain = {"observations": [[1, 0], [2, 0]], "next_observations": [[3, 0], [6, 0]]}
    plain |= {
        "actions": [[0, 0]] * 2,
        "rewards": [1, 2],
        "discounts": [0.5, 0],
        "weights": [1, 0.5],
    }
    return {key: torch.tensor(rows).float() for key, rows in (plain | columns).items()}


def with_log_prob(algo, log_prob):
    algo.draw_actions = lambda obs: (0 * obs, torch.full((len(obs),), log_prob))
    return algo


class Quantiles(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, obs, actions):
        return self.values.expand(len(obs), -1)


def test_tqcs_targets_losses_and_gradient_by_hand():
    critics, policy = [Quantiles(0.0, 9.0), Quantiles(2.0, 4.0)], rlkit.TanhGaussianMLPPolicy(Walk)
    algo = with_log_prob(TQC(Walk, policy, critics, dropped_quantiles=1, temperature=0.5), -2.0)
    # Of 0, 2, 4 and 9 the lowest two stay, and the entropy adds 1 to each.
    assert_close(algo.targets(batch()), torch.tensor([[1.5, 2.5], [2, 2]]))
    loss, outputs = algo.critic_loss(batch())
    # The levels are 1/4 and 3/4. For the quantiles 0, 9, 2 and 4, each mean over the two y is:
    first = (1 + 2) / 8 + (7 + 6) / 8 + (0.75 + 0.25) * 0.125 / 2 + (2 + 1) / 8
    second = 1.5 / 4 + 6.5 / 4 + 0 + 1.5 / 4
    assert loss.item() == pytest.approx((first + 0.5 * second) / 2 / 2)
    assert_close(outputs["td_errors"], torch.tensor([(2.5 + 1) / 2] * 2))
    loss.backward()
    assert_close(critics[0].values.grad, torch.tensor([-0.25, 0.25]) * 1.5 / 4)
    assert_close(critics[1].values.grad, torch.tensor([(0.375 - 0.125) / 2, 0.25 * 1.5]) / 4)
    assert algo.policy_loss(batch())[0].item() == pytest.approx(0.5 * -2 - 15 / 4)


class Centred(nn.Module):
    """A factor times the first column, less its mean over the batch in training mode."""

    def __init__(self, factor):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(factor))

    def forward(self, obs, actions):
        return self.factor * (obs[:, 0] - obs[:, 0].mean() * self.training)


def test_crossq_values_both_steps_in_one_batch_and_has_no_gradient_through_its_targets():
    critics, policy = [Centred(1.0), Centred(2.0)], rlkit.TanhGaussianMLPPolicy(Walk)
    algo = with_log_prob(CrossQ(Walk, policy, critics, temperature=0.5), -2.0)
    loss, outputs = algo.critic_loss(batch(next_observations=[[7, 0], [2, 0]]))
    # The mean of 1, 2, 7 and 2 is 3. So y = 1 + (4 + 1) / 2 and 2, and Q = (-2, -1) and (-4, -2).
    assert loss.item() == pytest.approx((5.5**2 + 7.5**2 + 0.5 * (3**2 + 4**2)) / 2)
    assert_close(outputs["td_errors"], torch.tensor([6.5, 3.5]))
    loss.backward()
    assert critics[0].factor.grad.item() == pytest.approx(5.5 * 2 + 0.5 * 3 * 1)
    assert not hasattr(algo, "target_critics")


def test_crossqs_statistics_move_only_in_each_networks_own_steps():
    rows_of(algo := small(CrossQ))
    assert algo.total_updates == 36 and algo.policy.network.norms[0].n_batches == 12
    assert [critic.network.norms[1].n_batches for critic in algo.critics] == [36, 36]


def test_batch_renormalisation_by_hand():
    """The columns have the means 2 and 100, and with eps the deviations 2 and 10."""
    spread = torch.tensor([4 - 1e-3, 100 - 1e-3]).sqrt()
    x = torch.tensor([2.0, 100]) + torch.stack([-spread, spread])
    layer, normal = BatchRenorm(2), torch.stack([-spread, spread]) / torch.tensor([2, 10])
    assert_close(layer(x), normal)
    assert_close(layer.running_mean, torch.tensor([0.02, 1]))
    assert_close(layer.running_var, 0.99 + 0.01 * spread**2)
    layer.running_mean.fill_(1), layer.running_var.fill_(1 - 1e-3)
    assert_close(layer.eval()(x), x - 1)
    layer.train().n_batches.fill_(PLAIN_BATCHES)
    y = layer(x.requires_grad_())
    assert_close(y, normal * torch.tensor([2, 3]) + torch.tensor([1, 5]))  # the second is clipped
    assert_close(torch.autograd.grad(y.sum(), x)[0], 0 * x)


def give_constant_values(qf, *values):
    for twin, value in zip(qf.twins, values, strict=True):
        twin.mlp.layers[-1].weight.detach().zero_()
        twin.mlp.layers[-1].bias.detach().fill_(value)


def test_td7s_targets_losses_and_priorities_by_hand():
    algo = small(TD7)
    give_constant_values(algo.qf, 2.5, 5), give_constant_values(algo.target_critics[0], 8, 4)
    assert_close(algo.targets(batch()), torch.tensor([3.0, 2]))
    loss, outputs = algo.critic_loss(batch())
    assert loss.item() == pytest.approx((0.125 + 1.5 + 0.5 * (0.125 + 2.5)) / 2)
    assert_close(outputs["td_errors"], torch.tensor([2.0, 3]))
    assert algo.policy_loss(batch()).item() == pytest.approx(-3.75)
    algo.renew_targets()  # the target critics now give 2.5 and 5, and earlier y lay in [2, 3]
    assert_close(algo.targets(batch()), torch.tensor([2.25, 2]))
    for value, clipped in (9, 3), (-9, 2):
        give_constant_values(algo.target_critics[0], value, value)
        assert algo.targets(batch())[0] == 1 + clipped / 2
    give_constant_values(algo.qf, 2.1, 2.2)
    assert algo.critic_loss(batch())[1]["td_errors"].tolist() == [1, 1]


def test_td7s_embedding_loss_by_hand():
    algo = small(TD7, width=2)
    for mlp, bias in (algo.embedding.f, [1.0, -3.0]), (algo.embedding.h, [1.0, 1.0]):
        mlp.layers[-1].weight.detach().zero_()
        mlp.layers[-1].bias.detach().copy_(torch.tensor(bias))
    loss = algo.embedding_loss(batch())  # zs = (0.5, -1.5)
    assert loss.item() == pytest.approx((0.5**2 + 2.5**2) / 2)
    loss.backward()
    assert not algo.embedding.f.layers[-1].bias.grad.any()


def test_td7s_targets_have_the_embedding_before_the_frozen_one():
    algo, renewals = small(TD7), []

    def renew():
        renewals.append(algo.embedding.f.layers[0].bias.detach().clone())
        TD7.renew_targets(algo)

    algo.renew_targets = renew
    algo.train()
    assert len(renewals) == 36 // 5 and not renewals[-1].equal(renewals[-2])
    holders = algo.target_policy, algo.target_critics[0], algo.policy, algo.qf
    for holder, age in zip(holders, (-2, -2, -1, -1), strict=True):
        assert holder.embedding.f.layers[0].bias.equal(renewals[age])


def test_td7_pools_the_range_of_its_targets():
    algo, learners = small(TD7), Learners(1, 2)
    others = iter([4.0, 1.0])  # minus the other learner's lowest target, and its highest
    learners.sum = lambda own: own + torch.tensor([next(others), 0])
    algo.seen_range.copy_(torch.tensor([-1.0, 3]))
    with mock.patch.object(TD7, "learners", learners):
        algo.renew_targets()
    assert algo.value_range.tolist() == [-4, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_each_learns_a_delayed_reward(kind):
    set_seed(0)
    rates = {"learning_rate": (5e-3, 1e-3)} | ({"tau": 0.1} if kind is TQC else {})
    rates |= {} if kind is TD7 else {"temperature": 0.05}
    sizes = {"n_itr": 1, "batch_size": 60, "batches_per_itr": 16, "warmup_steps": 240}
    rows_of(algo := small(kind, Aim, 24, minibatch_size=64, **sizes, **rates))
    obs = np.float32([[-0.8, 0], [0, 0], [0.8, 0]])
    actions = algo.policy.get_actions(obs, deterministic=True)[0]
    np.testing.assert_allclose(np.ravel(actions), [-0.4, 0, 0.4], atol=0.2)


def numbers(rows):
    return [{key: float(row[key]) for key in row if "Time" not in key} for row in rows]


@pytest.mark.parametrize(("kind", "n_steps"), [(TQC, 3), (CrossQ, 3), (TD7, 2.5)])
def test_a_replayed_run_logs_what_autograd_does(kind, n_steps, capsys):
    def run(compiler):
        rows = []
        run_experiment(lambda _: rows.extend(rows_of(small(kind))), seed=1, compiler=compiler)
        return numbers(rows)

    with counting_backward_passes() as backward:
        rows = run("numpy")
    assert backward.call_count == 2 * 2 * n_steps and not refusals(capsys)
    assert_close(rows, run("none"), rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu_updates_are_graphs_for_which_the_host_never_waits(kind, capsys):
    def counts(updates_per_step):
        set_seed(0)
        with fake_gpus(graphs=True) as gpus:
            env = rlkit.make_vec_env(IsaacLab(3, "cuda"))
            rows_of(small(kind, env, device="cuda", n_itr=1, updates_per_step=updates_per_step))
        return gpus.reads, gpus.replays

    (few_reads, few_replays), (reads, replays) = counts(1), counts(2)
    assert reads == few_reads and replays >= few_replays + 12
    assert not refusals(capsys)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_with_hindsight_priorities_and_n_steps_resumes_exactly_with_workers(kind):
    def launcher(variant):
        replay = {"her": True, "n_step": 2, "prioritized": True, "importance_exponent": 0.5}
        small(kind, Line, **replay, **variant).train()

    run_experiment(launcher, {"n_itr": 2}, log_dir="whole", seed=1)
    run_experiment(launcher, {"n_itr": 1}, log_dir="run", seed=1, n_parallel=2)
    rlkit.resume_experiment("run", n_itr=2, trusted=True, n_parallel=1)
    assert table("run") == table("whole")


QUICK = {"batches_per_itr": 1, "warmup_steps": 0, "minibatch_size": 8, "eval_interval": None}


@pytest.mark.parametrize("name", ["tqc", "crossq", "td7"])
def test_a_presets_snapshot_opens_without_trust_starts_a_run_and_is_exported(name):
    shapes = {f"{part}_args": {"hidden_sizes": [4]} for part in ("policy", "qf")}
    shapes |= {"target_interval": 20} if name == "td7" else {}
    saved = load_snapshot(source := quick(name, "Pendulum-v1", **QUICK, **shapes))
    algo = started(name, "Pendulum-v1", **QUICK, init_from=source, seed=2)
    pairs = zip([algo.policy, *algo.critics], [saved["policy"], *saved["critics"]], strict=True)
    for network, its_source in pairs:
        assert_same_weights(network, its_source)
    if name != "tqc":  # whose policy is SAC's
        obs = np.float32([[1, 0, 3], [0, -1, -2]])
        actions = exported(algo.policy)({"observation": obs})["action"]
        np.testing.assert_allclose(actions, algo.policy.get_actions(obs, True)[0], atol=1e-5)


def test_tqc_starts_from_sacs_policy_with_new_critics(capsys):
    saved = load_snapshot(source := quick("sac", "Pendulum-v1", **QUICK))
    algo = started("tqc", "Pendulum-v1", **QUICK, init_from=source)
    assert_same_weights(algo.policy, saved["policy"])
    assert algo.qf.n_quantiles == 25 and "The qf starts afresh" in capsys.readouterr().out


class OwnTargets(CrossQ):
    @traceable
    def targets(self, samples_data):
        return samples_data["rewards"]


def test_what_cannot_work_is_refused_by_name():
    policy, qf = rlkit.TanhGaussianMLPPolicy(Walk, ()), rlkit.ContinuousMLPQFunction(Walk, ())
    unequal = rlkit.TD7Policy(Walk, (2,), 2), rlkit.TD7QFunction(Walk, (2,), 3)
    for message, make in {
        "n_quantiles": lambda: TQC(Walk, policy, qf),
        "drops 5": lambda: small(TQC, dropped_quantiles=5),
        "batch_renorm=True": lambda: CrossQ(Walk, policy, qf),
        "no target networks": lambda: small(CrossQ, tau=0.1),
        "never calls targets": lambda: small(OwnTargets),
        "needs a TD7Policy": lambda: TD7(Walk, policy, qf),
        "same embedding_dim": lambda: TD7(Walk, *unequal),
        "target_interval": lambda: small(TD7, tau=0.1),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            make()
