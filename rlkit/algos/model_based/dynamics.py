"""An ensemble of networks that learn what an env does next."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit.algos.model_based.imagination import Imagination
from rlkit.checks import InputError, check_int, check_positive
from rlkit.data.paths import PathBatch
from rlkit.data.samples_data import as_tensor
from rlkit.envs.recipe import EnvRecipe, as_spec
from rlkit.envs.spaces import FlatSpace
from rlkit.envs.spec import EnvSpec
from rlkit.networks.encoders.mlp import activate, check_nonlinearity, check_sizes, check_weights
from rlkit.networks.modules import evaluation_mode, to_numpy
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import traceable
from rlkit.types import Array, Path

_IMPROVEMENT = 0.99  # a held-out error counts as better if it is below this share of the best
_CHUNK = 4096  # rows in one pass, so that a large batch fits in memory


class DynamicsEnsemble(BuiltInModule):
    """`n_models` perceptrons that predict the standardised change of the observation, s' - s, from
    the standardised observation and action. All are trained and run as one batched product.

    learning_rate, minibatch_size: Adam's step size, and the steps that a member sees in one.
    holdout_share: the share of the steps that each member is tested on, and never trained on.
    patience: stop after this many epochs in which no member's held-out error has fallen by 1%.
    max_epochs: stop after this many in any case.
    """

    input_mean: Tensor
    input_std: Tensor
    change_mean: Tensor
    change_std: Tensor
    holdout_seed: Tensor
    action_bounds: Tensor

    def __init__(
        self,
        env_spec: EnvSpec | EnvRecipe,
        n_models: int = 5,
        hidden_sizes: Sequence[int] = (200, 200),
        hidden_nonlinearity: Any = "silu",
        *,
        learning_rate: float = 1e-3,
        minibatch_size: int = 256,
        holdout_share: float = 0.2,
        patience: int = 3,
        max_epochs: int = 100,
    ) -> None:
        super().__init__()
        self.env_spec = as_spec(env_spec)
        observations, actions = self.env_spec.observation_space, self.env_spec.action_space
        leaves = [leaf for leaf, _ in observations.leaves()]
        if not all(isinstance(leaf, spaces.Box) and leaf.low.dtype.kind == "f" for leaf in leaves):
            raise InputError(
                f"DynamicsEnsemble predicts real numbers, and cannot predict {observations}"
            )
        self.n_models = check_int("n_models", n_models)
        sizes = check_sizes("hidden_sizes", hidden_sizes)
        self.nonlinearity = check_nonlinearity(hidden_nonlinearity)
        self.learning_rate = check_positive("learning_rate", learning_rate)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        self.holdout_share = check_positive("holdout_share", holdout_share, at_most=0.5)
        self.patience = check_int("patience", patience)
        self.max_epochs = check_int("max_epochs", max_epochs)

        n_inputs = observations.flat_dim + actions.flat_dim
        shapes = list(pairwise([n_inputs, *sizes, observations.flat_dim]))
        check_weights(self.n_models * sum(map(math.prod, shapes)))
        self.weights = nn.ParameterList(
            torch.randn(self.n_models, *shape) / math.sqrt(shape[0]) for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(self.n_models, 1, n) for _, n in shapes)
        for name, size in ("input", n_inputs), ("change", observations.flat_dim):
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))
        self.register_buffer("holdout_seed", torch.randint(2**31, ()))
        self.register_buffer("action_bounds", _flat_bounds(actions), persistent=False)
        names = "n_models learning_rate minibatch_size holdout_share patience max_epochs"
        self._built_with(
            hidden_sizes=sizes,
            hidden_nonlinearity=self.nonlinearity,
            **{name: getattr(self, name) for name in names.split()},
        )

    @traceable
    def forward(self, inputs: Tensor) -> Tensor:
        """From (n_models, N, obs_dim + action_dim) to (n_models, N, obs_dim), both standardised."""
        x = inputs
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (activate(self.nonlinearity, x) if index else x) @ weight + bias
        return x

    # Predicting

    def predict(
        self, observations: Array, actions: Array, members: Array | None = None
    ) -> np.ndarray:
        """Each member's next observations, (n_models, N, obs_dim), in the env's own units.

        The arguments are flat, as paths hold them, and actions are clipped as the env gets them.
        With `members` (N,), each row goes through that member alone, and this gives (N, obs_dim).
        """
        joined = self._joined(observations, actions)
        inputs, obs = self._standardized(joined), joined[:, : len(self.change_mean)]
        if members is None:
            changes = self._outputs(inputs.expand(self.n_models, -1, -1))
        else:
            # The members' rows lie side by side, padded to one length, for one batched product.
            is_its = np.asarray(members) == np.arange(self.n_models)[:, None]
            if is_its.shape[1] != len(obs) or not is_its.any(0).all():
                raise InputError(
                    f"members needs a number from 0 to {self.n_models - 1} for each row"
                )
            places = (is_its.cumsum(1) - 1).T[is_its.T]
            grouped = inputs.new_zeros(self.n_models, places.max(initial=0) + 1, inputs.shape[1])
            grouped[members, places] = inputs
            changes = self._outputs(grouped)[members, places]
        return to_numpy(obs + self.change_mean + self.change_std * changes)

    def disagreement(self, observations: Array, actions: Array) -> np.ndarray:
        """Measure how far the members' predictions differ at each row, (N,).

        It is their standard deviation over that of the real changes, in the mean over the columns.
        """
        inputs = self._standardized(self._joined(observations, actions))
        changes = self._outputs(inputs.expand(self.n_models, -1, -1))
        return to_numpy(changes.std(0, correction=0).mean(1))

    def as_env(
        self,
        env: Any,
        reward_fn: Any = None,
        done_fn: Any = None,
        *,
        starts: Any = None,
        horizon: int | None = None,
        n_shards: int = 1,
    ) -> EnvRecipe:
        """A stand-in for `env` that a `VectorizedSampler` takes, and steps through these models.

        A row uses a random member at each step; or with a task, the member of that number.

        reward_fn: from flat observations, actions and next observations, (N, ...), to rewards (N,).
        done_fn: from next observations to whether the task ends, (N,). The defaults of both are
            the env's methods `reward` and `done`, or else those that rlkit has for that env.
        starts: observations (M, obs_dim) and their time steps (M,), from which paths draw their
            starts. By default, a path starts from a reset of the real env.
        horizon: end a path after this many imagined steps, as a time limit does.
        n_shards: the parts that the sampler's rows are split into. A worker holds whole shards.
        """
        return Imagination(self, env, reward_fn, done_fn, starts, horizon).recipe(n_shards)

    def _joined(self, observations: Array, actions: Array) -> Tensor:
        """The observations beside the clipped actions, (N, obs_dim + action_dim)."""
        obs, actions = (as_tensor(x).to(self.input_mean) for x in (observations, actions))
        sizes = len(self.change_mean), self.action_bounds.shape[1]
        if (obs.shape, actions.shape) != tuple((*obs.shape[:1], size) for size in sizes):
            raise InputError(
                f"the models take flat observations (N, {sizes[0]}) and actions (N, {sizes[1]}), "
                f"not {tuple(obs.shape)} and {tuple(actions.shape)}"
            )
        return torch.cat([obs, actions.clamp(*self.action_bounds)], 1)

    def _standardized(self, joined: Tensor) -> Tensor:
        return (joined - self.input_mean) / self.input_std

    @torch.no_grad()
    def _outputs(self, inputs: Tensor) -> Tensor:
        with evaluation_mode(self):
            return torch.cat([self(chunk) for chunk in inputs.split(_CHUNK, 1)], 1)

    # Learning

    def fit(self, paths: Sequence[Path]) -> dict[str, Any]:
        """Go on training on every step of these paths, and keep each member's best weights.

        Returns `holdout_errors` (n_models,), the mean squared errors of the standardised changes,
        and `n_epochs`. A member holds out the same steps again if more paths are appended.
        """
        inputs, targets = self._standardized_steps(paths)
        is_held_out = self._held_out(len(inputs))
        test_rows, test_shares = _padded_rows(is_held_out)
        test_inputs, test_targets = inputs[test_rows], targets[test_rows]

        def holdout_errors() -> Tensor:
            errors = (self._outputs(test_inputs) - test_targets).square().mean(2)
            return (errors * test_shares).sum(1)

        optimizer = Adam(self.parameters(), self.learning_rate, fused=True)
        step = GradientStep(self._loss, optimizer, name=None)
        best, best_weights = holdout_errors(), [w.detach().clone() for w in self.parameters()]
        n_epochs = n_stalled = 0
        while n_epochs < self.max_epochs and n_stalled < self.patience:
            for rows in self._minibatches(~is_held_out):
                step({"inputs": inputs[rows], "targets": targets[rows]})
            errors = holdout_errors()
            n_epochs += 1
            n_stalled = 0 if (errors < _IMPROVEMENT * best).any() else n_stalled + 1
            is_better, best = errors < best, best.fmin(errors)
            for kept, weight in zip(best_weights, self.parameters(), strict=True):
                kept[is_better] = weight.detach()[is_better]
        for kept, weight in zip(best_weights, self.parameters(), strict=True):
            weight.detach().copy_(kept)
        return {"holdout_errors": to_numpy(best), "n_epochs": n_epochs}

    @traceable
    def _loss(self, batch: dict[str, Tensor]) -> Tensor:
        return (self(batch["inputs"]) - batch["targets"]).square().mean()

    def _standardized_steps(self, paths: Sequence[Path]) -> tuple[Tensor, Tensor]:
        """Take the statistics of these steps, and give their inputs and changes, each (N, ...)."""
        batch = PathBatch() if isinstance(paths, dict) else PathBatch.from_paths(paths)
        if batch.n_steps < 2:
            raise InputError("fit takes a list of paths, with two steps at least")
        steps = batch.steps
        joined = self._joined(steps["observations"], steps["actions"])
        changes = as_tensor(batch.next_rows("observations") - steps["observations"]).to(joined)
        if not (joined.isfinite().all() and changes.isfinite().all()):
            raise InputError("the paths' observations and actions must be finite")
        # A column that never varies is passed in as it is, and its change is predicted exactly.
        self.input_mean[:], self.input_std[:] = joined.mean(0), _or_one(joined.std(0))
        self.change_mean[:], self.change_std[:] = changes.mean(0), changes.std(0)
        return self._standardized(joined), (changes - self.change_mean) / _or_one(self.change_std)

    def _held_out(self, n_steps: int) -> Tensor:
        """Whether each member holds out each step, (n_models, n_steps).

        It holds out one of the first two, so that it has a step to train on and one to test on.
        """
        draws = np.random.default_rng(int(self.holdout_seed)).random((n_steps, self.n_models))
        is_held_out = draws < self.holdout_share
        is_held_out[1] = ~is_held_out[0]
        return torch.as_tensor(is_held_out.T, device=self.input_mean.device)

    def _minibatches(self, is_trained_on: Tensor) -> Tensor:
        """An epoch's rows, (minibatches, n_models, size), in an order of each member's own. The
        last minibatch is filled up from the first ones."""
        by_member = [is_its.nonzero()[:, 0] for is_its in is_trained_on]
        n_rows = max(map(len, by_member))
        size = min(self.minibatch_size, n_rows)
        places = torch.arange(math.ceil(n_rows / size) * size)
        orders = [rows[torch.randperm(len(rows))[places % len(rows)]] for rows in by_member]
        return torch.stack(orders).view(self.n_models, -1, size).transpose(0, 1)


def _padded_rows(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Each member's chosen rows, (n_models, most), and their shares of its mean: 0 for padding."""
    counts = is_chosen.sum(1, keepdim=True)
    rows = (~is_chosen).byte().argsort(dim=1, stable=True)[:, : int(counts.max())]
    return rows, is_chosen.gather(1, rows) / counts


def _or_one(std: Tensor) -> Tensor:
    return std.where(std > 1e-12, 1)


def _flat_bounds(space: FlatSpace) -> Tensor:
    """The lowest and the highest value of each column of a flat action, (2, action_dim)."""
    bounds = torch.tensor([[0.0], [1.0]]).repeat(1, space.flat_dim)
    for leaf, columns in space.leaves():
        if isinstance(leaf, spaces.Box):
            bounds[:, columns] = torch.tensor(np.array([leaf.low.ravel(), leaf.high.ravel()]))
    return bounds
