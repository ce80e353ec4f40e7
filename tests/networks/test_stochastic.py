import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as td

from rlkit import EnvSpec, GaussianMLPPolicy, StochasticPolicy, make_env
from tests.helpers import OwnGaussian, rows_of, sample, small
from tests.toy_envs import Count, Echo, Walk


def squashed(x):
    return td.TransformedDistribution(td.Normal(x / 9, 0.3), td.TanhTransform())


FORWARDS = {
    "Normal": (spaces.Box(-1, 1, (3,)), lambda x: td.Normal(x, 1)),
    "Beta": (spaces.Box(0, 1, (3,)), lambda x: td.Beta(x.exp() + 1, 2)),
    "tanh": (spaces.Box(-1, 1, (3,)), squashed),
    "Categorical": (spaces.Discrete(3), lambda x: td.Categorical(logits=x)),
    "OneHotCategorical": (spaces.Discrete(3), lambda x: td.OneHotCategorical(logits=x)),
    "Bernoulli": (spaces.MultiBinary(3), lambda x: td.Bernoulli(logits=x)),
}


def own_policy(env, forward):
    class Own(StochasticPolicy):
        def __init__(self):
            super().__init__(env)
            self.layer = torch.nn.Linear(2, 3)

        def forward(self, obs):
            return forward(self.layer(obs))

    return Own()


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_is_all_that_trpo_needs(name):
    actions, forward = FORWARDS[name]
    env = make_env(lambda: Echo(spaces.Discrete(2), actions))
    policy = own_policy(env, forward)
    rows = rows_of(small(env=env, policy=policy, n_itr=12, batch_size=300, step_size=0.05))
    assert rows[-1]["AverageReturn"] > rows[0]["AverageReturn"] + 0.5
    assert all(row["MeanKLBefore"] == 0 and row["MeanKL"] <= 0.05 for row in rows)
    assert actions.contains(policy.get_action(0, deterministic=True)[0])


@pytest.mark.parametrize(
    "forward", [lambda x: x, lambda x: td.Normal(x[:, 0], 1), FORWARDS["Normal"][1]]
)
def test_a_forward_that_does_not_fit_the_actions_is_refused(forward):
    policy = own_policy(EnvSpec(spaces.Discrete(2), spaces.Discrete(3)), forward)
    with pytest.raises(ValueError, match="forward"):
        policy.get_action(0)


def test_dropout_is_off_while_acting():
    policy = OwnGaussian(Count, dropout=0.5)
    first, second = sample(Count, 6, policy)
    assert np.array_equal(first["agent_infos"]["mean"], second["agent_infos"]["mean"])
    assert policy.training and policy.mean[1].training


def test_statistics_merge_exactly_and_can_be_frozen():
    stats = GaussianMLPPolicy(Count, normalize_obs=True).obs_stats
    stats.update([[1], [2], [3]])
    stats.update([[5], [7]])
    stats.frozen = True
    stats.update([[100]])
    assert [stats.count.item(), stats.mean.item(), stats.var.item()] == pytest.approx(
        [5, 3.6, 4.64]
    )


def test_statistics_cover_every_workers_steps_and_change_after_the_update():
    algo = small(env=lambda: Walk(offset=100), whole_paths=False, sampler_args={"n_parallel": 2})
    seen = []
    algo.log_diagnostics = lambda paths: seen.extend(path["observations"] for path in paths)
    assert all(row["MeanKLBefore"] == 0 for row in rows_of(algo))
    stats, obs = algo.policy.obs_stats, np.concatenate(seen).astype(float)
    assert stats.count == 180
    assert np.allclose(stats.mean, obs.mean(0)) and np.allclose(stats.var, obs.var(0))


def test_one_hot_columns_are_not_normalised():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-99, 99, (1,))])
    stats = GaussianMLPPolicy(EnvSpec(space, Walk.action_space), normalize_obs=True).obs_stats
    stats.update([[1, 0, 2], [1, 0, 6]])
    assert stats(torch.tensor([[0.0, 1, 8], [1, 0, 99]])).tolist() == [[0, 1, 2], [1, 0, 10]]
