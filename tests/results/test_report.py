"""The report, in Chromium."""

import base64
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from rlkit import compare, load_runs, report
from rlkit.results.report import _data
from tests.results.made_up import write_run

MARKUP = '</script><img src=x onerror="window.ran=1"><a href="x">{{data}}</a>'
FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    for algo, env, n_seeds in ("ppo", "A", 5), ("ppo", "B", 12), (MARKUP, "B", 1):
        for seed in range(n_seeds):
            write_run(
                root / f"{env}{n_seeds}/{seed}",
                rng.normal(50, 10, 4),
                {"algo": algo, "env": env, "seed": seed},
                **{"<i>KL": [1, 2, 6, 3], "EnvExecTime": [2] * 4, "OptimizeTime": [1] * 4},
                Time=[4, 8, 12, 16],
            )
    with (root / "B1/0/progress.csv").open("a") as file:
        file.write("4,500,1,0,0,16,inf\n")
    (write_run(root / "broken", [1]) / "progress.csv").write_bytes(b"\0")
    return root


@pytest.fixture(scope="module")
def opened(runs):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    assert chromium, "chromium is not installed"
    with pytest.warns(UserWarning, match="broken"):
        file = report(runs, runs / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS.split())
        page = browser.new_page(offline=True)
        page.set_default_timeout(180_000)
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(file).as_uri())
        yield page
        browser.close()
    assert (errors, requests) == ([], [Path(file).as_uri()])


@pytest.fixture
def page(opened):
    """Loading takes seconds, so the tests share a page. Each sets what it depends on."""
    for name, value in {"y": "AverageReturn", "split": "env", "statistic": "mean"}.items():
        if opened.input_value(f"#{name}") != value:
            opened.select_option(f"#{name}", value)
    return opened


def traces(page, selector="#panels"):
    return page.eval_on_selector_all(f"{selector} .js-plotly-plot", "all => all.map(p => p.data)")


def legends(page):
    return page.locator("#panels .legendtext").all_text_contents()


def test_markup_in_a_variant_stays_text_and_an_unreadable_run_is_named(page):
    assert legends(page) == ["ppo (5 seeds)", f"{MARKUP} (1 seed)", "ppo (12 seeds)"]
    assert MARKUP in page.inner_text("#runs") and MARKUP in page.inner_text("#filters")
    assert page.locator("img, a[href=x]").count() == 0
    assert "broken" in page.inner_text("#problems")


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("statistic", ["mean", "iqm"])
def test_the_pages_intervals_agree_with_compare(page, runs, statistic):
    page.select_option("#statistic", statistic)
    rows = compare(runs, where={"algo": "ppo"}, statistic=statistic).rows
    for panel, row, tolerance in zip(traces(page), rows, (1e-4, 0.8), strict=True):
        low, high, center = (trace["y"][-1] for trace in panel[-4:-1])
        assert center == pytest.approx(row["final"], abs=1e-4)
        assert (low, high) == pytest.approx((row["final_low"], row["final_high"]), abs=tolerance)


def test_a_column_is_picked_and_hovering_shows_its_value(page):
    page.select_option("#y", "<i>KL")
    assert page.locator("#panels .ytitle").first.text_content() == "<i>KL"
    area = page.locator("#panels .nsewdrag").first.bounding_box()
    page.mouse.move(area["x"] + area["width"] * 2 / 3, area["y"] + area["height"] / 2)
    assert page.locator(".hoverlayer .legendtext").text_content() == "ppo: 6 [6, 6], 5 seeds"
    page.mouse.move(0, 0)


def test_runs_are_filtered_and_split_by_variant_keys(page):
    page.select_option("#split", "algo")
    assert page.locator("#panels .gtitle").all_text_contents() == [MARKUP, "ppo"]
    box = page.locator("#filters").get_by_label("B", exact=True)
    box.uncheck()
    shown = page.inner_text("#count"), legends(page), page.locator("#runs tr").count()
    box.check()
    assert shown == ("5 of 18 runs", ["A (5 seeds)"], 6)


def test_each_runs_time_is_divided_into_phases(page):
    (bars,) = traces(page, "#time")
    expected = {"env": [8] * 18, "optimise": [4] * 18, "other": [4] * 18}
    assert {bar["name"]: bar["x"] for bar in bars} == expected


def test_envs_that_share_a_panel_keep_their_own_curves(page):
    page.select_option("#split", "")
    assert {"ppo, A (5 seeds)", "ppo, B (12 seeds)"} <= set(legends(page))


def test_the_table_marks_a_run_whose_column_breaks_off(page):
    (row,) = page.locator("#runs .unfinished").all_inner_texts()
    assert row.startswith("B1/0") and ", then nan or inf" in row


def test_of_rows_that_repeat_an_iteration_the_last_counts_also_in_a_long_run():
    iterations = np.r_[0:600, 300:1000]
    returns = np.r_[0:300, [-99] * 300, 300:1000]
    write_run("d", returns, Iteration=iterations, TotalEnvSteps=iterations, EvalTime=[1] * 1300)
    (run,) = _data(load_runs("d"), [])["runs"]
    column = dict(run["columns"])["AverageReturn"]
    values = np.frombuffer(base64.b64decode(column["values"]), "<f4")
    assert values.tolist() == np.arange(0.5, 1000, 2).tolist()
    assert (column["last"], run["seconds"]) == (999, {"evaluate": 1000})


def test_a_run_with_a_row_of_totals_is_named_and_left_out():
    write_run("d/a", [1, 2])
    write_run("d/b", [1, 2, 3], Iteration=[0, 1, "Total"])
    with pytest.warns(UserWarning, match="Total"):
        data = _data(load_runs("d"), [])
    assert [run["name"] for run in data["runs"]] == ["a"] and "d/b" in data["problems"][0]
