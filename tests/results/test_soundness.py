"""Which seeds are sound, and what that does to ranks, legends and scores."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from rlkit import compare, plot
from tests.results.made_up import write_run, write_seeds

NAN = np.nan


def drawn(path, **options):
    ax = Figure().subplots()
    plot(path, ax=ax, **options)
    return ax, [text.get_text() for text in ax.get_legend().get_texts()]


def notes(*arguments, **options):
    return [row["notes"] for row in compare(*arguments, **options).rows]


@pytest.mark.parametrize(
    ("returns", "status", "note"),
    [
        ([10, 400, 450, 450], "failed", "failed"),
        ([10, 400, 450, NAN], "finished", "ending in nan or inf"),
        ([10, 400, 450, 1e12], "finished", "blown up"),
        ([10, 400, -1e6, -1e12], None, "blown up"),
        ([10, 400, 450, -1e5], None, "blown up"),
        ([1e12] * 4, None, "blown up"),
        ([10, 400], None, "stopped early"),
        ([10, 400], "finished", "stopped early"),
        ([10, 400], "interrupted", "unfinished (interrupted) and behind"),
        ([NAN] * 4, "finished", "without a value"),
    ],
)
@pytest.mark.filterwarnings("ignore:left out")
def test_a_setting_with_unsound_seeds_is_flagged_and_ranked_last(returns, status, note):
    write_seeds("d/a", [[10, 50, 100, end] for end in (150, 200, 250)], algo="a", env="E")
    for seed in range(3):
        variant = {"algo": "b", "env": "E", "seed": seed}
        write_run(
            f"d/b/{seed}", *([returns, variant, status] if seed else [[10, 9, 9, 500], variant])
        )
    for options in {}, {"aggregate": True}, {"minimize": True}, {"statistic": "iqm"}:
        table = compare("d", **options)
        found = [(r["rank"], r["sound"], r["unsound"], r["notes"]) for r in table.rows]
        assert found == [(1, 3, 0, ""), (2, 1, 2, f"2 {note}")] and "1 of 3" in str(table)
    wins = compare("d", aggregate=True).probabilities[0]
    assert (wins["group"], wins["probability"]) == ("a", pytest.approx(2 / 3))
    ax, legend = drawn("d")
    assert legend == ["a (3 seeds)", "b (1 of 3 seeds)"] and np.ptp(ax.get_ylim()) < 1000


def test_seeds_without_any_json_are_siblings_if_they_share_a_folder():
    for seed in range(3):
        write_run(f"d/a/{seed}", [1, 2, 3, 4])
        write_run(f"d/b/{seed}", [1, 8] if seed else [1, 2, 3, 90])
    assert drawn("d")[1] == ["a (3 seeds)", "b (1 of 3 seeds)"]
    assert [row["rank"] for row in compare("d").rows] == [1, 2]


def test_seeds_that_all_blow_up_do_not_vouch_for_each_other():
    write_seeds("d", [[-900, -800, end] for end in (-1e10, -1e12, -1e12)])
    assert notes("d") == ["3 blown up"]


@pytest.mark.parametrize(
    "curves",
    [
        [[-1200, -200, -150], [-1200, -180, -140], [-1200, -1500, -1700]],  # one never learns
        [[-200, 100, 280], [-200, 150, 260], [-200, -900, -6000]],  # one collapses
        [[0, 0, 0], [0, 0, 0], [0, 400, 25_000]],  # one finds a sparse reward
        [[0.01, 0.02, 0.01], [0.01, 0, 0], [0, 400, 2500]],
        [[-0.2, 3000, 12_000], [0.1, 2000, 11_000], [-0.1, -300, -600]],
        [[-1e9, -1e4, -12], [-1e3, -50, -10], [-2e3, -60, -11]],  # one starts very badly
    ],
)
def test_lucky_and_unlucky_seeds_are_sound(curves):
    write_seeds("d", curves)
    assert notes("d") == [""]


@pytest.mark.parametrize("sign", [1, -1])
def test_heavy_tails_are_sound(sign):
    rng = np.random.default_rng(0)
    write_seeds("d/lognormal", sign * rng.lognormal(5, 2, (30, 50)), env="A")
    write_seeds("d/pareto", sign * 100 * rng.pareto(1.5, (30, 50)), env="B")
    assert notes("d") == ["", ""]


def test_a_spike_from_which_a_seed_recovers_is_sound_and_does_not_set_the_axis():
    write_seeds("d", [np.r_[0:50, -1e12, 51:101], np.arange(101)])
    assert notes("d") == [""] and drawn("d")[0].get_ylim() == (-10, 110)


def test_a_seed_that_blows_up_does_not_set_the_scale_of_scores():
    write_seeds("d/a", [[0, 100], [0, 200]], algo="a", env="E")
    write_seeds("d/b", [[0, 300], [0, -1e12]], algo="b", env="E")
    assert compare("d", aggregate=True).rows[0]["final"] == (0 + 0.5) / 2


def test_a_seed_whose_return_diverged_is_unsound_in_other_columns_too():
    write_run("d", [1, 2, NAN], Loss=[3, 2, 1])
    assert notes("d", "Loss") == ["1 ending in nan or inf"]


def test_other_budgets_are_no_early_stop():
    for n in 2, 20:
        write_seeds(f"settings/{n}", [np.ones(n)] * 2, n_itr=n)
        write_run(f"episodes/{n}", [1, 2], {"seed": n}, TotalEnvSteps=[100, 100 * n])
    pooled = ["lengths of 200 to 2,000 steps pooled"]
    assert notes("settings") == ["", ""] and notes("episodes") == pooled
    assert notes("settings", group_by=[]) == [f"{pooled[0]}, seeds repeat"]


@pytest.mark.parametrize(
    ("status", "count"), [("pruned", "1 seed, 1 pruned"), ("running", "1 seed")]
)
def test_an_incomplete_run_is_no_failure_and_ranks_below_finished_ones(status, count):
    write_run("d/a", [1, 2, 3, 4], {"k": 1})
    write_run("d/b", [1, 9], {"k": 2}, status)
    write_run("d/c", [1, 20], {"k": 3}, "failed")
    assert [(row["rank"], row["unsound"]) for row in compare("d").rows] == [(1, 0), (2, 0), (3, 1)]
    assert drawn("d")[1][1] == f"k=2 ({count})" and status in notes("d")[1]


@pytest.mark.parametrize(
    ("name", "values", "counts", "note"),
    [
        ("EvalAverageReturn", [1, NAN, NAN, NAN], [5, NAN, NAN, NAN], ""),
        ("hard/EvalAverageReturn", [1, NAN, 2, NAN], [5, NAN, 5, 5], "1 ending in nan or inf"),
        ("task/AverageReturn", [1, 2, NAN, NAN], None, ""),
    ],
)
def test_a_row_without_episodes_of_a_columns_own_kind_is_no_divergence(name, values, counts, note):
    columns = {name: values, name.replace("AverageReturn", "NumTrajs"): counts}
    write_run("d", [1] * 4, NumTrajs=[2] * 4, **{k: v for k, v in columns.items() if v})
    assert notes("d", name) == [note]
