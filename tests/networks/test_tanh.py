"""A large batch without gradients takes NumPy's tanh, which none of torch's transforms may miss."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from rlkit.networks.encoders.mlp import activate


def forward_derivative(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


USES = {
    "values": lambda function, x: function(x.T),
    "vmap": lambda function, x: torch.vmap(function)(x[None]),
    "grad": lambda function, x: torch.func.grad(lambda y: function(y).sum())(x),
    "forward mode": forward_derivative,
    "jit": lambda function, x: torch.jit.trace(function, x * 0)(x),
    "make_fx": lambda function, x: make_fx(function)(x * 0)(x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", USES)
@torch.no_grad()
def test_tanh_is_torchs_however_it_is_used(name):
    x = torch.randn(512, 64)
    ours = USES[name](lambda y: activate("tanh", y), x)
    torch.testing.assert_close(ours, USES[name](lambda y: y.tanh(), x), rtol=1e-6, atol=1e-7)
