"""What a subclass does to paths and batches neither stops a built-in algorithm nor is ignored."""

import numpy as np
import pytest
import torch

from rlkit import (
    DQN,
    PPO,
    GaussianGRUPolicy,
    LinearFeatureBaseline,
    MLPBaseline,
    MLPPolicy,
    RandomPolicy,
    SharedBaseline,
    set_seed,
)
from tests.helpers import Recorder, rows_of, small, small_dqn
from tests.toy_envs import Walk


def test_ppo_learns_from_a_batch_whose_paths_were_filtered():
    class Forgetful(PPO):
        def optimize_policy(self, itr, samples_data):
            super().optimize_policy(itr, samples_data | {"paths": samples_data["paths"][1:]})

    assert rows_of(small(Forgetful, baseline=MLPBaseline(Walk), n_itr=1))[0]["MeanKL"] > 0


@pytest.mark.parametrize("by_params", [True, False])
def test_old_log_prob_is_that_of_the_weights_at_the_time_of_sampling(by_params):
    other = MLPPolicy(Walk, (8,), init_std=3.0)

    class Borrowing(Recorder):
        def obtain_samples(self, itr):
            how = {"params": [other.get_param_values()]} if by_params else {"policy": other}
            paths = self.sampler.obtain_samples(itr, **how)
            other.set_param_values(0 * other.get_param_values())
            return paths

    algo = small(Borrowing, policy=MLPPolicy(Walk, (8,)), n_itr=1)
    algo.train()
    [batch] = algo.seen
    drawn_from = torch.distributions.Normal(batch["agent_infos"]["mean"], 3.0)
    expected = drawn_from.log_prob(batch["actions"]).sum(1)
    np.testing.assert_allclose(batch["old_log_prob"], expected, atol=1e-5)


def adding(key, iterations):
    class Adding(DQN):
        def shape_rewards(self, itr, path):
            if itr in iterations:
                path[key] = np.ones(len(path["rewards"]), int)
            return path["rewards"]

    return small_dqn(algo=Adding, n_itr=3, replay_capacity=500)


@pytest.mark.parametrize("iterations", [{0}, {1}, {1, 2}])
def test_a_key_that_only_some_paths_get_is_nan_in_the_others(iterations):
    (algo := adding("bonus", iterations)).train()
    (steps,) = algo.replay.steps_since(0)[1]
    expected = np.repeat([1 if itr in iterations else np.nan for itr in range(3)], 24)
    np.testing.assert_array_equal(steps["bonus"], expected)


def test_a_key_with_a_name_that_samples_use_is_refused():
    with pytest.raises(ValueError, match="uses the name 'weights'"):
        adding("weights", {0}).train()


def test_a_recurrent_policy_learns_from_paths_of_which_only_some_have_its_state():
    class Mixing(PPO):
        def obtain_samples(self, itr):
            paths = self.sampler.obtain_samples(itr, policy=RandomPolicy(self.env))
            paths += super().obtain_samples(itr)
            return paths

    policy = GaussianGRUPolicy(Walk, 4)
    algo = small(Mixing, Walk, policy, SharedBaseline(policy), n_itr=1, n_epochs=2)
    assert rows_of(algo)[0]["MeanKL"] > 0


def batch_of(algo_class, **arguments):
    set_seed(0)
    algo = small(algo_class, n_itr=1, **arguments)
    row = rows_of(algo)[0]
    return algo.seen[0], row


def test_the_steps_of_a_foreign_path_whose_actions_stay_keep_their_probabilities():
    class Clipping(Recorder):
        def obtain_samples(self, itr):
            paths = self.sampler.obtain_samples(itr, policy=MLPPolicy(Walk, (8,), init_std=3.0))
            drawn.extend(path["old_log_prob"].copy() for path in paths)
            for path in paths:
                path["actions"][0] = 0
            return paths

    drawn = []
    batch, _ = batch_of(Clipping)
    is_same = batch["old_log_prob"].numpy() == np.concatenate(drawn).astype(np.float32)
    assert is_same.tolist() == (batch["timesteps"] > 0).tolist()


def test_paths_that_are_cut_into_pieces_log_the_same_episodes():
    class Cutting(Recorder):
        def obtain_samples(self, itr):
            keys = "observations", "actions", "rewards", "terminals", "timesteps"
            return [
                path
                | {key: path[key][part] for key in keys}
                | {"truncated": ends and path["truncated"]}
                for path in super().obtain_samples(itr)
                for part, ends in ((slice(1), False), (slice(1, None), True))
                if len(path["rewards"][part])
            ]

    whole, cut = (batch_of(kind)[1] for kind in (Recorder, Cutting))
    assert cut["NumTrajs"] == whole["NumTrajs"] > 0
    assert cut["AverageReturn"] == pytest.approx(whole["AverageReturn"])


def test_a_diagnostic_that_is_added_to_the_infos_changes_no_advantage():
    class Noting(Recorder):
        def log_diagnostics(self, paths):
            for path in paths:
                path["env_infos"]["first"] = path["observations"][:, 0]

    plain, noted = (
        batch_of(k, baseline=LinearFeatureBaseline(Walk))[0] for k in (Recorder, Noting)
    )
    assert noted["advantages"].equal(plain["advantages"])


def test_a_late_edit_has_only_its_own_path_shaped_again():
    class Counting(Recorder):
        def shape_rewards(self, itr, path):
            calls.append(1)
            return np.full(len(path["rewards"]), float(len(calls)))

        def log_diagnostics(self, paths):
            paths[0]["rewards"] = paths[0]["rewards"] + 1

    calls = []
    batch, _ = batch_of(Counting)
    index, n_paths = batch["path_index"], len(batch["paths"])
    assert n_paths > 1 and len(calls) == n_paths + 1
    assert batch["rewards"].tolist() == (index.where(index > 0, n_paths) + 1).tolist()


def test_an_override_runs_whichever_mixin_a_sibling_class_has():
    class Mixin:
        def optimize_policy(self, itr, samples_data):
            calls.append("mixin")

    class Plain(Mixin, Recorder):
        pass

    class Overriding(Mixin, Recorder):
        def optimize_policy(self, itr, samples_data):
            calls.append("override")
            super().optimize_policy(itr, samples_data)

    calls = []
    small(type("Both", (Plain, Overriding), {}), n_itr=1).train()
    assert calls == ["override", "mixin"]
