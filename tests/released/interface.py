"""The public interface as plain data. Each interface-VERSION.json is what this gave in a release.

    python -m tests.released.interface

Run that once for each release. It also copies the manual's examples, and never writes over a file.
"""

import argparse
import importlib
import inspect
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import rlkit
from tests.helpers import ROOT
from tests.test_docs import PAGES, blocks, files_and_commands

COMMANDS = ("resume", "eval", "adapt", "plot", "compare", "report", "export")
ALGORITHMS = "trpo tnpg vpg ppo a2c acktr a3c dqn maml-trpo maml-vpg maml-ppo"
ALGORITHMS += " sac td3 ddpg me-trpo mb-mpo mappo rl2"


def describe(parameter):
    default = parameter.default
    shown = default.__name__ if inspect.isroutine(default) else repr(default)
    return [parameter.kind.name, None if default is parameter.empty else shown]


def parameters(function):
    named = inspect.signature(function).parameters.items()
    return {name: describe(p) for name, p in named if name != "self" and name[0] != "_"}


def constructor(cls):
    """An algorithm passes its further keywords on to its bases."""
    found = {}
    for base in cls.__mro__:
        if "__init__" in vars(base) and base.__module__.startswith("rlkit."):
            own = parameters(base.__init__)
            passes_on = hasattr(cls, "init_opt") and own.pop("kwargs", None)
            found |= {name: entry for name, entry in own.items() if name not in found}
            if not passes_on:
                break
    return found


def flags(*command):
    found = []

    def note(parser, *arguments):
        found.extend(flag for action in parser._actions for flag in action.option_strings)
        if parser.prog != "rlkit":
            raise SystemExit
        return parse(parser, *arguments)

    parse = argparse.ArgumentParser.parse_args
    with mock.patch.object(argparse.ArgumentParser, "parse_args", note), suppress(SystemExit):
        importlib.import_module("rlkit.cli.main").main(command)
    return sorted(set(found))


def interface():
    values = {name: getattr(rlkit, name) for name in dir(rlkit) if name != "logger"}
    values |= {f"logger.{name}": getattr(rlkit.logger, name) for name in rlkit.logger.__all__}
    calls, members = {}, {}
    for name, value in values.items():
        if not inspect.isclass(value):
            calls[name] = parameters(value)
            continue
        if name != "EnvRecipe":  # only make_env builds one
            calls[name] = constructor(value)
        ours = [base for base in value.__mro__ if base.__module__.startswith("rlkit.")]
        public = sorted({key for base in ours for key in vars(base) if key[0] != "_"})
        members[name] = [*public, *(f"({b.__name__})" for b in ours[1:] if b.__name__ in values)]
        for key in public:
            internal = key == "forward" and ("GRU" in name or "LSTM" in name)
            if callable(getattr(value, key)) and not internal:
                calls[f"{name}.{key}"] = parameters(getattr(value, key))
    for command in COMMANDS:
        members[f"rlkit {command}"] = flags(command)
    for algorithm in ALGORITHMS.split():
        for command in ("train", "sweep"):
            members[f"rlkit {command} {algorithm}"] = flags(command, algorithm)
    return {"calls": calls, "members": members}


def examples():
    """The Python code of each page of the manual that has any."""
    code = {page.stem.lower(): "\n".join(blocks(page, "python")) for page in PAGES}
    return {name: text for name, text in code.items() if text}


def one_entry_on_each_line(tables):
    def lines(table):
        return ",\n".join(f'"{name}": {json.dumps(entry)}' for name, entry in sorted(table.items()))

    return "{\n" + ",\n".join(f'"{key}": {{\n{lines(tables[key])}\n}}' for key in tables) + "\n}\n"


if __name__ == "__main__":
    text = one_entry_on_each_line(interface())
    with Path(__file__).with_name(f"interface-{rlkit.__version__}.json").open("x") as file:
        file.write(text)
    (manual := Path(__file__).with_name(f"manual-{rlkit.__version__}")).mkdir()
    for name, code in examples().items():
        (manual / f"{name}.py").write_text(code)
    for name in ("tutorial.md", "project.md", "command-line.md"):
        (manual / name).write_text(files_and_commands(ROOT / "docs" / name))
