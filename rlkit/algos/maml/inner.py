"""MAML's inner loop: adapting a policy to each of several tasks, on any sampler's paths.

weights' = weights - rate * gradient of the inner loss on the task's batch

A batch is what `AdvantageEstimator.process` gives, with `old_log_prob` from `add_old_log_prob`.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from rlkit.algos.maml.groups import TaskGroup, make_groups, task_mean
from rlkit.algos.maml.replay import replay_for_tasks
from rlkit.checks import InputError
from rlkit.envs.copies.env_set import rows_of_instance
from rlkit.envs.recipe import EnvRecipe
from rlkit.limits import LIMITS
from rlkit.networks.divergence import kl_between, probability_ratio
from rlkit.networks.modules import Weights, evaluation_mode, trainable_weights
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.conjugate_gradient import Product, flat_gradient, hessian_product
from rlkit.types import SamplesData

INNER_LOSSES = ("ratio", "log_likelihood")
PAPER_ESTIMATES = {
    "discount": 0.99,
    "gae_lambda": 1.0,
    "center_adv": True,
    "bootstrap_truncated": False,
}

# A number for one task, from its adapted weights, its batches, and the weights that drew those.
# Each of the three has an entry from before each inner step, and one from after the last.
OfTask = Callable[[list[Weights], list[SamplesData], list[Weights]], Tensor]


def default_n_envs(env: EnvRecipe, n_tasks: int, paths_per_task: int, n_learners: int = 1) -> int:
    """The most envs that all get the same number of episodes: up to 10 single ones for each task,
    or up to 100 rows of a vector env. A vector env that is already made has its own number."""
    if n_rows := rows_of_instance(env, n_learners):
        if n_rows % n_tasks:
            raise InputError(
                f"the vector env has {n_rows} rows, which cannot be split evenly among {n_tasks} "
                "tasks; give make_vec_env a function of num_envs"
            )
        return n_rows
    max_per_task = min(100 if env.origin.n_shards else 10, LIMITS["n_envs"] // n_tasks or 1)
    return n_tasks * max(n for n in range(1, max_per_task + 1) if paths_per_task % n == 0)


@dataclass
class InnerLoop:
    """Takes the inner steps. With `first_order`, their gradients count as constants."""

    policy: StochasticPolicy
    loss_kind: str = "ratio"
    first_order: bool = False
    _not_saved = ("can_vmap",)
    can_vmap: bool | None = field(default=None, compare=False)  # found on first use

    def start(self, n_tasks: int) -> list[Weights]:
        """Each task's weights before it adapts."""
        weights = trainable_weights(self.policy)
        return [{name: weight.detach().clone() for name, weight in weights.items()}] * n_tasks

    def loss(self, weights: Weights, batch: SamplesData) -> Tensor:
        """One task's inner loss. Where the batch was drawn, its kinds differ only in Hessian."""
        dist = self.policy.distribution(batch, weights)
        is_ratio = self.loss_kind == "ratio"
        score = probability_ratio(dist, batch) if is_ratio else dist.log_prob(batch["actions"])
        return -task_mean(score * batch["advantages"], batch)

    def step(self, weights: Weights, batch: SamplesData, rate: float) -> Weights:
        """One task's weights after a step on its batch."""
        at = {name: w.detach() if self.first_order else w for name, w in weights.items()}
        gradient = (torch.func.grad if self.can_vmap else _by_autograd)(self.loss)(at, batch)
        return {name: weight - rate * gradient[name] for name, weight in weights.items()}

    def trajectory(self, batches: Sequence[SamplesData], rate: float) -> list[Weights]:
        """One task's weights before each step and after all, as functions of the policy's own."""
        weights = [trainable_weights(self.policy)]
        for batch in batches:
            weights.append(self.step(weights[-1], batch, rate))
        return weights

    @torch.no_grad()
    def advance(
        self, weights: list[Weights], batches: list[SamplesData], rate: float
    ) -> list[Weights]:
        """Each task's weights after one step on its own batch, to sample with."""
        adapted = []
        with evaluation_mode(self.policy):
            for group in self.groups([batches], [weights]):
                stacked = group.map(partial(self.step, rate=rate), *group.weights, *group.batches)
                adapted += group.split(stacked)
        return adapted

    def mean_over_tasks(self, groups: list[TaskGroup], rate: float, function: OfTask) -> Tensor:
        """The mean of `function`, whose gradient goes through the inner steps to the policy."""
        of_group = partial(self._of_group, rate, function)
        with evaluation_mode(self.policy):
            if not torch.is_grad_enabled() and (replay := replay_for_tasks(of_group, groups)):
                return replay().mean(0)
            by_task = [of_group(g) if g.size > 1 else of_group(g)[None] for g in groups]
        return torch.cat(by_task).mean(0)

    def mean_kl(self, groups: list[TaskGroup], rate: float) -> Tensor:
        """The mean KL divergence of the adapted policies from those that drew the last batches."""
        return self.mean_over_tasks(groups, rate, lambda w, b, old: self.kl(w[-1], b[-1], old[-1]))

    def _of_group(self, rate: float, function: OfTask, group: TaskGroup) -> Tensor:
        trajectory = self._suited_to(group).trajectory

        def of_task(batches: list[SamplesData], old_weights: list[Weights]) -> Tensor:
            return function(trajectory(batches[:-1], rate), batches, old_weights)

        return group.map(of_task, group.batches, group.weights)

    def _suited_to(self, group: TaskGroup) -> Self:
        """This loop, or for a single task one without `torch.func`, which can be recorded."""
        return self if group.size > 1 else replace(self, can_vmap=False)

    def fisher_product(self, groups: list[TaskGroup], rate: float) -> Product:
        """v -> F v, for the Hessian F of the adapted policies' mean KL divergence."""
        n_tasks = sum(group.size for group in groups)
        weights = torch.cat([w.detach().ravel() for w in trainable_weights(self.policy).values()])
        direction = torch.arange(len(weights)).to(weights).sin()  # on which a replay is checked
        with evaluation_mode(self.policy), torch.enable_grad():
            replay = replay_for_tasks(
                lambda task, v: self._group_product(task, rate)(v), groups, direction
            )
            if replay is not None:
                return lambda v: replay(v).mean(0)
            products = [self._group_product(group, rate) for group in groups]
        return lambda v: torch.stack([product(v) for product in products]).sum(0) / n_tasks

    def _group_product(self, group: TaskGroup, rate: float) -> Product:
        # The KL has no gradient where it is 0, so its Hessian is J' F J: J is the Jacobian of the
        # inner steps, and F the adapted policy's Fisher matrix. That spares third derivatives.
        params = list(trainable_weights(self.policy).values())
        trajectory = self._suited_to(group).trajectory
        adapted = group.map(lambda batches: trajectory(batches[:-1], rate)[-1], group.batches)
        flat = torch.cat([weight.ravel() for weight in adapted.values()])
        u = torch.zeros_like(flat, requires_grad=True)
        transposed = flat_gradient(flat @ u, params, create_graph=True)  # J' u

        old = group.weights[-1]
        free = {name: weight.clone().requires_grad_() for name, weight in old.items()}
        kls = group.map(self.kl, free, group.batches[-1], old)
        fisher = hessian_product([kls.sum], list(free.values()))

        def product(vector: Tensor) -> Tensor:
            pushed = flat_gradient(transposed @ vector, [u], retain_graph=True)  # J v
            return flat_gradient(flat @ fisher(pushed), params, retain_graph=True)

        return product

    def kl(self, weights: Weights, batch: SamplesData, old_weights: Weights) -> Tensor:
        """One task's mean KL(the policy with `old_weights`, the policy with `weights`)."""
        old, new = (self.policy.distribution(batch, each) for each in (old_weights, weights))
        return task_mean(kl_between(old, new, batch["actions"]), batch)

    def groups(
        self, batches: Sequence[Sequence[SamplesData]], weights: Sequence[Sequence[Weights]]
    ) -> list[TaskGroup]:
        """Group the tasks for batched calls. Both arguments are indexed [step][task]."""
        if self.can_vmap is None:
            self.can_vmap = self._runs_under_vmap(batches[0][0], weights[0][0])
        return make_groups(batches, weights, self.can_vmap)

    def _runs_under_vmap(self, batch: SamplesData, weights: Weights) -> bool:
        """A policy that branches on values, or has a layer such as nn.GRU, goes task by task.

        A layer may fail in just one of the two uses: with each task's own weights, as in `advance`,
        or with the policy's for all tasks and differentiated again, as in `mean_over_tasks`.
        """
        trial, group = (
            replace(self, can_vmap=True),
            TaskGroup.of([[batch] * 2] * 2, [[weights] * 2] * 2),
        )
        try:
            with torch.enable_grad(), evaluation_mode(self.policy), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's remarks on a way that may not be taken
                group.map(partial(trial.step, rate=0.0), group.weights[0], group.batches[0])
                kl = trial.mean_over_tasks(
                    [group], 0.0, lambda w, b, old: self.kl(w[1], b[1], old[1])
                )
                flat_gradient(kl, list(trainable_weights(self.policy).values()))
        except RuntimeError:
            return False
        return True


def _by_autograd(loss: Callable[..., Tensor]) -> Callable[[Weights, SamplesData], Weights]:
    """Make the loss's gradient function by autograd, for layers that `torch.func` cannot take."""

    def gradient(weights: Weights, batch: SamplesData) -> Weights:
        is_nested = torch.is_grad_enabled() and any(w.requires_grad for w in weights.values())
        with torch.enable_grad():
            at = {k: w if is_nested else w.detach().requires_grad_() for k, w in weights.items()}
            gradients = torch.autograd.grad(
                loss(at, batch), list(at.values()), create_graph=is_nested, materialize_grads=True
            )
        return dict(zip(at, gradients, strict=True))

    return gradient
