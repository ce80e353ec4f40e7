"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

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


def files_and_commands(page):
    """The page's shell blocks, and those that begin with a file's name."""
    found = re.findall(r"^```\w*\n.*?^```\n", page.read_text(), re.DOTALL | re.MULTILINE)
    return "".join(block for block in found if re.match(r"```(sh\n|\w+\n# \w+\.\w+\n)", block))


def each_version_of(name):
    """Runs a test on the page's files and commands, and on the last release's if those differ."""
    pages = [ROOT / "tests/released/manual" / name, ROOT / "docs" / name]
    versions = {files_and_commands(page): page.parent.name for page in pages}
    return pytest.mark.parametrize("text", versions, ids=versions.values())


def name(path):
    return path.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_the_python_examples_run(page):
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert names.keys() & set(rlkit.__all__)


@each_version_of("tutorial.md")
def test_the_tutorial_runs_from_the_first_command_to_the_resume(text, monkeypatch, capsys):
    """The runs are shorter, and the one that the reader would interrupt stops by its length."""
    for long, short in [
        ("50_000 --log-dir data/stopped", "2048 --log-dir data/stopped"),
        ("rlkit resume data/stopped\n", "rlkit resume data/stopped --n-timesteps 4096\n"),
        ("50_000", "4096"),
        ("n_itr=20", "n_itr=1"),
        ("40_000", "2000"),
        ("44_000", "4000"),
        ("seeds=[1, 2, 3, 4, 5]", "seeds=[1]"),
    ]:
        assert long in text
        text = text.replace(long, short)
    text = text.replace("seed=1 --n-timesteps", "seed=1 --trusted --n-timesteps")  # an upgrade step
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("rlkit.experiment.training.usable_cores", lambda: 1)
    for code, file in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", text, re.DOTALL):
        Path(file).write_text(code)
    _installation, *commands = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    for program, *arguments in map(shlex.split, "".join(commands).splitlines()):
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            assert (program, main(arguments)) == ("rlkit", 0)
    assert "All 20 columns agree in all 2 rows." in capsys.readouterr().out
    assert Path("first.png").exists() and Path("study.png").exists()
    assert len(rlkit.load_progress("data/study/algo=penalty,seed=1")["SampledKL"]) == 2


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_index_links_to_every_page():
    linked = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/index.md").read_text())
    assert {page.name for page in PAGES} - set(linked) == {"README.md", "index.md"}


def test_no_figure_is_left_to_fill_in():
    assert re.findall(r"@[A-Z]+@|TODO", MANUAL) == []


def test_every_public_name_and_column_is_in_the_manual():
    algos = [
        small(algo, baseline=rlkit.MLPBaseline(Walk)) for algo in (rlkit.TRPO, rlkit.VPG, rlkit.PPO)
    ]
    columns = [column for algo in algos for column in rows_of(algo)[0]]
    assert [word for word in [*dir(rlkit), *columns] if not re.search(rf"\b{word}\b", MANUAL)] == []


def test_the_reference_has_the_signatures_and_docstrings_of_the_code():
    """scripts/write_reference.py updates it."""
    script = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
    assert script["reference"]().splitlines() == script["PAGE"].read_text().splitlines()
