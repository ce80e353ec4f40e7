import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from rlkit import run_experiment, run_sweep, train
from rlkit.cli.main import main
from rlkit.experiment import presets, sweeps
from rlkit.experiment.config import read_config
from rlkit.experiment.launcher import unpack_launcher
from tests.experiment.quick import quick, variant_of
from tests.helpers import table
from tests.test_docs import each_version_of

BASE = """
algo = "vpg"
env = "CartPole-v1"
n-parallel = 1
batch_size = 32
n-envs = 2
"""


def written(text, name="c.toml"):
    Path(name).write_text(text)
    return name


@pytest.fixture
def requests(monkeypatch):
    """What a sweep would send to its processes, none of which is started."""
    sent = []

    class Recorded:
        failure = None

        def __init__(self, request):
            sent.append((request.directory.name, unpack_launcher(request.launcher)[1]))

        def is_done(self):
            return True

    monkeypatch.setattr(sweeps, "LocalProcess", Recorded)
    monkeypatch.setattr(sweeps, "POLL_SECONDS", 0)
    return sent


def test_flags_win_over_the_file_and_the_file_over_the_preset():
    own = """
    n_timesteps = 1e6
    discount = 0.5
    gae-lambda = 0.25
    seed = 4
    log-dir = "from-file"
    snapshot-mode = "all"
    policy-args = { hidden_sizes = [3], normalize_obs = false }
    """
    flags = '--discount 0.75 --n-itr 1 --policy mlp --policy-args {"normalize_obs":true} --seed 5'
    assert main(["train", "--config", written(BASE + own), *flags.split()]) == 0
    variant = variant_of("from-file")
    assert (variant["discount"], variant["gae_lambda"], variant["seed"]) == (0.75, 0.25, 5)
    assert variant["policy_args"] == {"hidden_sizes": [3], "normalize_obs": True}
    assert variant["whole_paths"] is False and "n_timesteps" not in variant
    assert Path("from-file/itr_0.pt").exists()


def test_a_keyword_wins_even_if_it_is_the_default():
    config = written(BASE + 'snapshot-mode = "none"\nn_itr = 1')
    run = train("trpo", config=config, snapshot_mode="last")
    assert (run / "params.pt").exists() and run.parent.name == "trpo_CartPole-v1"


def test_a_flag_may_stand_between_the_algorithm_and_the_env():
    command = "train vpg --n-itr 1 --batch-size 16 --n-parallel 1 Acrobot-v1 --log-dir run"
    assert main(command.split()) == 0 and variant_of("run")["env"] == "Acrobot-v1"


def test_a_variant_repeats_its_run_even_after_the_presets_have_changed(monkeypatch):
    stack = 'gymnasium.wrappers:FrameStackObservation={"stack_size": 2}'
    first = quick(n_itr=2, seed=None, wrapper=stack)
    laid_over = presets.laid_over_presets
    monkeypatch.setattr(presets, "laid_over_presets", lambda *a: {"discount": 0.1} | laid_over(*a))
    assert main(["train", "--config", f"{first}/variant.json", "--n-parallel", "1"]) == 0
    (second,) = set(first.parent.iterdir()) - {first}
    assert table(second) == table(first)
    assert variant_of(second) == variant_of(first) | {"exp_name": second.name}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ['# Größe\nlog-dir = "café"\n', '{\n"env": "café"\n}'])
def test_files_from_windows_editors_read_like_any_other(text, encoding):
    Path("c").write_text(text, encoding, newline="\r\n")
    assert list(read_config("c").entries.values()) == ["café"]


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        (
            "train",
            BASE + "learning-rat = 1",
            "'learning_rat' in c.toml; did you mean 'learning_rate'",
        ),
        ("train", BASE + "wrappers = []", "did you mean 'wrapper'"),
        ("train", BASE + "logdir = 'x'", "did you mean 'log_dir'"),
        ("train", BASE + "n_envs = 3", "gives n_envs twice"),
        ("train", BASE + "env-args = 3", "env_args must be a dict"),
        ("train", BASE + 'log-dir = "data\\new"', "single quotes"),
        ("train", BASE + "console = 'bar'", "console must be one of"),
        ("train", BASE + "trusted = true", "cannot set trusted"),
        ("train", "algo = vpg", "c.toml is not valid TOML: Invalid value (at line 1"),
        ("train", "algo = 'vpg'", "no env is given"),
        ("train", '{"rate": 1, "seed": 1, "exp_name": "x"}', "run that launcher again"),
        ("train", '{"log-dir": "other", "resume": true}', "cannot set log_dir"),
        ("sweep", BASE + "n-job = 2", "did you mean 'n_jobs'"),
        ("sweep", BASE + "vary.discount = 0.9", "discount in c.toml must be a list"),
        ("sweep", BASE + "vary.discont = [0.9]", "did you mean 'discount'"),
    ],
)
def test_a_mistake_in_a_file_gives_one_line_and_no_directory(command, text, message, capsys):
    assert main([command, "--config", written(text)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and [path.name for path in Path().iterdir()] == ["c.toml"]


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize(
    "entry",
    [
        {"wrapper": ["planted:Wrapper"]},
        {"env": "planted:CartPole-v1"},
        {"eval_env": "planted:CartPole-v1"},
    ],
)
def test_a_variant_imports_no_module_unless_it_is_trusted(command, entry, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    written("raise ImportError('it was imported')", "planted.py")
    variant = {"algo": "vpg", "env": "CartPole-v1", "exp_name": "x"} | entry
    arguments = [command, "--config", written(json.dumps(variant), "variant.json")]
    assert main(arguments) == 2 and "--trusted" in capsys.readouterr().err
    assert main([*arguments, "--trusted"]) == 2 and "it was imported" in capsys.readouterr().err


SWEEP = """
algo = ["vpg", "trpo"]
env = "CartPole-v1"
seeds = [3]
batch-size = 32
wrapper = "gymnasium.wrappers:FlattenObservation"
[vary]
discount = [0.5, 0.75]
policy-args.hidden_sizes = [[4]]
"""


def test_a_sweep_takes_its_axes_from_the_file_unless_flags_fix_them(requests):
    assert main(["sweep", "--config", written(SWEEP), "--discount", "0.25"]) == 0
    rest = "config=c,discount=0.25,env=CartPole-v1,policy_args.hidden_sizes=4,seed=3"
    assert [name for name, _ in requests] == [f"algo=vpg,{rest}", f"algo=trpo,{rest}"]
    for _, variant in requests:
        assert (variant["batch_size"], variant["discount"]) == (32, 0.25)
        assert variant["wrapper"] == ["gymnasium.wrappers:FlattenObservation"]


def test_the_function_sweeps_as_the_command_does(requests):
    source, wrapper = quick(policy_args={"hidden_sizes": [4]}), "gymnasium.wrappers:OrderEnforcing"
    run_sweep(train, [{"algo": "vpg"}], config=written(SWEEP), wrapper=wrapper, init_from=source)
    flags = "--config", "c.toml", "--wrapper", wrapper, "--init-from", str(source)
    assert main(["sweep", "vpg", *flags]) == 0
    assert requests[:2] == requests[2:]
    found = [(v["discount"], v["wrapper"], v["init_from"]) for _, v in requests[:2]]
    assert found == [(discount, [wrapper], str(source)) for discount in (0.5, 0.75)]


def test_a_sweep_repeats_a_variant_with_its_seed_or_with_others(requests):
    run = quick(seed=7, log_dir="first")
    assert main(["sweep", "--config", "first"]) == 0
    assert main(["sweep", "--config", "first", "--seeds", "8"]) == 0
    assert [name[-6:] for name, _ in requests] == ["seed=7", "seed=8"]
    assert requests[1][1] | {"seed": 7, "exp_name": "first"} == variant_of(run)


def test_a_launchers_sweep_takes_no_settings_of_train():
    with pytest.raises(ValueError, match=r"wrapper is for a sweep of rlkit\.train"):
        run_sweep(print, [{}], wrapper="a:B")
    run = run_experiment(print, {"rate": 1})
    with pytest.raises(ValueError, match="launcher"):
        train(config=run)


def run_commands_of(page, shorter=()):
    """A block whose first line is a comment with a file's name is that file."""
    for long, short in shorter:
        assert long in page
        page = page.replace(long, short)
    for text, file in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", page, re.DOTALL):
        written(text, file)
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    assert {main(shlex.split(line)[1:]) for line in lines} == {0}


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("rlkit.experiment.training.usable_cores", lambda: 1)


@each_version_of("command-line.md")
def test_the_manuals_commands_run(text, one_core, requests):
    run_commands_of(text)
    assert requests


@each_version_of("project.md")
def test_the_project_of_the_guide_runs_from_config_to_figure(text, one_core, capsys):
    run_commands_of(text, [("seeds = [1, 2]", "seeds = [1]"), ("20_000", "4096")])
    assert "6 finished earlier" in capsys.readouterr().out and Path("curves.png").exists()


def test_a_sweeps_config_is_not_taken_for_one_run():
    with pytest.raises(ValueError, match="several values of algo; use rlkit sweep"):
        train(config=written('algo = ["ppo", "trpo"]\nenv = "CartPole-v1"', "study.toml"))


@pytest.mark.parametrize("text", [BASE + 'wrapper = "a:B"', '{"env": "/x,a:CartPole-v1"}', "[1]"])
def test_a_stored_variant_cannot_pass_for_a_file_that_may_name_modules(text):
    written(text, "variant.json")
    with pytest.raises(ValueError, match=r"not valid JSON|has a comma|JSON object"):
        run_sweep(train, [{"algo": "vpg"}], config=".", dry_run=True)


def test_flags_are_laid_over_each_point_of_a_configs_grid(requests):
    axes = "policy-args = [{hidden_sizes = [8]}, {hidden_sizes = [9]}]\nn-timesteps = [64, 96]"
    flags = ["--policy-args", '{"normalize_obs": false}', "--n-itr", "1"]
    assert main(["sweep", "--config", written(f"{BASE}[vary]\n{axes}"), *flags]) == 0
    assert [(v["policy_args"], v["n_itr"], v.get("n_timesteps")) for _, v in requests] == [
        ({"hidden_sizes": [size], "normalize_obs": False}, 1, None) for size in (8, 9)
    ]
