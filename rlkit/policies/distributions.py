"""Distributions over flat actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from rlkit._checks import InputError
from rlkit.envs.spaces import Part
from rlkit.policies.masks import MASKED_LOGIT


class Product(td.Distribution):
    """Independent distributions over neighbouring columns."""

    def __init__(self, factors: Sequence[td.Distribution]) -> None:
        self.factors = list(factors)
        self.sizes = [factor.event_shape[0] for factor in factors]
        super().__init__(factors[0].batch_shape, torch.Size([sum(self.sizes)]), False)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {}

    @property
    def mean(self) -> Tensor:
        return torch.cat([factor.mean for factor in self.factors], -1)

    @property
    def mode(self) -> Tensor:
        return torch.cat([factor.mode.to(factor.mean) for factor in self.factors], -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.cat([factor.sample(sample_shape) for factor in self.factors], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.factors, value.split(self.sizes, -1), strict=True)
        return torch.stack([factor.log_prob(part) for factor, part in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([factor.entropy() for factor in self.factors]).sum(0)


@td.register_kl(Product, Product)
def _product_kl(p: Product, q: Product) -> Tensor:
    pairs = zip(p.factors, q.factors, strict=True)
    return torch.stack([td.kl_divergence(*pair) for pair in pairs]).sum(0)


class Choice(td.OneHotCategorical):
    def log_prob(self, value: Tensor) -> Tensor:
        return (self.logits * value).sum(-1)


class Bits(td.Bernoulli):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.to(self.logits))

    @property
    def mode(self) -> Tensor:
        return (self.logits > 0).to(self.logits)


# torch's own forms go through probabilities, and are infinite once one of them rounds to 0 or 1.
@td.register_kl(Choice, Choice)
def _choice_kl(p: Choice, q: Choice) -> Tensor:
    return (p.probs * (p.logits - q.logits)).sum(-1)


@td.register_kl(Bits, Bits)
def _bits_kl(p: Bits, q: Bits) -> Tensor:
    softplus = torch.nn.functional.softplus
    return p.probs * (p.logits - q.logits) - softplus(p.logits) + softplus(q.logits)


def action_distribution(parts: list[Part], outputs: Tensor, log_std: Tensor) -> td.Distribution:
    """`outputs`, (N, action_dim), holds means and logits; `log_std` has the real columns alone."""
    factors: list[td.Distribution] = []
    n_real = 0
    for kind, columns in parts:
        own = outputs if len(parts) == 1 else outputs[..., columns]
        if kind == "choice":
            factors.append(Choice(logits=own, validate_args=False))
        elif kind == "bits":
            factors.append(td.Independent(Bits(logits=own, validate_args=False), 1, False))
        else:
            std = log_std[..., n_real : n_real + own.shape[-1]].exp()
            factors.append(td.Independent(td.Normal(own, std, validate_args=False), 1, False))
            n_real += own.shape[-1]
    return factors[0] if len(factors) == 1 else Product(factors)


def conform(made: Any, parts: list[Part], n: int) -> td.Distribution:
    """What a policy's `forward` returned, as a distribution over n flat actions."""
    if not isinstance(made, td.Distribution):
        raise InputError(f"forward must return a torch Distribution, not a {type(made).__name__}")
    dist, size = made, parts[-1].columns.stop
    kinds = {part.kind for part in parts}
    if isinstance(dist, td.Categorical):
        logits = dist.logits.clamp(min=-1e30)  # 0 * -inf would be nan
        rows = logits.unbind(1) if logits.ndim == 3 else [logits]
        choices = [Choice(logits=row, validate_args=False) for row in rows]
        dist = choices[0] if len(choices) == 1 else Product(choices)
    elif len(dist.batch_shape) == 2 and not dist.event_shape:
        dist = td.Independent(dist, 1)
    fits = dist.batch_shape == (n,) and dist.event_shape == (size,)
    if isinstance(dist, td.OneHotCategorical):
        fits = fits and kinds == {"choice"} and len(parts) == 1
    elif isinstance(dist, Product):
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
    if isinstance(dist, Product):
        return Product(list(map(with_mask, dist.factors, allowed.split(dist.sizes, -1))))
    if isinstance(dist, td.OneHotCategorical):
        return Choice(logits=dist.logits.where(allowed, MASKED_LOGIT), validate_args=False)
    if isinstance(dist, td.Independent) and isinstance(dist.base_dist, td.Bernoulli):
        logits = dist.base_dist.logits.where(allowed, MASKED_LOGIT)
        return td.Independent(Bits(logits=logits, validate_args=False), 1, False)
    return dist


def is_gaussian(dist: td.Distribution) -> bool:
    base = dist.base_dist if isinstance(dist, td.Independent) else dist
    return isinstance(base, td.Normal | td.MultivariateNormal)


def gaussian_std(dist: td.Distribution) -> Tensor | None:
    """The standard deviations of the Gaussian columns, if there are any."""
    factors = dist.factors if isinstance(dist, Product) else [dist]
    stds = [factor.stddev for factor in factors if is_gaussian(factor)]
    return torch.cat(stds, -1) if stds else None


def without_noise(dist: td.Distribution) -> Tensor:
    """The mode; for a transformed distribution, the image of its base's."""
    if isinstance(dist, td.Independent):
        return without_noise(dist.base_dist)
    if isinstance(dist, td.TransformedDistribution):
        action = without_noise(dist.base_dist)
        for transform in dist.transforms:
            action = transform(action)
        return action
    try:
        mode = dist.mode
    except NotImplementedError:
        return dist.mean
    if isinstance(dist, td.Bernoulli):
        return mode.nan_to_num(0)  # torch gives nan for a tie
    return mode.where(~mode.isnan(), dist.mean) if mode.isnan().any() else mode


def central_action(dist: td.Distribution) -> Tensor:
    """The mean, with gradients; where torch has none, the action without noise."""
    try:
        return dist.mean
    except NotImplementedError:
        return without_noise(dist)


def entropy(dist: td.Distribution, actions: Tensor) -> Tensor:
    """Exact where torch has a formula, else estimated from the actions that were drawn."""
    try:
        return dist.entropy()
    except NotImplementedError:
        return -dist.log_prob(actions)
