"""What a hook does to the paths after the base class's `process_samples` is learned from."""

import numpy as np
import pytest
import torch

from rlkit import MAMLTRPO, PPO, TRPO, MLPBaseline, PathBatch, make_env, make_vec_env, set_seed
from tests.envs.test_batch import Slide
from tests.helpers import FixedBaseline, Recorder, small, small_maml
from tests.samplers.test_arrays import Counters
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


def test_looking_at_the_paths_changes_nothing():
    def edit(paths, samples_data):
        made.append(samples_data["advantages"])
        max(paths, key=lambda path: path["rewards"].sum())["is_best"] = True

    made = []
    assert learned_from("log_diagnostics", edit)["advantages"] is made[0]


def sort(paths, _):
    paths.sort(key=lambda path: path["rewards"].sum())


@pytest.mark.parametrize(
    "move", [sort, lambda paths, _: paths.pop(1), lambda p, _: p.extend(p[:2])]
)
def test_a_users_tensors_move_with_their_steps(move):
    def edit(paths, samples_data):
        samples_data["own"] = samples_data["actions"] + 1
        samples_data["agent_infos"]["mean"] = samples_data["actions"] + 2
        samples_data["next_observations"][:] = samples_data["observations"] + 3
        move(paths, samples_data)

    batch = learned_from("log_diagnostics", edit)
    assert batch["own"].equal(batch["actions"] + 1)
    assert batch["agent_infos"]["mean"].equal(batch["actions"] + 2)
    assert batch["next_observations"].equal(batch["observations"] + 3)
    for number, path in enumerate(batch["paths"]):
        assert (batch["actions"][batch["path_index"] == number].numpy() == path["actions"]).all()


def test_new_paths_are_refused_if_a_tensor_of_the_users_has_no_rows_for_them():
    def edit(paths, samples_data):
        samples_data["own"] = samples_data["rewards"].clone()
        mirror(paths, samples_data)

    with pytest.raises(ValueError, match="'own'"):
        learned_from("process_samples", edit)


def test_next_observations_that_a_hook_has_only_read_are_made_again():
    def edit(paths, samples_data):
        samples_data.get("next_observations")
        mirror(paths, samples_data)

    early, late = learned_from("before", edit), learned_from("process_samples", edit)
    assert late["next_observations"].equal(early["next_observations"])


def paid_more_in_a_part(paths):
    part = paths.split([2])[0]
    part[1]["rewards"] += 5
    return part


@pytest.mark.parametrize(
    "other",
    [
        lambda paths: paths[1:],
        lambda paths: [dict(path) for path in paths if len(path["rewards"]) > 5],
        lambda paths: paths.with_steps(rewards=2 * paths.steps["rewards"]),
        paid_more_in_a_part,
    ],
    ids=["slice", "list", "with_steps", "split"],
)
def test_paths_that_take_the_place_of_those_in_samples_data_are_learned_from(other):
    class Early(Recorder):
        def process_samples(self, itr, paths):
            return super().process_samples(itr, other(paths))

    class Late(Recorder):
        def process_samples(self, itr, paths):
            return dict(super().process_samples(itr, paths), paths=other(paths))

    def batch_of(kind):
        set_seed(1)
        (algo := small(kind, baseline=MLPBaseline(Walk, (4,)), n_itr=1)).baseline.fit = id
        algo.train()
        return algo.seen[0]

    early, late = batch_of(Early), batch_of(Late)
    for key in "observations", "rewards", "advantages", "returns", "path_index", "old_log_prob":
        torch.testing.assert_close(late[key], early[key], msg=key)


def test_one_samples_data_may_be_learned_from_with_several_lists_of_paths():
    class Halving(Recorder):
        def optimize_policy(self, itr, samples_data):
            for half in samples_data["paths"][::2], samples_data["paths"][1::2]:
                super().optimize_policy(itr, samples_data | {"paths": half})

    (algo := small(Halving, n_itr=1)).train()
    for batch in algo.seen:
        assert (batch["actions"].numpy() == batch["paths"].steps["actions"]).all()


@pytest.mark.parametrize("how", ["new list", "in place", "without path_index"])
def test_a_hook_that_picks_both_the_rows_and_the_paths_keeps_its_tensors(how):
    def edit(paths, samples_data):
        is_kept = samples_data["path_index"] > 0
        for key, value in samples_data.items():
            if torch.is_tensor(value) and (key, how) != ("path_index", "without path_index"):
                samples_data[key] = picked[key] = value[is_kept]
        if how == "in place":
            del paths[0]
        else:
            samples_data["paths"] = paths[1:]

    picked = {}
    batch = learned_from("process_samples", edit)
    assert all(batch[key] is picked[key] for key in picked)


def test_processing_the_paths_once_more_is_no_edit_of_the_first_batch():
    class Twice(Recorder):
        def process_samples(self, itr, paths):
            first = super().process_samples(itr, paths)
            made.append(first["returns"].clone())
            self.discount = 0.5
            super().process_samples(itr, paths)
            return first

    made = []
    (algo := small(Twice, n_itr=1)).train()
    assert algo.seen[0]["returns"].equal(made[0])


@pytest.mark.parametrize("edit", [sort, pay_more, mirror])
def test_ppo_estimates_again_after_a_late_edit_as_after_an_early_one(edit):
    def advantages(hook):
        class Noting(PPO):
            def loss(self, batch):
                seen.append(batch["advantages"].sort().values)
                return super().loss(batch)

        set_seed(1)
        seen, baseline = [], MLPBaseline(Walk, (8,), normalize_obs=False)
        baseline.return_stats.frozen = True
        sizes = {"n_itr": 1, "n_epochs": 2, "minibatch_size": 1000, "learning_rate": 0.05}
        small(hooked(hook, edit, Noting), baseline=baseline, **sizes).train()
        return seen

    early, late = advantages("before"), advantages("log_diagnostics")
    assert (late[0] - late[1]).abs().max() > 1e-3
    torch.testing.assert_close(late, early, atol=1e-4, rtol=0)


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


def test_a_write_to_the_steps_of_a_batch_of_tensors_is_refused():
    writing = hooked("log_diagnostics", lambda paths, _: paths.steps["rewards"].zero_())
    with pytest.raises(ValueError, match="read-only, but its 'rewards'"):
        small(writing, make_vec_env(Counters, device="cpu"), max_path_length=None).train()


def test_a_hooks_advantages_are_kept_even_if_another_path_had_the_same():
    def copy_the_first(paths, _):
        for path in paths:
            path["advantages"] = paths[0]["advantages"].copy()

    env = make_env(Walk, stop_chance=0)
    batch = learned_from("log_diagnostics", copy_the_first, env=env, center_adv=False)
    by_path = batch["advantages"].view(len(batch["paths"]), -1)
    assert len(by_path) > 1 and (by_path == by_path[0]).all()


def test_an_edit_through_numpy_moves_with_its_steps():
    def clear_and_reverse(paths, samples_data):
        samples_data["advantages"].numpy()[:] = 0
        paths.reverse()

    assert not learned_from("process_samples", clear_and_reverse)["advantages"].any()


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
