"""Users' text in labels and messages."""

import json
import re

_WRAPPER = re.compile(r"([\w.]+:[\w.]+)(?:=\{(.*)\})?")


def spelt(value: object) -> str:
    """Write a variant's value as text, in which equal numbers are spelt alike."""
    value = _with_whole_numbers(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def spelt_wrappers(value: object) -> str:
    """Write a list of `gymnasium.wrappers:Name={"size": 2}` as `Name(size=2) + ...`."""
    listed = value if isinstance(value, list) else []
    matches = [match for item in listed if (match := _WRAPPER.fullmatch(spelt(item)))]
    if not matches or len(matches) < len(listed):
        return spelt(value)
    return " + ".join(
        match[1].removeprefix("gymnasium.wrappers:")
        + ("(" + re.sub(r'"(\w+)":\s*', r"\1=", match[2]) + ")" if match[2] else "")
        for match in matches
    )


def _with_whole_numbers(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_with_whole_numbers(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_whole_numbers(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    return value


def natural_order(text: str) -> tuple[float | str, ...]:
    """A sort key that puts 1e-05 before 0.1, and run9 before run10."""
    parts = re.split(r"((?:(?<!\w)-)?\d+\.?\d*(?:e[-+]?\d+)?)", text)
    return tuple(float(part) if index % 2 else part for index, part in enumerate(parts))


def counted(n: int, noun: str) -> str:
    return f"{n} {noun}" if n == 1 else f"{n} {noun}s"
