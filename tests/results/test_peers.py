"""The logs of other libraries, beside ours."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from rlkit import compare, plot
from tests.results.made_up import write_run


def write_log(path, text):
    Path(path).parent.mkdir(parents=True)
    Path(path).write_text(text)


def curves(*arguments, **options):
    ax = Figure().subplots()
    plot(*arguments, ax=ax, **options)
    return [line.get_xydata().tolist() for line in ax.lines]


@pytest.mark.parametrize(
    ("returns", "steps"),
    [
        ("rollout/ep_rew_mean", "time/total_timesteps"),
        ("AverageEpRet", "TotalEnvInteracts"),
        ("eval/Average Returns", "expl/num steps total"),
        ("evaluation/Average Returns", "exploration/num steps total"),
        ("env_runners/episode_return_mean", "num_env_steps_sampled_lifetime"),
        ("EpRewMean", "TimestepsSoFar"),
        ("mean 100 episode reward", "steps"),
        ("charts/episodic_return", "global_step"),
    ],
)
def test_a_peers_return_and_steps_stand_for_ours(returns, steps):
    write_run("ours/0", [1, 2])
    write_log("theirs/0/progress.csv", f"loss,{returns},{steps}\n0.5,3,50\n0.4,7,150\n")
    row = compare(["ours", "theirs"]).rows[1]
    assert (row["final"], row["steps"], row["notes"]) == (7, 150, f"read from {returns}")
    assert curves(["ours", "theirs"]) == [[[100, 1], [200, 2]], [[50, 3], [150, 7]]]


def test_stable_baselines_training_return_is_preferred_to_its_evaluation():
    header = "eval/mean_reward,time/total_timesteps,rollout/ep_rew_mean,time/time_elapsed"
    write_log("d/progress.csv", f"{header}\n,64,20,1\n99,100,,\n,128,30,2\n")
    (row,) = compare("d").rows
    assert (row["final"], row["seconds"]) == (30, 2)
    assert compare("d", "eval/mean_reward").rows[0]["final"] == 99


def test_spinning_ups_runs_are_found_and_grouped_by_their_folder():
    for seed in (0, 10):
        text = f"Epoch\tAverageEpRet\tTotalEnvInteracts\n0\t{seed}.5\t4000\n"
        write_log(f"ppo/ppo_s{seed}/progress.txt", text)
        Path(f"ppo/ppo_s{seed}/config.json").write_text("{}")
    write_log("ppo/notes/progress.txt", "not a log")
    assert [(r["group"], r["seeds"], r["final"]) for r in compare("ppo").rows] == [("ppo", 2, 5.5)]


def test_a_run_without_the_column_is_named_with_the_columns_that_it_has():
    write_run("ours/0", [1, 2])
    write_log("theirs/0/progress.csv", "frames,score\n1,2\n")
    reason = "left out theirs/0: no column 'AverageReturn'; its columns are frames, score"
    with pytest.warns(UserWarning, match=reason):
        assert curves(["ours", "theirs"]) == [[[100, 1], [200, 2]]]
    with pytest.raises(ValueError, match="'AverageReturn'; they have frames, score"):
        compare("theirs")


def test_an_empty_log_is_told_from_a_lost_one():
    write_run("d/full", [1])
    write_run("d/new", [], {}, "running")
    (write_run("d/lost", [1], {}) / "progress.csv").unlink()
    with pytest.warns(UserWarning) as caught:
        compare("d")
    assert [str(warning.message) for warning in caught] == [
        "left out d/lost: it has finished, but its progress.csv is missing or empty",
        "left out d/new: no rows yet",
    ]


def test_a_column_called_steps_is_the_axis_of_steps():
    write_run("ours/0", [1, 2])
    write_log("theirs/0/progress.csv", "steps,AverageReturn\n10,3\n20,7\n")
    assert curves(["ours", "theirs"], x="steps") == [[[100, 1], [200, 2]], [[10, 3], [20, 7]]]


def test_a_column_of_episode_lengths_called_steps_is_an_axis_only_on_request():
    write_log("d/progress.csv", "steps,AverageReturn\n20,3\n10,7\n")
    assert compare("d").rows[0]["final"] == 7
    assert curves("d") == [[[0, 3], [1, 7]]]
    assert curves("d", x="steps") == [[[10, 7], [20, 3]]]


@pytest.mark.parametrize("more", ["", ', "gym_version": "0.9.4"'])
def test_a_monitors_episodes_add_up_to_steps(more):
    header = f'#{{"t_start": 1.5, "env_id": "CartPole-v1"{more}}}\nr,l,t\n'
    write_log("d/1/monitor.csv", header + "3,10,0.1\n7,30,0.4\n5,20,0.6\n")
    write_log("d/2/0.monitor.csv", header + "9,50,0.6\n1,10,0.1\n")  # as sorted by a spreadsheet
    assert curves("d/1/monitor.csv") == [[[10, 3], [40, 7], [60, 5]]]
    (row,) = compare("d").rows
    assert [row[key] for key in ("sound", "final", "steps", "seconds")] == [2, 7, 60, 0.6]
