"""What a subclass's hook gives is what the algorithm learns from."""

import numpy as np
import pytest
import torch
from gymnasium.wrappers import FrameStackObservation

from rlkit import DQN, PPO, MLPBaseline
from tests.helpers import rows_of, small, small_dqn
from tests.toy_envs import Catch, Walk


class Replacing(PPO):
    def process_samples(self, itr, paths):
        samples_data = super().process_samples(itr, paths)
        return samples_data | {"advantages": torch.zeros_like(samples_data["advantages"])}


class InPlace(PPO):
    def process_samples(self, itr, paths):
        samples_data = super().process_samples(itr, paths)
        samples_data["advantages"].zero_()
        return samples_data


class BeforeTheUpdate(PPO):
    def optimize_policy(self, itr, samples_data):
        super().optimize_policy(itr, samples_data | {"advantages": 0 * samples_data["advantages"]})


@pytest.mark.parametrize("algo", [Replacing, InPlace, BeforeTheUpdate])
def test_advantages_that_a_subclass_sets_to_0_leave_ppos_policy_as_it_is(algo):
    rows = rows_of(small(algo, baseline=MLPBaseline(Walk, (8,)), n_itr=2, n_epochs=3))
    assert [row["MeanKL"] for row in rows] == [0, 0]


@pytest.mark.parametrize(
    ("edited", "other"), [("returns", "advantages"), ("advantages", "returns")]
)
def test_ppo_keeps_an_edited_estimate_and_recomputes_the_other(edited, other):
    class Editing(PPO):
        def process_samples(self, itr, paths):
            samples_data = super().process_samples(itr, paths)
            samples_data[edited][:] = 7
            return samples_data

        def loss(self, batch):
            seen.append({key: batch[key].sort().values for key in (edited, other)})
            return super().loss(batch)

    seen, sizes = [], {"n_itr": 1, "n_epochs": 2, "minibatch_size": 1000}
    small(Editing, baseline=MLPBaseline(Walk, (8,)), **sizes).train()
    first, second = seen
    assert set(second[edited].tolist()) == {7} and not second[other].equal(first[other])


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        (Catch, {}),
        (Catch, {"clip_rewards": True, "prioritized": True}),
        (lambda: FrameStackObservation(Catch(), 2), {}),
    ],
)
def test_a_key_that_shape_rewards_adds_reaches_dqns_minibatch_beside_its_step(env, arguments):
    class Bonus(DQN):
        def shape_rewards(self, itr, path):
            path["bonus"] = np.float32(path["timesteps"] + 10)
            return path["bonus"]

        def optimize_policy(self, itr, samples_data):
            seen.append(samples_data)
            super().optimize_policy(itr, samples_data)

    seen = []
    rows = rows_of(small_dqn(env, algo=Bonus, n_itr=2, **arguments))
    assert seen and all(batch["bonus"].equal(batch["rewards"]) for batch in seen)
    assert rows[-1]["MaxReturn"] <= 1
