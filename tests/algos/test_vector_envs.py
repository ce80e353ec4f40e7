"""The algorithms and the commands on vector envs."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.envs.registration import EnvSpec

import rlkit
from rlkit import load_policy, load_progress, make_vec_env, normalize, run_experiment
from rlkit.actors.base import actor_for_policy
from rlkit.cli.main import main
from rlkit.envs.tasks.point import PointVectorEnv
from rlkit.run.seeds import derive_generator
from rlkit.samplers.loop import StepLoop
from tests.helpers import rows_of, small, small_continuous, small_dqn, small_maml, table
from tests.toy_vectors import SAME_STEP, Clock, Drift, Locked, Menu, vector_of

POINT = "rlkit/PointEnvRandGoal-v0"
EVALUATED = {"eval_interval": 2, "eval_episodes": 2}


def with_critic(algo, env, **arguments):
    return small(algo, env, baseline=rlkit.MLPBaseline(env, (8,)), **arguments)


def recurrent(**arguments):
    env = normalize(make_vec_env(Drift, 2))
    policy = rlkit.GaussianGRUPolicy(env, hidden_dim=4)
    return small(rlkit.PPO, env, policy, whole_paths=False, **arguments)


ALGORITHMS = {
    "vector TRPO": lambda **more: small(env=make_vec_env(Locked, 2), **EVALUATED | more),
    "vector PPO": recurrent,
    "vector DQN": lambda **more: small_dqn(make_vec_env("CartPole-v1", 3), **more),
    "vector DDPG": lambda **more: small_continuous(rlkit.DDPG, make_vec_env(POINT, 3), **more),
    "vector MAML": lambda **more: small_maml(env=make_vec_env(POINT, 2), **EVALUATED | more),
}


def run(build, log_dir=None, n_itr=4, **options):
    def train(variant):
        build(n_itr=n_itr).train()

    return run_experiment(train, log_dir=log_dir, seed=1, resume=bool(log_dir), **options)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_that_is_resumed_on_workers_has_the_same_csv(name):
    run(ALGORITHMS[name], "parts", n_itr=2)
    assert table(run(ALGORITHMS[name], "parts", n_parallel=2)) == table(run(ALGORITHMS[name]))


@pytest.fixture
def shards_act_as_lists_do(monkeypatch):
    """Each row gets noise of its own and products of its own, so that runs can be compared."""

    def draw_noise(loop, block):
        job, count = loop._job, draws[id(loop), loop._job.seed]
        draws[id(loop), job.seed] += 1
        streams = [derive_generator(job.seed, index, count) for index in loop._indices.tolist()]
        return np.stack([job.actor.draw_noise(rng, block) for rng in streams], 1, dtype="f")

    def by_row(policy, spec, deterministic, params, rows):
        return actor_for_policy(policy, spec, deterministic, params, "apart")

    def begin(loop, job, original=StepLoop._begin):
        draws[id(loop), job.seed] = 0
        original(loop, job)

    draws = {}
    monkeypatch.setattr(StepLoop, "_begin", begin)
    monkeypatch.setattr(StepLoop, "_draw_noise", draw_noise)
    monkeypatch.setattr(StepLoop, "_noise_block", lambda loop: 8)
    monkeypatch.setattr("rlkit.samplers.acting.actor_for_policy", by_row)


@pytest.mark.usefixtures("shards_act_as_lists_do")
@pytest.mark.parametrize("name", ["TRPO", "TNPG", "VPG", "PPO", "A2C", "ACKTR", "DQN"])
def test_an_algorithm_learns_what_it_does_from_a_list_of_the_same_envs(name):
    def csv(make):
        if name == "DQN":
            return table(run(lambda n_itr: small_dqn(make(Menu), **EVALUATED)))
        arguments = EVALUATED | ({"updates_per_itr": 3} if name in ("A2C", "ACKTR") else {})
        return table(run(lambda n_itr: with_critic(getattr(rlkit, name), make(Clock), **arguments)))

    assert csv(lambda single: vector_of(single, SAME_STEP, 2)) == csv(rlkit.make_env)


@pytest.mark.usefixtures("shards_act_as_lists_do")
@pytest.mark.parametrize("algo", [rlkit.MAMLTRPO, rlkit.MAMLVPG, rlkit.MAMLPPO])
def test_maml_learns_on_the_vector_point_task_what_it_does_on_the_single_one(algo):
    def returns(env):
        run_dir = run(lambda n_itr: small_maml(algo, env, **EVALUATED))
        return [load_progress(run_dir)[key] for key in ("AverageReturn", "EvalAverageReturn")]

    np.testing.assert_allclose(returns(make_vec_env(POINT, 2)), returns(POINT), rtol=1e-5)


def test_maml_and_adapt_take_their_number_of_envs_from_an_instance():
    algo = small_maml(env=PointVectorEnv(6), n_itr=1)
    assert algo.n_envs == 6 and rows_of(algo)[0]["1NumTrajs"] == 3 * 4
    assert rlkit.adapt(algo.policy, PointVectorEnv(4, 5), 2, [0.1], 3).shape == (2, 2)


def test_mamls_own_choice_of_rows_is_within_the_limit_on_envs():
    algo = small_maml(env=make_vec_env(POINT), meta_batch_size=2000, paths_per_task=100)
    assert algo.n_envs == 2000 * 50


def test_a3c_trains_on_a_vector_env_in_each_worker():
    def build(n_itr):
        return with_critic(rlkit.A3C, make_vec_env("CartPole-v1"), updates_per_itr=4)

    progress = load_progress(run(build, n_parallel=2))
    assert progress["TotalEnvSteps"][-1] >= 3 * 4 * 60 and (progress["MaxReturn"] == 15).all()


def test_a_run_on_an_instance_evaluates_on_another_and_resumes():
    def build(n_itr):
        return small(env=Drift(5), eval_env=Drift(2), n_envs=None, whole_paths=False, n_itr=n_itr)

    run(build, "parts", n_itr=2)
    assert table(run(build, "parts")) == table(run(build))
    assert main(["eval", "parts"]) == 2 and main(["eval", "parts", "--trusted"]) == 0


def test_dqn_takes_its_number_of_envs_from_an_instance():
    algo = small_dqn(make_vec_env("CartPole-v1").build(), n_envs=None)
    assert algo.n_envs == 1 and rows_of(algo)[-1]["TotalEnvSteps"] == 72


def test_the_export_of_a_normalized_vector_env_acts_in_its_units():
    policy = load_policy(run_dir := run(lambda n_itr: small(env=normalize(make_vec_env(Drift)))))
    assert main(["export", str(run_dir), "-o", "policy.onnx"]) == 0
    session, obs = onnxruntime.InferenceSession("policy.onnx"), np.float32([[0.5], [-1]])
    (actions,) = session.run(None, {session.get_inputs()[0].name: obs})
    np.testing.assert_allclose(actions, 2 * policy.get_actions(obs, True)[0] - 1, atol=1e-5)


def train(algo, env, log_dir, n_itr, *flags):
    common = ["--vectorized", "--seed", "1", "--n-parallel", "1", "--n-itr", str(n_itr)]
    assert main(["train", algo, env, *common, "--log-dir", log_dir, *flags]) == 0


def test_a_vectorized_run_resumes_and_is_evaluated_and_filmed_without_trust(capsys):
    flags = "--batch-size", "64", "--learning-rate", "1e-3", "--env-args", '{"n_shards": 2}'
    train("ppo", "CartPole-v1", "parts", 2, *flags)
    train("ppo", "CartPole-v1", "whole", 4, *flags)
    assert main(["resume", "parts", "--n-itr", "4"]) == 0 and table("parts") == table("whole")
    assert json.loads(Path("parts/metadata.json").read_text())["arguments"]["env"]["n_shards"] == 2
    for more in [], ["--env", "CartPole-v0"], ["--video", "film.gif"]:
        capsys.readouterr()
        assert main(["eval", "parts", "--episodes", "3", "--max-path-length", "4", *more]) == 0
        assert capsys.readouterr().out.startswith("3 episodes without noise: return 4 ")
    assert Path("film.gif").stat().st_size


def test_a_vectorized_maml_run_adapts(capsys):
    train("maml-trpo", POINT, "run", 1, "--meta-batch-size", "2", "--paths-per-task", "2")
    assert main(["adapt", "run", "--n-tasks", "2", "--paths-per-task", "2"]) == 0
    assert "mean return" in capsys.readouterr().out


def test_a_vector_env_without_a_single_form_cannot_be_filmed():
    with pytest.raises(
        ValueError, match="Drift is a vector env; to show the policy, pass a single"
    ):
        rlkit.record_video(rlkit.RandomPolicy(env := make_vec_env(Drift)), env, "film.gif")


def test_a_resume_knows_the_vector_form_that_the_launcher_registered(monkeypatch):
    entry = EnvSpec("Cart-v0", vector_entry_point=CartPoleVectorEnv)
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)

    def build(n_itr):
        return small(env=make_vec_env("Cart-v0"), n_itr=n_itr, max_path_length=5)

    whole = run(build)
    run(build, "parts", n_itr=2)
    del gymnasium.registry["Cart-v0"]
    assert table(rlkit.resume_experiment("parts", n_itr=4, trusted=True)) == table(whole)
