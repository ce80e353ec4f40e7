import gymnasium
import numpy as np
import pytest

from rlkit import LinearFeatureBaseline, ZeroBaseline, compute_advantages
from tests.helpers import FixedBaseline, sample
from tests.toy_envs import Count, Scripted, Walk

CUTS = {
    "TimeLimit": (lambda: gymnasium.wrappers.TimeLimit(Count(None), 3), {}),
    "max_path_length": (lambda: Count(None), {"max_path_length": 3}),
    "the batch's edge": (lambda: Count(None), {"whole_paths": False}),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_path_is_bootstrapped(cut):
    paths = sample(CUTS[cut][0], 3, **CUTS[cut][1])
    assert compute_advantages(paths, FixedBaseline(), 0.5, 1)[1][0].tolist() == [3.75, 5.5, 9]
    _, (returns,) = compute_advantages(paths, FixedBaseline(), 0.5, 1, bootstrap_truncated=False)
    assert returns.tolist() == ([3.75, 5.5, 9] if "edge" in cut else [1.75, 1.5, 1])


def test_a_terminated_path_is_not_bootstrapped():
    _, (returns,) = compute_advantages(sample(Count, 3), FixedBaseline(), 0.5, 1)
    assert returns.tolist() == [1.75, 1.5, 1]


def test_the_next_episode_does_not_leak_into_a_truncated_one():
    class Richer(Count):
        def reset(self, seed=None, options=None):
            self.pay = 100 if hasattr(self, "t") else 1
            return super().reset(seed=seed)

    paths = sample(lambda: Richer(None, limit=3), 6)
    assert paths[1]["rewards"].tolist() == [100] * 3
    assert compute_advantages(paths, FixedBaseline(), 0.5, 1)[0][0].tolist() == [-6.25, -6.5, -5]


def test_lambda_zero_gives_one_step_targets():
    paths = sample(lambda: Scripted({1: {"reward": 0}}, end=2), 2)
    assert compute_advantages(paths, FixedBaseline(), 0.5, 0)[1][0].tolist() == [6, 1]


@pytest.mark.parametrize(("discount", "lam"), [(0.9, 0.7), (1, 1), (0.99, 0)])
def test_gae_equals_the_direct_sum_for_a_second_signal(discount, lam):
    paths = sample(Walk, 150, n_envs=3, max_path_length=12, whole_paths=False)
    costs = [path["env_infos"]["x"] for path in paths]
    baseline = LinearFeatureBaseline(Walk)
    baseline.coefficients = np.random.normal(size=8)
    advantages, returns = compute_advantages(paths, baseline, discount, lam, rewards=costs)
    for path, cost, advantage, target in zip(paths, costs, advantages, returns, strict=True):
        after = {
            "observations": [path["last_observation"]],
            "timesteps": path["timesteps"][-1:] + 1,
        }
        v = [*baseline.predict(path), 0 if path["terminals"][-1] else baseline.predict(after)[0]]
        n = len(cost)
        delta = [cost[t] + discount * v[t + 1] - v[t] for t in range(n)]
        direct = [sum((discount * lam) ** k * delta[t + k] for k in range(n - t)) for t in range(n)]
        assert np.allclose(advantage, direct) and np.allclose(target - advantage, v[:-1])
        assert "advantages" not in path


def test_a_users_baseline_sees_every_per_step_key_one_step_longer():
    class Looking(ZeroBaseline):
        def predict(self, path):
            self.path = path
            return super().predict(path)

    (path,) = sample(lambda: Walk(stop_chance=0), 2, max_path_length=2)  # 2 steps, 2 columns
    path["own"] = np.ones((2, 5))
    compute_advantages([path], baseline := Looking(Walk), 0.5, 1)
    seen = baseline.path
    for key in ("observations", "actions", "rewards", "terminals", "own"):
        assert len(seen[key]) == 3
    assert len(seen["env_infos"]["x"]) == 3 and seen["timesteps"].tolist() == [0, 1, 2]
    lasts = seen["observations"][-1], seen["last_observation"]
    assert all(np.array_equal(last, path["last_observation"]) for last in lasts)


def test_predictions_of_the_wrong_length_are_refused():
    baseline = FixedBaseline()
    baseline.predict = lambda path: 0.0
    with pytest.raises(ValueError, match="FixedBaseline must have one number for each of 3"):
        compute_advantages(sample(Count, 3), baseline, 0.5, 1)
