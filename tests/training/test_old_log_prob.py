import copy
import math
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import (
    PPO,
    DeterministicMLPPolicy,
    GaussianGRUPolicy,
    GaussianMLPPolicy,
    MLPPolicy,
    MLPQPolicy,
    PathBatch,
    RandomPolicy,
    StochasticPolicy,
    TanhGaussianMLPPolicy,
    make_env,
    minibatches,
    traceable,
)
from rlkit.arrays import map_leaves
from tests.helpers import Recorder, sample, small
from tests.toy_envs import Bandit, Echo, Masked, Walk


def processed(paths, env=Walk):
    return small(Recorder, env).process_samples(0, paths)


def gaussian_log_prob(batch):
    """From the mean and the standard deviation that were recorded as each action was drawn."""
    infos = batch["agent_infos"]
    normal = torch.distributions.Normal(infos["mean"], infos["log_std"].exp())
    return normal.log_prob(batch["actions"]).sum(1)


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_old_log_prob_is_that_of_whichever_policy_drew_each_path(n_parallel):
    class Mixing(Recorder):
        def obtain_samples(self, itr):
            own = super().obtain_samples(itr)
            others = self.sampler.obtain_samples(itr, policy=GaussianMLPPolicy(Walk, init_std=3))
            return [dict(path) for path in others[::2]] + own

    algo = small(Mixing, n_itr=1, sampler_args={"n_parallel": n_parallel})
    algo.train()
    (batch,) = algo.seen
    assert len(batch["agent_infos"]["log_std"].unique()) == 2
    assert torch.allclose(batch["old_log_prob"], gaussian_log_prob(batch), atol=1e-5)


def test_the_learners_paths_may_be_appended_to_anothers_batch():
    class Appending(Recorder):
        def obtain_samples(self, itr):
            paths = self.sampler.obtain_samples(itr, policy=GaussianMLPPolicy(Walk, init_std=3))
            paths += super().obtain_samples(itr)
            return paths

    (algo := small(Appending, n_itr=1)).train()
    assert torch.allclose(algo.seen[0]["old_log_prob"], gaussian_log_prob(algo.seen[0]), atol=1e-5)


def test_a_recurrent_policy_that_drew_the_paths_is_scored_with_its_state():
    other = GaussianGRUPolicy(Walk)
    other.network.layers[-1].weight.data *= 100
    batch = processed(sample(Walk, 30, other))
    assert torch.allclose(batch["old_log_prob"], gaussian_log_prob(batch), atol=1e-4)


def test_an_epsilon_greedy_policys_actions_have_its_chances():
    other = MLPQPolicy(Bandit, ())
    other.epsilon = 0.6
    batch = processed(sample(Bandit, 30, other), Bandit)
    is_greedy = batch["actions"].argmax(1) == other.get_action([1], deterministic=True)[0]
    assert torch.allclose(batch["old_log_prob"].exp(), torch.where(is_greedy, 0.6, 0.2))


def normal_density(x):
    return np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


@pytest.mark.parametrize(
    ("space", "density"),
    [
        (spaces.Box(-1, 3, (2,)), lambda a: 1 / 16),
        (spaces.Box(-1, 3, (1,), np.int64), lambda a: 1 / 5),
        (spaces.Box(-np.inf, np.inf, (1,)), lambda a: normal_density(a[:, 0])),
        (spaces.Box(2, np.inf, (1,)), lambda a: 2 * normal_density(a[:, 0] - 2)),
        (spaces.Box(-np.inf, 2, (1,)), lambda a: 2 * normal_density(a[:, 0] - 2)),
        (spaces.MultiDiscrete([2, 3]), lambda a: 1 / 6),
        (spaces.Tuple([spaces.MultiBinary(3), spaces.Box(0, 2, (1,))]), lambda a: 1 / 16),
    ],
    ids=["box", "integers", "unbounded", "from 2", "up to 2", "choices", "bits and box"],
)
def test_a_random_policys_actions_have_the_density_that_they_were_drawn_from(space, density):
    env = make_env(lambda: Echo(spaces.Box(0, 1, (1,)), space))
    batch = processed(sample(env, 10, RandomPolicy(env)), env)
    assert np.allclose(batch["old_log_prob"].exp(), density(batch["actions"].numpy()))


def test_a_random_policy_shares_the_chance_among_the_allowed_actions():
    batch = processed(sample(Masked, 20), Masked)
    masks = make_env(Masked).observation_space.unflatten(batch["observations"])["action_mask"]
    assert torch.allclose(batch["old_log_prob"].exp(), 1 / masks.sum(1))


@pytest.mark.parametrize("n_marked", [1, 3])
def test_a_users_old_log_prob_is_kept_on_the_paths_that_have_it(n_marked):
    env = make_env(Walk, stop_chance=0)
    paths = sample(env, 6, max_path_length=2)
    for path in paths[:n_marked]:
        path["old_log_prob"] = np.full(2, -7.0)
    expected = [-7] * 2 * n_marked + [-math.log(4)] * 2 * (3 - n_marked)
    assert processed(paths, env)["old_log_prob"].tolist() == pytest.approx(expected)


def test_a_path_that_is_learnt_from_again_keeps_the_probabilities_that_drew_it():
    class Reusing(Recorder):
        def obtain_samples(self, itr):
            earlier = copy.deepcopy(self.seen[-1]["paths"][:2]) if itr else []
            return earlier + super().obtain_samples(itr)

        def optimize_policy(self, itr, samples_data):
            super().optimize_policy(itr, samples_data)
            self.policy.set_param_values(self.policy.get_param_values() + 0.1)

    (algo := small(Reusing)).train()
    for batch in algo.seen:
        torch.testing.assert_close(batch["old_log_prob"], gaussian_log_prob(batch))


def learners_log_prob(algo, batch):
    return algo.policy.distribution(batch).log_prob(batch["actions"]).detach()


@pytest.mark.parametrize(
    "mixed",
    [
        lambda paths, own: paths[1:],
        lambda paths, own: own + [dict(path) for path in paths],
        lambda paths, own: PathBatch.join([paths, own]),
        lambda paths, own: pickle.loads(pickle.dumps(paths)),
    ],
    ids=["sliced", "mixed", "joined", "loaded"],
)
def test_paths_that_were_drawn_outside_a_run_keep_their_probabilities(mixed):
    algo, other = small(Recorder), GaussianMLPPolicy(Walk, init_std=3)
    paths, own = sample(Walk, 60, other), sample(Walk, 20, algo.policy)
    other.set_param_values(0 * other.get_param_values())
    batch = algo.process_samples(0, mixed(paths, own))
    assert torch.allclose(batch["old_log_prob"], gaussian_log_prob(batch), atol=1e-5)


class Correlated(StochasticPolicy):
    def __init__(self, env):
        super().__init__(env)
        self.layer = torch.nn.Linear(2, 2)
        self.register_buffer("tril", torch.tensor([[1.0, 0], [2, 0.5]]))

    @traceable
    def forward(self, obs):
        return torch.distributions.MultivariateNormal(self.layer(obs), scale_tril=self.tril)


@pytest.mark.parametrize(
    ("env", "make"),
    [(Walk, Correlated), (Walk, TanhGaussianMLPPolicy), (Masked, MLPPolicy), (Bandit, MLPPolicy)],
)
def test_the_samplers_probabilities_are_those_of_the_policys_distribution(env, make):
    steps = sample(env, 30, policy := make(env)).steps
    dist = policy.distribution({"observations": steps["observations"].copy()})
    expected = dist.log_prob(torch.tensor(steps["actions"])).detach()
    np.testing.assert_allclose(steps["old_log_prob"], expected, atol=1e-5)


def test_no_ratio_is_taken_to_a_deterministic_policy():
    algo = small(PPO)
    batch = algo.process_samples(0, sample(Walk, 30, DeterministicMLPPolicy(Walk))[:1])
    with pytest.raises(ValueError, match="deterministic"):
        algo.optimize_policy(0, batch)


def negated_in_place(paths):
    for path in paths:
        path["actions"] *= -1
    return paths


@pytest.mark.parametrize(
    "mirrored",
    [
        lambda paths: [path | {"actions": -path["actions"]} for path in paths],
        lambda paths: negated_in_place(copy.deepcopy(paths)),
        lambda paths: paths.with_steps(actions=-paths.steps["actions"]),
        lambda paths: paths.add_steps(actions=-paths.steps["actions"]) or paths,
    ],
    ids=["new dicts", "in place", "with_steps", "add_steps"],
)
def test_a_kept_path_with_other_actions_counts_as_the_learners(mirrored):
    algo = small(Recorder, policy=GaussianMLPPolicy(Walk))
    kept = algo.process_samples(0, algo.obtain_samples(0))["paths"]
    algo.policy.set_param_values(algo.policy.get_param_values() + 0.05)
    batch = algo.process_samples(1, mirrored(kept))
    torch.testing.assert_close(batch["old_log_prob"], learners_log_prob(algo, batch))


def test_new_actions_keep_the_probabilities_that_are_set_with_them():
    (path,) = sample(make_env(Walk, stop_chance=0), 2, max_path_length=2)
    path |= {"actions": -path["actions"], "old_log_prob": np.full(2, -7.0)}
    assert processed([path])["old_log_prob"].tolist() == [-7, -7]


@pytest.mark.parametrize(
    "other", [RandomPolicy(Walk), GaussianGRUPolicy(Walk, 4), GaussianGRUPolicy(Walk, 7)]
)
def test_cut_paths_of_another_policy_leave_a_recurrent_learner_its_own_states(other):
    class Mixing(Recorder):
        def obtain_samples(self, itr):
            others = self.sampler.obtain_samples(itr, policy=other)
            self.sampler.obtain_samples(itr)
            own = self.sampler.obtain_samples(itr)
            drawn.append([paths.steps["agent_infos"].get("mean") for paths in (others, own)])
            return others + own

    policy, drawn = GaussianGRUPolicy(Walk, 4), []
    policy.network.layers[-1].weight.data *= 100
    (algo := small(Mixing, policy=policy, whole_paths=False, batch_size=9, n_itr=2)).train()
    batch, (others_means, own_means) = algo.seen[1], drawn[1]
    assert batch["timesteps"][[0, 3, 6]].any() and batch["timesteps"][[9, 12, 15]].any()
    np.testing.assert_allclose(policy.distribution(batch).mean[9:].detach(), own_means, atol=1e-4)
    is_known = slice(9 if others_means is None else 0, None)
    infos = map_leaves(torch.nan_to_num, batch["agent_infos"])
    expected = gaussian_log_prob(batch | {"agent_infos": infos})
    assert torch.allclose(batch["old_log_prob"][is_known], expected[is_known], atol=1e-4)


def test_a_recurrent_learner_reads_another_policys_paths_whole_from_a_blank_state():
    algo = small(Recorder, policy=GaussianGRUPolicy(Walk, 4))
    for other in RandomPolicy(Walk), GaussianGRUPolicy(Walk, 7):
        paths = sample(make_env(Walk, stop_chance=0), 10, other, max_path_length=5)
        for batch in minibatches(algo.process_samples(0, paths), 2):
            assert batch["timesteps"].tolist() == [0, 1, 2, 3, 4]
            blank = algo.policy.distribution(batch | {"agent_infos": {}})
            assert algo.policy.distribution(batch).mean.equal(blank.mean)
