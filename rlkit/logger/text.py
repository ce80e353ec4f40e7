"""Lines of text, on the terminal and in files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from rlkit.checks import InputError, printable_lines
from rlkit.logger.console import show
from rlkit.logger.state import state
from rlkit.run.context import current
from rlkit.run.files import StrPath


def log(message: object, with_prefix: bool = True, with_timestamp: bool = True) -> None:
    """Print `<timestamp> | <prefixes><message>`, and append it to every text output."""
    text = with_line_starts(message, with_prefix, with_timestamp)
    write_to_files(text)
    show(printable_lines(text))


def with_line_starts(message: object, with_prefix: bool, with_timestamp: bool = True) -> str:
    start = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S.%f %Z} | " if with_timestamp else ""
    if with_prefix:
        start += "".join(state().prefixes)
    return "\n".join(start + line for line in str(message).split("\n"))


def log_once(message: str) -> None:
    if message not in state().said:
        state().said.add(message)
        log(message)


def write_to_files(text: str) -> None:
    for path in () if current().learners.rank else state().text_outputs:
        if path in state().held_lines:
            state().held_lines[path].append(text)
        else:
            _append(path, text)


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(printable_lines(text) + "\n")


def release_held_lines() -> None:
    while state().held_lines:
        path, lines = state().held_lines.popitem()
        if lines:
            _append(path, "\n".join(lines))


def warn(message: str) -> None:
    """Warn, and tell the text outputs too, once: whoever doubts a curve will look there."""
    if message not in state().warned:
        state().warned.add(message)
        write_to_files(f"Warning: {message}")
    warnings.warn(printable_lines(message), stacklevel=3)


def push_prefix(prefix: str) -> None:
    """Start every logged line with `prefix`, until `pop_prefix` is called."""
    state().prefixes.append(str(prefix))


def pop_prefix() -> None:
    """Undo the last `push_prefix`."""
    state().prefixes.pop()


@contextmanager
def prefix(key: str) -> Iterator[None]:
    """Start the lines logged in the block with `key`. Column names are not affected."""
    push_prefix(key)
    try:
        yield
    finally:
        pop_prefix()


def add_text_output(path: StrPath) -> None:
    """Append all that is logged from now on to a file."""
    file = Path(path).expanduser().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.open("a").close()
    if file not in state().text_outputs:
        state().text_outputs.append(file)


def remove_text_output(path: StrPath) -> None:
    """Stop appending to a file that `add_text_output` was given."""
    if Path(path).expanduser().resolve() not in state().text_outputs:
        raise InputError(f"{path} is not a text output")
    state().text_outputs.remove(Path(path).expanduser().resolve())
