import pytest
import torch

from rlkit import ConjugateGradientOptimizer

F, G = torch.tensor([2.0, 8.0]), torch.tensor([2.0, 8.0])


def test_the_step_before_the_line_search_meets_the_bound():
    step = ConjugateGradientOptimizer(reg_coeff=0).natural_step(lambda v: F * v, G, 0.05)
    assert step.tolist() == pytest.approx([0.1, 0.1])


def test_the_solve_agrees_with_a_dense_one():
    root, gradient = torch.randn(8, 8).double(), torch.randn(8).double()
    matrix = root @ root.T
    x = ConjugateGradientOptimizer(30, reg_coeff=0.1).solve(lambda v: matrix @ v, gradient)
    assert torch.allclose(x, torch.linalg.solve(matrix + 0.1 * torch.eye(8), gradient), atol=1e-4)


@pytest.mark.parametrize(("gradient", "curvature"), [(0 * G, F), (G, -F), (G * torch.nan, F)])
def test_no_gradient_or_negative_curvature_changes_nothing(gradient, curvature):
    w = torch.zeros(2, requires_grad=True)
    result = ConjugateGradientOptimizer().optimize(
        [w], lambda: gradient @ w, lambda: curvature @ w**2 / 2, 0.05
    )
    assert result.rejected and w.tolist() == [0, 0]


def test_the_line_search_shrinks_until_the_constraint_holds():
    w = torch.zeros(1, requires_grad=True)
    optimizer = ConjugateGradientOptimizer(backtrack_ratio=0.5)
    result = optimizer.line_search([w], torch.ones(1), w.sum, lambda: w.abs().sum(), 0.3)
    assert result == (2, False) and w.item() == -0.25


@pytest.mark.parametrize("elsewhere", [1.0, torch.nan, -torch.inf])
def test_a_line_search_that_fails_keeps_every_bit(elsewhere):
    w = torch.randn(50, requires_grad=True)
    start = w.detach().clone()

    def loss():
        return torch.tensor(0.0 if torch.equal(w, start) else elsewhere)

    result = ConjugateGradientOptimizer().line_search([w], torch.randn(50), loss, lambda: 0, 1)
    assert result.rejected and torch.equal(w, start)
