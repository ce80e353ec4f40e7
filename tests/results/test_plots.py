import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

from rlkit import compare, load_runs, plot
from rlkit.cli import plot as command
from rlkit.cli.main import main
from tests.results.made_up import write_run, write_seeds


def drawn(*arguments, **options):
    ax = Figure().subplots()
    assert plot(*arguments, ax=ax, **options) is ax.figure
    return ax


def texts(legend):
    return [text.get_text() for text in legend.get_texts()]


def test_seeds_are_averaged_at_equal_steps_within_a_band():
    write_run("d/0", [0, np.nan, 20], {"seed": 0})
    write_run("d/1", [10, 50], {"seed": 1}, TotalEnvSteps=[100, 300])
    ax = drawn(load_runs("d"))
    assert ax.lines[0].get_xydata().tolist() == [[100, 5], [300, 35]]
    corners = {tuple(point) for point in ax.collections[0].get_paths()[0].vertices}
    assert corners == {(100, 0), (100, 10), (300, 20), (300, 50)}
    assert texts(ax.get_legend()) == ["d (2 seeds)"]
    assert drawn("d", x="iteration").lines[0].get_ydata()[:2].tolist() == [5, 30]


def test_a_curve_is_dotted_beyond_its_shortest_run():
    write_seeds("d", [[0, 2], [2, 4, 6, 8]])
    solid, dotted = drawn("d").lines
    np.testing.assert_equal(solid.get_ydata(), [1, 3, np.nan, np.nan])
    np.testing.assert_equal(dotted.get_ydata(), [np.nan, 3, 4, 5])
    assert dotted.get_linestyle() == ":"


@pytest.mark.parametrize(("smooth", "expected"), [(3, [3, 2, 6, 6]), (99, [4.5] * 4)])
def test_smoothing_is_a_centred_mean(smooth, expected):
    write_run("d", [0, 6, 0, 12], Time=[1, 2, 3, 4])
    line = drawn("d", x="time", smooth=smooth).lines[0]
    assert (line.get_xdata().tolist(), line.get_ydata().tolist()) == ([1, 2, 3, 4], expected)


def test_long_runs_are_drawn_from_a_thousand_of_their_rows():
    write_seeds("d", [np.arange(3000), np.arange(3000) + 2])
    x, y = drawn("d", x="iteration").lines[0].get_data()
    assert (len(x), x[0], x[-1]) == (1000, 0, 2999) and (y == x + 1).all()


def test_each_env_has_a_panel_and_each_algorithm_one_colour():
    write_seeds("d/1", [[1, 2]] * 2, algo="ppo", env="A")
    write_seeds("d/2", [[1, 2]] * 2, algo="trpo", env="A")
    write_seeds("d/3", [[1, 2]] * 3, algo="trpo", env="B")
    figure = plot("d", ["AverageReturn", "Iteration"], output="a.png", rename={"B": "Bee"})
    assert [ax.get_title() for ax in figure.axes] == ["A", "Bee"] * 2
    (ppo, trpo), (other,) = (ax.lines for ax in figure.axes[:2])
    assert ppo.get_color() != trpo.get_color() == other.get_color()
    assert texts(figure.legends[0]) == ["ppo (2 seeds)", "trpo (2-3 seeds)"]
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert len(drawn("d").lines) == 3
    with pytest.raises(ValueError, match="2 panels"):
        drawn("d", split_by="env")


def test_a_second_call_on_the_same_axes_adds_a_curve_in_another_colour():
    write_run("a", [1, 2])
    write_run("b", [3, 4])
    ax = drawn("a")
    plot("b", ax=ax)
    assert texts(ax.get_legend()) == ["a (1 seed)", "b (1 seed)"]
    assert ax.lines[0].get_color() != ax.lines[1].get_color()


def test_a_variants_text_is_no_formula():
    write_seeds("d", [[1, 2]], algo=r"_$\bad$", env="$^$")
    with rc_context({"svg.fonttype": "none"}):
        assert main(["plot", "d", "-o", "new/a.svg"]) == 0
    assert r">_$\bad$ (1 seed)<" in Path("new/a.svg").read_text()
    assert main(["plot", "d", "-o", "a.pdf"]) == 0
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")


def test_without_a_display_it_draws_in_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(command, "has_display", lambda: False)
    write_seeds("d", [[0, 1], [0, 3]], algo="\x1b[31mred")
    assert main(["plot", "d"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == r"  ** \x1b[31mred (2 seeds): last 2 [1, 3]"
    chart = [line.index("*") for line in lines[:-1] if "*" in line]
    assert len(chart) > 5 and chart == sorted(chart, reverse=True)  # it rises to the right


def test_the_terminals_ticks_stand_at_their_values(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    write_run("d", [-5, 45], TotalEnvSteps=[2048, 8192])
    assert main(["plot", "d", "--terminal"]) == 0
    *_, axis, labels, _ = capsys.readouterr().out.splitlines()
    assert labels.split() == ["4,000", "6,000", "8,000"]
    left, tick, right = map(axis.index, "└┬┘")
    assert (tick - left) / (right - left) == pytest.approx((4000 - 2048) / 6144, abs=0.03)


def test_watch_waits_for_a_run_and_draws_when_it_has_new_rows(capsys, monkeypatch):
    def append():
        with open("d/progress.csv", "a") as file:
            file.write("1,200,7\n2,300,1")

    def interrupt():
        raise KeyboardInterrupt

    events = iter([lambda: write_run("d", [5], {}, "running"), lambda: None, append, interrupt])
    monkeypatch.setattr(command.time, "sleep", lambda seconds: next(events)())
    assert main(["plot", "d", "--terminal", "--watch"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Waiting: there is no d"
    assert [line.split()[-1] for line in lines if "last" in line] == ["5", "7"]


def test_a_part_with_commas_and_an_axis_are_renamed_by_the_text_that_is_shown():
    write_seeds("d/a", [[1, 2]], lr=1, sizes=[8, 8])
    write_seeds("d/b", [[1, 2]], lr=1, sizes=[4])
    write_seeds("d/c", [[1, 2]], lr=2, sizes=[4])
    with pytest.warns(UserWarning, match="'lr' matches no label"):
        ax = drawn("d", rename={"sizes=[8, 8]": "big", "lr": "no", "Environment steps": "Frames"})
    assert texts(ax.get_legend())[1] == "lr=1, big (1 seed)" and ax.get_xlabel() == "Frames"


def test_one_axes_does_not_average_over_envs_unasked():
    for env in "AB":
        write_seeds(f"d/{env}", [[1, 2]], algo="ppo", env=env)
    with pytest.raises(ValueError, match="2 panels"):
        drawn("d", group_by="algo")
    with pytest.warns(UserWarning, match="pools the raw values of A, B"):
        assert len(drawn("d", group_by="algo", split_by=()).lines) == 1


def test_dozens_of_curves_differ_in_colour_or_marker():
    for k in range(24):
        write_seeds(f"d/{k}", [[1, 2]], k=k)
    ax = drawn("d")
    assert len({(line.get_color(), line.get_marker()) for line in ax.lines}) == 24
    assert [line.get_linestyle() for line in ax.lines[7:9]] == ["-", "--"]
    assert ax.get_legend().handlelength > 3  # long enough for a whole pattern of dashes


def test_a_terminal_with_colours_gives_nine_curves_nine_symbols(capsys, monkeypatch):
    for k in range(9):
        write_seeds(f"d/{k}", [[0, k]], k=k)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert main(["plot", "d", "--terminal"]) == 0
    assert len(set(re.findall(r"m(..)\x1b\[0m k=", capsys.readouterr().out))) == 9


@pytest.mark.parametrize(
    ("returns", "status"),
    [([0, 3, np.nan], "finished"), ([0, 3, np.inf], None), ([0, 3], "failed"), ([0, 3], "running")],
)
def test_a_seed_that_stops_short_keeps_its_last_value_and_is_counted(returns, status):
    write_run("d/lucky", [0, 9, 90], {"seed": 0})
    for seed in (1, 2):
        write_run(f"d/{seed}", returns, {"seed": seed}, status)
    ax = drawn("d")
    assert texts(ax.get_legend()) == ["d (1 of 3 seeds)"]
    assert ax.lines[1].get_ydata()[-1] == compare("d").rows[0]["final"] == (90 + 3 + 3) / 3


def test_a_curve_ends_at_the_tables_final_value_although_seeds_end_on_other_steps():
    write_run("d/0", [0, 10], {"seed": 0}, TotalEnvSteps=[0, 1000])
    write_run("d/1", [0, 0, 30], {"seed": 1}, TotalEnvSteps=[0, 990, 1010])
    assert drawn("d").lines[0].get_xydata()[-1].tolist() == [1000, 20]


def test_a_seed_that_explodes_does_not_flatten_the_other_curves():
    write_seeds("d/a", [[0, 50, 100]], k=1)
    write_seeds("d/b", [[0, -1e30, np.nan]], k=2)
    assert drawn("d").get_ylim() == (-10, 110)


def test_renamed_curves_keep_the_order_of_the_table():
    for algo in ("ppo", "trpo"):
        write_seeds(f"d/{algo}", [[1, 2]], algo=algo)
    rename = {"trpo": "Baseline"}
    assert texts(drawn("d", rename=rename).get_legend()) == ["ppo (1 seed)", "Baseline (1 seed)"]
    assert [row["group"] for row in compare("d", rename=rename).rows] == ["ppo", "Baseline"]


@pytest.mark.parametrize("function", [drawn, compare])
def test_a_rename_that_matches_nothing_is_named(function):
    write_seeds("d", [[1, 2]], algo="trpo", env="A")
    with pytest.warns(UserWarning) as caught:
        function("d", rename={"trpoo": "T", "A": "a", "AverageReturn": "R", "zzz": "Z"})
    near, far = (str(warning.message) for warning in caught)
    assert near == "rename: 'trpoo' matches no label, title or column; did you mean 'trpo'?"
    assert "'zzz'" in far and "trpo" in far
