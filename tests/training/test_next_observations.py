"""`samples_data["next_observations"]` is made when it is read, and is right for any steps."""

import copy

import numpy as np
import pytest
import torch

from rlkit import (
    A2C,
    MAMLVPG,
    PPO,
    GradientStep,
    MLPBaseline,
    load_snapshot,
    logger,
    minibatches,
    traceable,
)
from tests.helpers import Recorder, rows_of, small, small_maml
from tests.toy_envs import Walk
from tests.training.helpers import resumed_exactly


class Labelling:
    """Gives each path the key `expected`, by a plain loop."""

    def process_samples(self, itr, paths):
        for path in paths:
            path["expected"] = np.array([*path["observations"][1:], path["last_observation"]])
        return super().process_samples(itr, paths)


@pytest.fixture
def batch():
    (algo := small(type("Keeping", (Labelling, Recorder), {}), n_itr=1, whole_paths=False)).train()
    return algo.seen[0]


def test_it_is_made_only_when_it_is_read(batch):
    assert "next_observations" in batch and "next_observations" not in list(batch)
    for each in batch | {"more": 1}, {"more": 1} | batch, batch.copy(), copy.deepcopy(batch), batch:
        assert each.get("next_observations").equal(batch["expected"])
    assert "next_observations" in list(batch)
    with pytest.raises(KeyError):
        batch["previous_observations"]


def test_it_follows_steps_that_were_picked_or_reordered(batch):
    rows = torch.randperm(60)[:40]
    picked = batch | {key: value[rows] for key, value in batch.items() if torch.is_tensor(value)}
    for part in *minibatches(picked, 16), *minibatches(batch, 16, whole_paths=True), picked:
        assert part["next_observations"].equal(part["expected"])


def test_it_is_refused_for_steps_that_can_no_longer_be_told(batch):
    with pytest.raises(ValueError, match="read it before"):
        (batch | {"timesteps": batch["timesteps"] + 100})["next_observations"]


def test_a_snapshot_holds_a_minibatch_as_plain_data(batch):
    logger.set_snapshot_dir(".")
    logger.save_itr_params(0, {"part": (part := next(minibatches(batch, 8)))})
    assert load_snapshot("params.pt")["part"]["actions"].equal(part["actions"])


def error_of(batch):
    return (batch["next_observations"] - batch["expected"]).abs().mean()


def test_a_users_traced_step_gets_it_in_every_minibatch(batch):
    @traceable
    def loss(part):
        return error_of(part) + 0 * weight.sum()

    weight = torch.nn.Parameter(torch.ones(1))
    step = GradientStep(loss, torch.optim.SGD([weight], 0.1), name=None)
    assert step.epoch(batch, 10) == 0
    assert [step(part) for part in minibatches(batch, 10)] == [0] * 6


@pytest.mark.parametrize(("kind", "arguments"), [(PPO, {"minibatch_size": 10}), (A2C, {})])
def test_a_built_in_loss_is_traced_with_it_from_the_second_iteration(kind, arguments):
    class Reading(Labelling, kind):
        @traceable
        def loss(self, batch):
            logger.record_tabular("Error", error_of(batch))
            return super().loss(batch)

    def note(algo, itr, row):
        logger.record_tabular("Traced", algo._gradient_step.traced)

    def make(n_itr):
        sizes = {"n_epochs": 2} if kind is PPO else {"updates_per_itr": 3}
        sizes |= {"n_itr": n_itr, "whole_paths": False}
        return small(Reading, baseline=MLPBaseline(Walk, (4,)), **sizes | arguments)

    columns = resumed_exactly(make, note)
    assert columns["Error"].tolist() == [0] * 5 and columns["Traced"].tolist() == [0, 1, 1, 1, 1]


def test_mamls_tasks_have_it():
    class Reading(Labelling, MAMLVPG):
        def loss(self, samples_data):
            error = self.meta_mean(samples_data, lambda _, b: error_of(b) + 0 * b["advantages"])
            logger.record_tabular("Error", error)
            return super().loss(samples_data)

    assert rows_of(small_maml(Reading, n_itr=1))[0]["Error"] == 0
