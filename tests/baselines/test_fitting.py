import numpy as np
import pytest

from rlkit import LinearFeatureBaseline, MLPBaseline
from rlkit.baselines.critic import update_statistics_preserving_values
from tests.toy_envs import Walk


def path_with(target, n=400, first=0):
    obs, steps = np.random.normal(size=(n, 2)).astype(np.float32), np.arange(first, first + n)
    return {"observations": obs, "timesteps": steps, "returns": target(obs, steps / 100)}


@pytest.mark.parametrize("first", [0, 50_000])
def test_the_linear_baseline_recovers_a_function_of_its_features(first):
    def target(o, u):
        return 3 * o[:, 0] - o[:, 1] ** 2 + 0.5 * u + 4

    baseline, unseen = LinearFeatureBaseline(Walk), path_with(target, first=first)
    assert not baseline.predict(unseen).any()
    baseline.fit([path_with(target, first=first)])
    assert np.allclose(baseline.predict(unseen), unseen["returns"], atol=1e-2)


def test_a_jump_of_the_return_statistics_can_leave_the_values_alone():
    baseline, path = MLPBaseline(Walk, normalize_obs=False), path_with(lambda o, u: o[:, 0])
    baseline.fit([path])
    before = baseline.predict(path)
    update_statistics_preserving_values(baseline, [path | {"returns": 50 + 9 * path["returns"]}])
    assert baseline.return_stats.mean > 20 and np.allclose(
        baseline.predict(path), before, atol=1e-4
    )


@pytest.mark.parametrize("scale", [1e-2, 1e4])
def test_the_mlp_baseline_predicts_in_the_rewards_units_at_any_scale(scale):
    def target(o, u):
        return scale * (5 + np.sin(o[:, 0]) + o[:, 1])

    baseline, unseen = MLPBaseline(Walk, n_epochs=30, minibatch_size=64), path_with(target)
    baseline.fit([path_with(target)])
    assert np.abs(baseline.predict(unseen) - unseen["returns"]).mean() < 0.15 * scale


def test_a_linear_fit_over_several_chunks_is_the_ridge_solution(monkeypatch):
    monkeypatch.setattr("rlkit.baselines.linear._CHUNK_NUMBERS", 14)
    obs, returns = np.random.normal(size=(30, 2)), np.random.normal(size=30)
    baseline = LinearFeatureBaseline(Walk, reg_coeff=0.1)
    baseline.fit([{"observations": obs[rows], "returns": returns[rows]} for rows in np.s_[:9, 9:]])
    u = np.r_[:9, :21][:, None] / 100
    x = np.hstack([obs, obs**2, u, u**2, u**3, u**0])
    expected = np.linalg.solve(x.T @ x + 0.1 * np.eye(8), x.T @ returns)
    np.testing.assert_allclose(baseline.predict({"observations": obs[9:]}), x[9:] @ expected)
