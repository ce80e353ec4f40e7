"""What the terminal shows of a run: its tables, one progress bar, or nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from rlkit.logger.state import state

_BAR = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
_SECONDS_IN_A_FILE = 30  # between updates, since a file keeps every one of them


def show(text: str) -> None:
    if state().console == "table":
        print(text, flush=True)
    elif state().console == "line":
        with tqdm.external_write_mode(sys.stdout):  # above the bar
            print(text, flush=True)


@contextmanager
def progress_bar(done: float, text: str) -> Iterator[Callable[[float, str], None]]:
    """Show a bar, and give a function that sets its share `done`, from 0 to 1, and its text.

    There is a bar only if the console is "line".
    """
    if state().console != "line" or sys.stdout is None:
        yield lambda done, text: None
        return
    with tqdm(
        desc=text,
        total=1,
        initial=done,
        file=sys.stdout,
        bar_format=_BAR,
        dynamic_ncols=True,
        miniters=0,
        mininterval=0.1 if sys.stdout.isatty() else _SECONDS_IN_A_FILE,
        smoothing=0,
    ) as bar:

        def update(done: float, text: str) -> None:
            bar.set_description_str(text, refresh=False)
            bar.n = done  # a sum of steps could pass 1 by rounding
            bar.update(0)

        yield update


@contextmanager
def using_console(console: str) -> Iterator[None]:
    before, state().console = state().console, console
    try:
        yield
    finally:
        state().console = before
