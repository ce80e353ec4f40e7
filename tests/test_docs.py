"""The manual's examples run, its links lead somewhere, and the sandbox's launchers work."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import rlkit
from rlkit import load_progress
from rlkit.algos.loop import TrainingLoop
from rlkit.cli.main import main
from tests.helpers import ROOT, rows_of, small

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def name(path):
    return path.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_the_python_examples_run(page):
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert names.keys() & set(rlkit.__all__)


def test_the_command_line_examples_run():
    lines = "".join(blocks(ROOT / "docs/command-line.md", "sh")).splitlines()
    assert {main(shlex.split(line)[1:]) for line in lines} == {0}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_public_name_and_column_is_in_the_manual():
    columns = [*rows_of(small(n_itr=1))[0], *rows_of(small(rlkit.VPG, n_itr=1))[0]]
    assert [word for word in [*dir(rlkit), *columns] if not re.search(rf"\b{word}\b", MANUAL)] == []


LAUNCHERS = ["trpo_hopper", "vpg_grid", "maml_point", "maml_cheetah"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_runs_for_one_iteration(launcher, monkeypatch):
    monkeypatch.setattr(TrainingLoop, "_at_end", lambda self: self.current_itr >= 1)
    runpy.run_path(str(ROOT / f"sandbox/{launcher}.py"))
    runs = [load_progress(file) for file in Path("data").rglob("progress.csv")]
    assert runs and all(run["TotalEnvSteps"][0] > 1000 for run in runs)
