"""The plot command."""

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rlkit.checks import check_positive, import_extra
from rlkit.cli.parser import Parser, whole_number
from rlkit.cli.run_flags import add_group_arguments, add_run_arguments, parse
from rlkit.results.columns import NothingYet
from rlkit.results.curves import make_panels
from rlkit.results.plots import draw_figure, new_window, plot
from rlkit.results.runs import find_runs
from rlkit.results.terminal import draw_text
from rlkit.run.platforms import has_display

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def run(parser: Parser, argv: list[str]) -> None:
    parser.epilog = "Without -o it opens a window or, with no display, draws in the terminal."
    add_run_arguments(parser)
    add = parser.add_argument
    add("-y", nargs="+", action="extend", metavar="COLUMN", help="default: AverageReturn")
    add("-x", metavar="AXIS", help="steps, iteration, time or a column (default: steps)")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf file")
    target.add_argument("--terminal", action="store_true", help="draw in the terminal")
    add("--smooth", type=whole_number, default=1, metavar="N", help="average N rows of each run")
    add_group_arguments(parser)
    text = "draw again when a run has new rows, until Ctrl-C (default: look every 2 seconds)"
    add("--watch", type=float, nargs="?", const=2.0, metavar="SECONDS", help=text)
    options = parse(parser, argv)
    output, terminal, seconds = map(options.pop, ("output", "terminal", "watch"))
    if seconds is not None:
        check_positive("--watch", seconds, at_most=86_400)
    window = None if output is not None or terminal else _window()

    def draw() -> None:
        if output is not None:
            plot(output=output, **options)
            print(f"Wrote {output}", flush=True)
        elif window:
            draw_figure(make_panels(**options), window)
        else:
            clear = "\x1b[H\x1b[2J" if seconds and sys.stdout.isatty() else ""
            print(clear + draw_text(make_panels(**options)), flush=True)

    def wait() -> bool:
        if not window:
            time.sleep(seconds)
            return True
        pyplot = import_extra("matplotlib.pyplot")
        pyplot.pause(seconds)
        return bool(pyplot.fignum_exists(window.number))

    if seconds:
        with suppress(KeyboardInterrupt):
            _watch(options["runs"], draw, wait)
    else:
        draw()
        if window:
            import_extra("matplotlib.pyplot").show()


def _window() -> "Figure | None":
    """Open a figure on the screen, if there is one and matplotlib has a toolkit for it."""
    figure = new_window() if has_display() else None
    return figure if figure and figure.canvas.required_interactive_framework else None


def _watch(paths: list[str], draw: Callable[[], None], wait: Callable[[], bool]) -> None:
    drawn = None
    while True:
        if (now := _sizes(paths)) != drawn:
            drawn = now
            try:
                draw()
            except NothingYet as reason:
                print(f"Waiting: {reason}", flush=True)
        if not wait():
            return


def _sizes(paths: list[str]) -> list[tuple[Path, int, int]]:
    with warnings.catch_warnings(action="ignore"), suppress(NothingYet, OSError):
        files = [file for file in find_runs(paths) if isinstance(file, Path) and file.exists()]
        return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return []
