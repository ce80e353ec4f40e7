"""What is stored or sent is on the CPU, and what is restored is on the algorithm's device."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from rlkit import (
    DDPG,
    PPO,
    TRPO,
    VPG,
    GaussianGRUPolicy,
    MLPBaseline,
    MLPPolicy,
    load_policy,
    load_snapshot,
    logger,
    resume_experiment,
    run_experiment,
    save_policy,
)
from rlkit.cli.main import main
from tests.fake_gpu import fake_gpus
from tests.helpers import (
    OwnGaussian,
    assert_same,
    sample,
    small,
    small_continuous,
    small_dqn,
    small_model_based,
    table,
)
from tests.toy_envs import Walk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Growing(VPG):
    """Holds tensors from the start, and makes a network and its optimizer later."""

    def init_opt(self):
        super().init_opt()
        self.total = torch.zeros(2, device=self.device)
        self.head = None

    def optimize_policy(self, itr, samples_data):
        super().optimize_policy(itr, samples_data)
        if self.head is None:
            self.head = nn.Linear(2, 2).to(self.device)
            self.head_optimizer = torch.optim.Adam(self.head.parameters())
        outputs = self.head(samples_data["observations"].float())
        self.head_optimizer.zero_grad()
        outputs.square().mean().backward()
        self.head_optimizer.step()
        self.total = self.total + outputs.detach().mean(0)
        logger.record_tabular("Total", self.total.sum())


class OwnActions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def get_actions(self, observations):
        inputs = torch.as_tensor(observations, dtype=torch.float32, device=self.layer.bias.device)
        return self.layer(inputs).detach().cpu().numpy(), {}


def with_critic(algo, policy, **arguments):
    return small(algo, policy=policy, baseline=MLPBaseline(Walk, (4,), n_epochs=1), **arguments)


def gelu_policy():
    return MLPPolicy(Walk, (4,), hidden_nonlinearity=nn.GELU)


ALGORITHMS = {
    "own policy": lambda **arguments: with_critic(TRPO, OwnGaussian(Walk), **arguments),
    "gelu": lambda **arguments: with_critic(PPO, gelu_policy(), n_epochs=1, **arguments),
    "subclass": lambda **arguments: small(Growing, **arguments),
    "dqn": small_dqn,
    "ddpg": lambda **arguments: small_continuous(DDPG, **arguments),
    "sac": small_continuous,
    "me-trpo": lambda **arguments: small_model_based(optimizer_args={"reg_coeff": 1}, **arguments),
}
seen_devices = []


def launcher(variant):
    algo = ALGORITHMS[variant["name"]](n_itr=1, device=variant["first_device"])
    algo.train()
    seen_devices.append(str(next(algo.policy.parameters()).device))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_moves_between_devices_and_its_files_need_no_gpu(name):
    seen_devices.clear()
    with fake_gpus(2):
        run_experiment(launcher, {"name": name, "first_device": "cuda:1"}, log_dir="run", seed=1)
    assert all(weight.is_cpu for weight in load_policy("run", trusted=True).parameters())
    assert main(["resume", "run", "--trusted", "--n-itr", "2"]) == 2
    assert main(["resume", "run", "--trusted", "--n-itr", "2", "--device", "cpu"]) == 0
    with fake_gpus(1):
        assert main(["resume", "run", "--trusted", "--n-itr", "3", "--device", "cuda"]) == 0
        resume_experiment("run", n_itr=4, trusted=True)
    assert seen_devices == ["cuda:1", "cpu", "cuda:0", "cuda:0"]

    whole = run_experiment(lambda _: ALGORITHMS[name](n_itr=4).train(), log_dir="whole", seed=1)
    moved, unmoved = (np.array(table(run)[1:], float) for run in ("run", whole))
    np.testing.assert_allclose(moved, unmoved, rtol=1e-2, atol=1e-4)


def test_a_loaded_baseline_takes_its_optimizers_state_to_the_gpu():
    run_experiment(lambda _: with_critic(TRPO, None, n_itr=1).train(), log_dir="run")
    baseline = load_snapshot("run")["baseline"]
    with fake_gpus():
        small(baseline=baseline, n_itr=1, device="cuda").train()
        moments = [state["exp_avg"] for state in baseline.optimizer.state.values()]
        assert moments and all(moment.is_cuda for moment in moments)


def test_a_policy_on_a_gpu_is_sent_to_workers_and_saved_on_the_cpu():
    policy, arguments = OwnActions(), {"n_envs": 2, "n_parallel": 2, "seed": 1}
    expected = sample(Walk, 8, policy, **arguments | {"n_parallel": 1})
    with fake_gpus():
        paths = sample(Walk, 8, policy.to("cuda"), **arguments)
        loaded = load_policy(save_policy(policy, "policy.pt"), trusted=True)
        assert policy.layer.bias.is_cuda and loaded.layer.bias.is_cpu
    np.testing.assert_allclose(paths[0]["actions"], expected[0]["actions"], atol=1e-6)
    assert_same(loaded.state_dict(), policy.state_dict())


@pytest.mark.parametrize("fails", [False, True])
def test_a_recurrent_policy_switches_cudnn_off_and_leaves_its_other_flags(fails, monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    monkeypatch.setattr(cudnn, "deterministic", True)
    monkeypatch.setattr(cudnn, "benchmark", True)
    forward = nn.GRU.forward

    def watched(layer, *arguments):
        seen.append((cudnn.enabled, cudnn.deterministic, cudnn.benchmark))
        if fails:
            raise FloatingPointError
        return forward(layer, *arguments)

    ending = pytest.raises(FloatingPointError) if fails else nullcontext()
    with fake_gpus(), mock.patch.object(nn.GRU, "forward", watched), ending:
        small(VPG, policy=GaussianGRUPolicy(Walk, 3), n_itr=1, device="cuda").train()
    assert set(seen) == {(False, True, False)} and cudnn.enabled and cudnn.benchmark
