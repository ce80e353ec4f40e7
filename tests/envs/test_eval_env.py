"""The env of an evaluation is made as the training env was."""

import shutil

import gymnasium
import pytest
from gymnasium.wrappers import TimeLimit

import rlkit
from rlkit import load_progress, make_env, normalize
from rlkit.cli.main import main
from tests.experiment.quick import quick
from tests.helpers import ROOT, small

SHORT = {"max_episode_steps": 4, "g": 0.0}


def short_pendulum():
    return TimeLimit(gymnasium.make("Pendulum-v1", g=0.0), 4)


def gravity_and_limit(recipe):
    return recipe.build().unwrapped.g, recipe.spec.max_path_length


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eval_env": "Pendulum-v1"}, (0, 4)),
        ({"eval_env": "Pendulum"}, (0, 4)),
        ({"eval_env": "Pendulum-v1", "eval_env_args": {"g": 5.0}}, (5, 4)),
        ({"eval_env_args": {"max_episode_steps": 9}}, (0, 9)),
        ({"eval_env": "Pendulum-v1", "eval_env_args": {}}, (10, 200)),
        ({"eval_env_args": {}}, (10, 200)),
    ],
)
def test_the_same_id_gets_the_arguments_unless_eval_env_args_says_otherwise(settings, expected):
    algo = small(rlkit.VPG, normalize(make_env("Pendulum-v1", **SHORT)), **settings)
    assert gravity_and_limit(algo.eval_env) == expected
    assert algo.eval_env.action_space.high == 1 and algo.eval_interval == 1
    assert gravity_and_limit(algo.env) == (0, 4)


@pytest.mark.parametrize("make", [lambda: short_pendulum, short_pendulum])
def test_the_same_id_gets_what_a_function_or_an_instance_has(make):
    def evaluated(**settings):
        return gravity_and_limit(small(rlkit.VPG, make_env(make()), **settings).eval_env)

    assert evaluated(eval_env="Pendulum-v1") == (0, 4)
    assert evaluated(eval_env="Pendulum-v1", eval_env_args={}) == (10, 200)
    assert evaluated(eval_env=make_env("Pendulum-v1")) == (10, 200)


def test_another_id_keeps_its_own_arguments():
    env = make_env("CartPole-v1", max_episode_steps=4)
    assert small(rlkit.VPG, env, eval_env="CartPole-v0").eval_env.spec.max_path_length == 200


@pytest.mark.parametrize("flags", [[], ["--vectorized"]])
@pytest.mark.parametrize("algo", ["vpg", "dqn"])
def test_the_flag_of_train(algo, flags):
    sizes = ["--n-itr", "1", "--batch-size", "16", "--n-envs", "2", "--n-parallel", "1"]
    envs = ["--env-args", '{"max_episode_steps": 3}', "--eval-env-args", '{"max_episode_steps": 5}']
    flags = [*flags, *sizes, *envs, "--eval-interval", "1", "--log-dir", "run"]
    assert main(["train", algo, "CartPole-v1", *flags]) == 0
    columns = load_progress("run")
    assert (columns["AverageReturn"], columns["EvalAverageReturn"]) == (3, 5)


@pytest.mark.parametrize(
    ("trained", "flags", "length"),
    [
        ({"env_args": SHORT}, ["--env", "Pendulum-v1"], 4),
        ({"env_args": SHORT}, ["--env", "Pendulum-v1", "--env-args", '{"g": 1}'], 4),
        ({"env_args": SHORT}, ["--env-args", '{"max_episode_steps": 9}'], 9),
        ({"env_args": SHORT}, ["--env-args", "{}"], 200),
        ({"max_path_length": 6}, ["--env", "Pendulum-v1"], 6),
    ],
)
def test_rlkit_eval_of_the_same_id_plays_as_training_did(trained, flags, length, capsys):
    run = quick(env="Pendulum-v1", **trained)
    assert main(["eval", str(run), "--episodes", "1", *flags]) == 0
    assert capsys.readouterr().out.endswith(f"length {length}\n")


def test_rlkit_eval_needs_trust_for_the_code_that_made_the_same_id(capsys):
    rlkit.logger.set_snapshot_dir(".")
    small(rlkit.VPG, make_env(short_pendulum), n_itr=1).train()
    command = ["eval", ".", "--episodes", "1", "--env", "Pendulum-v1"]
    assert main(command) == 2 and "--trusted" in capsys.readouterr().err
    for flags, length in (["--trusted"], 4), (["--env-args", "{}"], 200):
        assert main([*command, *flags]) == 0
        assert capsys.readouterr().out.endswith(f"length {length}\n")


@pytest.mark.filterwarnings("ignore:.*did not replay")
def test_a_run_of_format_2_goes_on_with_the_eval_env_that_it_had():
    """It trained on episodes of 10 steps, and was evaluated on those of 200."""
    run = shutil.copytree(ROOT / "tests/fixtures/cut-2/command-wrapper/run", "run")
    for n_itr in 4, 5:
        rlkit.resume_experiment(run, n_itr=n_itr)
    assert load_progress(run)["EvalAveragePathLength"].tolist() == [200] * 5
