"""The report, in Chromium."""

import base64
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from rlkit import compare, load_runs, plot, report
from rlkit.results import report_data
from tests.results.made_up import write_run, write_seeds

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
                **{"Extra": [1] * 4} if algo == MARKUP else {},
            )
    with (root / "B1/0/progress.csv").open("a") as file:
        file.write("4,500,1,0,0,16,1,inf\n")
    (write_run(root / "broken", [1]) / "progress.csv").write_bytes(b"\0")
    return root


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Twelve settings with long labels. With a rate of 0.25, two of three seeds diverge."""
    root = tmp_path_factory.mktemp("sweep")
    for delay in (2, 4, 8, 16):
        wrapper = f"my_project.wrappers.observations:Delayed_{delay}_steps_" + "with_noise_" * 4
        for rate in (0.1, 0.05, 0.25):
            curves = [[0, 10, 40 + delay + seed + rate * seed] for seed in range(3)]
            if rate == 0.25:
                curves = [[0, 10, 90], [0, 3, np.nan], [0, 6, np.nan]]
            for seed, returns in enumerate(curves):
                variant = {"wrapper": wrapper, "rate": rate, "seed": seed}
                path = root / f"{wrapper.replace(':', '-')}{rate}/{seed}"
                write_run(path, returns, variant, Time=[1, 2, 3])
    return root


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    assert chromium, "chromium is not installed"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS.split())
        yield browser
        browser.close()


def open_page(browser, file, width):
    page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
    page.set_default_timeout(180_000)
    errors, requests = [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    page.goto(Path(file).as_uri())
    yield page
    page.close()
    assert (errors, requests) == ([], {Path(file).as_uri()})


@pytest.fixture(scope="module")
def opened(browser, runs):
    with pytest.warns(UserWarning, match="broken"):
        file = report(runs, runs / "report.html")
    yield from open_page(browser, file, 1280)


@pytest.fixture(scope="module")
def narrow(browser, sweep):
    yield from open_page(browser, report(sweep, sweep / "report.html"), 800)


@pytest.fixture
def page(opened):
    """Loading takes seconds, so the tests share a page."""
    opened.dispatch_event("#reset", "click")
    return opened


def traces(page):
    return page.eval_on_selector_all("#panels .js-plotly-plot", "all => all.map(p => p.data)")


def curve_ends(page):
    """For each curve, the last point of its line and of its band: center, low, high."""
    return [
        [trace["y"][-1] for trace in (panel[i + 4], panel[i], panel[i + 1])]
        for panel in traces(page)
        for i in range(len(panel))
        if panel[i]["uid"].endswith("-0")
    ]


def finals(page):
    return page.locator("#panels td.final").all_text_contents()


def printed_finals(table):
    header, _, *rows = (
        re.split(r" +\| +", line) for line in table.format("markdown").splitlines()[:-2]
    )
    return [row[header.index("final")] for row in rows]


def legends(page):
    return page.locator("#panels .groups .legendtext").all_text_contents()


def test_markup_in_a_variant_stays_text_and_an_unreadable_run_is_named(page):
    assert legends(page) == ["ppo (5 seeds)", f"{MARKUP} (0 of 1 seed)", "ppo (12 seeds)"]
    assert MARKUP in page.inner_text("#runs") and MARKUP in page.inner_text("#filters")
    assert page.locator("img, a[href=x]").count() == 0
    assert "broken" in page.inner_text("#problems")


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("statistic", ["mean", "iqm"])
def test_the_page_has_the_numbers_of_compare(page, runs, statistic):
    page.select_option("#statistic", statistic)
    table = compare(runs, statistic=statistic)
    assert finals(page) == printed_finals(table)
    for end, row in zip(curve_ends(page)[::2], table.rows[::2], strict=True):
        assert end == pytest.approx([row["final"], row["final_low"], row["final_high"]], rel=1e-6)


def test_a_column_is_picked_and_hovering_shows_its_value(page):
    page.select_option("#y", "<i>KL")
    assert page.locator("#panels .ytitle").first.text_content() == "<i>KL"
    area = page.locator("#panels .nsewdrag").first.bounding_box()
    page.mouse.move(area["x"] + area["width"] * 2 / 3, area["y"] + area["height"] / 2)
    assert page.locator(".hoverlayer .legendtext").text_content() == "ppo: 6 [6, 6], 5 seeds"
    page.mouse.move(0, 0)


def test_runs_are_filtered_and_split_by_variant_keys(page):
    page.select_option("#split", "algo")
    assert page.locator("#panels h3").all_text_contents() == [MARKUP, "ppo"]
    box = page.locator("#filters").get_by_label("B", exact=True)
    box.uncheck()
    shown = page.inner_text("#count"), legends(page), page.locator("#runs tr").count()
    box.check()
    assert shown == ("5 of 18 runs", ["A (5 seeds)"], 6)


def test_each_runs_time_is_divided_into_phases(page):
    parts = page.locator("#time .bar").first.locator("i").all()
    titles = ["env: 8 s (50%)", "optimise: 4 s (25%)", "other: 4 s (25%)"]
    assert [part.get_attribute("title") for part in parts] == titles
    widths = [part.bounding_box()["width"] for part in parts]
    assert widths == pytest.approx([widths[0], widths[0] / 2, widths[0] / 2], abs=1)


def test_envs_that_share_a_panel_keep_their_own_curves(page):
    page.select_option("#split", "")
    assert {"ppo, A (5 seeds)", "ppo, B (12 seeds)"} <= set(legends(page))


def test_the_table_marks_a_run_whose_column_breaks_off(page):
    (row,) = page.locator("#runs .unfinished").all_inner_texts()
    assert row.startswith("B1/0") and ", then nan or inf" in row


def test_envs_that_are_pooled_by_hand_are_flagged(page):
    page.select_option("#split", "")
    page.locator("#group").get_by_label("env").uncheck()
    assert legends(page)[1] == "ppo (17 runs)"
    assert "raw values of 2 envs pooled" in page.inner_text("#panels")


def test_a_run_without_the_column_is_named_with_those_that_it_has(page):
    page.select_option("#y", "Extra")
    assert "A5/0, A5/1, A5/2, A5/3, A5/4 and 12 more: no numbers for 'Extra'; " in page.inner_text(
        "#problems"
    )
    assert "its columns are Iteration, TotalEnvSteps, <i>KL" in page.inner_text("#problems")


def test_the_view_survives_a_reload_and_back_undoes_a_choice(page):
    def state():
        ranges = page.eval_on_selector(".js-plotly-plot", "chart => chart.layout.xaxis.range")
        menus = [page.input_value(f"#{name}") for name in ("y", "smooth")]
        checked = page.locator("#filters").get_by_label("A", exact=True).is_checked()
        hidden = page.locator(".groups .hidden").count()
        return menus, checked, hidden, legends(page), curve_ends(page), np.round(ranges).tolist()

    page.select_option("#y", "<i>KL")
    page.fill("#smooth", "3")
    page.press("#smooth", "Enter")
    page.locator("#filters").get_by_label("A", exact=True).uncheck()
    page.locator(".groups button").first.click()
    before_zoom = state()
    assert before_zoom[:3] == (["<i>KL", "3"], False, 1) and before_zoom[4] == [[4.5] * 3]
    area = page.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 100, area["y"] + 50)
    page.mouse.down()
    page.mouse.move(area["x"] + 300, area["y"] + 200, steps=2)
    page.mouse.up()
    page.wait_for_url(re.compile("zoom="))
    zoomed = state()
    assert zoomed != before_zoom
    page.reload()
    assert state() == zoomed
    page.go_back()
    page.wait_for_function("() => drawnAddress === location.hash")
    assert state() == before_zoom


def test_an_address_from_another_report_gives_the_usual_view(page):
    usual = legends(page)
    page.goto(page.url.partition("#")[0] + "#y=Gone&split=gone&smooth=x&zoom=1,a&without=gone=1")
    page.wait_for_function("() => drawnAddress === location.hash")
    assert (page.input_value("#y"), legends(page)) == ("AverageReturn", usual)


def test_a_sweep_has_the_labels_numbers_and_order_of_plot_and_compare(narrow, sweep):
    table, ax = compare(sweep), Figure().subplots()
    plot(sweep, ax=ax)
    assert legends(narrow) == [text.get_text() for text in ax.get_legend().get_texts()]
    assert [text.rpartition(" (")[0] for text in legends(narrow)] == [
        r["group"] for r in table.rows
    ]
    assert finals(narrow) == printed_finals(table)
    ends = [end[0] for end in curve_ends(narrow)]
    assert ends == pytest.approx([row["final"] for row in table.rows])
    assert [text.partition("rate=")[2] for text in legends(narrow)[:3]] == [
        "0.05 (3 seeds)",
        "0.1 (3 seeds)",
        "0.25 (1 of 3 seeds)",
    ]
    assert ends[2] == min(ends) == (90 + 3 + 6) / 3


def test_groups_are_ranked_by_their_final_value_and_regrouped_in_numeric_order(narrow):
    narrow.select_option("#order", "highest")
    assert legends(narrow)[0].endswith(
        "Delayed_16_steps_" + "with_noise_" * 4 + ", rate=0.1 (3 seeds)"
    )
    assert legends(narrow)[-1].endswith("(1 of 3 seeds)")
    narrow.select_option("#order", "label")
    narrow.locator("#group").get_by_label("wrapper").uncheck()
    regrouped = legends(narrow)
    narrow.click("#reset")
    assert regrouped == ["rate=0.05 (12 runs)", "rate=0.1 (12 runs)", "rate=0.25 (4 of 12 runs)"]


def test_a_narrow_window_shows_what_differs_between_long_labels(narrow):
    assert narrow.evaluate("() => document.documentElement.scrollWidth") <= 800
    assert narrow.locator(".chart").bounding_box()["width"] > 700
    assert narrow.locator("#time .bar").first.bounding_box()["width"] > 350
    assert narrow.locator(".legendtext").first.locator("b").all_text_contents() == [
        "2",
        "rate=0.05",
    ]
    assert len(set(narrow.locator("#time > [title]").all_text_contents())) == 36
    swatches = narrow.eval_on_selector_all(".groups svg", "all => all.map(svg => svg.innerHTML)")
    assert len(set(swatches)) == 12


def test_pointing_at_a_group_fades_the_other_curves(narrow):
    narrow.locator(".groups .legendtext").nth(1).hover()
    lit = narrow.eval_on_selector_all(".trace:not(.faded)", "all => all.map(g => g.classList[2])")
    assert lit and all(name.startswith("tracecurve1-") for name in lit)


def test_a_group_with_more_runs_than_the_page_has_draws_for_gets_nearly_the_same_interval(
    browser, monkeypatch
):
    monkeypatch.setattr(report_data, "_MAX_RESAMPLED_RUNS", 6)
    write_seeds("d", np.random.default_rng(0).normal(50, 10, (24, 1)))
    (row,) = compare("d").rows
    for page in open_page(browser, report("d", "d/report.html").resolve(), 1280):
        ((_, *bounds),) = curve_ends(page)
    assert bounds == pytest.approx([row["final_low"], row["final_high"]], abs=0.4)  # of about 7


def stored(column):
    return np.frombuffer(base64.b64decode(column["values"]), f"<f{column['size']}").tolist()


def test_long_runs_are_stored_whole_while_the_page_has_room():
    write_seeds("d", [np.arange(2000)])
    (run,) = report_data.page_data(load_runs("d"), [])["runs"]
    assert stored(dict(run["columns"])["AverageReturn"]) == list(range(2000))


def test_of_rows_that_repeat_an_iteration_the_last_counts_also_in_a_shortened_run(monkeypatch):
    monkeypatch.setattr(report_data, "MAX_NUMBERS", 2000)
    iterations = np.r_[0:600, 300:1000]
    returns = np.r_[0:300, [-99] * 300, 300:1000]
    write_run("d", returns, Iteration=iterations, TotalEnvSteps=iterations, EvalTime=[1] * 1300)
    (run,) = report_data.page_data(load_runs("d"), [])["runs"]
    column = dict(run["columns"])["AverageReturn"]
    assert stored(column) == [*np.arange(0.5, 998, 2), 998, 999]
    assert (column["last"], run["seconds"]) == (999, {"evaluate": 1000})


def test_a_run_with_a_row_of_totals_is_named_and_left_out():
    write_run("d/a", [1, 2])
    write_run("d/b", [1, 2, 3], Iteration=[0, 1, "Total"])
    with pytest.warns(UserWarning, match="Total"):
        data = report_data.page_data(load_runs("d"), [])
    assert [run["name"] for run in data["runs"]] == ["a"] and "d/b" in data["problems"][0]
