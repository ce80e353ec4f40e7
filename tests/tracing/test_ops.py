"""Each entry of the table of operations gives torch's values and gradients.

A case is a function whose arguments are named after entries of `random_inputs`. It is recorded on
one draw of them and replayed on others.
"""

import inspect
import math

import numpy as np
import pytest
import scipy.special
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Gamma,
    MultivariateNormal,
    Normal,
    kl_divergence,
)
from torch.nn import functional as F

from rlkit import GradientStep, StochasticPolicy, traceable
from rlkit.tracing.values import Tape
from tests.helpers import sample
from tests.toy_envs import Echo
from tests.tracing.helpers import (
    OPS,
    assert_close,
    counting_backward_passes,
    refusals,
    use_compiler,
)

TOLERANCES = {torch.float64: 1e-10, torch.float32: 5e-5}


def random_inputs(dtype):
    shapes = {"x": (4, 3), "y": (4, 3), "row": (3,), "bias": (3,), "column": (4, 1), "one": ()}
    shapes |= {"matrix": (3, 5), "cube": (2, 4, 3)}
    inputs = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    return inputs | {
        "positive": torch.rand(4, 3, dtype=dtype) + 0.1,
        "fraction": torch.rand(4, 3, dtype=dtype) * 0.9 + 0.05,
        # These meet the corners of clamps and activations, and are often equal.
        "tied": torch.randint(-2, 3, (4, 3)).to(dtype),
        "also_tied": torch.randint(-2, 3, (4, 3)).to(dtype),
        "wide": torch.randn(4, 3, dtype=dtype) * torch.tensor([1, 20, 500]),
        "mask": torch.rand(4, 3) < 0.5,
        "other_mask": torch.rand(4, 3) < 0.5,
        "labels": torch.randint(3, (4,)),
        "indices": torch.randint(3, (4, 5)),
        "pixels": torch.randint(256, (4, 3), dtype=torch.uint8),
    }


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def views_after_writes(x, y):
    column, transposed = x[:, 1], x.T
    x[2].mul_(y[0].detach())
    transposed[0] += y[:, 0]
    return x, column, transposed


def batch_norm(x, weight, bias, training):
    statistics = torch.zeros(x.shape[1], dtype=x.dtype) + 0.3, torch.ones(x.shape[1], dtype=x.dtype)
    return F.batch_norm(x, *statistics, weight, bias, training, 0.2, 0.1), *statistics


def in_each_reduction(loss, *arguments, **keywords):
    return [loss(*arguments, reduction=how, **keywords) for how in ("none", "mean", "sum")]


def kl_entropy_and_log_prob(first, second, value):
    return kl_divergence(first, second), first.entropy(), first.log_prob(value)


ARITHMETIC = {
    "add": lambda x, row, one: (x + row, x + 2, x + 0, one + x, x.add(row, alpha=3)),
    "sub": lambda x, column: (x - column, 2 - x, 0 - x, x.sub(column, alpha=3), -x),
    "rsub": lambda x, y: torch.rsub(x, y, alpha=3),
    "mul": lambda x, row, column: (x * row, row * column, x * 1, x * 0, x * 0.3),
    "div": lambda x, positive: (x / positive, x / 3, 3 / positive, positive.reciprocal()),
    "pow": lambda x, positive: (x**0, x**1, x**2, x**3, positive**-0.5, positive**x, 2**x),
    "roots": lambda positive: (positive.sqrt(), positive.rsqrt()),
    "exp": lambda x: (x.exp(), x.expm1()),
    "log": lambda positive: (positive.log(), positive.log1p(), positive.log2()),
    "xlogy": lambda mask, x, positive: (torch.xlogy(mask * x, positive), torch.xlogy(2, positive)),
    "xlogy of zeros": lambda mask, positive: torch.xlogy(mask, mask * positive.detach()),
    "xlogy of nan": lambda mask, x: torch.xlogy(mask, x.detach().log()),
    "logaddexp": lambda x, wide: torch.logaddexp(x, wide),
    "angles": lambda x, y, fraction: (x.sin(), x.cos(), torch.atan2(x, y), fraction.atanh()),
    "erf": lambda x, wide: (x.erf(), wide.erf()),
    "gamma": lambda positive, fraction: (
        *(positive.lgamma(), (30 * positive).lgamma(), (fraction * 0.5 - 2.75).lgamma()),
        (20 + positive).digamma(),  # below that, torch's gradient has only nine digits
    ),
    "abs and sign": lambda x, tied: (x.abs(), tied.abs(), tied.sign(), tied.detach().sgn()),
    "abs of a masked nan": lambda x, y: (x - y.detach().log()).abs().where(y > 0, 0),
    "rounding": lambda x, labels: (x.floor(), x.ceil(), x % 0.7, x % -0.7, (labels - 2) % 3),
    "functions of a mask": lambda x: (x > 0).to(x).exp() * (x < 1) * x,
    "eye and linspace": lambda x: x @ torch.eye(3).to(x) + torch.linspace(0, 1, 3).to(x),
    "lerp": lambda x, y, fraction: (x.lerp(y, 0.3), x.lerp(y, 0.8), x.lerp(y, fraction)),
    "addcmul": lambda x, y, row: (x.addcmul(y, row), x.addcmul(y, row, value=-2)),
    "extremes": lambda tied, also_tied: (tied.maximum(also_tied), torch.min(tied, also_tied)),
    "clamp": lambda x, tied: (x.clamp(-0.5, 0.7), tied.clamp(-1, 1), tied.clamp(max=0)),
    "clamp on one side": lambda tied: (tied.clamp_min(0), tied.clamp_max(1), tied.clamp(min=1)),
    "clamp by tensors": lambda x, y, positive: x.clamp(y - positive, y + positive),
    "comparisons": lambda tied, y: (tied == 0, tied != 1, tied < 0, tied <= 0, tied > y, tied >= 1),
    "isnan": lambda x: x.detach().log().isnan(),
    "logic": lambda mask, other_mask: (
        *(mask & other_mask, mask | other_mask, ~mask),
        *(mask.logical_and(other_mask), mask.logical_or(other_mask), mask.logical_not()),
    ),
    "where": lambda mask, x, row: (x.where(mask, row), x.where(mask, 2), mask.where(mask, x)),
    "masked_fill": lambda mask, x, one: (x.masked_fill(mask, -1e9), x.masked_fill(mask, one)),
    "mixed dtypes": lambda x, mask, labels, pixels: (
        *(x * mask, x + pixels, x * labels[:, None], pixels / 255, labels / 2, labels * 0.5),
        *(mask + mask, mask * 2, mask / 3, pixels + pixels, labels.clamp(0.5, 1.5), labels > 0.5),
    ),
    "functions of integers": lambda mask, pixels: (mask.log(), pixels.sqrt(), pixels.log1p()),
    "conversions": lambda x, tied, mask: ((3 * x).long(), tied.bool(), mask.to(x), x.clone()),
    "in place": lambda x, y: (x * 2).add_(y).mul_(3).clamp_(min=-1).div_(2),
    "constants": lambda x: (
        *(x + torch.tensor([1.0, 2, 3]), x * torch.arange(3), x * torch.arange(1, 2.1, 0.5)),
        *(torch.zeros_like(x) + x, x.new_ones(3) * x, torch.full((3,), 2.5) * x),
    ),
    "random draws": lambda x: (
        *(x * torch.randn_like(x), x * torch.rand(3), x[torch.randint(4, (6,))]),
        *(x[torch.randperm(4)], F.dropout(x, 0.5)),
    ),
}
ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "steep leaky_relu": lambda x: F.leaky_relu(x, 2.0),
    "hardtanh": F.hardtanh,
    "elu": F.elu,
    "elu with alpha": lambda x: F.elu(x, 0.4),
    "elu in place": lambda x: F.elu(x * 1, 0.4, inplace=True),
    "elu with all scales": lambda x: torch.ops.aten.elu(x, 0.5, 1.5, 2.0),
    "selu": F.selu,
    "selu in place": lambda x: F.selu(x * 1, inplace=True),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "logsigmoid": F.logsigmoid,
    "silu": F.silu,
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": F.softplus,
    "softplus with beta": lambda x: F.softplus(x, 2, 2),
    "softmax": lambda x: x.softmax(-1) + x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(-1) + x.log_softmax(0),
}
REDUCTIONS = {
    "mm": lambda x, y, matrix: (x @ matrix, x.T @ y, x[:1] @ matrix[:, :1]),
    "linear": lambda x, y, cube, row: (F.linear(x, y[:3], row), F.linear(cube, y[1:], row)),
    "addmm": lambda x, matrix, column: torch.addmm(column, x, matrix, beta=2, alpha=-3),
    "addmm without its bias": lambda x, matrix, column: torch.addmm(
        column.detach().log(), x, matrix, beta=0
    ),
    "bmm": lambda cube, x, y: (cube @ cube.mT, torch.einsum("bi,bj->bij", x, y)),
    "baddbmm": lambda cube, column: (
        torch.baddbmm(column, cube, cube.mT),
        torch.baddbmm(column, cube, cube.mT, beta=0.5, alpha=2),
    ),
    "mv and dot": lambda x, row, bias: (x @ row, row @ bias, row.vdot(bias), x[::2, 1] @ x[1::2]),
    "sort": lambda x, tied: (*x.sort(), *x.sort(0, True), *tied.sort(dim=0, stable=True)),
    "a stable sort downwards": lambda tied: tied.sort(descending=True, stable=True),
    "topk": lambda x: (*x.topk(2), *x.topk(3, 0, largest=False)),
    "sum": lambda cube, one: (
        *(cube.sum(axes) for axes in (None, 0, 1, -1, (0, 1), (2, 0), (1, 2))),
        *(cube.sum(1, keepdim=True), cube[:1].sum(0), cube[:0].sum(0), one.sum()),
    ),
    "counts": lambda mask, pixels: (mask.sum(), mask.sum(0), pixels.sum(1), mask.cumsum(1)),
    "mean": lambda cube: (cube.mean(), cube.mean(1), cube.mean((0, -1), keepdim=True)),
    "var": lambda x: (x.var(), x.var(0, unbiased=False), x.var(0, correction=2, keepdim=True)),
    "std": lambda x: (x.std(), x.std(0, keepdim=True), x.std(1, unbiased=False)),
    "norms": lambda x, tied: (x.norm(), tied.norm(1, 0), (0 * x).norm(), F.normalize(x)),
    "amax and amin": lambda tied, cube: (tied.amax(1), tied.amin(0, True), cube.amax((0, 2))),
    "max": lambda tied: (tied.max(), *tied.max(1), *tied.max(0, keepdim=True)),
    "min": lambda tied: (tied.min(), *tied.min(-1), *tied.min(0, keepdim=True)),
    "positions": lambda tied: (tied.argmax(), tied.argmax(1), tied.argmin(0, keepdim=True)),
    "any and all": lambda mask, tied: (mask.any(1), mask.all(0, True), mask.any(), tied.all(1)),
    "logsumexp": lambda x, wide: (wide.logsumexp(1), x.logsumexp((0, 1), keepdim=True)),
    "logsumexp of -inf": lambda x, mask: x.detach().masked_fill(mask, -math.inf).logsumexp(1),
    "cumsum": lambda x: (x.cumsum(0), x.cumsum(-1)),
}
SHAPES = {
    "reshapes": lambda x, cube: (x.view(2, 6), x.T.reshape(-1), cube.flatten(1), x[None].squeeze()),
    "expand": lambda row, column: (row.expand(2, 3), column.expand(2, -1, 3) * row),
    "axes": lambda x, cube: (x.t(), cube.transpose(0, -1), cube.permute(1, 2, 0)),
    "flip and repeat": lambda x: (x.flip(0), x.flip(0, 1), x.repeat(2, 1, 2)),
    "slices": lambda x, cube: (x[1:3], x[:, ::2], x[-1], cube[..., 1], cube[:, -3:-1], x[:9]),
    "alias and detach": lambda x: (x[...], x.detach() * x),
    "splits": lambda x: (*x.split(3), *x.split([1, 2], -1), *x.unbind(1), *x.unsafe_chunk(2)),
    "an unused part": lambda x: x.chunk(3, 1)[1],
    "cat": lambda x, y, column: (torch.cat([x, y]), torch.cat([x, column, x[:, :0]], -1)),
    "stack": lambda x, y: (torch.stack([x, y]), torch.stack([x, y], -1), torch.stack([x], 1)),
    "gather": lambda x, indices: (x.gather(1, indices), x.gather(0, indices[:2, :2])),
    "scatter": lambda x, y, labels: (
        x.scatter(1, labels[:, None], y[:, :1]),
        x.scatter(-1, labels[:2, None], 2.0),
        x.scatter(1, labels[:, None], y.detach()),
    ),
    "scatter_add": lambda x, y, indices: x.scatter_add(0, indices[:, :3], y),
    "one_hot": lambda labels: F.one_hot(labels, 3),
    "index": lambda x, cube, labels: (
        *(x[labels], x[labels - 3], x[:, [2, 0, 2]], x[torch.arange(4), labels]),
        cube[labels % 2, :, labels],
    ),
    "index_select": lambda x, labels: (x.index_select(0, labels), x.index_select(-1, labels)),
    "index_add": lambda x, y, labels: x.index_add(0, labels, y),
    "index_put": lambda x, y, labels, mask: (
        *(written(x, [2, 0], y[:2]), written(x, mask, 0.5)),
        x.index_put([labels], y, accumulate=True),
    ),
    "diagonals": lambda x, cube: (x.diag_embed(), x.diag_embed(1, 0, 2), cube.diagonal(-1, 1, 2)),
    "writes to parts": lambda x, y, row, labels: (
        *(written(x, 1, row), written(x, (slice(None), 0), 2), written(x.T, slice(1, 3), y.T[:2])),
        torch.zeros_like(x).index_add_(0, labels, y, alpha=2),
    ),
    "views of what is written to": lambda x, y: views_after_writes(x * 1, y),
    "out": lambda x, y: torch.div(x.detach(), 3, out=torch.empty_like(y.detach())),
    "foreach": lambda x, y, row: torch._foreach_mul([x.detach(), row.detach()], 2),
    "embedding": lambda x, indices: F.embedding(indices, x),
}
LAYERS_AND_LOSSES = {
    "layer_norm": lambda cube, row, bias: F.layer_norm(cube, [3], row, bias, 0.1),
    "layer_norm on two axes": lambda cube, x: (F.layer_norm(cube, [4, 3], w) for w in (x, None)),
    "batch_norm": lambda x, cube, row, bias: (
        *batch_norm(x, row, bias, True),
        *batch_norm(cube, None, None, True),
        *batch_norm(cube.mT, row, bias, False),
        F.batch_norm(x, None, None, training=True),
    ),
    "weight_norm": lambda x, column, row: (
        torch._weight_norm(x, column, 0),
        torch._weight_norm(x, row[None], 1),
    ),
    "mse": lambda x, y: in_each_reduction(F.mse_loss, x, y),
    "l1": lambda x, y: in_each_reduction(F.l1_loss, x, y),
    "huber": lambda x, y: [*in_each_reduction(F.huber_loss, x, y, delta=0.6), F.huber_loss(x, y)],
    "smooth_l1": lambda x, y: in_each_reduction(F.smooth_l1_loss, x, y, beta=0.6),
    "binary cross-entropy": lambda wide, fraction, row, bias: [
        *in_each_reduction(F.binary_cross_entropy, fraction, fraction.detach().flip(0)),
        *in_each_reduction(F.binary_cross_entropy_with_logits, wide, fraction),
        F.binary_cross_entropy_with_logits(wide, fraction, row.detach(), pos_weight=bias.detach()),
    ],
    "cross-entropy": lambda x, labels: in_each_reduction(F.cross_entropy, x, labels),
    "ignored labels": lambda x, labels: in_each_reduction(
        F.nll_loss, x, labels * torch.tensor([0, 1, 1, 1]), ignore_index=1
    ),
    "kl_div": lambda x, fraction: F.kl_div(x.log_softmax(1), fraction, reduction="batchmean"),
    "Normal": lambda x, y, row, positive: kl_entropy_and_log_prob(
        Normal(x, positive), Normal(y, row.exp()), y
    ),
    "Categorical": lambda x, positive, labels: kl_entropy_and_log_prob(
        Categorical(logits=x), Categorical(positive), labels
    ),
    "Bernoulli": lambda x, mask: (
        Bernoulli(logits=x).log_prob(mask.to(x)),
        Bernoulli(logits=x).entropy(),
    ),
    "triangles": lambda x: (x.tril(), x.tril(-1), x.triu(1), x.diagonal(1)),
    "solve_triangular": lambda x, cube, positive: (
        torch.linalg.solve_triangular(x[:3] / 3 + (positive[0] + 1).diag_embed(), y, **options)
        for y, options in [
            (cube.mT, {"upper": True}),
            (cube, {"upper": False, "left": False}),
            (x.T, {"upper": False, "unitriangular": True}),
        ]
    ),
    "MultivariateNormal": lambda x, y, cube, positive: kl_entropy_and_log_prob(
        MultivariateNormal(x, scale_tril=(positive + 1).diag_embed() + cube[0, :3].tril(-1)),
        MultivariateNormal(y, scale_tril=(positive[0] + 1).diag_embed()),
        y,
    ),
    "Beta and Gamma": lambda positive, fraction: (
        Beta(positive + 1, fraction + 1).rsample(),
        Gamma(positive + 1, fraction + 1).rsample(),
        Beta(positive + 1, 2.0).log_prob(fraction),
    ),
    "poles of gamma": lambda tied: (tied.detach().digamma(), (1 / tied.detach()).lgamma()),
    "samples": lambda x, positive: (Normal(x, positive).rsample(), Categorical(positive).sample()),
}
CASES = ARITHMETIC | REDUCTIONS | SHAPES | LAYERS_AND_LOSSES
CASES |= {
    name: lambda x, tied, wide, activation=activation: map(activation, (x, tied, wide))
    for name, activation in ACTIVATIONS.items()
}

# Only actors replay these. Each layer is given with the shape of one observation.
ACTOR_LAYERS = {
    "conv2d": lambda: (nn.Conv2d(2, 3, 3), (2, 6, 5)),
    "conv2d, all options": lambda: (
        nn.Conv2d(2, 3, (2, 3), (2, 1), (1, 2), 2, 1, False),
        (2, 6, 5),
    ),
    "conv1d": lambda: (nn.Conv1d(2, 3, 3, stride=2, padding=1), (2, 7)),
    "max_pool2d": lambda: (nn.MaxPool2d(2), (2, 6, 5)),
    "max_pool2d, all options": lambda: (nn.MaxPool2d((3, 2), (2, 1), 1, (1, 2)), (2, 6, 5)),
    "batch_norm": lambda: (nn.BatchNorm2d(2, eps=0.1), (2, 3, 2)),
    "batch_norm without weights": lambda: (nn.BatchNorm1d(4, affine=False), (4,)),
}


def check_case(case, dtype):
    names = [name for name in inspect.signature(case).parameters if name != "activation"]
    inputs = random_inputs(dtype)
    weights = {k: v.requires_grad_() for k, v in inputs.items() if v.is_floating_point()}

    @traceable
    def loss(batch):
        made = case(*[(batch | weights)[name] for name in names])
        results = [made] if torch.is_tensor(made) else list(made)
        total = weights["one"] * 2  # some cases have no gradient of their own
        for result in results:  # unequal factors, or a misplaced gradient would go unnoticed
            if result.requires_grad:
                total = total + (result * torch.randn(result.shape, dtype=dtype)).sum()
        return total, {str(i): result for i, result in enumerate(results)}

    step = GradientStep(loss, torch.optim.SGD(weights.values(), 0.0))
    for draw in range(4):
        batch = random_inputs(dtype)
        for name, weight in weights.items():
            weight.detach().copy_(batch.pop(name))
        with torch.random.fork_rng([]):
            total, expected = loss(batch)
        gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
        with counting_backward_passes() as backward:
            step(batch)
        assert step.traced and backward.call_count == (draw == 0)
        for name, result in expected.items():
            assert_close(step.outputs[name], result.detach(), TOLERANCES.get(result.dtype, 0))
        assert_close([weight.grad for weight in weights.values()], gradients, TOLERANCES[dtype])


class OneLayer(StochasticPolicy):
    def __init__(self, env, layer, shape):
        super().__init__(env)
        self.layer, self.shape = layer, shape

    @traceable
    def forward(self, obs):
        return Normal(self.layer(obs.reshape(-1, *self.shape)).flatten(1), 1.0)


def check_actor_layer(make):
    layer, shape = make()
    for tensor in layer.eval().state_dict().values():
        tensor.copy_(torch.rand(tensor.shape))
    size = layer(torch.zeros(1, *shape)).numel()

    def env():
        return Echo(spaces.Box(-2, 1, (math.prod(shape),)), spaces.Box(-1, 1, (size,)))

    path = sample(env, 20, OneLayer(env, layer, shape), n_envs=4, call={"log": True})[0]
    expected = layer(torch.from_numpy(path["observations"]).reshape(-1, *shape)).flatten(1)
    np.testing.assert_allclose(path["agent_infos"]["mean"], expected.detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_replay_gives_torchs_values_and_gradients(name, dtype):
    check_case(CASES[name], dtype)


@pytest.mark.parametrize("name", CASES)
def test_a_compiled_replay_gives_torchs_values_and_gradients(name, monkeypatch):
    use_compiler(monkeypatch, "numba")
    check_case(CASES[name], torch.float32)


@pytest.mark.parametrize("name", ACTOR_LAYERS)
def test_an_actor_gives_torchs_values(name, capsys):
    check_actor_layer(ACTOR_LAYERS[name])
    assert not refusals(capsys)


@pytest.mark.parametrize("order", [0, 1])
@np.errstate(all="ignore")
def test_the_derivatives_of_lgamma_are_scipys(order):
    x = np.concatenate([np.geomspace(1e-6, 1e6, 200), np.arange(-9.9, 0, 0.4)])
    replayed = OPS["polygamma"](order, Tape(False, False).constant(x))
    expected = scipy.special.polygamma(order, x) if order else scipy.special.digamma(x)
    np.testing.assert_allclose(replayed.array, expected, rtol=1e-11)


def test_each_entry_of_the_table_is_exercised_by_a_case(monkeypatch):
    unused = set(OPS)

    def watched(name, function):
        return lambda *args, **kwargs: unused.discard(name) or function(*args, **kwargs)

    for name, function in OPS.items():
        monkeypatch.setitem(OPS, name, watched(name, function))
    for case in CASES.values():
        check_case(case, torch.float64)
    for make in ACTOR_LAYERS.values():
        check_actor_layer(make)
    assert not unused


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, index: x.gather(0, index[:, None]),
        lambda x, index: x.index_select(0, index),
        lambda x, index: F.embedding(index, x),
        lambda x, index: F.one_hot(index, 3) * x.sum(),
        lambda x, index: F.cross_entropy(x, index),
        lambda x, index: x.index_add(0, index, x),
    ],
)
@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.usefixtures("compiler")
def test_an_index_that_torch_refuses_is_refused_in_a_replay(pick, index):
    x = torch.randn(3, 3, requires_grad=True)
    step = GradientStep(traceable(lambda batch: pick(x, batch).sum()), torch.optim.SGD([x], 0.1))
    step(torch.tensor([0, 1, 2]))
    with pytest.raises((IndexError, RuntimeError)) as in_torch:
        pick(x, torch.tensor([0, 1, index]))
    assert step.traced
    with pytest.raises(in_torch.type):
        step(torch.tensor([0, 1, index]))


def test_a_replay_that_differs_from_torch_is_not_used(monkeypatch, capsys):
    monkeypatch.setitem(OPS, "cos", np.sin)
    x = torch.tensor([0.3, 2.0], requires_grad=True)
    step = GradientStep(traceable(lambda batch: x.sin().sum()), torch.optim.SGD([x], 0.0))
    step({})
    assert not step.traced and x.grad.equal(x.cos())
    assert ["another result than torch" in line for line in refusals(capsys)] == [True]


def test_a_gradient_that_is_always_a_little_off_is_never_used(monkeypatch, capsys):
    monkeypatch.setitem(OPS, "cos", lambda x: np.cos(x) * 1.01)
    x = torch.tensor([0.3, 2.0], requires_grad=True)
    step = GradientStep(traceable(lambda batch: x.sin().sum()), torch.optim.SGD([x], 0.0))
    for _ in range(4):
        step({})
        assert not step.traced and x.grad.equal(x.cos())
    assert ["another result than torch" in line for line in refusals(capsys)] == [True]


@pytest.mark.parametrize("name", ["lerp", "sub"])
def test_a_wrong_write_is_noticed_and_the_step_is_torchs_taken_once(name, monkeypatch, capsys):
    monkeypatch.setitem(OPS, name, lambda x, *others: x)
    x = torch.tensor([0.3, 2.0], requires_grad=True)
    step = GradientStep(traceable(lambda batch: x.sum()), torch.optim.Adam([x], 0.1))
    step({})
    assert not step.traced and step.optimizer.state[x]["step"] == 1
    assert_close(x.detach(), torch.tensor([0.2, 1.9]), 1e-6)
    assert ["another result than torch" in line for line in refusals(capsys)] == [True]
