"""Learning from an expert's episodes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlkit import logger
from rlkit.actors.base import state_dim_of
from rlkit.algos.losses.term import LossTerm
from rlkit.checks import InputError, check_float, check_int, check_limit, check_positive
from rlkit.data.minibatches import minibatches, take_steps
from rlkit.data.paths import PathBatch
from rlkit.data.samples_data import steps_as_tensors
from rlkit.networks.distributions import Joint, central_action
from rlkit.networks.modules import evaluation_mode
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.run.context import current
from rlkit.tracing.units import traceable
from rlkit.types import Path, SamplesData, Schedule


class ImitationLoss(LossTerm):
    """How far the policy is from the expert, on a minibatch of the expert's steps.

    That is the squared distance of the mean action in real columns, so the policy keeps its own
    noise, and minus the log-probability in discrete ones. The label is a path's `expert_actions`,
    or else its `actions`. `validation_share` of the paths are held out, for `<name>ValidationLoss`.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        weight: Schedule = 1.0,
        minibatch_size: int = 256,
        validation_share: float = 0.1,
        name: str = "Imitation",
    ) -> None:
        super().__init__(name, self._on_a_minibatch, weight)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        check_limit("minibatch_size", self.minibatch_size, "drawn_steps")
        n_held = math.ceil(check_float("validation_share", validation_share, 0, 1) * len(paths))
        if len(paths) <= n_held:
            raise InputError(
                f"{len(paths)} paths leave none to learn from; add some, or lower validation_share"
            )
        # Whole paths are held out, because neighbouring steps are nearly the same.
        held = set(np.linspace(0, len(paths) - 1, n_held, dtype=int).tolist())
        self._training = _steps([path for i, path in enumerate(paths) if i not in held])
        self._validation = _steps([paths[i] for i in sorted(held)]) if held else None

    @staticmethod
    @traceable
    def distance(policy: StochasticPolicy, batch: SamplesData) -> Tensor:
        """The same loss on any batch that has the expert's flat actions as `labels`."""
        return _distance(policy, batch)

    def check_policy(self, policy: StochasticPolicy) -> None:
        for key, space in (
            ("observations", policy.observation_space),
            ("labels", policy.action_space),
        ):
            if (shape := tuple(self._training[key].shape[1:])) != (space.flat_dim,):
                raise InputError(
                    f"the expert's {key} have the shape {shape}, not ({space.flat_dim},)"
                )

    def _minibatches(self, policy: StochasticPolicy) -> Iterator[SamplesData]:
        with current().learners.alone():  # each learner has all the expert's steps
            return minibatches(self._training, self.minibatch_size, state_dim_of(policy) > 0)

    @traceable
    def _on_a_minibatch(self, policy: StochasticPolicy, _: SamplesData) -> Tensor:
        if state_dim_of(policy):  # it needs whole sequences
            return _distance(policy, next(self._minibatches(policy)))
        rows = torch.randint(len(self._training["labels"]), (self.minibatch_size,))
        return _distance(policy, take_steps(self._training, rows))

    @torch.no_grad()
    def extra_columns(self, policy: StochasticPolicy) -> dict[str, float]:
        if self._validation is None:
            return {}
        with evaluation_mode(policy):
            return {f"{self.name}ValidationLoss": float(_distance(policy, self._validation))}

    def pretrain(
        self, policy: StochasticPolicy, n_epochs: int = 20, learning_rate: float = 1e-3
    ) -> dict[str, np.ndarray]:
        """Pure cloning by Adam, after showing the expert's observations to the policy's statistics.

        Returns each epoch's `<name>Loss` and `<name>ValidationLoss`, which it also prints.
        """
        self.check_policy(policy)
        optimizer = torch.optim.Adam(
            policy.parameters(), check_positive("learning_rate", learning_rate)
        )
        step = GradientStep(partial(_distance, policy), optimizer, name=None)
        epochs, history = range(check_int("n_epochs", n_epochs)), []
        alone = (
            current().learners.alone
        )  # each does the same, and `train` takes learner 0's weights
        if policy.obs_stats is not None:
            with alone():
                policy.obs_stats.update(self._training["observations"])
        for epoch in epochs:
            with alone():
                losses = [step(batch) for batch in self._minibatches(policy)]
            history.append(
                {f"{self.name}Loss": float(np.mean(losses))} | self.extra_columns(policy)
            )
            logger.log(
                f"epoch {epoch} | " + ", ".join(f"{k} {v:.5g}" for k, v in history[-1].items())
            )
        return {name: np.array([row[name] for row in history]) for name in history[0]}


def _steps(paths: list[Path]) -> SamplesData:
    keys = "observations", "actions"
    columns = [{key: np.asarray(path[key]) for key in keys} for path in paths]
    for steps, path in zip(columns, paths, strict=True):
        steps["labels"] = np.asarray(path.get("expert_actions", path["actions"]), np.float32)
    batch = PathBatch(columns)
    joined = steps_as_tensors({**batch.steps, "path_index": batch.path_index}, torch.device("cpu"))
    if not {*keys, "labels"} <= joined.keys():
        raise InputError("each path needs flat observations and actions, with a row for each step")
    return joined


@traceable
def _distance(policy: StochasticPolicy, batch: SamplesData) -> Tensor:
    dist = policy.distribution(batch)
    labels = batch["labels"].to(next(policy.parameters()))
    if isinstance(dist, Joint):
        pieces = zip(
            dist.factors, labels.split(dist.sizes, 1), policy.action_space.parts(), strict=True
        )
    else:
        pieces = zip([dist], [labels], policy.action_space.parts()[:1], strict=True)
    losses = [
        (central_action(factor) - label).square().sum(1)
        if part.kind == "real"
        else -factor.log_prob(label)
        for factor, label, part in pieces
    ]
    return torch.stack(losses).sum(0).mean()
