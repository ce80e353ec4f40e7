"""A round of DQN's updates, without autograd."""

from typing import Any

import numpy as np

from rlkit.algos.first_order import check_gradient_norm
from rlkit.optimizers.flat import Flat, FlatMLP, flat_adam, is_plain, is_plain_adam
from rlkit.policies.masks import MASKED_LOGIT
from rlkit.policies.networks import to_numpy
from rlkit.policies.numpy_actor import OBS_CLIP
from rlkit.policies.q_policy import MLPQPolicy


def has_plain_parts(algo: Any) -> bool:
    return (
        is_plain(algo.policy, MLPQPolicy)
        and is_plain_adam(algo.optimizer, list(algo.policy.parameters()))
        and type(algo.target) is MLPQPolicy
        and algo.target is not algo.policy
        and "q_values" not in vars(algo.target)
        and algo.target._is_as_built()
    )


class _Values:
    """`q_values` of an MLPQPolicy with the weights in `values`."""

    def __init__(self, policy: Any, values: Flat, gradient: Flat) -> None:
        self.network = FlatMLP(policy.network, values, gradient)
        self.value = policy.value and FlatMLP(policy.value, values, gradient)
        self.mask, self.dtype = policy._mask, values.vector.dtype
        like, stats = next(policy.parameters()), policy.obs_stats
        self.affine = stats and [to_numpy(part) for part in stats.affine(like.dtype)]

    def forward(self, observations: np.ndarray) -> np.ndarray:
        x = observations.astype(self.dtype, copy=False)
        if self.affine:
            x = np.minimum(np.maximum((x - self.affine[0]) * self.affine[1], -OBS_CLIP), OBS_CLIP)
        q = self.network.forward(x)
        if self.value:
            q += self.value.forward(x) - q.sum(1, keepdims=True) / q.shape[1]
        return q if self.mask is None else np.where(x[:, self.mask] != 0, q, MASKED_LOGIT)

    def backward(self, delta: np.ndarray) -> None:
        if self.value:
            total = delta.sum(1, keepdims=True)
            self.value.backward(total)
            delta = delta - total / delta.shape[1]
        self.network.backward(delta)


def _frozen(policy: Any) -> _Values:
    weights = list(policy.parameters())
    flat = Flat(weights, weights)
    return _Values(policy, flat, flat)


def closed_form_updates(algo: Any, n_updates: int, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """`algo.optimize_policy` on so many minibatches. Returns the last."""
    with flat_adam(algo.optimizer) as adam:
        online, target = _Values(algo.policy, adam.values, adam.gradient), _frozen(algo.target)
        for _ in range(n_updates):
            steps = algo._draw_minibatch()
            each = np.arange(len(steps["rewards"]))
            if algo.total_updates % algo.target_interval == 0:
                adam.hand_back()
                algo.target.load_state_dict(algo.policy.state_dict())
                target = _frozen(algo.target)
            values = target.forward(steps["next_observations"])
            choosing = online.forward(steps["next_observations"]) if algo.double else values
            best = values[each, choosing.argmax(1)]
            targets = steps["rewards"] + steps["discounts"] * best * (best != MASKED_LOGIT)

            values, actions = online.forward(steps["observations"]), steps["actions"].argmax(1)
            taken = values[each, actions]
            errors = taken - targets
            slopes = np.minimum(np.maximum(errors, -algo.huber_delta), algo.huber_delta)
            delta = np.zeros_like(values)
            delta[each, actions] = steps["weights"] * slopes / len(each)
            online.backward(delta)
            check_gradient_norm(adam.clip(algo.max_grad_norm))
            adam.step()

            algo.replay.update_priorities(steps["indices"], abs(errors))
            loss = float((slopes * (errors - slopes / 2)).dot(steps["weights"])) / len(each)
            rows.append({"Loss": loss, "AverageQ": float(taken.sum()) / len(each)})
            algo.total_updates += 1
    return steps
