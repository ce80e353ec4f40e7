"""What each release promised. Its interface and its manual's examples are never written again."""

import json
import shlex
from pathlib import Path

import pytest

import rlkit
from rlkit.cli.main import main
from tests.released.interface import examples, interface

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("interface-*.json")), ids=lambda file: file.stem)
def release(request):
    return json.loads(request.param.read_text())


def positional(parameters):
    return [name for name, (kind, _) in parameters.items() if kind == "POSITIONAL_OR_KEYWORD"]


def test_every_released_call_still_means_the_same(release):
    today = interface()["calls"]
    for name, released in release["calls"].items():
        assert positional(today[name])[: len(positional(released))] == positional(released), name
        for parameter, (kind, default) in (released | today[name]).items():
            if parameter in released:
                assert released[parameter][1] in (None, today[name][parameter][1]), (
                    name,
                    parameter,
                )
            else:
                assert default is not None or kind.startswith("VAR"), (name, parameter)


def test_every_released_member_base_and_flag_is_still_there(release):
    today = interface()["members"]
    for name, released in release["members"].items():
        assert set(released) <= set(today[name]), name


# An example that today's manual still has word for word is run by the manual's tests.
TODAYS = set(examples().values())
REWRITTEN = [page for page in sorted(HERE.glob("manual-*/*.py")) if page.read_text() not in TODAYS]


@pytest.mark.parametrize("page", REWRITTEN, ids=lambda page: f"{page.parent.name}/{page.stem}")
def test_the_released_manuals_examples_run(page):
    names = {"__name__": "example"}
    exec(compile(page.read_text(), page.name, "exec"), names)
    assert names.keys() & set(rlkit.__all__)


def test_the_released_manuals_commands_run():
    lines = (HERE / "manual-0.1.0/command-line.sh").read_text().splitlines()
    assert {main(shlex.split(line)[1:]) for line in lines} == {0}
