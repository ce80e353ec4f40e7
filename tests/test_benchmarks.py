"""The benchmarks' command lists its parts, and writes only their own tables of the manual."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import rlkit
from benchmarks import returns, tables
from benchmarks.__main__ import FUNCTIONS, NOT_IN_MANUAL, main
from benchmarks.processes import ratio, take_turns
from benchmarks.speeds import sampling
from tests.helpers import ROOT

PAGES = "benchmarks.md", "performance.md"


@pytest.fixture
def docs(tmp_path):
    (folder := tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / "docs" / page, folder)
    return folder


def text_of(docs, without="no table"):
    text = "".join((docs / page).read_text("utf-8") for page in PAGES)
    return re.sub(f"<!--{without}-->.*<!--/{without}-->", "", text, flags=re.DOTALL)


def test_every_part_is_listed_with_its_length_and_every_table_of_the_manual_has_a_part(capsys):
    main([])
    listed = re.findall(r"^  (\S+) +\d+ (?:min|h) ", capsys.readouterr().out, re.MULTILINE)
    marked = re.findall(r"<!--/(.*)-->", text_of(ROOT / "docs"))
    assert sorted(listed) == sorted([*marked, *NOT_IN_MANUAL])
    assert not returns.TABLE_OF.keys() & set(listed)
    for name, table in returns.TABLES.items():
        for row in tables.read(ROOT / "docs", name):
            assert row["case"] in table.cases and row.keys() >= table.columns.keys()


def test_the_mujoco_table_is_what_the_kept_runs_give(docs, monkeypatch):
    monkeypatch.setattr(returns, "trained_and_scored", lambda *_: pytest.fail("a run is not kept"))
    page = docs / "benchmarks.md"
    page.write_text(re.sub(r"\d+ \(", "7 (", page.read_text("utf-8"), count=1), "utf-8")
    assert text_of(docs) != text_of(ROOT / "docs")
    main(["mujoco", "--write", "--docs", str(docs)])
    assert text_of(docs) == text_of(ROOT / "docs")


def test_a_case_replaces_its_own_row_and_keeps_its_run(docs, monkeypatch):
    cases = returns.TABLES["classic"].cases
    tiny = cases["vpg-cartpole"]._replace(steps=400, episodes=3, settings={"batch_size": 200})
    monkeypatch.setitem(cases, "vpg-cartpole", tiny)
    monkeypatch.setattr(returns, "hardware", lambda device: "NVIDIA H100 80GB")
    before = {row["case"]: row for row in tables.read(docs, "classic")}
    command = ["vpg-cartpole", "--out", "runs", "--write", "--docs", str(docs)]
    main([*command, "--seeds", "7"])
    run = Path("runs/vpg-cartpole-seed7")
    score = rlkit.evaluate(rlkit.load_policy(run), "CartPole-v1", 3, seed=0)["returns"].mean()
    after = {row["case"]: row for row in tables.read(docs, "classic")}
    row = after["vpg-cartpole"]
    assert (row["steps"], row["seeds"], row["on"]) == ("0.4k", "7", "H100")
    assert float(row["result"]) == pytest.approx(score, rel=0.01)
    assert [*after.items()] == [*(before | {"vpg-cartpole": row}).items()]
    assert text_of(docs, "classic") == text_of(ROOT / "docs", "classic")
    assert json.loads((run / "variant.json").read_text())["seed"] == 7

    written, log = text_of(docs), (run / "progress.csv").read_bytes()
    main(command)  # with the seed that the page now shows
    assert (text_of(docs), (run / "progress.csv").read_bytes()) == (written, log)
    assert [*Path("runs").iterdir()] == [run]


@pytest.mark.skipif(sys.platform != "linux", reason="the speeds need Linux")
def test_a_part_replaces_its_table_with_its_command_and_hardware(docs, monkeypatch):

    def tiny(rounds):
        process = sampling("bare", env_id="CartPole-v1", n_envs=2, steps_each=5)
        take_turns([process], rounds, seconds=0)
        return [{"turns": sum(rate > 0 for rate in process.rates)}]

    monkeypatch.setitem(FUNCTIONS, "sampler", (tiny, "1 min"))
    main(["sampler", "--rounds", "3", "--write", "--docs", str(docs)])
    assert tables.read(docs, "sampler") == [{"turns": "3"}]
    caption = re.search(r"`python -m benchmarks sampler --rounds 3`, on .*", text_of(docs))
    assert tables.hardware() in caption[0]
    assert text_of(docs, "sampler") == text_of(ROOT / "docs", "sampler")


def test_a_ratio_is_the_median_of_the_rounds_ratios():
    assert ratio([2, 30, 8], [1, 10, 1]) == "3.00 (2.00-8.00)"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sampler cor", "no part 'cor'"),
        ("sampler --seeds 1", "--seeds is no option"),
        ("core --only ppo --write", "whole tables"),
        ("trpo-cartpole --seeds -1", "seed must be"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(command, cause, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    assert cause in capsys.readouterr().err
