from pathlib import Path

import gymnasium
import pytest

from rlkit import load_policy, load_progress, load_snapshot, logger, make_env, resume_experiment
from rlkit.cli.main import main
from rlkit.envs.makers import to_be_wrapped
from rlkit.envs.recipe import EnvRecipe
from tests.experiment.quick import quick
from tests.helpers import table
from tests.toy_envs import Echo

STACK = 'gymnasium.wrappers:FrameStackObservation={"stack_size": 3}'
FIVE_STEPS = 'gymnasium.wrappers:TimeLimit={"max_episode_steps": 5}'
# In this order, a step's reward of 1 becomes (1 + 2) * 10.
OWN = ['tests.toy_wrappers:Affine={"plus": 2}', 'tests.toy_wrappers:Affine={"times": 10}']


def test_wrappers_apply_in_order_and_follow_a_run_into_resume_workers_and_evaluation():
    settings = {"wrapper": [STACK, FIVE_STEPS, *OWN], "eval_env": "CartPole-v1", "eval_episodes": 1}
    whole, parts = quick(n_itr=2, **settings), quick(**settings)
    resume_experiment(parts, n_itr=2, n_parallel=2, trusted=True)
    assert table(parts) == table(whole)
    progress = load_progress(parts)
    assert [*progress["AverageReturn"], *progress["EvalAverageReturn"]] == [150] * 4
    assert load_policy(parts).observation_space.shape == (3, 4)


@pytest.mark.parametrize("flags", [[], ["--env", "CartPole-v1"], ["--video", "run.gif"]])
def test_eval_applies_gymnasiums_wrappers_freely_and_others_only_if_trusted(
    flags, capsys, monkeypatch
):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    free, own = quick(wrapper=[STACK, FIVE_STEPS]), quick(wrapper=[FIVE_STEPS, *OWN])
    assert main(["eval", str(free), *flags]) == 0
    assert "return 5 (std 0" in capsys.readouterr().out
    assert main(["eval", str(own), *flags]) == 2 and "--trusted" in capsys.readouterr().err
    assert main(["eval", str(own), "--trusted", *flags]) == 0
    assert "return 150 (std 0" in capsys.readouterr().out


@pytest.mark.parametrize("name", ['RecordVideo={"video_folder": "films"}', "importlib"])
def test_what_writes_files_or_is_no_wrapper_needs_trust_though_it_is_gymnasiums(name):
    logger.set_snapshot_dir(".")
    origin = to_be_wrapped("CartPole-v1", f"gymnasium.wrappers:{name}")
    logger.save_itr_params(0, {"env": EnvRecipe(make_env("CartPole-v1").spec, origin)})
    with pytest.raises(ValueError, match="trusted"):
        load_snapshot(".")["env"].build()


def test_a_wrapper_may_be_what_makes_an_env_usable(monkeypatch):
    spaces = gymnasium.spaces
    box = spaces.Box(0, 1, (4,))
    unusable = spaces.Dict({"list": spaces.Sequence(box), "vector": box})
    entry = gymnasium.envs.registration.EnvSpec("Own-v0", lambda: Echo(unusable, box))
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)
    with pytest.raises(ValueError, match="Sequence"):
        make_env(entry.id)
    wrapper = 'gymnasium.wrappers:FilterObservation={"filter_keys": ["vector"]}'
    assert make_env(to_be_wrapped(entry.id, wrapper)).observation_space.flat_dim == 4


def test_a_json_list_serves_as_a_shape():
    run = quick(wrapper='gymnasium.wrappers:ReshapeObservation={"shape": [2, 2]}')
    assert load_policy(run).observation_space.shape == (2, 2)


def test_a_teams_wrapper_goes_around_the_parallel_env():
    settings = {"env_args": {"max_cycles": 4}, "wrapper": "tests.toy_wrappers:paid_team"}
    run = quick("vpg", "mpe/simple_spread-v4", **settings)
    assert load_progress(run)["AverageReturn"].tolist() == [4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["FrameStackObservation"], "the text module:Name"),
        (["gymnasium.wrappers:FrameStackObservaton"], "did you mean 'FrameStackObservation'"),
        (["gymnasium.wrappers:FrameStackObservation"], "stack_size"),
        (["gymnasium.wrappers:TimeLimit={max_episode_steps: 5}"], "must be a JSON object"),
        (["gymnasium.wrappers:ClipAction"], "cannot apply the wrapper"),
        (["nowhere:Wrapper"], "No module named 'nowhere'"),
        (["__main__:Wrapper"], "move it to a module"),
        (["tests.toy_wrappers:forgets_to_return"], "it returned None"),
        ([STACK, "--vectorized"], "single envs"),
    ],
)
def test_a_bad_wrapper_gives_one_line_and_no_directory(flags, message, capsys):
    assert main(["train", "vpg", "CartPole-v1", "--wrapper", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(Path().iterdir())


def test_lists_become_the_arrays_or_the_tuples_that_gymnasiums_wrappers_take():
    wrappers = [
        'gymnasium.wrappers:RescaleObservation={"min_obs": [0, 0, -1], "max_obs": [1, 2, 1]}',
        'gymnasium.wrappers:FrameStackObservation={"stack_size": 2, "padding_type": [0, 1, 0]}',
        'gymnasium.wrappers:ReshapeObservation={"shape": [6]}',
        'gymnasium.wrappers:RescaleAction={"min_action": [3], "max_action": [4]}',
    ]
    env = make_env(to_be_wrapped("Pendulum-v1", wrappers))
    assert env.observation_space.high.tolist() == [1, 2, 1] * 2
    assert (env.action_space.low, env.action_space.high) == (3, 4)
    assert env.build().reset(seed=0)[0][:3].tolist() == [0, 1, 0]
