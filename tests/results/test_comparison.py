import csv
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from rlkit import compare
from rlkit.cli.main import main
from tests.results.made_up import write_run, write_seeds

STATISTICS = {"mean": np.mean, "iqm": lambda x, axis=0: stats.trim_mean(x, 0.25, axis)}


def final(values, **options):
    write_seeds("data", np.array(values)[:, None])
    (row,) = compare("data", **options).rows
    return row["final"], row["final_low"], row["final_high"]


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_intervals_agree_with_scipys_bootstrap(statistic, confidence):
    values = np.random.default_rng(1).exponential(100, 13)
    center, *bounds = final(values, statistic=statistic, confidence=confidence)
    expected = stats.bootstrap(
        [values],
        STATISTICS[statistic],
        n_resamples=50_000,
        confidence_level=confidence,
        method="percentile",
        rng=2,
    ).confidence_interval
    assert center == pytest.approx(STATISTICS[statistic](values))
    assert bounds == pytest.approx(list(expected), abs=0.03 * (expected.high - expected.low))


@pytest.mark.parametrize("statistic", STATISTICS)
def test_the_interval_of_five_seeds_is_that_of_every_possible_resample(statistic):
    values = [3.0, 100.0, 7.5, -2.0, 11.0]
    every = STATISTICS[statistic](np.array(list(product(values, repeat=5))), axis=1)
    expected = np.quantile(every, [0.025, 0.975], method="inverted_cdf")
    assert final(values, statistic=statistic)[1:] == pytest.approx(expected)


def test_final_and_best_skip_nan_and_unfinished_runs_are_flagged():
    write_run("d/0", [1, 9, 3, np.nan], {"seed": 0}, Time=[1, 2, 3, 400])
    write_run("d/1", [5, 1], {"seed": 1}, status="running", Time=[1, 200])
    (write_run("d/2", [], {"seed": 2}, status="failed") / "progress.csv").unlink()
    with pytest.warns(UserWarning, match="left out d/2: no rows yet"):
        result, windowed = compare("d"), compare("d", last=2, minimize=True)
    (row,) = result.rows
    assert [row[key] for key in ("seeds", "final", "best", "steps", "seconds")] == [
        2,
        2,
        7,
        300,
        300,
    ]
    assert (windowed.rows[0]["final"], windowed.rows[0]["best"]) == (4.5, 4)
    assert " ".join(str(result).splitlines()[2].split()) == (
        "d 0 of 3 2.000 [1.000, 3.000] 7.000 [5.000, 9.000] 300 5.0 min "
        "1 ending in nan or inf, 1 unfinished (running) and behind, 1 failed"
    )


def test_a_variants_text_stays_text_in_every_format(capsys):
    write_seeds("data/a", [[-1]], algo="=1|<b>_50%\\x\x1b[2J")
    write_seeds("data/b", [[2]], algo="[ppo]")
    for name in ("t.md", "t.tex", "t.csv"):
        assert main(["compare", "data", "-o", name]) == 0
    assert r"| =1\|\<b\>\_50%\\x\\x1b\[2J " in Path("t.md").read_text()
    latex = Path("t.tex").read_text()
    assert r"=1\textbar{}\textless{}b\textgreater{}\_50\%\textbackslash{}x" in latex
    assert "$-$1.000" in latex and "\n{}[ppo] & 1 & 1 & 2.000 & 2.000 & 100 \\\\\n" in latex
    row = next(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert (row["group"][:3], row["final"], row["final_low"]) == ("'=1", "-1.0", "")
    assert main(["compare", "data"]) == 0 and "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "episodes", "flagged"),
    [
        ("1 2 3 -inf", "1111", True),
        ("1 2 3 nan", "1111", True),
        ("nan nan 1 2 nan", "11111", True),
        ("nan 1 nan 2 nan nan", "111111", True),
        ("nan 1 nan 2 nan", "11111", False),
        ("nan nan 1 nan", "1111", False),
        ("1 2 nan nan", "1100", False),
        ("1 inf 3 4", "1111", False),
    ],
)
def test_a_column_that_breaks_off_is_flagged_and_a_sparse_one_is_not(values, episodes, flagged):
    write_run("d", values.split(), NumTrajs=episodes)
    assert compare("d").rows[0]["notes"] == "1 ending in nan or inf" * flagged


def test_a_columns_name_makes_no_heading_of_the_markdown_caption():
    write_run("d", [1], **{"# wins": [2]})
    assert "\n\\# wins: mean" in compare("d", "# wins").format("markdown")


@pytest.mark.parametrize(
    ("n_rows", "note"),
    [(19, ""), (17, "lengths of 1,700 to 2,000 steps pooled"), (2, "1 stopped early")],
)
def test_finished_seeds_of_unequal_length_are_flagged(n_rows, note):
    write_seeds("d", [np.ones(20), np.ones(n_rows)])
    assert compare("d").rows[0]["notes"] == note
