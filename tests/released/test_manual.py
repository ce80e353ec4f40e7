"""A program that follows the last release's manual works, or the changelog says what to change."""

import inspect
import re
from contextlib import suppress
from functools import reduce

import pytest

import rlkit
from rlkit.cli.main import main
from rlkit.experiment.presets.algorithms import ALGORITHMS
from rlkit.training.signature import parameters_of
from tests.helpers import ROOT
from tests.released.keep_manual import KEPT, examples

NAMES = (KEPT / "names.txt").read_text().split()
NEWEST_CHANGES = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1]
UPGRADE_STEPS = NEWEST_CHANGES.partition("### Upgrading")[2]
# An example that today's manual still has word for word is run by the manual's tests.
REWRITTEN = [p for p in sorted(KEPT.glob("*.py")) if p.read_text() not in examples(ROOT).values()]


def without_an_upgrade_step(names):
    return [name for name in names if f"`{name}`" not in UPGRADE_STEPS]


def exists(name):
    path, _, argument = name.removesuffix(")").partition("(")
    owner, _, member = path.partition(".")
    if member in inspect.get_annotations(getattr(rlkit, owner, object)):
        return True  # a field of a dataclass
    with suppress(AttributeError):
        found = reduce(getattr, path.split("."), rlkit)
        if not argument:
            return True
        is_class = inspect.isclass(found)
        return argument in (
            parameters_of(found) if is_class else inspect.signature(found).parameters
        )
    return False


def test_its_names_and_arguments_exist():
    assert exists("PPO(clip_range)") and not (exists("PPO(clip)") or exists("PPO.clip"))
    missing = [name for name in NAMES if not (name.startswith("--") or exists(name))]
    assert without_an_upgrade_step(missing) == []


def test_its_flags_exist(capsys):
    commands = [["train", algo] for algo in ALGORITHMS] + [["sweep", "ppo"]]
    commands += [
        [name] for name in ("resume", "eval", "adapt", "plot", "compare", "report", "export")
    ]
    for command in commands:
        with suppress(SystemExit):
            main([*command, "--help"])
    missing = {name for name in NAMES if name.startswith("--")}
    missing -= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert without_an_upgrade_step(missing) == []


@pytest.mark.parametrize("page", REWRITTEN, ids=lambda page: page.stem)
def test_its_examples_run(page):
    exec(compile(page.read_text(), page.name, "exec"), {"__name__": "example"})


def test_its_examples_were_kept():
    assert {page.stem for page in KEPT.glob("*.py")} >= {"readme", "writing-an-algorithm"}


def test_the_changelog_begins_with_this_version():
    assert NEWEST_CHANGES.split()[0] == rlkit.__version__
