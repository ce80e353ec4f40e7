"""Users' text in labels and messages."""

import json
import re
from typing import Any


def spelt(value: Any) -> str:
    """A variant's value. Equal numbers are spelt alike."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def natural_order(text: str) -> tuple[Any, ...]:
    """A sort key that puts 1e-05 before 0.1, and run9 before run10."""
    parts = re.split(r"((?:(?<!\w)-)?\d+\.?\d*(?:e[-+]?\d+)?)", text)
    return tuple(float(part) if index % 2 else part for index, part in enumerate(parts))


def counted(n: int, noun: str) -> str:
    return f"{n} {noun}" if n == 1 else f"{n} {noun}s"
