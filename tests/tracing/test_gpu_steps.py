"""Steps on a GPU: the host does not wait for them, and CUDA graphs replay them.

Each test with the fixture `gpu` runs on the fake GPU, and on a real one where there is one.
"""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.distributions import Normal

from rlkit import (
    A2C,
    PPO,
    TRPO,
    VPG,
    ConvPolicy,
    EnvSpec,
    GaussianGRUPolicy,
    GradientStep,
    MLPBaseline,
    MLPPolicy,
    logger,
    resume_experiment,
    run_experiment,
    set_seed,
    traceable,
)
from rlkit.checks import InputError
from rlkit.tracing.graphed import Graphed
from rlkit.training.devices import computing_on
from tests.fake_gpu import fake_gpus
from tests.helpers import OwnGaussian, small, small_continuous, table
from tests.toy_envs import Walk
from tests.tracing.helpers import AutogradStep, assert_close, counting_backward_passes

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda")


@pytest.fixture(params=["fake", pytest.param("real", marks=needs_a_gpu)])
def gpu(request):
    with fake_gpus(graphs=True) if request.param == "fake" else nullcontext():
        yield


def next_row():
    rows = []
    logger.add_tabular_output(rows.append)
    try:
        logger.dump_tabular()
    finally:
        logger.remove_tabular_output(rows.append)
    return rows[0]


def batches(n, rows=6):
    return [{"observations": x} for x in torch.randn(n, rows, 3, dtype=torch.float64).to(CUDA)]


class Problem:
    """Making one seeds all generators, so any two are twins."""

    def __init__(self, optimizer=torch.optim.Adam):
        set_seed(0)
        layers = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)
        self.net = nn.Sequential(*layers).double().to(CUDA)
        self.optimizer = optimizer(self.net.parameters(), 0.01)
        self.power = 2

    @traceable
    def loss(self, batch, scale=1.0):
        drawn = Normal(self.net(batch["observations"]), 0.1).rsample()
        return scale * (drawn - batch["observations"][:, :1]).abs().pow(self.power).mean()

    def state(self):
        return [tensor.cpu().clone() for tensor in self.net.state_dict().values()]


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": partial(torch.optim.AdamW, weight_decay=0.5),
    "rmsprop": torch.optim.RMSprop,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "without a rule": torch.optim.Adagrad,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_replayed_steps_follow_their_inputs_numbers_and_attributes(gpu, optimizer):
    def train(step_class):
        problem, losses = Problem(OPTIMIZERS[optimizer]), []
        step = step_class(problem.loss, problem.optimizer, 0.5)
        for i, batch in enumerate(batches(6)):
            problem.optimizer.param_groups[0]["lr"] = 0.01 * (1 + i)
            problem.power = 2 if i < 4 else 3
            losses.append(step(batch, scale=1.0 + i))
            assert step.traced == (step_class is GradientStep)
        gradients = [weight.grad.cpu() for weight in problem.net.parameters()]
        return losses, problem.state(), gradients, torch.rand(1, device=CUDA).cpu()

    assert_close(train(GradientStep), train(AutogradStep), 1e-7)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_host_does_not_wait_for_a_step(optimizer, graphs):
    with fake_gpus(graphs=graphs) as gpus:
        problem, data = Problem(OPTIMIZERS[optimizer]), batches(4)
        step = GradientStep(problem.loss, problem.optimizer, 0.5)
        step.take(data[0], scale=1.0)
        gpus.reads.clear(), gpus.uploads.clear()
        for i, batch in enumerate(data):
            problem.optimizer.param_groups[0]["lr"] = 0.01 * (1 + i)
            step.take(batch, scale=1.0 + i)
        ours = Counter({k: n for k, n in (gpus.reads + gpus.uploads).items() if "rlkit" in k})
        assert not ours and step.traced == graphs


def test_a_row_has_the_means_of_its_tensors_after_one_read_for_each_dtype():
    with fake_gpus() as gpus:
        logger.record_mean("Mean", 599.0)
        for number in torch.arange(599.0, device=CUDA):
            logger.record_mean("Mean", number)
            logger.record_tabular("Last", number.long())
        assert not gpus.reads
        row = next_row()
    assert row == {"Mean": pytest.approx(299.5), "Last": 598} and type(row["Last"]) is int
    assert gpus.reads.total() == 3


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_nan_moves_no_weight_and_is_an_error_before_the_row(gpu, optimizer, fault):
    weight = nn.Parameter(torch.ones(2, device=CUDA))

    @traceable
    def loss(batch):
        return (weight * batch["factor"]).sqrt().sum() + batch["term"]

    step = GradientStep(loss, OPTIMIZERS[optimizer]([weight], 0.01), 1.0)
    one = torch.ones((), device=CUDA)
    good = {"factor": one, "term": one + 1}
    step.take(good)
    before = weight.tolist()
    step.take(good | ({"term": one * torch.inf} if fault == "loss" else {"factor": one * 0}))
    assert weight.tolist() == before and step.traced
    step.take(good)
    assert 0 < weight.tolist()[0] < before[0]
    with pytest.raises(InputError, match="nan or infinite"):
        logger.dump_tabular()


def test_a_scale_that_torch_would_refuse_is_an_error_though_the_loss_is_finite(gpu):
    weight = nn.Parameter(torch.ones(2, device=CUDA))
    loss = traceable(lambda scale: (weight * Normal(weight, scale).sample()).sum())
    step = GradientStep(loss, torch.optim.SGD([weight], 0.01))
    step(torch.ones(2, device=CUDA))
    assert step.traced
    with pytest.raises(InputError, match="negative scale"):
        step(-torch.ones(2, device=CUDA))


UNCAPTURABLE = {
    "item()": lambda x: x * x.sum().item(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x * len(x.nonzero()),
    "not on its GPU": lambda x: x * torch.rand(()),
    "from the host": lambda x: x * x.new_tensor([2.0]),
    "synchronizing": lambda x: x * torch.linalg.eigvalsh(x.T @ x),
}


@pytest.mark.parametrize("reason", UNCAPTURABLE)
def test_what_cannot_be_captured_runs_eagerly_and_the_log_says_why(gpu, reason, capsys):
    change = UNCAPTURABLE[reason]

    def train(step_class):
        problem = Problem()
        loss = traceable(lambda batch: change(problem.net(batch["observations"])).square().mean())
        step = step_class(loss, problem.optimizer)
        losses = [step(batch) for batch in batches(3)]
        assert not step.traced
        return losses, problem.state()

    assert_close(train(GradientStep), train(AutogradStep), 1e-7)
    assert reason in capsys.readouterr().out


def test_a_graph_that_computes_something_else_is_not_used(capsys, monkeypatch):
    def train(step_class):
        problem = Problem()
        step = step_class(problem.loss, problem.optimizer)
        return [step(batch) for batch in batches(3)], problem.state()

    with fake_gpus(graphs=True):
        replay = torch.cuda.CUDAGraph.replay

        def without_a_write(graph):
            graph.operations = [op for op in graph.operations if "foreach_sub" not in str(op[0])]
            replay(graph)

        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", without_a_write)
        assert_close(train(GradientStep), train(AutogradStep), 1e-7)
    assert "another result" in capsys.readouterr().out


class TwoSteps(Problem):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros((), dtype=torch.float64, device=CUDA)
        self.step = GradientStep(self.loss, self.optimizer)

    def update(self, batch):
        self.total.add_(self.step(batch))
        logger.record_mean("Second", self.step(batch))

    marked = traceable(lambda self, batch: self.update(batch))


def test_a_marked_function_is_one_graph_which_later_iterations_use_again():
    def train(name):
        problem, rows = TwoSteps(), []
        for _ in range(3):
            for batch in batches(4):
                getattr(problem, name)(batch)
            rows.append(next_row())
        return rows, problem.state(), problem.total.item()

    with fake_gpus():
        expected = train("update")
    with fake_gpus(graphs=True) as gpus:
        assert_close(train("marked"), expected)
    # One graph is the step's, which the first call's second step replays. Each record is checked.
    assert (gpus.captures, gpus.replays) == (2, 3 * (2 + 4))


def test_a_function_of_tensors_is_replayed_with_new_inputs_and_weights(gpu):
    net, calls = nn.Linear(3, 2).double().to(CUDA), []

    @traceable
    def act(obs):
        return {"mean": Normal(net(obs), 1.0).mean}

    graphed = Graphed(act, "acting", CUDA)
    with torch.no_grad():
        for batch in batches(3):
            net.bias += 1
            calls.append((graphed(batch["observations"])["mean"], net(batch["observations"])))
    assert graphed._replayer.replayed
    assert all(actual.allclose(expected) for actual, expected in calls)


def on_gpu(algo, policy, **arguments):
    baseline = MLPBaseline(Walk, (4,), n_epochs=1)
    return small(algo, policy=policy, baseline=baseline, device="cuda", **arguments)


def ppo(policy, n):
    return on_gpu(PPO, policy, n_itr=2, n_epochs=n, minibatch_size=20, batch_size=30 * n)


SIZED = {
    "ppo": lambda n: ppo(OwnGaussian(Walk), n),
    "recurrent": lambda n: ppo(GaussianGRUPolicy(Walk, 3), n),
    "a2c": lambda n: on_gpu(A2C, None, n_itr=1, updates_per_itr=1, batch_size=30 * n),
    "vpg": lambda n: on_gpu(VPG, None, n_itr=1, batch_size=30 * n),
    "trpo": lambda n: on_gpu(
        TRPO, None, n_itr=1, optimizer_args={"cg_iters": 2 * n, "max_backtracks": 1}, step_size=1e-4
    ),
}


@pytest.mark.parametrize("name", SIZED)
def test_an_update_waits_no_more_for_more_rows_epochs_or_conjugate_gradients(name):
    def waits(n):
        with fake_gpus() as gpus:
            SIZED[name](n).train()
        ours = "rlkit.optimizers", "rlkit.tracing", "rlkit.logger", "rlkit.networks.encoders"
        ours += "rlkit.algos.ppo", "rlkit.algos.first_order", "rlkit.networks.policies.recurrent"
        return Counter({k: n for k, n in (gpus.reads + gpus.uploads).items() if k.startswith(ours)})

    more = waits(4) - waits(2)
    assert more.total() <= (name == "trpo"), more  # a rejected step takes one more


def test_a_built_in_loss_is_recorded_once_until_something_that_it_reads_changes():
    def train(graphs):
        set_seed(0)
        with fake_gpus(graphs=graphs) as gpus, counting_backward_passes() as backward:
            algo = on_gpu(PPO, None, n_itr=1, n_epochs=1, minibatch_size=4)
            steps = {key: torch.randn(8, 2, device=CUDA) for key in ("observations", "actions")}
            steps |= {k: torch.randn(8, device=CUDA) for k in ("advantages", "returns")}
            steps["old_log_prob"] = -2 - steps["returns"].abs()
            rows = []
            for algo.clip_range in 0.2, 0.2, 0.2, 0.05:
                algo.optimize_policy(0, steps)
                rows.append(next_row())
        return rows, (backward.call_count, gpus.captures)

    (rows, counts), (expected, _) = train(True), train(False)
    assert_close(rows, expected, 1e-6)
    assert counts == (2, 2)


@needs_a_gpu
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_steps_through_convolutions_repeat_exactly(precision):
    spec = EnvSpec(Box(0, 255, (4, 84, 84), np.uint8), Discrete(4))

    def train():
        set_seed(0)
        policy = ConvPolicy(spec).to(CUDA)
        loss = traceable(lambda batch: -policy.distribution(batch).logits[:, 0].mean())
        step = GradientStep(loss, torch.optim.Adam(policy.parameters()))
        with computing_on(CUDA, precision):
            step.epoch({"observations": 255 * torch.rand(256, 4 * 84 * 84, device=CUDA)}, 64)
        assert step.traced
        return policy.get_param_values().tolist()

    assert train() == train()


RUNS = {
    "ppo": lambda **arguments: on_gpu(
        PPO,
        MLPPolicy(Walk, (4,), normalize_obs=True),
        n_epochs=2,
        minibatch_size=25,
        learning_rate=(0.01, 0.001),
        entropy_coeff=(0.1, 0.0),
        **arguments,
    ),
    "sac": lambda **arguments: small_continuous(device="cuda", batch_size=3, **arguments),
}


def launcher(variant):
    algo = RUNS[variant["name"]](n_itr=4, precision=variant["precision"])
    algo.train([lambda algo, itr, row: itr + 1 == stop_after[0]])


stop_after = [None]


@pytest.mark.parametrize("name, precision", [("ppo", "float32"), ("sac", "bfloat16")])
def test_a_run_with_graphs_resumes_exactly(gpu, name, precision, capsys):
    variant = {"name": name, "precision": precision}
    stop_after[0] = 3
    run_experiment(launcher, variant, log_dir="cut", seed=1)
    stop_after[0] = None
    resume_experiment("cut", n_itr=5, trusted=True)
    run_experiment(launcher, variant, log_dir="whole", seed=1)
    assert table("cut")[:5] == table("whole")
    assert "not traced" not in capsys.readouterr().out
