"""Distributions over flat actions."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch import distributions as td

from rlkit.checks import InputError
from rlkit.envs.spaces import Part
from rlkit.envs.wrappers.masks import MASKED_LOGIT
from rlkit.tracing.marks import Untraceable

_Kind = TypeVar("_Kind", bound=td.Distribution)


class Joint(td.Distribution):
    """Independent distributions over neighbouring columns."""

    def __init__(self, factors: Sequence[td.Distribution]) -> None:
        self.factors = list(factors)
        self.sizes = [factor.event_shape[0] for factor in factors]
        super().__init__(factors[0].batch_shape, torch.Size([sum(self.sizes)]), False)

    @property
    def arg_constraints(self) -> dict[str, td.constraints.Constraint]:
        return {}

    @property
    def mean(self) -> Tensor:
        return torch.cat([factor.mean for factor in self.factors], -1)

    @property
    def mode(self) -> Tensor:
        return torch.cat([factor.mode.to(factor.mean) for factor in self.factors], -1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.cat([factor.sample(tuple(sample_shape)) for factor in self.factors], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.factors, value.split(self.sizes, -1), strict=True)
        return torch.stack([factor.log_prob(part) for factor, part in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([factor.entropy() for factor in self.factors]).sum(0)


@td.register_kl(Joint, Joint)
def _joint_kl(p: Joint, q: Joint) -> Tensor:
    pairs = zip(p.factors, q.factors, strict=True)
    return torch.stack([td.kl_divergence(*pair) for pair in pairs]).sum(0)


class DiagonalGaussian(td.Independent):
    """Independent normal columns. Its `log_prob` takes fewer operations than torch's."""

    log_std: Tensor | None = None  # as the network gave it: log(exp(x)) is not x to the last bit

    def log_prob(self, value: Tensor) -> Tensor:
        normal = self.base_dist
        z = (value - normal.loc) / normal.scale
        constant = 0.5 * math.log(2 * math.pi) * z.shape[-1]
        return -0.5 * z.square().sum(-1) - (normal.scale.log().sum(-1) + constant)

    def expand(self, batch_shape: Any, _instance: Any = None) -> td.Independent:
        return td.Independent(self.base_dist, 1, False).expand(batch_shape)


class PointMass(td.Distribution):
    """A deterministic policy's actions, (N, action_dim). It has no density."""

    def __init__(self, actions: Tensor) -> None:
        self.actions = actions
        super().__init__(actions.shape[:-1], actions.shape[-1:], False)

    @property
    def arg_constraints(self) -> dict[str, td.constraints.Constraint]:
        return {}

    @property
    def mean(self) -> Tensor:
        return self.actions

    mode = mean

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.actions.detach().expand(*sample_shape, *self.actions.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        raise InputError(
            "a deterministic policy gives its actions no probability; train it with TD3 or DDPG"
        )


class Categorical(td.OneHotCategorical):
    """A categorical distribution over one-hot rows. Make one with `categorical`."""

    @cached_property
    def scores(self) -> Tensor:
        """The logits, or any that differ from them by a constant in each row."""
        return self.logits

    @cached_property
    def mode(self) -> Tensor:
        return one_hot_of_largest(self.scores)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.logits * value).sum(-1)


def categorical(scores: Tensor, is_checked: bool = True, **known: Tensor) -> Categorical:
    """softmax(scores), for scores (N, n). `known` gives properties that need not be computed.

    Without `is_checked`, a nan is left for the loss or the actor to find. That spares acting the
    normalisation, which only the check needs.
    """
    dist = object.__new__(Categorical)
    vars(dist)["_categorical"] = td.Categorical(logits=scores, validate_args=is_checked and None)
    td.Distribution.__init__(dist, scores.shape[:-1], scores.shape[-1:], validate_args=False)
    vars(dist).update(known, scores=scores)
    return dist


def _scores(dist: td.OneHotCategorical) -> Tensor:
    return dist.scores if isinstance(dist, Categorical) else dist.logits


def one_hot_of_largest(scores: Tensor) -> Tensor:
    columns = torch.arange(scores.shape[-1], device=scores.device)
    return (columns == scores.argmax(-1, keepdim=True)).to(scores)


class Bernoulli(td.Bernoulli):
    """A Bernoulli distribution that takes actions of any dtype, and whose mode is never nan."""

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.to(self.logits))

    @property
    def mode(self) -> Tensor:
        return (self.logits > 0).to(self.logits)


# torch's own forms go through probabilities, and are infinite once one of them rounds to 0 or 1.
@td.register_kl(Categorical, Categorical)
def _categorical_kl(p: Categorical, q: Categorical) -> Tensor:
    return (p.probs * (p.logits - q.logits)).sum(-1)


@td.register_kl(Bernoulli, Bernoulli)
def _bernoulli_kl(p: Bernoulli, q: Bernoulli) -> Tensor:
    softplus = torch.nn.functional.softplus
    return p.probs * (p.logits - q.logits) - softplus(p.logits) + softplus(q.logits)


def conform(made: object, parts: list[Part], n: int) -> td.Distribution:
    """What a policy's `forward` returned, as a distribution over n flat actions."""
    if not isinstance(made, td.Distribution):
        raise InputError(f"forward must return a torch Distribution, not a {type(made).__name__}")
    dist, size = made, parts[-1].columns.stop
    kinds = {part.kind for part in parts}
    if isinstance(dist, td.Categorical):
        logits = dist.logits.clamp(min=-1e30)  # 0 * -inf would be nan
        rows = logits.unbind(1) if logits.ndim == 3 else [logits]
        choices = [categorical(row) for row in rows]
        dist = choices[0] if len(choices) == 1 else Joint(choices)
    elif len(dist.batch_shape) == 2 and not dist.event_shape:
        dist = td.Independent(dist, 1)
    fits = dist.batch_shape == (n,) and dist.event_shape == (size,)
    if isinstance(dist, td.OneHotCategorical):
        fits = fits and kinds == {"categorical"} and len(parts) == 1
    elif isinstance(dist, Joint):
        fits = fits and dist.sizes == [part.columns.stop - part.columns.start for part in parts]
    elif is_gaussian(dist):
        fits = fits and kinds == {"real"}
    if not fits:
        needs = ", ".join(f"{kind} of size {c.stop - c.start}" for kind, c in parts)
        raise InputError(
            f"forward returned a {type(made).__name__} with batch shape {tuple(made.batch_shape)} "
            f"and event shape {tuple(made.event_shape)} for {n} observations, which does not fit "
            f"the actions ({needs})"
        )
    return dist


def with_mask(dist: td.Distribution, allowed: Tensor) -> td.Distribution:
    """The distribution in which what is not allowed has probability 0."""
    if isinstance(dist, Joint):
        return Joint(list(map(with_mask, dist.factors, allowed.split(dist.sizes, -1))))
    if isinstance(dist, td.OneHotCategorical):
        return categorical(dist.logits.where(allowed, MASKED_LOGIT))
    if isinstance(dist, td.Independent) and isinstance(dist.base_dist, td.Bernoulli):
        logits = dist.base_dist.logits.where(allowed, MASKED_LOGIT)
        return td.Independent(Bernoulli(logits=logits, validate_args=False), 1, False)
    return dist


def is_gaussian(dist: td.Distribution) -> bool:
    base = dist.base_dist if isinstance(dist, td.Independent) else dist
    return isinstance(base, td.Normal | td.MultivariateNormal)


def gaussian_std(dist: td.Distribution) -> Tensor | None:
    """The standard deviations of the Gaussian columns, if there are any."""
    factors = dist.factors if isinstance(dist, Joint) else [dist]
    stds = [factor.stddev for factor in factors if is_gaussian(factor)]
    return torch.cat(stds, -1) if stds else None


def parameters_of(dist: td.Distribution) -> dict[str, Tensor]:
    """`mean` and `log_std` for the Gaussian columns, and `logits` for the discrete ones."""
    if isinstance(dist, Joint):
        parts = list(map(parameters_of, dist.factors))
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: torch.cat([p[name] for p in parts if name in p], -1) for name in names}
    if is_gaussian(dist):
        base = dist.base_dist if isinstance(dist, td.Independent) else dist
        given = dist.log_std if isinstance(dist, DiagonalGaussian) else None
        log_std = base.stddev.log() if given is None else given
        # Correlated columns are marked, since these two describe only their marginals.
        mark = {} if isinstance(base, td.Normal) else {"marginal": base.mean}
        return {"mean": base.mean, "log_std": log_std.expand_as(base.mean), **mark}
    if isinstance(dist, td.Independent) and isinstance(dist.base_dist, td.Bernoulli):
        return {"logits": dist.base_dist.logits}
    if isinstance(dist, td.OneHotCategorical):
        return {"logits": _scores(dist)}
    return {}


def _is_just(dist: td.Distribution, cls: type[_Kind]) -> TypeGuard[_Kind]:
    """Whether it is a `cls`, and no subclass that draws in another way."""
    methods = ("sample", "rsample", "mode")[: 2 if isinstance(dist, Categorical | Bernoulli) else 3]
    return isinstance(dist, cls) and all(getattr(type(dist), m) is getattr(cls, m) for m in methods)


def action_from_noise(dist: td.Distribution, noise: Tensor, parts: list[Part]) -> Tensor:
    """A draw, as a function of `noise`, (N, action_dim). Zeros give the deterministic action.

    The noise is standard normal in Gaussian columns. In categorical ones it is Gumbel noise, as
    argmax(logits + noise) is a draw from softmax(logits). In Bernoulli ones it is logistic, as
    logit + noise > 0 with the probability sigmoid(logit).
    """
    kinds = {part.kind for part in parts}
    if isinstance(dist, Joint):
        pieces = zip(dist.factors, noise.split(dist.sizes, -1), parts, strict=True)
        return torch.cat([action_from_noise(d, columns, [part]) for d, columns, part in pieces], -1)
    if type(dist) is PointMass:
        return dist.actions
    if _is_just(dist, td.Independent):
        return action_from_noise(dist.base_dist, noise, parts)
    if _is_just(dist, td.TransformedDistribution):
        action = action_from_noise(dist.base_dist, noise, parts)
        for transform in dist.transforms:
            action = transform(action)
        return action
    if (*dist.batch_shape, *dist.event_shape) == noise.shape:
        if kinds == {"real"} and _is_just(dist, td.Normal):
            return dist.loc + dist.scale * noise
        if kinds == {"real"} and _is_just(dist, td.MultivariateNormal):
            return dist.loc + (dist.scale_tril * noise[:, None]).sum(-1)
        if kinds == {"categorical"} and _is_just(dist, td.OneHotCategorical):
            return one_hot_of_largest(_scores(dist) + noise)
        if kinds == {"bernoulli"} and _is_just(dist, td.Bernoulli):
            return (dist.logits + noise > 0).to(dist.logits)
    raise Untraceable(f"a {type(dist).__name__} cannot be drawn from each env's own noise")


def fisher_blocks(dist: Any) -> list[tuple[Tensor, Callable[[Tensor], Tensor]]]:
    """Each parameter of the distribution, with u -> M u for the KL divergence's Hessian M in it.

    For these distributions the Hessian has no entries between two parameters.
    """
    kind = type(dist)
    if kind is Joint:
        return [block for factor in dist.factors for block in fisher_blocks(factor)]
    if kind in (td.Independent, DiagonalGaussian):
        return fisher_blocks(dist.base_dist)
    if kind is td.Normal:
        precision = dist.scale.detach() ** -2
        return [(dist.loc, lambda u: precision * u), (dist.scale, lambda u: 2 * precision * u)]
    if kind in (Categorical, td.OneHotCategorical):
        p, scores = dist.probs.detach(), _scores(dist)
        return [(scores, lambda u: p * (u - (p * u).sum(-1, keepdim=True)))]
    if kind in (Bernoulli, td.Bernoulli):
        p = dist.probs.detach()
        return [(dist.logits, lambda u: p * (1 - p) * u)]
    raise Untraceable(f"the parameters of a {kind.__name__} are not known")


def deterministic_action(dist: td.Distribution) -> Tensor:
    """The mode; for a transformed distribution, the image of its base's."""
    if isinstance(dist, td.Independent):
        return deterministic_action(dist.base_dist)
    if isinstance(dist, td.TransformedDistribution):
        action = deterministic_action(dist.base_dist)
        for transform in dist.transforms:
            action = transform(action)
        return action
    if isinstance(dist, Categorical | td.Normal | PointMass):
        return dist.mode
    try:
        mode = dist.mode
    except NotImplementedError:
        return dist.mean
    if isinstance(dist, td.Bernoulli):
        return mode.nan_to_num(0)  # torch gives nan for a tie
    return mode.where(~mode.isnan(), dist.mean) if mode.isnan().any() else mode


def central_action(dist: td.Distribution) -> Tensor:
    """The mean, with gradients; where torch has none, the deterministic action."""
    try:
        return dist.mean
    except NotImplementedError:
        return deterministic_action(dist)


def rsample_with_log_prob(dist: td.Distribution) -> tuple[Tensor, Tensor]:
    """A draw (N, action_dim) and its log-probability (N,), both with gradients.

    A transform is never inverted, as that loses the draw once a tanh has rounded it to 1.
    """
    if isinstance(dist, td.Independent):
        return rsample_with_log_prob(dist.base_dist)
    if type(dist) is td.Normal:  # the noise is known, and need not be recovered from the draw
        noise = torch.randn(dist.batch_shape, dtype=dist.loc.dtype, device=dist.loc.device)
        surprise = 0.5 * noise.square() + dist.scale.log() + 0.5 * math.log(2 * math.pi)
        return dist.loc + dist.scale * noise, -_row_sums(surprise)
    if not isinstance(dist, td.TransformedDistribution):
        return (x := dist.rsample()), _row_sums(dist.log_prob(x))
    x, log_prob = rsample_with_log_prob(dist.base_dist)
    for transform in dist.transforms:
        y = transform(x)
        x, log_prob = y, log_prob - _row_sums(transform.log_abs_det_jacobian(x, y))
    return x, log_prob


def entropy(dist: td.Distribution, actions: Tensor) -> Tensor:
    """The entropy to log, (N,): exact where torch has a formula, else -log p(actions)."""
    try:
        return dist.entropy().detach()
    except NotImplementedError:
        return -dist.log_prob(actions).detach()


def differentiable_entropy(dist: td.Distribution) -> Tensor:
    """The entropy for a loss, (N,): exact where torch has a formula, else from a new draw.

    -log p of the actions in a batch would not do: its gradient is 0 on average.
    """
    with suppress(NotImplementedError):
        return dist.entropy()
    if isinstance(dist, Joint):
        return torch.stack(list(map(differentiable_entropy, dist.factors))).sum(0)
    if isinstance(dist, td.Independent):
        return _row_sums(differentiable_entropy(dist.base_dist))
    if isinstance(dist, td.TransformedDistribution) and dist.has_rsample:
        # H(f(X)) = H(X) + E[log |det f'(X)|]. Inverting f instead would overflow in a tanh.
        x, total = dist.base_dist.rsample(), _row_sums(differentiable_entropy(dist.base_dist))
        for transform in dist.transforms:
            y = transform(x)
            x, total = y, total + _row_sums(transform.log_abs_det_jacobian(x, y))
        return total
    if dist.has_rsample:
        return -dist.log_prob(dist.rsample())
    # The gradient of the entropy is E[-log p * grad log p], as for any expectation.
    log_prob = dist.log_prob(dist.sample())
    surprise = -log_prob.detach()
    return surprise + surprise * (log_prob - log_prob.detach())


def _row_sums(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)
