"""What a hook does to the paths after the base class's `process_samples` is learned from."""

import numpy as np
import pytest
import torch

from rlkit import MAMLTRPO, PPO, TRPO, MLPBaseline, PathBatch, make_vec_env, set_seed
from tests.envs.test_batch import Slide
from tests.helpers import FixedBaseline, Recorder, small, small_maml
from tests.toy_envs import Walk
from tests.toy_teams import Signals


def hooked(hook, edit, base=Recorder):
    """A subclass that calls `edit(paths, samples_data)` at the place that `hook` names."""

    class Editing(base):
        def process_samples(self, itr, paths):
            if hook == "before":
                edit(paths, {})
            self.last = samples_data = super().process_samples(itr, paths)
            if hook in ("process_samples", "run_iteration"):
                edit(paths, samples_data)
            return samples_data

        def log_diagnostics(self, paths):
            if hook == "log_diagnostics":
                edit(paths, self.last)

        def optimize_policy(self, itr, samples_data):
            if hook == "optimize_policy":
                edit(samples_data["paths"], samples_data)
            super().optimize_policy(itr, samples_data)

        def run_iteration(self, itr):
            if hook != "run_iteration":
                return super().run_iteration(itr)
            self.optimize_policy(itr, batch := self.process_samples(itr, self.obtain_samples(itr)))
            return batch

    return Editing


def learned_from(hook, edit, **arguments):
    set_seed(1)
    (algo := small(hooked(hook, edit), baseline=FixedBaseline(), n_itr=1, **arguments)).train()
    return algo.seen[0]


def pay_more(paths, _):
    paths[1]["rewards"] += 5


def drop_and_pay_more(paths, _):
    paths[:] = [path | {"rewards": 2 * path["rewards"]} for path in paths[:0:-1]]


def mirror(paths, _):
    keys = "observations", "last_observation", "actions"
    paths += [path | {key: -path[key] for key in keys} for path in paths]


def shift(paths, _):
    paths[0]["observations"] += 1


def add_costs(paths, _):
    paths.add_steps(costs=abs(paths.steps["actions"]))


HOOKS = "process_samples", "log_diagnostics", "optimize_policy", "run_iteration"


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    "edit", [pay_more, drop_and_pay_more, mirror, add_costs, lambda paths, _: paths.pop(0)]
)
def test_a_late_edit_gives_the_batch_that_an_early_one_does(hook, edit):
    early, late = learned_from("before", edit), learned_from(hook, edit)
    keys = [key for key, value in early.items() if torch.is_tensor(value)]
    for key in *keys, "next_observations":
        torch.testing.assert_close(late[key], early[key], msg=key)


def test_edited_observations_change_the_values_and_the_next_observations():
    early, late = learned_from("before", shift), learned_from("log_diagnostics", shift)
    for key in "observations", "next_observations", "advantages", "returns":
        torch.testing.assert_close(late[key], early[key], msg=key)


def test_edited_advantages_are_normalised_and_never_estimated_again():
    def edit(paths, _):
        for path in paths:
            path["rewards"] += 1
            path["advantages"] = path["timesteps"] * 1.0

    batch = learned_from("process_samples", edit)
    steps = batch["timesteps"].float()
    torch.testing.assert_close(batch["advantages"], (steps - steps.mean()) / steps.std(False))


def test_the_baseline_is_fitted_to_edited_returns():
    class Noting(FixedBaseline):
        def fit(self, paths):
            self.returns = PathBatch.from_paths(paths).steps["returns"].copy()

    def edit(paths, _):
        paths.add_steps(returns=np.ones(paths.n_steps))

    (algo := small(hooked("log_diagnostics", edit), baseline=Noting(), n_itr=1)).train()
    assert (algo.baseline.returns == 1).all() and (algo.seen[0]["returns"] == 1).all()


def test_an_edit_of_samples_data_outweighs_one_of_the_same_key_in_the_paths():
    def edit(paths, samples_data):
        samples_data["advantages"].fill_(3)
        pay_more(paths, samples_data)

    batch = learned_from("process_samples", edit)
    assert (batch["advantages"] == 3).all()
    torch.testing.assert_close(batch["returns"], learned_from("before", pay_more)["returns"])


def test_looking_at_the_paths_and_sorting_them_changes_nothing():
    def edit(paths, samples_data):
        samples_data["own"] = samples_data["rewards"].clone()
        paths.sort(key=lambda path: path["rewards"].sum())
        paths[0]["is_worst"] = True

    plain, batch = learned_from(None, None), learned_from("log_diagnostics", edit)
    assert batch["advantages"].equal(plain["advantages"]) and batch["own"].equal(batch["rewards"])


def test_dropping_paths_is_refused_if_a_tensor_of_the_users_cannot_follow():
    def edit(paths, samples_data):
        samples_data["own"] = samples_data["rewards"].clone()
        paths.pop()

    with pytest.raises(ValueError, match="'own'"):
        learned_from("process_samples", edit)


def without_advantages(paths, _):
    for path in paths:
        path["advantages"][:] = 0


@pytest.mark.parametrize("hook", HOOKS[:3])
@pytest.mark.parametrize("base", [PPO, TRPO, MAMLTRPO])
def test_built_in_algorithms_learn_nothing_from_advantages_that_were_cleared(base, hook):
    make, baseline = small_maml if base is MAMLTRPO else small, MLPBaseline(Walk, (8,))
    arguments = {"baseline": baseline, "n_epochs": 2} if base is PPO else {}
    if base is MAMLTRPO:  # its `optimize_policy` is given the last step's paths
        arguments = {"num_grad_updates": int(hook != "optimize_policy")}
    algo = make(hooked(hook, without_advantages, base), n_itr=1, **arguments)
    before = algo.policy.get_param_values()
    algo.train()
    np.testing.assert_array_equal(algo.policy.get_param_values(), before)


@pytest.mark.parametrize("env", [Signals, make_vec_env(Slide)], ids=["team", "tensors"])
def test_late_edits_reach_the_batches_of_teams_and_of_tensors(env):
    sizes = {"env": env, "whole_paths": False, "gae_lambda": 0.5}
    early, late = (learned_from(hook, pay_more, **sizes) for hook in ("before", "log_diagnostics"))
    for key in "rewards", "advantages", "old_log_prob":
        torch.testing.assert_close(late[key], early[key], msg=key)


def test_maml_learns_from_the_paths_that_log_diagnostics_leaves():
    class Dropping(MAMLTRPO):
        def log_diagnostics(self, paths):
            del paths[0]

        def optimize_policy(self, itr, samples_data):
            for batches in samples_data["steps"]:
                counts.append([len(batch["path_index"].unique()) for batch in batches])

    counts = []
    small_maml(Dropping, n_itr=1).train()
    assert counts == [[3, 4, 4]] * 2
