"""Write docs/api.md from the code. A test fails while the two differ, so that a break shows."""

import dataclasses
import functools
import inspect
import textwrap
from pathlib import Path

import rlkit
from rlkit import logger
from rlkit.training.signature import parameters_of

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """# Public API

Every name is imported from `rlkit` itself. These names, their arguments and their methods keep
working from release to release; submodules and names that start with `_` may change. A class lists
only the methods that it adds, and `**kwargs` go to its base class, which refuses unknown ones.
Bad input raises a `ValueError` or a `TypeError`. `help(name)` has the whole docstring.
`python scripts/write_reference.py` writes this page.
"""
TOPICS = {
    "experiment": "Runs",
    "run": "Runs",
    "envs": "Envs",
    "policies": "Policies",
    "baselines": "Baselines",
    "algos": "Algorithms",
    "optimizers": "Algorithms",
    "tracing": "Algorithms",
    "samplers": "Sampling and replay",
    "replay": "Sampling and replay",
    "export": "Results",
    "results": "Results",
}


class Named:
    def __init__(self, function):
        self.name = function.__name__

    def __repr__(self):
        return self.name


def call(name, parameters, indent=""):
    plain = [
        p.replace(annotation=p.empty, default=Named(d) if inspect.isroutine(d := p.default) else d)
        for p in parameters
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]
    text = f"{name}{inspect.Signature(plain)}"
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent + " " * 8)


def own_parameters(function):
    return inspect.signature(function).parameters.values()


def takes(cls, member):
    value = getattr(cls, member)
    return [parameter.name for parameter in own_parameters(value)] if callable(value) else None


def class_lines(name, cls):
    """Private base classes are folded into the public class that inherits from them."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rlkit.")]
    parent = next((base for base in ours[1:] if base.__name__ in dir(rlkit)), None)
    added = [base for base in ours if parent is None or base not in parent.__mro__]
    if hasattr(cls, "train") and hasattr(cls, "init_opt"):
        inherited = parameters_of(parent) if parent else {}
        parameters = [
            p
            for p in parameters_of(cls).values()
            if p.kind is not p.KEYWORD_ONLY
            or p.name not in inherited
            or p.default != inherited[p.name].default
        ]
        parameters += [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)] * bool(parent)
    else:
        has_init = any("__init__" in vars(base) for base in ours)
        parameters = own_parameters(cls.__init__) if has_init else []
    head = name if cls is rlkit.EnvRecipe else call(name, parameters)  # only make_env builds one
    lines = [head + (f"  # extends {parent.__name__}" if parent else "")]
    if cls is rlkit.EnvRecipe:
        lines += [f"    .{field.name}" for field in dataclasses.fields(cls) if field.name[0] != "_"]
    for member in sorted({key for base in added for key in vars(base) if key[0] != "_"}):
        value = inspect.getattr_static(cls, member)
        if parent and hasattr(parent, member) and takes(parent, member) == takes(cls, member):
            continue
        if member == "forward" and parent:  # a recurrent policy's takes internal types
            continue
        if isinstance(value, property | functools.cached_property):
            lines.append(f"    .{member}")
        elif callable(getattr(cls, member)):
            lines.append(call(f".{member}", own_parameters(getattr(cls, member)), "    "))
    return lines


def entry(name, value):
    lines = (
        class_lines(name, value) if inspect.isclass(value) else [call(name, own_parameters(value))]
    )
    summary = " ".join((value.__doc__ or "").split("\n\n")[0].split())
    return "\n".join(
        [*textwrap.wrap(summary, 98, initial_indent="# ", subsequent_indent="# "), *lines]
    )


def reference():
    entries = {topic: [] for topic in TOPICS.values()}
    for name in dir(rlkit):
        if name != "logger":
            value = getattr(rlkit, name)
            entries[TOPICS[value.__module__.split(".")[1]]].append(entry(name, value))
    entries["Logger"] = [entry(f"logger.{name}", getattr(logger, name)) for name in logger.__all__]
    sections = [
        f"## {topic}\n\n```py\n" + "\n\n".join(own) + "\n```\n" for topic, own in entries.items()
    ]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(reference())
