"""The rewards and the endings of imagined steps agree with the env's, or the run is refused."""

import gymnasium
import pytest
from gymnasium.wrappers import ClipReward, TransformObservation, TransformReward

from rlkit import DynamicsEnsemble, normalize
from tests.helpers import small_model_based
from tests.toy_envs import Glide

KNOWN = "Pendulum-v1 InvertedPendulum-v5 HalfCheetah-v5 Swimmer-v5 Hopper-v5 Walker2d-v5".split()  # noqa: SIM905


def train(env, **arguments):
    sizes = {"n_itr": 2, "batch_size": 200, "max_path_length": 50, "policy_steps": 1}
    algo = small_model_based(env=env, **sizes | arguments)
    algo.dynamics.max_epochs = 1
    algo.train()
    return algo


@pytest.mark.parametrize("env_id", [*KNOWN, "rlkit/PointEnvRandGoal-v0"])
def test_the_built_in_functions_pass(env_id):
    assert train(normalize(env_id)).current_itr == 2


@pytest.mark.parametrize("change", [lambda r: 0.95 * r, lambda r: r + 0.05], ids=["scale", "shift"])
@pytest.mark.parametrize("env_id", KNOWN)
def test_even_a_small_change_of_a_known_reward_is_refused(env_id, change):
    with pytest.raises(ValueError, match="other rewards than real ones"):
        train(lambda: TransformReward(gymnasium.make(env_id), change))


def test_observations_in_other_units_are_refused():
    def build():
        env = gymnasium.make("HalfCheetah-v5")
        return TransformObservation(env, lambda obs: obs / 10, env.observation_space)

    with pytest.raises(ValueError, match="other rewards than real ones"):
        train(build)


@pytest.mark.parametrize("change", [abs, lambda r: 2 * r, lambda r: r - 0.2])
def test_an_envs_own_method_and_a_given_function_must_agree_with_the_wrappers(change):
    def env():
        return TransformReward(Glide(), change)

    for reward_fn in None, Glide().reward:
        with pytest.raises(ValueError, match="other rewards than real ones"):
            train(env, reward_fn=reward_fn)
    assert train(env, reward_fn=lambda *step: change(Glide().reward(*step))).current_itr == 2


def test_an_envs_own_method_must_be_exact_under_a_wrapper_and_only_there():
    class Rough(Glide):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + 0.02 * action[0], *rest

    assert train(Rough).current_itr == 2
    with pytest.raises(ValueError, match="other rewards than real ones"):
        train(lambda: TransformReward(Glide(), lambda r: 0.98 * r))


def with_extra_reward(extra):
    class Extra(Glide):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + extra(self.np_random, action[0]), *rest

    return Extra


def test_the_expectation_of_a_noisy_reward_passes():
    assert train(with_extra_reward(lambda rng, action: rng.normal())).current_itr == 2


@pytest.mark.parametrize(
    "extra",
    [
        lambda rng, action: 0.5 * rng.normal() + action,
        lambda rng, action: 0.5 * rng.normal() + 3 * action**2 - 1,
        lambda rng, action: 10 * (rng.random() < 0.02),
    ],
    ids=["linear", "quadratic", "rare"],
)
def test_an_error_with_a_pattern_does_not_pass_for_noise(extra):
    with pytest.raises(ValueError, match="other rewards than real ones"):
        train(with_extra_reward(extra))


def test_the_stand_in_for_a_wrapped_env_is_refused_without_an_algorithm_too():
    with pytest.raises(ValueError, match="other rewards than real ones"):
        DynamicsEnsemble("Pendulum-v1").as_env(
            lambda: ClipReward(gymnasium.make("Pendulum-v1"), -1)
        )


class EndsAbove(Glide):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, obs[0] > 1030, False, {}


def test_endings_must_agree():
    for env, done_fn in (EndsAbove, None), (Glide, lambda obs: obs[:, 0] > 1030):
        with pytest.raises(ValueError, match="would not end where the env's episodes do"):
            train(env, done_fn=done_fn)
    assert train(EndsAbove, done_fn=lambda obs: obs[:, 0] > 1030).current_itr == 2


def test_the_stand_in_checks_the_endings_beside_a_given_reward():
    with pytest.raises(ValueError, match="would not end where the env's episodes do"):
        DynamicsEnsemble(EndsAbove).as_env(EndsAbove, Glide().reward)
