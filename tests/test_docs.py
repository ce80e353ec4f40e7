"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex

import pytest

import rlkit
from rlkit.cli.main import main
from tests.helpers import ROOT, rows_of, small
from tests.toy_envs import Walk

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "api.md")


def blocks(page, language):
    """But for those that begin with a file's name, which the page's commands use."""
    found = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in found if not re.match(r"# \w+\.py\n", block)]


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


def test_no_figure_is_left_to_fill_in():
    assert re.findall(r"@[A-Z]+@|TODO", MANUAL) == []


def test_every_public_name_and_column_is_in_the_manual():
    algos = [
        small(algo, baseline=rlkit.MLPBaseline(Walk)) for algo in (rlkit.TRPO, rlkit.VPG, rlkit.PPO)
    ]
    columns = [column for algo in algos for column in rows_of(algo)[0]]
    assert [word for word in [*dir(rlkit), *columns] if not re.search(rf"\b{word}\b", MANUAL)] == []


def test_the_public_names_and_signatures_are_those_of_the_reference():
    """A line that changes here is a promise to users: only additions are safe."""
    script = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
    assert script["reference"]().splitlines() == script["PAGE"].read_text().splitlines()
