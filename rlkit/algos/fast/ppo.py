"""A pass of PPO over a batch, without autograd."""

from typing import Any

import numpy as np

from rlkit.algos.fast.heads import has_closed_form, head_of
from rlkit.algos.first_order import check_gradient_norm
from rlkit.algos.samples import SamplesData
from rlkit.algos.schedules import value_at
from rlkit.baselines.neural import MLPBaseline, learns_with_policy
from rlkit.optimizers.flat import FlatMLP, flat_adam, is_plain, is_plain_adam, shuffled
from rlkit.policies.networks import to_numpy


def has_plain_parts(algo: Any, samples_data: SamplesData) -> bool:
    keys = ["observations", "actions", "old_log_prob", "advantages"]
    keys += ["returns"] * learns_with_policy(algo.baseline)
    if len({len(samples_data.get(key, ())) for key in keys}) > 1:
        return False
    weights = list(algo.policy.parameters())
    if learns_with_policy(algo.baseline):
        if not is_plain(algo.baseline, MLPBaseline):
            return False
        weights += algo.baseline.parameters()
    return (
        not algo.extra_losses
        and has_closed_form(algo.policy)
        and is_plain_adam(algo.optimizer, weights)
    )


def closed_form_pass(algo: Any, samples_data: SamplesData) -> None:
    """`algo._descend(algo.loss(batch), batch)` for each minibatch."""
    policy, baseline, note = algo.policy, algo.baseline, algo._note
    observations = samples_data["observations"]
    columns = [policy._inputs(observations)]
    columns += [samples_data[k].to(columns[0]) for k in ("actions", "old_log_prob", "advantages")]
    if has_critic := learns_with_policy(baseline):
        columns += [baseline._inputs(observations), baseline._scaled(samples_data["returns"])]
    entropy_coeff = value_at(algo.entropy_coeff, algo.progress)
    clip_range = float(algo.clip_range)  # a NumPy scalar would turn float32 into float64
    algo._follow_learning_rate()

    with flat_adam(algo.optimizer) as adam:
        flats = adam.values, adam.gradient
        actor, head = FlatMLP(policy.network, *flats), head_of(policy, *flats)
        critic = FlatMLP(baseline.network, *flats) if has_critic else None
        for batch in shuffled(algo.minibatch_size, *map(to_numpy, columns)):
            inputs, actions, old_log_prob, advantages = batch[:4]
            n = len(inputs)
            head.at(actor.forward(inputs))
            ratio = np.exp(head.log_prob(actions) - old_log_prob)
            clipped = np.minimum(np.maximum(ratio, 1 - clip_range), 1 + clip_range)
            free_gain = ratio * advantages  # also its own derivative by log_prob
            gain = np.minimum(free_gain, clipped * advantages)
            actor.backward(head.backward(free_gain * (gain == free_gain) / -n, entropy_coeff))
            note("ClipFraction", np.count_nonzero(clipped != ratio) / n)
            note("PolicyLoss", -float(gain.dot(actor.ones)) / n)

            if critic is not None:
                errors = critic.forward(batch[4])[:, 0] - batch[5]
                critic.backward(errors[:, None] * (2 * float(algo.value_coeff) / n))
                note("ValueLoss", float(errors.dot(errors)) / n)

            note("GradNorm", check_gradient_norm(adam.clip(algo.max_grad_norm)))
            note("LearningRate", adam.rate)
            adam.step()
