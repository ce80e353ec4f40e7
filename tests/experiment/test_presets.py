"""The presets that put a method together from PPO and other parts."""

import json
from pathlib import Path

import pytest

from rlkit import evaluate, load_policy, load_progress, make_env, train
from rlkit.cli.main import main
from rlkit.experiment.presets.algorithms import ALGORITHMS
from tests.helpers import table

BANDIT = "rlkit/BernoulliBandit-v0"


@pytest.mark.parametrize("paths", ["--whole-paths", "--no-whole-paths"])
def test_an_rl2_run_keeps_its_trials_through_workers_a_resume_and_eval(paths, capsys):
    command = f"train rl2 {BANDIT} --episodes-per-trial 7 --batch-size 40 --n-envs 4 --seed 1"
    command += f" {paths} --learning-rate 0.01 --entropy-coeff 0"
    assert main(f"{command} --n-itr 3 --n-parallel 1 --log-dir whole".split()) == 0
    assert main(f"{command} --n-itr 1 --n-parallel 1 --log-dir parts".split()) == 0
    assert main(["resume", "parts", "--n-itr", "3", "--n-parallel", "2"]) == 0
    assert table("parts") == table("whole")
    assert load_progress("parts")["AveragePathLength"].tolist() == [7] * 3
    assert json.loads(Path("parts/variant.json").read_text())["episodes_per_trial"] == 7

    result = evaluate(load_policy("parts"), BANDIT, 20, seed=0)
    assert result["lengths"].tolist() == [7] * 20
    for flags in ([], ["--env", BANDIT]):
        capsys.readouterr()
        assert main(["eval", "parts", "--episodes", "20", *flags]) == 0
        out = capsys.readouterr().out
        assert out.startswith(f"20 trials without noise: return {result['returns'].mean():.6g} ")
        assert out.endswith(f"its last: {result['last_episode_returns'].mean():.6g}\n")


def test_a_sweep_varies_the_episodes_per_trial():
    flags = "--vary episodes-per-trial 2 3 --batch-size 12 --n-itr 1 --n-jobs 1 --log-dir runs"
    assert main(f"sweep rl2 {BANDIT} {flags}".split()) == 0
    lengths = [load_progress(run)["AveragePathLength"][0] for run in sorted(Path("runs").iterdir())]
    assert lengths == [2, 3]


def test_rl2_learns_to_pull_a_better_arm_at_the_end_of_a_trial_than_at_its_start():
    sizes = {"n_timesteps": 40_000, "batch_size": 2000, "minibatch_size": 500}
    run = train("rl2", BANDIT, env_args={"n_arms": 2}, seed=1, n_parallel=1, **sizes)
    result = evaluate(load_policy(run), make_env(BANDIT, n_arms=2), 2000, seed=0)
    # No policy can expect more than 1/2 from its first pull, or 2/3 from any.
    assert result["first_episode_returns"].mean() == pytest.approx(1 / 2, abs=0.04)
    assert 0.58 < result["last_episode_returns"].mean() < 2 / 3 + 0.04


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("rl2 CartPole-v1", "CartPoleEnv has no tasks"),
        (f"rl2 {BANDIT} --episodes-per-trial 0", "episodes_per_trial"),
        ("rl2 rlkit/PointEnvRandGoal-v0 --vectorized", "is vectorized"),
        ("rl2 mpe/simple_spread-v4", "multi-agent"),
        ("mappo CartPole-v1", "has one agent; use ppo"),
        ("a2c mpe/simple_speaker_listener-v4", "differ; use one of trpo, tnpg, ppo"),
    ],
)
def test_an_env_that_does_not_suit_the_method_gives_one_line_and_no_files(
    command, message, capsys, tmp_path
):
    assert main(["train", *command.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_has_flags_for_its_own_networks_alone(name, capsys):
    with pytest.raises(SystemExit):
        main(["train", name, "--help"])
    text = capsys.readouterr().out
    assert ("--qf-args" in text) == (
        name in ("sac", "tqc", "crossq", "td3", "td7", "ddpg", "iql", "td3-bc")
    )
    assert ("--dynamics-args" in text) == (name in ("me-trpo", "mb-mpo"))
    assert ("--dueling" in text) == (name == "dqn")
    assert ("--per-agent" in text) == (
        name in ("dqn", "ppo", "mappo", "trpo", "tnpg", "cem", "cma-es")
    )
