"""`precision`, and the flags with which a run on a GPU repeats."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from rlkit import PPO, MLPBaseline, MLPPolicy, logger, set_seed
from rlkit.networks.divergence import probability_ratio
from rlkit.training.devices import computing_on
from tests.fake_gpu import fake_gpus
from tests.helpers import rows_of, small
from tests.toy_envs import Walk

CUDA, matmul, cudnn = torch.device("cuda"), torch.backends.cuda.matmul, torch.backends.cudnn


def flags():
    kinds = matmul, cudnn.conv, cudnn.rnn
    return *(kind.fp32_precision for kind in kinds), cudnn.deterministic, cudnn.benchmark


@pytest.mark.parametrize("switch, value", [("allow_tf32", True), ("fp32_precision", "tf32")])
@pytest.mark.parametrize("precision, products", [("float32", "ieee"), ("tf32", "tf32")])
def test_the_flags_hold_for_the_run_and_are_given_back(switch, value, precision, products):
    with computing_on(CUDA, "float32"):  # to keep this test's own flags from the others
        setattr(matmul, switch, value)
        cudnn.deterministic, cudnn.benchmark = False, True
        before = flags()
        with pytest.raises(KeyError), computing_on(CUDA, precision):
            assert flags() == (products, products, products, True, False)
            assert matmul.allow_tf32 == cudnn.allow_tf32 == (precision == "tf32")
            raise KeyError
        assert flags() == before and getattr(matmul, switch) == value


def test_autograd_keeps_to_one_thread_on_a_gpu():
    """With a second, TRPO on a recurrent policy and MAML-TRPO do not resume exactly."""
    with computing_on(CUDA, "float32"):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


class Watched(PPO):
    def optimize_policy(self, itr, samples_data):
        dist = self.policy.distribution(samples_data)
        assert dist.mean.dtype == dist.log_prob(samples_data["actions"]).dtype == torch.float32
        logger.record_tabular("Ratio", (probability_ratio(dist, samples_data) - 1).abs().max())
        super().optimize_policy(itr, samples_data)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_bfloat16_lowers_only_hidden_layers_and_only_on_a_gpu(device):
    set_seed(0)
    policy, seen = MLPPolicy(Walk, (4,), encoder=nn.Linear(2, 3)), {}
    layers = policy.network.encoder, *policy.network.head.layers
    with fake_gpus() if device == "cuda" else nullcontext():
        algo = small(
            Watched,
            policy=policy,
            baseline=MLPBaseline(Walk, (4,)),
            n_itr=1,
            n_epochs=1,
            device=device,
            precision="bfloat16",
        )
        for index, layer in enumerate(layers):
            layer.register_forward_hook(lambda _, __, y, i=index: seen.update({i: y.dtype}))
        assert float(rows_of(algo)[0]["Ratio"]) < 1e-6
    hidden = torch.bfloat16 if device == "cuda" else torch.float32
    assert seen == {0: hidden, 1: hidden, 2: torch.float32}
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}
