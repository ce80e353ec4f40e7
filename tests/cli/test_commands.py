import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit import PPO, adapt, load_policy, load_progress, run_experiment
from rlkit.cli.main import main
from tests.helpers import ROOT, python, small, table
from tests.toy_envs import SPACES, Echo

QUICK = ["--batch-size", "64", "--n-parallel", "1", "--seed", "1"]


def train(*flags, algo="trpo", env="CartPole-v1"):
    return main(["train", algo, env, *QUICK, *flags])


def test_help_does_not_import_torch():
    program = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules));"
        "from rlkit.cli.main import main; main(['--help'])"
    )
    out = python("-c", program)
    assert "resume" in out and out.endswith("False\n")


def test_a_flags_help_is_its_whole_entry_in_the_docstring(capsys):
    with pytest.raises(SystemExit):
        main(["train", "ppo", "--help"])
    entry = PPO.__doc__.split("desired_kl:")[1].split("recompute_advantages:")[0]
    assert len(entry.strip().splitlines()) > 1
    assert f"{' '.join(entry.split())} --recompute" in " ".join(capsys.readouterr().out.split())


def test_the_algorithms_arguments_are_flags_over_the_presets():
    flags = ["--n-timesteps", "1e2", "--step-size", "0.03", "--no-center-adv", "--log-dir", "run"]
    assert train(*flags, "--policy-args", '{"hidden_sizes": [5]}', "--baseline", "linear") == 0
    arguments = json.loads(Path("run/metadata.json").read_text())["arguments"]
    assert (arguments["step_size"], arguments["center_adv"]) == (0.03, False)
    assert arguments["policy"]["hidden_sizes"] == [5] and arguments["policy"]["normalize_obs"]
    assert load_progress("run")["TotalEnvSteps"].tolist() == [64, 128]


def test_none_switches_off_a_number_or_a_schedule_that_a_preset_or_a_default_sets():
    flags = "--desired-kl none --max-grad-norm None --n-itr 1 --batch-size 32 --n-parallel 1"
    assert main(["train", "ppo", "Hopper-v5", *flags.split(), "--log-dir", "run"]) == 0
    arguments = json.loads(Path("run/metadata.json").read_text())["arguments"]
    assert (arguments["desired_kl"], arguments["max_grad_norm"]) == (None, None)


def test_train_resume_and_eval(capsys):
    assert (
        train("--n-itr", "2", "--log-dir", "parts")
        == train("--n-itr", "4", "--log-dir", "whole")
        == 0
    )
    assert main(["resume", "parts", "--n-itr", "4"]) == 0
    assert table("parts") == table("whole")
    capsys.readouterr()
    assert main(["eval", "parts", "--episodes", "3", "--max-path-length", "4"]) == 0
    assert capsys.readouterr().out.startswith("3 episodes without noise: return 4 ")


def test_train_maml_and_adapt(capsys):
    sizes = "--meta-batch-size 2 --paths-per-task 2 --n-itr 1 --n-parallel 1 --log-dir run"
    assert main(f"train maml-trpo rlkit/PointEnvRandGoal-v0 {sizes}".split()) == 0
    capsys.readouterr()
    assert main(["adapt", "run", "--n-tasks", "3", "--paths-per-task", "2", "--steps", "2"]) == 0
    shown = [list(map(float, line.split())) for line in capsys.readouterr().out.splitlines()[2:]]
    returns = adapt(load_policy("run"), "rlkit/PointEnvRandGoal-v0", 3, (0.5, 0.25), 2, seed=0)
    expected = np.c_[range(3), returns.mean(0), returns.std(0, ddof=1) / 3**0.5]
    np.testing.assert_allclose(shown, expected, rtol=1e-3)


def test_a_policy_is_picked_for_mixed_actions(monkeypatch):
    nested = SPACES["nested"]
    entry = gymnasium.envs.registration.EnvSpec("own/Mixed-v0", lambda: Echo(nested, nested))
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)
    assert train("--n-itr", "1", algo="vpg", env=entry.id) == 0
    (run,) = Path("data/vpg_own-Mixed-v0").iterdir()
    assert nested.contains(load_policy(run).get_action(nested.sample())[0])


@pytest.mark.parametrize("env", ["CartPole-v1", "tests.toy_envs:CartPole-v1"])
def test_the_command_that_a_finished_run_suggests_works(env, capsys):
    assert train("--n-itr", "1", "--log-dir", "run", env=env) == 0
    suggested = capsys.readouterr().out.split("To measure the policy: rlkit ")[1].split()
    assert ("--trusted" in suggested) == (":" in env)
    assert main(suggested) == 0


def test_eval_asks_for_trust_before_it_opens_a_users_env(capsys):
    run = str(run_experiment(lambda v: small().train()))
    assert main(["eval", run]) == 2 and "--trusted" in capsys.readouterr().err
    assert main(["eval", run, "--trusted"]) == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train trpo CartPol-v1", "CartPole"),
        ("train trop CartPole-v1", "trpo"),
        ("train trpo CartPole-v1 --step-sise 1", "--step-size"),
        ("train trpo CartPole-v1 --discount 2", "discount must be from 0 to 1"),
        ("train trpo CartPole-v1 --n-itr many", "whole number"),
        ("train trpo CartPole-v1 --discount none", "invalid float value"),
        ("train ppo CartPole-v1 --desired-kl 0.1 none", "desired_kl must be"),
        ('train trpo CartPole-v1 --policy-args {"hidden":1}', "hidden"),
        ("train trpo CartPole-v1 --n-parallel 0", "n_parallel"),
        ("train a3c CartPole-v1 --backend ray", "use A2C"),
        ("sweep trpo CartPole-v1 --vary step-sise 1 2", "step_size"),
        ("sweep trpo CartPole-v1 --vary step-size", "needs values"),
        ("sweep trpo CartPole-v1 --vary discount 0.9 2", "discount must be from 0 to 1"),
        ("sweep trpo CartPole-v1 --vary discount 0.9 --discount 1", "twice"),
        ("sweep trpo,dqn CartPole-v1 --step-size 0.1", "unrecognized"),
        ("eval nowhere", "no run or snapshot"),
        ("resume .", "not a run directory"),
        ("trian", "invalid choice"),
    ],
)
def test_a_mistake_gives_one_line_status_2_and_no_files(command, message, capsys, tmp_path):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_the_scripts_resume_and_replay_a_run():
    train("--n-itr", "1", "--log-dir", "run")
    python(ROOT / "scripts/resume_training.py", "run", "--n-itr", 2)
    assert len(table("run")) == 3
    out = python(ROOT / "scripts/sim_policy.py", "run", "--episodes", 1, "--max-path-length", 3)
    assert out.endswith("episode 0: return 3 in 3 steps\n")


def test_eval_preprocesses_another_env_as_it_did_the_runs_atari_game(capsys):
    env = rlkit.make_atari("ALE/Pong-v5")
    rlkit.logger.set_snapshot_dir(".")
    rlkit.logger.save_itr_params(0, {"policy": rlkit.RandomPolicy(env), "env": env})
    flags = ["--env", "ALE/SpaceInvaders-v5", "--episodes", "1", "--max-path-length", "3"]
    assert main(["eval", "params.pt", *flags]) == 0
    assert "length 3" in capsys.readouterr().out
