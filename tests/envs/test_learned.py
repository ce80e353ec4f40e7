"""What a wrapper has learned holds in evaluation, a resume, a warm start and an export."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import rlkit
from rlkit import RandomPolicy, VectorizedSampler, load_policy, load_snapshot, make_env, rollout
from rlkit.cli.main import main
from tests.helpers import small, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NORMALIZE = "gymnasium.wrappers:NormalizeObservation"


class Far(gymnasium.Env):
    """Its observations lie around 100, and its infos tell what they were."""

    observation_space, action_space = spaces.Box(0, 200, (1,)), spaces.Box(-1, 1, (1,))
    max_path_length = 5

    def observe(self):
        return np.float32([100 + 3 * self.np_random.normal()])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return (raw := self.observe()), 7.0, False, False, {"raw": raw[0]}


class Centred(gymnasium.ObservationWrapper):
    """It takes off the mean of all that it has seen."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(-200, 200, (1,))
        self.obs_rms = wrappers.utils.RunningMeanStd(shape=(1,))

    def observation(self, observation):
        mean = self.obs_rms.mean
        self.obs_rms.update(observation[None])
        return np.float32(observation - mean)


class Patient(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return self.steps


def normalized(inner=Far):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(inner()))


def mujoco_env():
    pytest.importorskip("mujoco")
    return wrappers.FrameStackObservation(normalized(lambda: gymnasium.make("Reacher-v5")), 3)


def normalized_rows(num_envs):
    rows = gymnasium.vector.SyncVectorEnv([lambda: wrappers.TimeLimit(Far(), 5)] * num_envs)
    return wrappers.vector.NormalizeObservation(rows)


def run(env, name="run", n_itr=2, n_parallel=1, **arguments):
    def fn(variant):
        sizes = {"batch_size": 14, "n_envs": 2, "whole_paths": False}
        small(rlkit.VPG, env(), n_itr=n_itr, **sizes | arguments).train()

    return rlkit.run_experiment(fn, log_dir=name, seed=1, n_parallel=n_parallel, resume=True)


def statistics(run_dir):
    return load_snapshot(run_dir, trusted=True)["env"].build().get_wrapper_attr("obs_rms")


def assert_frozen_at(path, expected):
    scaled = (path["env_infos"]["raw"][:-1] - expected.mean) / np.sqrt(expected.var + 1e-8)
    np.testing.assert_allclose(path["observations"][1:, 0], scaled, rtol=1e-5)


def test_the_statistics_are_those_of_all_copies_together():
    seen = []

    def recorded():
        return wrappers.TransformObservation(Far(), lambda x: seen.append(x) or x, None)

    env = make_env(lambda: normalized(recorded))
    with VectorizedSampler(env, RandomPolicy(env), 12, n_envs=3, whole_paths=False) as sampler:
        for _ in range(3):
            sampler.obtain_samples(log=False)
        raw = np.float64(seen)
    found = env.build().get_wrapper_attr("obs_rms")
    weights = [1e-4, *[1] * len(raw)]  # gymnasium begins with this much of mean 0 and variance 1
    mean = np.average([0, *raw[:, 0]], weights=weights)
    var = np.average([1 + mean**2, *(raw[:, 0] - mean) ** 2], weights=weights)
    assert [found.mean[0], found.var[0], found.count] == pytest.approx([mean, var, sum(weights)])


def test_one_copy_gives_what_gymnasium_gives():
    env = make_env(normalized)
    with VectorizedSampler(env, RandomPolicy(env), 2, 99, 1, whole_paths=False) as sampler:
        paths = [sampler.obtain_samples(log=False)[0] for _ in range(2)]
    own = normalized()
    own.reset(seed=0)
    expected = [own.step(np.zeros(1))[1] for _ in range(4)]
    np.testing.assert_allclose(np.concatenate([p["rewards"] for p in paths]), expected, rtol=1e-5)


ENVS = {
    "normalisers": lambda: make_env(normalized),
    "a simulator": lambda: make_env(mujoco_env),
    "shards": lambda: rlkit.make_vec_env(normalized_rows, n_shards=2),
    "a wrapper of one's own": lambda: make_env(lambda: Centred(Far())),
}


@pytest.mark.parametrize("name", ENVS)
def test_a_run_is_the_same_after_resumes_and_on_other_workers(name):
    evaluated = {"eval_interval": 1, "eval_episodes": 2}
    for n_itr, n_parallel in (1, 1), (3, 2), (4, 1):
        run(ENVS[name], "parts", n_itr, n_parallel, **evaluated)
    assert table("parts") == table(run(ENVS[name], "whole", 4, **evaluated))


def test_a_policy_takes_its_statistics_to_any_copy_of_the_env():
    expected = statistics(run(ENVS["normalisers"]))
    assert expected.mean[0] == pytest.approx(100, abs=2)
    snapshot = load_snapshot("run", trusted=True)
    saved = load_policy(rlkit.save_policy(load_policy("run"), "policy.pt"))
    for env, policy in (snapshot["env"], snapshot["policy"]), (normalized, copy.deepcopy(saved)):
        assert_frozen_at(rollout(env, policy), expected)
    with pytest.raises(ValueError, match="lacks that wrapper"):
        rollout(Far, saved)


def test_a_recipe_that_is_used_again_starts_afresh_with_a_new_policy():
    env = make_env(normalized)
    assert table(run(lambda: env, "first")) == table(run(lambda: env, "second"))


def test_evaluation_starts_from_the_state_of_env_0():
    def env():
        return make_env(lambda: Patient(Far()))

    columns = rlkit.load_progress(run(env, eval_interval=1, eval_episodes=1))
    expected = [sum(range(steps + 1, steps + 6)) for steps in (7, 14)]
    assert columns["EvalAverageReturn"].tolist() == expected
    snapshot = load_snapshot("run", trusted=True)
    assert rlkit.evaluate(snapshot["policy"], snapshot["env"], 1)["returns"] == expected[-1]


def test_the_wrappers_of_a_vector_envs_rows_are_evaluated_with_the_state_of_the_first():
    def rows(num_envs):
        return gymnasium.vector.SyncVectorEnv(
            [lambda: Patient(wrappers.TimeLimit(Far(), 5))] * num_envs
        )

    directory = run(lambda: rlkit.make_vec_env(rows), n_itr=1, eval_interval=1, eval_episodes=2)
    assert rlkit.load_progress(directory)["EvalMinReturn"][0] == sum(range(8, 13))


def test_a_value_that_was_set_is_not_taken_for_one_that_was_learned():
    class Shaped(gymnasium.RewardWrapper):
        bonus = 0

        def reward(self, reward):
            return reward + self.bonus

    algo = small(rlkit.VPG, make_env(lambda: Shaped(Far())), n_itr=2, eval_interval=1)
    rows = []
    algo.train([lambda algo, itr, row: algo.sampler.set("bonus", 1) or rows.append(row)])
    assert (rows[1]["AverageReturn"], rows[1]["EvalAverageReturn"]) == (40, 35)


def test_what_cannot_have_the_statistics_is_refused_early():
    with pytest.raises(ValueError, match="lacks that wrapper"):
        small(rlkit.VPG, make_env(normalized), eval_env=Far)
    with pytest.raises(ValueError, match=r"A3C.*normalize_obs=True"):
        small(rlkit.A3C, make_env(normalized), baseline=rlkit.MLPBaseline(normalized))


def test_a_warm_start_goes_on_with_the_statistics():
    sizes = {"batch_size": 20, "n_envs": 2, "n_itr": 1, "n_parallel": 1, "seed": 1}
    first = rlkit.train("ppo", "Pendulum-v1", wrapper=NORMALIZE, log_dir="first", **sizes)
    second = rlkit.train("ppo", "Pendulum-v1", init_from=first, log_dir="second", **sizes)
    assert statistics(second).count == pytest.approx(2 * statistics(first).count, abs=1e-3)
    assert main(["eval", "second", "--env", "Pendulum-v1", "--episodes", "1"]) == 0


def test_an_export_takes_raw_observations():
    runtime = pytest.importorskip("onnxruntime")
    expected = statistics(run(ENVS["normalisers"]))
    assert main(["export", "run", "-o", "policy.onnx", "--trusted"]) == 0
    raw = np.float32([[95], [104]])
    (found,) = runtime.InferenceSession("policy.onnx").run(None, {"observation": raw})
    scaled = (raw - expected.mean) / np.sqrt(expected.var + 1e-8)
    actions = load_policy("run").get_actions(scaled, deterministic=True)[0]
    np.testing.assert_allclose(found, actions, atol=1e-6)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: Centred(Far()), "what Centred has learned"),
        (lambda: wrappers.FrameStackObservation(normalized(), 2), "another wrapper changes"),
        (lambda: wrappers.FlattenObservation(normalized()), "another wrapper changes"),
    ],
)
def test_an_export_that_cannot_hold_what_was_learned_is_refused(env, cause):
    snapshot = load_snapshot(run(lambda: make_env(env)), trusted=True)
    with pytest.raises(ValueError, match=f"{cause}.*normalize_obs=True"):
        rlkit.export_onnx(snapshot["policy"], "policy.onnx", snapshot["env"])
    with pytest.raises(ValueError, match="needs the env"):
        rlkit.export_onnx(snapshot["policy"], "policy.onnx")


def test_a_wrapper_that_learns_only_rewards_does_not_stop_an_export():
    snapshot = load_snapshot(run(lambda: make_env(lambda: Patient(Far()))), trusted=True)
    assert rlkit.export_onnx(snapshot["policy"], "policy.onnx", snapshot["env"]).exists()
