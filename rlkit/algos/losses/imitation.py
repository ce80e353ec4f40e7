"""Learning from an expert's episodes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import logger
from rlkit.actors.base import ActsThroughActor, make_actor
from rlkit.algos.losses.term import LossTerm
from rlkit.checks import InputError, check_float, check_int, check_limit, check_positive
from rlkit.envs.recipe import make_env
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.optimizers.minibatches import minibatches, take_steps
from rlkit.policies.distributions import Product, central_action
from rlkit.policies.networks import evaluation_mode
from rlkit.policies.random import RandomPolicy
from rlkit.policies.recurrent import RecurrentPolicy
from rlkit.run.keys import Keys
from rlkit.samplers.evaluation import sample_episodes
from rlkit.samplers.vectorized import check_policy
from rlkit.tracing.marks import traceable
from rlkit.training.samples_data import concatenate_paths
from rlkit.types import Actor, Infos, Path, SamplesData, Schedule


class ImitationLoss(LossTerm):
    """How far the policy is from the expert, on a minibatch of the expert's steps.

    That is the squared distance of the mean action in real columns, so the policy keeps its own
    noise, and minus the log-probability in discrete ones. The label is a path's `expert_actions`,
    or else its `actions`. `validation_share` of the paths are held out, for `<name>ValidationLoss`.
    """

    _keys = Keys(fixed={"training": "_training", "validation": "_validation"})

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

    def _check(self, policy: Any) -> None:
        for key, space in (
            ("observations", policy.observation_space),
            ("labels", policy.action_space),
        ):
            if (shape := tuple(self._training[key].shape[1:])) != (space.flat_dim,):
                raise InputError(
                    f"the expert's {key} have the shape {shape}, not ({space.flat_dim},)"
                )

    def _minibatches(self, policy: Any) -> Any:
        return minibatches(self._training, self.minibatch_size, isinstance(policy, RecurrentPolicy))

    @traceable
    def _on_a_minibatch(self, policy: Any, _: SamplesData) -> Tensor:
        if isinstance(policy, RecurrentPolicy):
            return _distance(policy, next(self._minibatches(policy)))
        rows = torch.randint(len(self._training["labels"]), (self.minibatch_size,))
        return _distance(policy, take_steps(self._training, rows))

    @torch.no_grad()
    def _columns(self, policy: Any) -> dict[str, float]:
        if self._validation is None:
            return {}
        with evaluation_mode(policy):
            return {f"{self.name}ValidationLoss": float(_distance(policy, self._validation))}

    def pretrain(
        self, policy: Any, n_epochs: int = 20, learning_rate: float = 1e-3
    ) -> dict[str, np.ndarray]:
        """Pure cloning by Adam, after showing the expert's observations to the policy's statistics.

        Returns each epoch's `<name>Loss` and `<name>ValidationLoss`, which it also prints.
        """
        self._check(policy)
        optimizer = torch.optim.Adam(
            policy.parameters(), check_positive("learning_rate", learning_rate)
        )
        step = GradientStep(partial(_distance, policy), optimizer, name=None)
        epochs, history = range(check_int("n_epochs", n_epochs)), []
        if policy.obs_stats is not None:
            policy.obs_stats.update(self._training["observations"])
        for epoch in epochs:
            losses = [step(batch) for batch in self._minibatches(policy)]
            history.append({f"{self.name}Loss": float(np.mean(losses))} | self._columns(policy))
            logger.log(
                f"epoch {epoch} | " + ", ".join(f"{k} {v:.5g}" for k, v in history[-1].items())
            )
        return {name: np.array([row[name] for row in history]) for name in history[0]}


def _steps(paths: list[Path]) -> SamplesData:
    keys = "observations", "actions"
    own = [{key: np.asarray(path[key]) for key in keys} for path in paths]
    for steps, path in zip(own, paths, strict=True):
        steps["labels"] = np.asarray(path.get("expert_actions", path["actions"]), np.float32)
    joined = concatenate_paths(own, "cpu")
    if not {*keys, "labels"} <= joined.keys():
        raise InputError("each path needs flat observations and actions, with a row for each step")
    return joined


@traceable
def _distance(policy: Any, batch: SamplesData) -> Tensor:
    dist = policy.distribution(batch)
    labels = batch["labels"].to(next(policy.parameters()))
    if isinstance(dist, Product):
        pieces = zip(dist.factors, labels.split(dist.sizes, 1), policy._parts, strict=True)
    else:
        pieces = zip([dist], [labels], policy._parts[:1], strict=True)
    losses = [
        (central_action(factor) - own).square().sum(1)
        if part.kind == "real"
        else -factor.log_prob(own)
        for factor, own, part in pieces
    ]
    return torch.stack(losses).sum(0).mean()


def collect_demonstrations(
    env: Any,
    expert: Any,
    n_episodes: int = 20,
    noise: float = 0.1,
    min_return: float | None = None,
    *,
    max_path_length: int | None = None,
    seed: int | None = None,
) -> list[Path]:
    """Those of `n_episodes` episodes of a disturbed expert that reach `min_return`.

    The expert's own action is kept as `expert_actions`. The one taken has Gaussian noise of
    deviation `noise` in real columns, and with probability `noise` is random in discrete ones. The
    expert then shows how to recover, which a clone needs (Laskey et al., 2017).
    """
    env = make_env(env)
    disturbed = _Disturbed(check_policy(expert, env.spec), env.spec, check_float("noise", noise, 0))
    least = -math.inf if min_return is None else check_float("min_return", min_return)
    paths = sample_episodes(
        env, disturbed, check_int("n_episodes", n_episodes), max_path_length, False, seed
    )
    returns = [path["rewards"].sum() for path in paths]
    if max(returns) < least:
        raise InputError(f"no episode reached min_return={least:g}; the best got {max(returns):g}")
    return [
        path | {"expert_actions": path["agent_infos"].pop("expert_actions")}
        for path, own in zip(paths, returns, strict=True)
        if own >= least
    ]


class _Disturbed(ActsThroughActor, Actor):
    """A policy that is its own actor."""

    def __init__(self, expert: Any, env_spec: Any, noise: float) -> None:
        self.env_spec, self.noise = env_spec, noise
        self.expert = make_actor(expert, env_spec, deterministic=True)
        self.random = RandomPolicy(env_spec).__rlkit_actor__(False)
        self.parts, self.size = self.action_space.parts(), self.action_space.flat_dim
        self.noise_dim = 2 * self.size + 1 + self.expert.noise_dim
        self.global_generators = self.expert.global_generators

    def __rlkit_actor__(self, deterministic: bool, params: Any = None) -> Actor:
        return self

    def start(self, envs: np.ndarray) -> None:
        self.expert.start(envs)

    def begin_episode(self, env: int, state: np.ndarray | None = None) -> None:
        self.expert.begin_episode(env, state)

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        draws = (
            self.random.draw_noise(rng, n),
            rng.standard_normal((n, self.size)),
            rng.random((n, 1)),
            self.expert.draw_noise(rng, n),
        )
        return np.concatenate(draws, 1)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        uniform, normal, coin, own = np.split(
            noise, [self.size, 2 * self.size, 2 * self.size + 1], 1
        )
        clean = self.expert.act(obs, own, envs)[0]
        clean = self.action_space.flatten_n(self.action_space.to_values(clean, clip=True))
        actions = np.where(coin < self.noise, self.random.act(obs, uniform, envs)[0], clean)
        for kind, columns in self.parts:
            if kind == "real":
                actions[:, columns] = (clean + self.noise * normal)[:, columns]
        return actions, {"expert_actions": clean}
