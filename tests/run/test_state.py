"""What a subclass holds is restored without its help."""

import importlib
import itertools
import random
import threading
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rlkit import (
    PPO,
    BatchPolopt,
    LinearFeatureBaseline,
    MLPPolicy,
    load_policy,
    load_progress,
    logger,
    run_experiment,
)
from rlkit.run.object_contents import is_users
from tests.helpers import OwnGaussian, small, table
from tests.toy_envs import Walk


@dataclass
class Tally:
    owner: object
    total: float = 0.0


class Hoarder(BatchPolopt):
    def init_opt(self):
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.nets = {("a", 0): torch.nn.Linear(2, 1), "b": torch.nn.Linear(2, 1)}
        self.optimizers = [torch.optim.Adam([self.log_alpha, *self.nets["a", 0].parameters()])]
        self.generators = (np.random.default_rng(1), random.Random(1), torch.Generator())
        self.cost_baseline = LinearFeatureBaseline(self.env)
        self.recent, self.visits = deque(maxlen=2), defaultdict(int)
        self.tally, self.counter = Tally(self), itertools.count()
        self.array = self.alias = np.zeros(2)
        self.policy.temperature = 1.0
        self.late = None

    def optimize_policy(self, itr, samples_data):
        if self.late is None:
            self.extra = torch.nn.Linear(1, 1)
            self.late = torch.optim.Adam([*self.policy.parameters(), *self.extra.parameters()], 0.1)
        self.nets["a", 0], self.nets["b"] = self.nets["b"], self.nets["a", 0]
        obs, paths = samples_data["observations"], samples_data["paths"]
        loss = self.extra(self.nets["a", 0](obs)).square().mean() + (self.log_alpha - 1) ** 2
        loss = loss + self.policy.distribution(samples_data).entropy().mean()
        for optimizer in (*self.optimizers, self.late):
            optimizer.zero_grad()
        loss.backward()
        for optimizer in (*self.optimizers, self.late):
            optimizer.step()
        self.last_loss = loss
        numpy, python, own = self.generators
        self.recent.append(numpy.random() + python.random() + torch.rand(1, generator=own).item())
        self.visits[itr % 2, "key"] += 1
        self.tally.total += random.random() + next(self.counter)
        self.array += self.cost_baseline.predict(paths[0])[0]
        self.cost_baseline.fit(paths)
        self.policy.temperature *= 0.9
        self.policy.mean[1].p += 0.1
        self.policy.std.requires_grad_(itr == 0)
        assert self.tally.owner is self
        numbers = [loss, sum(self.recent), max(self.visits.values()), self.tally.total]
        for index, number in enumerate([*numbers, self.alias[0], self.policy.temperature]):
            logger.record_tabular(f"Held{index}", number)


class Patience:
    calls = 0

    def __call__(self, algo, itr, row):
        self.calls += 1
        algo.discount *= 0.99
        logger.record_tabular("Calls", self.calls)


def run(algo, name, n_itr):
    def fn(variant):
        small(algo, policy=OwnGaussian(Walk), n_itr=n_itr).train([Patience()])

    return table(run_experiment(fn, log_dir=name, seed=1, resume=True))


@pytest.mark.filterwarnings("error")
def test_every_kind_of_attribute_survives_two_resumes():
    run(Hoarder, "parts", 1)
    run(Hoarder, "parts", 3)
    assert run(Hoarder, "parts", 6) == run(Hoarder, "whole", 6)


def test_what_cannot_be_saved_is_named_once_and_built_afresh():
    class Locking(Hoarder):
        def init_opt(self):
            super().init_opt()
            self.lock = threading.Lock()

        def log_diagnostics(self, paths):
            assert not self.lock.locked()

    with pytest.warns(UserWarning, match=r"self\.lock") as caught:
        run(Locking, "parts", 3)
    assert len(caught) == 1
    with pytest.warns(UserWarning):
        assert run(Locking, "parts", 5) == run(Hoarder, "whole", 5)


def test_state_dict_can_be_overridden():
    outside = {}

    class Outside(BatchPolopt):
        def init_opt(self):
            outside["n"] = 0

        def optimize_policy(self, itr, samples_data):
            outside["n"] += 1

        def state_dict(self):
            return super().state_dict() | {"n": np.int64(outside["n"])}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            outside["n"] = state["n"]

    run(Outside, "run", 2)
    run(Outside, "run", 5)
    assert outside["n"] == 5


class Accumulating(BatchPolopt):
    """It holds what a module's `state_dict` leaves out, and objects that training makes."""

    def init_opt(self):
        self.net = torch.nn.Linear(1, 1)
        self.net.register_buffer("calls", torch.zeros(()), persistent=False)
        self.lazy, self.grid = torch.nn.LazyLinear(1), np.zeros((2, 2))

    def optimize_policy(self, itr, samples_data):
        if itr == 0:
            self.first = self.second = []
            self.first.append(self.second)
            self.row, self.block = self.grid[1], torch.zeros(4, dtype=torch.bfloat16)
            self.half = self.block[2:]
            self.net.late = torch.nn.Linear(1, 1)
            self.net.register_buffer("added", torch.zeros(()))
        (self.net.bias + self.net.late.bias).sum().backward()
        self.net.calls += 1
        self.net.added = self.net.added + 2
        self.first.append(itr)
        self.row += 1
        self.half += 1
        assert self.second[0] is self.first and "added" in self.net.state_dict()
        numbers = [self.net.bias.grad, self.net.late.bias.grad, self.net.calls, self.net.added]
        numbers += [len(self.second), self.grid.sum(), self.block.sum(), self.lazy(torch.ones(3))]
        for index, number in enumerate(numbers):
            logger.record_tabular(f"Held{index}", torch.as_tensor(number).item())


@pytest.mark.filterwarnings("error")
def test_gradients_buffers_views_and_shared_objects_survive_two_resumes():
    for n_itr in 1, 2:
        run(Accumulating, "parts", n_itr)
    assert run(Accumulating, "parts", 4) == run(Accumulating, "whole", 4)
    last = [load_progress("parts")[f"Held{index}"][-1] for index in range(7)]
    assert last == [4, 4, 4, 8, 5, 8, 8]


def test_a_state_in_memory_takes_an_algorithm_back():
    algo = small(PPO, n_itr=1)
    algo.train()
    state, runs = algo.state_dict(), []
    for _ in range(2):
        algo.load_state_dict(state)
        algo.n_itr = 3
        algo.train()
        runs.append(algo.policy.get_param_values())
    assert np.array_equal(*runs)


@pytest.mark.parametrize("policy", [MLPPolicy, OwnGaussian])
def test_a_snapshot_holds_a_large_weight_once(policy):
    def fn(variant):
        network = MLPPolicy(Walk, (300, 300)) if policy is MLPPolicy else OwnGaussian(Walk)
        if policy is OwnGaussian:
            network.unused = torch.nn.Linear(300, 300).requires_grad_(False)
        small(policy=network, n_itr=1).train()

    file = run_experiment(fn, log_dir="run", seed=1) / "params.pt"
    weight = max(load_policy(file, trusted=True).parameters(), key=torch.numel)
    assert file.read_bytes().count(weight.detach().numpy().tobytes()) == 1


def test_a_library_is_known_wherever_pip_has_put_it(tmp_path, monkeypatch):
    (tmp_path / "target_library-1.0.dist-info").mkdir()
    (tmp_path / "target_library-1.0.dist-info/RECORD").write_text("target_library/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "target_library", "beside_it":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
        importlib.invalidate_caches()
        importlib.import_module(name)
    assert not is_users("target_library") and is_users("beside_it")
