"""The parts of the algorithms work on a bare sampler's paths."""

import torch

from rlkit import ConjugateGradientOptimizer, MLPPolicy, VectorizedSampler, ZeroBaseline
from rlkit.algos.maml.inner import InnerLoop
from rlkit.networks.divergence import probability_ratio
from rlkit.optimizers.fisher import MeanKL, fisher_product
from rlkit.optimizers.trust_region import trust_region_step
from rlkit.training.processing import AdvantageEstimator, add_old_log_prob
from tests.toy_envs import Bandit


def test_a_trust_region_step_and_an_inner_step_improve_a_policy_without_an_algorithm():
    policy = MLPPolicy(Bandit, ())

    def processed(paths):
        rewards = paths.steps["rewards"]
        batch = AdvantageEstimator().process(
            paths, rewards, ZeroBaseline(Bandit), torch.device("cpu")
        )
        add_old_log_prob(batch, policy)
        return batch

    def chances(params=None):
        return policy.distribution({"observations": torch.ones(1, 1)}, params).probs[0].detach()

    def loss():
        return -(probability_ratio(policy.distribution(batch), batch) * batch["advantages"]).mean()

    with VectorizedSampler(Bandit, policy, 200, n_envs=2, seed=0) as sampler:
        batch, before = processed(sampler.obtain_samples()), chances()
        trust_region_step(
            ConjugateGradientOptimizer(),
            policy,
            loss=loss,
            kl=MeanKL(policy, batch),
            fisher=lambda: fisher_product(policy, batch, lambda b: MeanKL(policy, b)),
            max_kl=0.02,
        )
        after = chances()
        assert after[0] > 0.4 > before[0] and 0.01 < before @ (before / after).log() <= 0.02

        by_task = sampler.obtain_samples(reset_args=[1, 2], return_dict=True)
    inner = InnerLoop(policy)
    adapted = inner.advance(inner.start(2), list(map(processed, by_task.values())), rate=1.0)
    assert chances(adapted[0])[1] > 0.5 and chances(adapted[1])[2] > 0.5
    assert chances().equal(after)
