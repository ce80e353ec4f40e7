"""The report, in Chromium."""

import os
import re
import shutil
from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import expect, sync_playwright

from rlkit import compare, plot, report
from rlkit.cli.main import main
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
            slowness = 120 if env == "B" else 1
            write_run(
                root / f"{env}{n_seeds}/{seed}",
                rng.normal(50, 10, 4),
                {"algo": algo, "env": env, "seed": seed},
                **{"<i>KL": [1, 2, 6, 3]},
                EnvExecTime=[2 * slowness] * 4,
                OptimizeTime=[slowness] * 4,
                Time=slowness * np.array([4, 8, 12, 16]),
                **{"Extra": [1] * 4} if algo == MARKUP else {},
            )
    with (root / "B1/0/progress.csv").open("a") as file:
        file.write("4,500,1,0,0,16,1,inf\n")
    (write_run(root / "broken", [1]) / "progress.csv").write_bytes(b"\0")
    return root


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Twelve settings with long labels. With a rate of 0.25, only one lucky seed is sound."""
    root = tmp_path_factory.mktemp("sweep")
    ends = {2: ([np.nan], None), 4: ([], "failed"), 8: ([-1e12], "finished"), 16: ([], None)}
    for delay, (end, status) in ends.items():
        wrapper = f"my_project.wrappers.observations:Delayed_{delay}_steps_" + "with_noise_" * 4
        for rate, seed in product((0.1, 0.05, 0.25), range(3)):
            returns = [0, 10, 90 if rate == 0.25 else 40 + delay + seed + rate * seed]
            is_sound = rate != 0.25 or not seed
            write_run(
                root / f"{wrapper.replace(':', '-')}{rate}/{seed}",
                returns if is_sound else [0, 80, *end],
                {"wrapper": wrapper, "rate": rate, "seed": seed},
                "finished" if is_sound else status,
            )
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
def opened_sweep(browser, sweep):
    yield from open_page(browser, report(sweep, sweep / "report.html"), 1920)


@pytest.fixture
def page(opened):
    """Loading takes seconds, so the tests share a page."""
    opened.dispatch_event("#reset", "click")
    return opened


@pytest.fixture
def wide(opened_sweep):
    opened_sweep.dispatch_event("#reset", "click")
    return opened_sweep


def visit(page, address):
    page.goto(f"{page.url.partition('#')[0]}#{address}")
    page.wait_for_function("() => drawnAddress === location.hash")


def curve_ends(page, cards=".card:not(.aggregate)"):
    """For each curve, the last point of its line and, if it has one, of its band's two edges."""
    ends = []
    for panel in page.eval_on_selector_all(f"{cards} .chart", "all => all.map(p => p.data)"):
        for _, traces in groupby(panel, lambda trace: trace["name"]):
            *others, line = (trace["y"][-1] for trace in traces)
            ends.append([line, *others[:2]])
    return ends


def texts(page, selector, cards=".card:not(.aggregate)"):
    return page.locator(f"#panels {cards} {selector}").all_text_contents()


def legends(page):
    return texts(page, ".legendtext")


def printed(table, column):
    """A column of one of the tables that `compare` prints."""
    for block in table.format("markdown").split("\n\n"):
        header, *rows = (re.split(r" *\| *", line) for line in block.splitlines())
        if column in header:
            return [row[header.index(column)] for row in rows[1:]]


def y_range(page):
    return page.eval_on_selector(".chart", "chart => chart.layout.yaxis.range")


def point_at(page, chart, across, down):
    area = page.locator("#panels .nsewdrag").nth(chart)
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] * across, box["y"] + box["height"] * down, steps=2)


def test_markup_in_a_variant_stays_text_and_an_unreadable_run_is_named(page):
    assert legends(page) == ["ppo (5 seeds)", "ppo (12 seeds)", f"{MARKUP} (0 of 1 seed)"]
    assert MARKUP in page.inner_text("#runs") and MARKUP in page.inner_text("#filters")
    assert page.locator("img, a[href=x]").count() == 0
    assert "broken" in page.inner_text("#problems")


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("statistic", ["mean", "iqm"])
def test_the_page_has_the_numbers_of_compare(page, runs, statistic):
    visit(page, f"order=label&statistic={statistic}")
    table = compare(runs, statistic=statistic)
    assert texts(page, "td.final") == printed(table, "final")
    for end, row in zip(curve_ends(page)[::2], table.rows[::2], strict=True):
        assert end == pytest.approx([row["final"], row["final_low"], row["final_high"]], rel=1e-6)


def test_the_page_has_the_aggregate_of_compare(browser):
    rng = np.random.default_rng(0)
    for (env, scale), algo in product({"A": 1, "B": 500, "C": -30}.items(), "abc"):
        write_seeds(f"d/{env}{algo}", scale * rng.random((4, 3)), algo=algo, env=env)
    assert main(["report", "d", "-o", "r.html", "--last", "2", "--references", "A=0,2"]) == 0
    table = compare("d", aggregate=True, last=2, references={"A": (0, 2)})
    for page in open_page(browser, Path("r.html").resolve(), 1280):
        visit(page, "order=label")
        for selector, column in ("td.final", "final"), ("td.probability", "probability"):
            assert texts(page, selector, ".aggregate") == printed(table, column)
        assert table.caption in page.inner_text(".aggregate")
        page.locator("#filters").get_by_label("b", exact=True).uncheck()
        assert texts(page, "td.final", ".aggregate") == printed(table, "final")[::2]
        assert len(texts(page, "td.probability", ".aggregate")) == 1


def test_a_column_is_picked_and_hovering_shows_its_value(page):
    page.select_option("#y", "<i>KL")
    assert page.locator("#panels .ytitle").first.text_content() == "<i>KL"
    point_at(page, 0, 2 / 3, 1 / 2)
    shown = expect(page.locator(".hoverlayer .legendtext"))
    shown.to_have_text("ppo: 6 [6, 6], 5 seeds", timeout=60_000)


def test_pointing_at_the_line_of_a_run_names_it(page):
    visit(page, "y=Extra&statistic=runs")
    point_at(page, 0, 0.36, 1 / 2)
    expect(page.locator(".hoverlayer .hovertext")).to_have_text("B1/0200: 1", timeout=60_000)


def test_runs_are_filtered_by_the_keys_that_tell_groups_apart(page):
    assert texts(page, "h3") == ["A", "B"]
    assert page.locator("#filters summary").all_text_contents() == ["algo", "env", "folder"]
    page.locator("#filters").get_by_label("B", exact=True).uncheck()
    shown = page.inner_text("#count"), legends(page), page.locator("#runs tr").count()
    assert shown == ("5 of 18 runs", ["ppo (5 seeds)"], 6)


def test_the_shares_of_a_short_run_can_be_read_beside_long_ones(page):
    parts = page.locator("#runs .bar").first.locator("i").all()
    titles = ["env: 8 s (50%)", "optimise: 4 s (25%)", "other: 4 s (25%)"]
    assert [part.get_attribute("title") for part in parts] == titles
    widths = [part.bounding_box()["width"] for part in parts]
    assert widths == pytest.approx([widths[0], widths[0] / 2, widths[0] / 2], abs=1)
    assert widths[0] >= 150 and "32.0 min" in page.inner_text("#runs")


def test_the_table_of_runs_marks_an_unsound_one(page):
    (row,) = page.locator("#runs .unsound").all_inner_texts()
    assert "B1/0" in row and "ending in nan or inf" in row


def test_a_run_without_the_column_is_named_with_those_that_it_has(page):
    page.select_option("#y", "Extra")
    reason = "A5/4 and 12 more: no column 'Extra'; its columns are Iteration, TotalEnvSteps, <i>KL"
    assert reason in page.inner_text("#problems")


def test_the_view_survives_a_reload_and_back_undoes_a_choice(page):
    def state():
        menus = [page.input_value(f"#{name}") for name in ("y", "smooth")]
        checked = page.locator("#filters").get_by_label("A", exact=True).is_checked()
        hidden = page.locator(".groups .hidden").count()
        return menus, checked, hidden, curve_ends(page), np.round(y_range(page), 2).tolist()

    page.select_option("#y", "<i>KL")
    page.fill("#smooth", "3")
    page.press("#smooth", "Enter")
    page.locator("#filters").get_by_label("A", exact=True).uncheck()
    page.locator(".groups button").last.click()
    before_zoom = state()
    assert before_zoom[:4] == (["<i>KL", "3"], False, 1, [[4.5] * 3])
    point_at(page, 0, 0.2, 0.2)
    page.mouse.down()
    point_at(page, 0, 0.8, 0.8)
    page.mouse.up()
    page.wait_for_url(re.compile("zoom="))
    zoomed = state()
    assert zoomed != before_zoom
    page.reload()
    assert state() == zoomed
    page.go_back()
    page.wait_for_function("() => drawnAddress === location.hash")
    assert state() == before_zoom


def test_an_address_from_another_report_gives_the_usual_view_and_says_so(page):
    usual = legends(page)
    visit(page, "y=Gone&smooth=x&zoom=1,a&without=seed=1")
    assert (page.input_value("#y"), legends(page)) == ("AverageReturn", usual)
    assert "no column 'Gone'" in (problems := page.inner_text("#problems")) and "seed=1" in problems


def test_a_zoom_that_a_filter_empties_is_undone_with_a_notice(wide):
    visit(wide, "zoom=290,300,75,95,")
    assert y_range(wide) == [75, 95] and not wide.inner_text(".card .notice")
    wide.locator("#filters").get_by_label("0.25", exact=True).uncheck()
    assert y_range(wide)[0] <= 0 and "Nothing lies within the zoom" in wide.inner_text(".card")


def test_smoothing_says_that_final_values_do_not_follow_it(wide):
    finals = texts(wide, "td.final")
    assert wide.is_hidden("#smoothing")
    visit(wide, "smooth=3")
    assert wide.is_visible("#smoothing") and texts(wide, "td.final") == finals


def test_enter_on_a_legend_entry_keeps_the_focus(wide):
    wide.locator(".groups button").nth(2).focus()
    for n_hidden in 1, 0:
        wide.keyboard.press("Enter")
        assert wide.locator(".groups .hidden").count() == n_hidden


def test_a_sweep_has_the_labels_numbers_and_ranks_of_plot_and_compare(wide, sweep):
    visit(wide, "order=label")
    table, ax = compare(sweep), Figure().subplots()
    plot(sweep, ax=ax)
    assert legends(wide) == [text.get_text() for text in ax.get_legend().get_texts()]
    for column in "final", "rank":
        assert texts(wide, f"td.{column}") == printed(table, column)
    ends = [end[0] for end in curve_ends(wide) if end[0] > 0]
    assert ends == pytest.approx([row["final"] for row in table.rows if row["final"] > 0])


@pytest.mark.parametrize(("order", "first"), [("highest", "16_steps"), ("lowest", "2_steps")])
def test_sound_settings_come_first_and_set_the_axis(wide, order, first):
    wide.select_option("#order", order)
    counts = [text.rpartition(" (")[2] for text in legends(wide)]
    assert counts == ["3 seeds)"] * 8 + ["1 of 3 seeds)"] * 4 and first in legends(wide)[0]
    notes = {"2 ending in nan or inf", "2 failed", "2 blown up", "2 stopped early"}
    assert set(texts(wide, ".unsound div.flag")) == notes
    assert -10 < y_range(wide)[0] < 0 and 90 < y_range(wide)[1] < 100


@pytest.mark.parametrize("width", [800, 1920])
def test_all_of_twelve_long_labels_are_in_sight(wide, width):
    wide.set_viewport_size({"width": width, "height": 900})
    clipping = "all => all.filter(e => e.scrollHeight > e.clientHeight + 1).length"
    assert wide.eval_on_selector_all("#panels .card, .tables, .groups", clipping) == 0
    wide.wait_for_function(f"() => document.documentElement.scrollWidth <= {width}")
    assert wide.locator(".chart").bounding_box()["width"] > 700
    bold = wide.locator(".legendtext").first.locator("b").all_text_contents()
    assert bold == ["16", "rate=0.1"]
    swatches = wide.eval_on_selector_all(".groups svg", "all => all.map(svg => svg.outerHTML)")
    assert len(set(swatches)) == 12


def test_pointing_at_a_group_fades_the_other_curves(wide):
    visit(wide, "order=label")
    wide.locator(".groups .legendtext").nth(1).hover()
    lit = wide.eval_on_selector_all(".trace:not(.faded)", "all => all.map(g => g.classList[2])")
    assert lit and all(name.startswith("tracecurve1-") for name in lit)


def test_a_long_run_is_drawn_from_means_and_a_row_of_totals_is_refused(browser, monkeypatch):
    """Of the rows that repeat an iteration, as after rllab's resume, the last counts."""
    monkeypatch.setattr(report_data, "POINTS_IN_ALL", 1)
    iterations, returns = np.r_[0:60, 30:100], np.r_[0:30, [-99] * 30, 30:100]
    write_run("d/a", returns, Iteration=iterations, TotalEnvSteps=iterations, EvalTime=[1] * 130)
    write_run("d/b", [1, 2, 3], Iteration=[0, 1, "Total"])
    with pytest.warns(UserWarning, match="Total"):
        file = report("d", "r.html").resolve()
    for page in open_page(browser, file, 1280):
        line = page.eval_on_selector(".chart", "chart => chart.data[0].y")
        assert line == [*np.arange(0.5, 98, 2), 98, 99]
        assert "100.0 s" in page.inner_text("#runs") and "d/b" in page.inner_text("#problems")
