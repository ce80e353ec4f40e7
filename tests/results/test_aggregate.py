import csv
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from rlkit import compare, plot
from rlkit.cli.main import main
from tests.results.made_up import write_run, write_seeds

FINALS = {
    "ppo": {
        "A": [500, 480, 310, 455, 500],
        "B": [-200, -340, -180, -900, -260],
        "C": [12, 30, 25, 8, 19],
    },
    "trpo": {
        "A": [420, 500, 150, 390, 275],
        "B": [-700, -410, -1200, -260, -530],
        "C": [22, 5, 14, 27, 9],
    },
}


def write_finals(finals):
    """Each env has a batch size of its own, as a preset would give it."""
    for algo, envs in finals.items():
        for env, values in envs.items():
            curves = [[value - 10, value] for value in values]
            write_seeds(f"d/{algo}/{env}", curves, algo=algo, env=env, batch_size=ord(env))


def interval(row):
    return row["final"], row["final_low"], row["final_high"]


def test_scores_and_probabilities_agree_with_rliable():
    """The expected values are rliable 1.2's, from `get_interval_estimates` on the scaled finals."""
    write_finals(FINALS)
    table = compare("d", aggregate=True)
    assert [(r["group"], r["envs"], r["seeds"], r["notes"]) for r in table.rows] == [
        ("ppo", 3, 15, ""),
        ("trpo", 3, 15, ""),
    ]
    assert [row["final"] for row in table.rows] == pytest.approx([0.81961407, 0.54842826])
    bounds = [bound for row in table.rows for bound in interval(row)[1:]]
    assert bounds == pytest.approx([0.6029, 0.9487, 0.3000, 0.7427], abs=0.02)  # sampling error
    wins, losses = table.probabilities
    assert (wins["group"], wins["other"]) == ("ppo", "trpo")
    assert (wins["probability"], losses["probability"]) == pytest.approx((0.7133333, 0.2866667))
    assert (wins["low"], wins["high"]) == pytest.approx((0.5133, 0.8933), abs=0.015)
    assert (losses["low"], losses["high"]) == pytest.approx((0.1067, 0.4867), abs=0.015)


def test_a_resample_keeps_the_number_of_runs_in_each_env():
    write_finals({"ppo": {"A": [0, 0], "B": [1, 1]}})
    table = compare("d", aggregate=True, references={"A": (0, 1), "B": (0, 1)})
    assert interval(table.rows[0]) == (0.5, 0.5, 0.5)


def test_one_run_in_each_env_has_no_interval():
    write_finals({"ppo": {"A": [1], "B": [5]}, "trpo": {"A": [0], "B": [9]}})
    table = compare("d", aggregate=True)
    np.testing.assert_equal(interval(table.rows[0]), (0.5, np.nan, np.nan))
    assert np.isnan(table.probabilities[0]["low"])
    assert str(table).count("0.50\n") == 1  # an even match is printed once


def test_references_from_the_command_line_set_the_scale_in_every_format(capsys):
    write_finals({"ppo": {"A": [250], "B": [-100]}, "trpo": {"A": [1000], "B": [0]}})
    command = ["compare", "d", "--aggregate", "--references", "A=0,500", "B=-400,0", "Z=0,1"]
    assert main([*command, "-o", "table.csv"]) == main(command) == 0
    ppo, trpo = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert (float(ppo["final"]), float(trpo["final"])) == ((0.5 + 0.75) / 2, (2 + 1) / 2)
    assert (ppo["beats trpo"], trpo["beats ppo"], ppo["beats ppo"]) == ("0.0", "1.0", "")
    printed = " ".join(capsys.readouterr().out.split())
    assert "0 and 500 in A; -400 and 0 in B" in printed and "trpo ppo 2 1.00" in printed


def test_a_misspelt_env_among_the_references_is_named():
    write_finals({"ppo": {"A": [1, 2]}})
    with pytest.warns(UserWarning, match="no run has the env 'AA'; did you mean 'A'"):
        compare("d", aggregate=True, references={"AA": (0, 1)})


def test_last_sets_the_scale_and_minimize_the_winner():
    for algo, returns in ("a", [9, 1, 3]), ("b", [0, 10, 2]), ("c", [0, 0, 6]):
        write_seeds(f"d/{algo}", [returns], algo=algo, env="A")
    table = compare("d", aggregate=True, last=2, minimize=True)
    assert [(row["final"], row["best"]) for row in table.rows] == [(0, 0), (1, 0.75), (0.25, -0.5)]
    assert [pair["probability"] for pair in table.probabilities if pair["group"] == "a"] == [1, 1]


def test_a_group_that_lacks_an_env_is_flagged_and_meets_others_where_both_ran():
    write_finals({"ppo": {"A": [1, 2], "B": [5, 6, 7]}, "trpo": {"A": [3, 4]}})
    ax = Figure().subplots()
    with pytest.warns(UserWarning, match="the group 'trpo' lacks B"):
        table = compare("d", aggregate=True)
    with pytest.warns(UserWarning, match="the group 'trpo' lacks B"):
        plot("d", ax=ax, aggregate=True)
    assert [row["notes"] for row in table.rows] == ["2 to 3 runs per env", "lacks B"]
    assert [row["rank"] for row in table.rows] == [1, 2] and table.rows[1]["final"] > 0.5
    assert [(pair["envs"], pair["probability"]) for pair in table.probabilities] == [(1, 0), (1, 1)]
    assert ax.get_legend().get_texts()[1].get_text() == "trpo (2 seeds, lacks B)"


def test_a_group_without_rows_has_no_score():
    write_finals({"ppo": {"A": [1, 2]}})
    write_run("d/new", [], {"algo": "trpo", "env": "A"}, "running")
    with pytest.warns(UserWarning):
        table = compare("d", aggregate=True)
    assert np.isnan(table.rows[1]["final"]) and "lacks A" in str(table) and not table.probabilities


def test_an_env_in_which_all_runs_tie_gives_no_scale():
    write_finals({"ppo": {"A": [500], "B": [1]}, "trpo": {"A": [500], "B": [2]}})
    with pytest.warns(UserWarning, match="left out A: every run in it ends at 500.*--references"):
        rows = compare("d", aggregate=True).rows
    assert [(row["final"], row["notes"]) for row in rows] == [(0, ""), (1, "")]
    with pytest.raises(ValueError, match="gives no scale"):
        compare("d", aggregate=True, where={"env": "A"})


def test_among_many_groups_only_the_winners_pairs_are_printed():
    write_finals({f"algo{k}": {"A": [k]} for k in range(7)})
    table = compare("d", aggregate=True)
    pairs = [line.split()[1:3] for line in str(table).splitlines() if line.count("algo") == 2]
    assert pairs == [["algo6", f"algo{k}"] for k in range(6)] and len(table.probabilities) == 42


def test_the_curve_and_its_band_end_at_the_tables_numbers():
    write_finals(FINALS)
    ax = Figure().subplots()
    plot("d", ax=ax, aggregate=True)
    rows = compare("d", aggregate=True).rows
    for line, band, row in zip(ax.lines, ax.collections, rows, strict=True):
        edge = [y for x, y in band.get_paths()[0].vertices if x == 200]
        assert (line.get_ydata()[-1], min(edge), max(edge)) == pytest.approx(interval(row))


def test_an_env_with_a_shorter_budget_keeps_its_final_score_in_the_curve():
    write_seeds("d/a", [[0, 10]], algo="ppo", env="A")
    write_seeds("d/b", [[-100, -100, -50, 0]], algo="ppo", env="B")
    ax = Figure().subplots()
    plot("d", ax=ax, aggregate=True, references={"A": (0, 10), "B": (-100, 0)})
    solid, dotted = (line.get_ydata() for line in ax.lines)
    np.testing.assert_equal([solid, dotted], [[0, 0.5, np.nan, np.nan], [np.nan, 0.5, 0.75, 1]])


def test_raw_returns_of_several_envs_are_not_pooled_without_a_warning():
    write_finals({"ppo": {"A": [500], "B": [-1000]}})
    with pytest.warns(UserWarning, match="'ppo' pools the raw values of A, B; --aggregate"):
        (row,) = compare("d", group_by="algo", split_by=[]).rows
    assert "raw values of 2 envs pooled" in row["notes"]


def test_a_setting_that_each_env_has_its_own_value_of_is_one_group():
    wrapper = ['gymnasium.wrappers:TimeLimit={"max_episode_steps": 2}']
    for env, preset in ("A", 200), ("B", 200), ("C", 300):
        write_seeds(f"{env}/short", [[0, 1]], env=env, n_timesteps=5, wrapper=wrapper)
        write_seeds(f"{env}/preset", [[0, 2]], env=env, n_timesteps=preset, wrapper=wrapper)
        write_seeds(f"{env}/bare", [[0, 3]], env=env, n_timesteps=5)
    rows = compare(".", aggregate=True).rows
    limited = "wrapper=TimeLimit(max_episode_steps=2), n_timesteps="
    expected = {"n_timesteps=5": 1, f"{limited}5": 0, f"{limited}by env": 0.5}
    assert {row["group"]: row["final"] for row in rows if row["envs"] == 3} == expected
