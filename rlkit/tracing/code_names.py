"""The names that running code looks up: those in its bytecode, and those it gives to `getattr`."""

import builtins
import dis
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any


@dataclass
class Names:
    """The names that one line of code uses.

    `words` are those of string constants, which a format or a pattern may use as attributes.
    """

    attributes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def names_by_line(code: CodeType) -> dict[int | None, Names]:
    lines: dict[int | None, Names] = defaultdict(Names)
    for instruction in dis.get_instructions(code):
        names = lines[instruction.positions and instruction.positions.lineno]
        value, operation = instruction.argval, instruction.opname
        if operation == "IMPORT_NAME":
            names.imports.add(value)
        elif operation == "MATCH_CLASS":
            names.attributes.add("__match_args__")
        elif instruction.opcode in dis.hasname:
            is_variable = "GLOBAL" in operation or operation.endswith("_NAME")
            (names.variables if is_variable else names.attributes).add(value)
        elif instruction.opcode in dis.hasconst and isinstance(value, str | tuple):
            names.words.update(re.findall(r"\w+", str(value)))
    return dict(lines)


@lru_cache(maxsize=4096)
def attributes_in(code: CodeType) -> frozenset[str]:
    """Every attribute that the code may look up, on whichever line."""
    texts = (constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(texts).union(*(names.attributes for names in names_by_line(code).values()))


def _stand_in_for(function: Any) -> Any:
    def look_up(owner: Any, name: str, /, *others: Any) -> Any:
        return function(owner, name, *others)

    return look_up


# Python's tracer cannot see the name that a C function is given. So while a recording needs that,
# these three are replaced by Python functions, whose frames show it as the variable `name`.
LOOKUPS = {name: vars(builtins)[name] for name in ("getattr", "hasattr", "setattr")}
VISIBLE_LOOKUPS = {name: _stand_in_for(function) for name, function in LOOKUPS.items()}
LOOKUP_CODE = VISIBLE_LOOKUPS["getattr"].__code__
