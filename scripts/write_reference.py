"""Write docs/api.md from the code. A test fails while the two differ, so that a break shows."""

import dataclasses
import functools
import inspect
import re
import textwrap
from pathlib import Path

import rlkit
from rlkit import logger
from rlkit.training.signature import parameters_of

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """# API reference

This page lists every public name with its signature and its docstring. All of them are imported
from `rlkit` itself. These names, their arguments and their methods keep working from release to
release, whereas submodules and names that start with `_` may change.

A class lists only the arguments and methods that it adds or changes. Its `**kwargs` go to its base
class, which refuses unknown ones. Bad input raises a `ValueError` or a `TypeError`.

The page is generated from the code by `python scripts/write_reference.py`, so edit the docstrings
and not this file.
"""
TOPICS = {
    "experiment": "Runs",
    "run": "Runs",
    "envs": "Envs",
    "networks": "Policies",
    "baselines": "Baselines",
    "algos": "Algorithms",
    "optimizers": "Algorithms",
    "tracing": "Algorithms",
    "samplers": "Sampling and replay",
    "types": "Policies",
    "data": "Sampling and replay",
    "export": "Results",
    "results": "Results",
}
# Members through which rlkit's own parts talk to each other. They are no promise to users.
INTERNAL = {
    *("to_plain_data", "from_plain_data", "summarize_settings", "trial_outputs", "prepare_layers"),
    *("restore_contents", "stored_contents", "conform_paths", "steps_since"),
    *("from_held", "held_arrays", "join_shared", "number_paths"),
    *("publish_learned", "record_states", "replica", "own_envs", "play_episodes"),
    *("is_inspected", "inspection", "inner_id", "own_specs", "policy_specs", "build_untrained"),
    *("find_states", "find_state_space", "normalizer_names", "of_copy", "task_columns"),
    *("mask_entry", "observation_entries", "returns_tensors"),
}
ARGUMENTS = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)


class Named:
    def __init__(self, function):
        self.name = function.__name__

    def __repr__(self):
        return self.name


def call(name, parameters):
    plain = [
        p.replace(annotation=p.empty, default=Named(d) if inspect.isroutine(d := p.default) else d)
        for p in parameters
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]
    text = f"{name}{inspect.Signature(plain)}"
    return textwrap.fill(text, 80, subsequent_indent=" " * 4)


def own_parameters(function):
    return inspect.signature(function).parameters.values()


def takes(cls, member):
    value = getattr(cls, member)
    return [parameter.name for parameter in own_parameters(value)] if callable(value) else None


def escape(text):
    """Outside code spans, a docstring's asterisks and angle brackets are not markup."""
    return re.sub(
        r"`[^`]*`|[*<]", lambda found: {"*": r"\*", "<": "&lt;"}.get(found[0], found[0]), text
    )


def markdown(docstring):
    """A docstring's paragraphs, with its `argument: meaning` lines as a list."""
    paragraphs = []
    for paragraph in filter(None, inspect.cleandoc(docstring or "").split("\n\n")):
        if paragraph.startswith("    "):  # a formula or an example
            paragraphs.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        elif ARGUMENTS.match(paragraph):
            listed = ARGUMENTS.sub(lambda found: f"- `{found[1]}`: ", paragraph)
            paragraphs.append(escape(re.sub(r"\n +", "\n  ", listed)))
        else:
            paragraphs.append(escape(paragraph))
    return paragraphs


def constructor(cls, parent, ours):
    """An algorithm's parameters leave out those that it takes unchanged from its parent."""
    if hasattr(cls, "train") and hasattr(cls, "init_opt"):
        inherited = parameters_of(parent) if parent else {}
        parameters = [
            p
            for p in parameters_of(cls).values()
            if p.kind is not p.KEYWORD_ONLY
            or p.name not in inherited
            or p.default != inherited[p.name].default
        ]
        return parameters + [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)] * bool(
            parent
        )
    has_init = any("__init__" in vars(base) for base in ours)
    return own_parameters(cls.__init__) if has_init else []


def member_docstring(bases, member):
    """The nearest docstring among rlkit's classes: torch's and gymnasium's are left out."""
    found = (getattr(base, member).__doc__ for base in bases if member in vars(base))
    return next(filter(None, found), None)


def members(cls, parent, ours):
    """The signature and the docstring of each public member that the class adds."""
    if cls is rlkit.EnvRecipe:
        names = (field.name for field in dataclasses.fields(cls))
        yield from ((name, None) for name in names if name[0] != "_" and name not in INTERNAL)
    added = [base for base in ours if parent is None or base not in parent.__mro__]
    for member in sorted({key for base in added for key in vars(base) if key[0] != "_"} - INTERNAL):
        is_inherited = hasattr(parent, member) and takes(parent, member) == takes(cls, member)
        # A recurrent policy's forward takes internal types. Critic's fit and forward only raise.
        is_new = cls is rlkit.NeuralBaseline and member in ("fit", "forward")
        if parent and (is_inherited or member == "forward") and not is_new:
            continue
        if isinstance(inspect.getattr_static(cls, member), property | functools.cached_property):
            yield member, member_docstring(ours, member)
        elif callable(method := getattr(cls, member)):
            signature = " ".join(call(member, own_parameters(method)).split())
            yield signature, member_docstring(ours, member)


def inherited_arguments(cls, parent, ours):
    """What private bases say of the arguments that the class takes and does not describe itself."""
    left_out = {
        *getattr(cls, "refused_arguments", ()),
        *ARGUMENTS.findall(inspect.getdoc(cls) or ""),
    }
    for base in ours[1:]:
        if parent is None or base not in parent.__mro__:
            for text in markdown(base.__doc__):
                items = re.findall(r"^(- `(.*?)`:.*(?:\n .*)*)", text, re.MULTILINE)
                if kept := [item for item, name in items if name not in left_out]:
                    yield "\n".join(kept)
                left_out |= {name for _, name in items}


def class_paragraphs(name, cls):
    """Private base classes are folded into the public class that inherits from them."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rlkit.")]
    parent = next((base for base in ours[1:] if base.__name__ in dir(rlkit)), None)
    paragraphs = []
    if cls is not rlkit.EnvRecipe:  # only make_env builds one
        paragraphs.append(f"```py\n{call(name, constructor(cls, parent, ours))}\n```")
    if parent:
        paragraphs.append(f"Extends {link(parent.__name__)}.")
    paragraphs += markdown(cls.__doc__)
    paragraphs += inherited_arguments(cls, parent, ours)
    for signature, docstring in members(cls, parent, ours):
        paragraphs.append(f"**`{name}.{signature}`**")
        if text := "\n\n".join(markdown(docstring)):
            paragraphs.append("\n".join(f"> {line}".rstrip() for line in text.splitlines()))
    return paragraphs


def link(name):
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def entry(name, value):
    if inspect.isclass(value):
        paragraphs = class_paragraphs(name, value)
    else:
        paragraphs = [f"```py\n{call(name, own_parameters(value))}\n```", *markdown(value.__doc__)]
    return "\n\n".join([f"### {name}", *paragraphs]) + "\n"


def reference():
    topics = {topic: {} for topic in TOPICS.values()}
    for name in dir(rlkit):
        if name != "logger":
            value = getattr(rlkit, name)
            topics[TOPICS[value.__module__.split(".")[1]]][name] = value
    topics["Logger"] = {f"logger.{name}": getattr(logger, name) for name in logger.__all__}
    sections = [INTRODUCTION]
    for topic, values in topics.items():
        sections += [f"## {topic}\n", ",\n".join(map(link, values)) + "\n"]
        sections += [entry(name, value) for name, value in values.items()]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
