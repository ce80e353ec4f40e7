"""What `GradientStep` promises, whether or not its loss is traced."""

import copy
import math

import cloudpickle
import pytest
import torch

from rlkit import GradientStep, logger, traceable
from tests.tracing.helpers import Regression, assert_close, random_batch


@pytest.fixture(params=[True, False], ids=["traced", "autograd"])
def is_traced(request):
    return request.param


@pytest.fixture
def weight():
    return torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)


@pytest.fixture
def step_on(is_traced, weight):
    """Makes a step of SGD at the rate 0.5 on `weight`."""

    def make(loss, **arguments):
        optimizer = torch.optim.SGD([weight], 0.5)
        return GradientStep(traceable(loss) if is_traced else loss, optimizer, **arguments)

    return make


def vector(*numbers):
    return torch.tensor(numbers, dtype=torch.float64)


def finished_row():
    rows = []
    logger.add_tabular_output(rows.append)
    logger.dump_tabular()
    return rows[0] if rows else {}


def test_a_step_returns_the_loss_from_before_it_as_a_float(step_on, weight, is_traced):
    step = step_on(lambda x: weight @ x)
    losses = [step(vector(2, 4)), step(vector(1, -1))]
    assert losses == [10, 0] and type(losses[1]) is float
    assert weight.tolist() == [-0.5, 0.5] and step.traced == is_traced


def test_the_row_has_the_means_of_the_loss_and_of_what_it_records(step_on, weight, is_traced):
    def loss(x):
        logger.record_tabular("Largest", x.max())
        logger.record_tabular("Kind", "linear")
        return weight @ x

    step = step_on(loss, name="Cost")
    for x in vector(2, 4), vector(1, -1), vector(0, 4):
        step(x)
    assert finished_row() == {"Largest": 3, "Kind": "linear", "Cost": pytest.approx(4)}
    step(vector(2, 0))
    assert finished_row() == {"Largest": 2, "Kind": "linear", "Cost": -1}
    assert step.traced == is_traced


@pytest.mark.parametrize(("arguments", "row"), [({}, {"Loss": 3}), ({"name": None}, {})])
def test_the_column_is_called_loss_and_may_be_left_out(arguments, row, step_on, weight):
    step_on(lambda x: weight @ x, **arguments)(vector(1, 1))
    assert finished_row() == row


def test_columns_take_the_prefix_of_each_call(step_on, weight):
    step = step_on(lambda x: logger.record_tabular("Sum", x.sum()) or weight @ x)
    for prefix, x in ("A", vector(2, 4)), ("B", vector(1, 1)):
        with logger.tabular_prefix(prefix):
            step(x)
    assert finished_row() == {"ASum": 6, "ALoss": 10, "BSum": 2, "BLoss": 0}


def test_outputs_are_detached_and_outlive_later_steps(step_on, weight, is_traced):
    step, outputs = step_on(lambda x: (weight @ x, {"terms": weight * x, "weight": weight})), []
    for x in vector(2, 2), vector(4, 4), vector(6, 6):
        step(x)
        outputs.append(step.outputs)
    assert [each["terms"].tolist() for each in outputs] == [[2, 4], [0, 4], [-12, -6]]
    assert [each["weight"].tolist() for each in outputs] == [[1, 2], [0, 1], [-2, -1]]
    assert not outputs[-1]["terms"].requires_grad and step.traced == is_traced


def test_numbers_arrive_as_tensors_and_may_change(step_on, weight, is_traced):
    step = step_on(lambda x, scale, n: (weight @ x, {"scale": scale.clone(), "n": n.clone()}))
    for scale, n in (0.1, 1), (0.7, 2):
        step(vector(1, 1), scale=scale, n=n)
        assert_close(step.outputs, {"scale": vector(scale)[0], "n": torch.tensor(n)}, 0)
    assert step.traced == is_traced


def test_the_clipped_gradient_is_left_in_grad(step_on, weight):
    step = step_on(lambda x: weight @ x, max_grad_norm=2.5)
    for x, norm, clipped in ((3, 4), 5, [1.5, 2]), ((0, 1), 1, [0, 1]), ((-8, 6), 10, [-2, 1.5]):
        step(vector(*x))
        assert step.grad_norms == [norm] and weight.grad.tolist() == clipped
    assert weight.tolist() == [1.25, -0.25]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_gradient_that_is_not_finite_raises_before_a_weight_moves(
    bad, steps_before, step_on, weight
):
    step = step_on(lambda x: weight @ x)
    for _ in range(steps_before):
        step(vector(1, 1))
    before = weight.tolist()
    with pytest.raises(ValueError, match="gradient is nan or infinite"):
        step(vector(1, bad))
    assert weight.tolist() == before


@pytest.mark.usefixtures("compiler")
def test_a_nan_in_the_middle_of_an_epoch_reaches_no_weight():
    problem, steps = Regression(), random_batch(12)
    with torch.random.fork_rng([]):
        steps["targets"][torch.randperm(12)[7]] = math.nan
    with pytest.raises(ValueError, match="gradient is nan or infinite"):
        GradientStep(problem.loss, problem.optimizer).epoch(steps, 3)
    for weight, state in problem.optimizer.state.items():
        assert weight.isfinite().all() and state["step"] == 2
    assert len(problem.optimizer.state) == 4


def test_only_the_optimizers_weights_get_gradients(step_on, weight, is_traced):
    critic = vector(3, 4).requires_grad_()
    step = step_on(lambda x: (weight * critic) @ x)
    for _ in range(2):
        step(vector(1, 1))
    assert critic.grad is None and critic.tolist() == [3, 4]
    assert weight.grad.tolist() == [3, 4] and step.traced == is_traced


def test_a_weight_that_the_loss_does_not_reach_stays_as_it_is(step_on, weight, is_traced):
    step, unused = step_on(lambda x: weight @ x), vector(3, 4).requires_grad_()
    step.optimizer.add_param_group({"params": [unused], "weight_decay": 0.1})
    for _ in range(2):
        unused.grad = vector(1, 1)  # left over from another loss
        step(vector(1, 1))
    assert unused.grad is None and unused.tolist() == [3, 4] and step.traced == is_traced


def test_a_step_learns_under_no_grad_too(step_on, weight):
    with torch.no_grad():
        step_on(lambda x: weight @ x)(vector(2, 2))
    assert weight.tolist() == [0, 1]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))]
)
def test_a_copy_goes_on_as_the_original_does_and_apart_from_it(clone):
    problem, batch = Regression(), random_batch()
    step = GradientStep(problem.loss, problem.optimizer)
    step(batch)
    twin = clone(step)
    assert [step(batch) for _ in range(3)] == [twin(batch) for _ in range(3)] and twin.traced


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": torch.zeros(())}, "loss must be a function"),
        ({"optimizer": torch.optim.Adam}, "optimizer must be a torch optimizer"),
        ({"optimizer": "adam"}, "optimizer must be a torch optimizer"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"max_grad_norm": math.nan}, "max_grad_norm"),
        ({"name": 3}, "name must be"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message):
    problem = Regression()
    with pytest.raises(ValueError, match=message):
        GradientStep(**{"loss": problem.loss, "optimizer": problem.optimizer} | arguments)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda weight: weight, r"one number, not the shape \(2,\)"),
        (lambda weight: 1.0, "one number, not <class 'float'>"),
        (lambda weight: (weight.sum(), weight), "dict of tensors"),
        (lambda weight: (weight.sum(), {"rate": 1.0}), "dict of tensors"),
    ],
)
def test_a_loss_that_returns_something_else_is_refused(result, message, step_on, weight):
    with pytest.raises(ValueError, match=message):
        step_on(lambda batch: result(weight))({})


def test_a_number_that_is_not_one_is_refused(step_on, weight):
    with pytest.raises(ValueError, match="scale must be a number"):
        step_on(lambda x, scale: weight @ x)(vector(1, 1), scale="high")


@pytest.mark.parametrize("keep", [lambda grad: grad, torch.ravel, torch.Tensor.detach])
def test_a_gradient_that_is_kept_is_not_overwritten(keep, step_on, weight):
    step, kept = step_on(lambda batch: weight @ batch["x"]), []
    for x in 1, 2, 3:
        step({"x": vector(x, x)})
        kept.append(keep(weight.grad))
    assert [gradient[0] for gradient in kept] == [1, 2, 3]


def test_a_lazy_layer_gets_its_shape_in_the_first_step():
    layer = torch.nn.LazyLinear(1)
    loss = traceable(lambda batch: layer(batch["x"]).square().mean())
    step = GradientStep(loss, torch.optim.SGD(layer.parameters(), 0.1))
    losses = [step({"x": torch.ones(2, 3)}) for _ in range(3)]
    assert losses[2] < losses[0] and step.traced


def test_a_function_of_a_mask_keeps_its_precision(step_on, weight):
    step = step_on(lambda batch: ((batch["x"] > 0).exp() * weight).sum())
    assert step({"x": vector(1, -1)}) == pytest.approx(math.e + 2, rel=1e-6)
