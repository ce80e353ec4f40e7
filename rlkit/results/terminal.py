"""Learning curves in characters."""

import math
import os
import shutil
import sys
from typing import Any

import numpy as np

from rlkit.checks import import_extra
from rlkit.results.curves import Panel, legend_entries, y_limits

_COLORS = (33, 202, 36, 175, 214, 117, 99, 245)  # of the terminal's 256
_SYMBOLS = "*o+x#@%=ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijkmnpqrstuvwyz"
_ASCII = str.maketrans("─│┌┐└┘┬┴├┤┼", "-|+++++++++")


def draw_text(rows: list[list[Panel]]) -> str:
    """Draw the panels one below the other. Where colours run out, each curve has a symbol."""
    plotext = import_extra("plotext")
    panels = [panel for row in rows for panel in row if panel.curves]
    labels = list(legend_entries(panels))
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    colored = unicode and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    has_symbols = not colored or len(labels) > len(_COLORS)
    width, height = shutil.get_terminal_size((100, 28))
    height = min(max(height // len(panels) - len(labels) - 3, 10), 24)
    plotext.terminal.limit(False, False)
    lines = []
    for panel in panels:
        figure, entries, legend = plotext.figure, legend_entries([panel]), []
        limits = y_limits(panel)
        figure.clear()
        figure.theme("colorless")
        figure.plot_size(width, height)
        for curve in panel.curves:
            index = labels.index(curve.label)
            color, symbol = _COLORS[index % len(_COLORS)], _SYMBOLS[index % len(_SYMBOLS)]
            marker = plotext.marker(symbol if has_symbols else "braille", plotext.pixel(color))
            known = np.isfinite(curve.center)
            center = curve.center.clip(*limits) if limits else curve.center
            x, y = curve.x[known].tolist(), center[known].tolist()
            figure.draw(figure.signal(x, y, marker=marker).lines())
            key = symbol * 2 if has_symbols else "━━"
            key = f"\x1b[38;5;{color}m{key}\x1b[0m" if colored else key
            final, low, high = curve.center[-1], curve.low[-1], curve.high[-1]
            interval = f" [{low:.5g}, {high:.5g}]" if np.isfinite(low) else ""
            fewer = "" if curve.complete[-1] else ", with runs that end earlier"
            legend.append(f"  {key} {entries[curve.label]}: last {final:.5g}{interval}{fewer}")
        _set_scale(figure.ruler("x"), np.concatenate([curve.x for curve in panel.curves]))
        centers = np.concatenate([curve.center for curve in panel.curves])
        _set_scale(figure.ruler("y"), centers.clip(*limits) if limits else centers)
        title = f"{panel.y_label} against {panel.x_label}"
        chart = figure.build().string(colorless=not colored).rstrip()
        lines += [f"{panel.title}: {title}" if panel.title else title, chart, *legend, ""]
    text = "\n".join(lines[:-1])
    return text if unicode else text.translate(_ASCII).encode("ascii", "backslashreplace").decode()


def _set_scale(ruler: Any, values: np.ndarray) -> None:
    """Give an axis the range of the values, with a few ticks at round numbers."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if high - low > 1e-300:
        power = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(power * n for n in (1, 2, 5, 10, 20) if (high - low) / (power * n) <= 6)
        ticks = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
        ruler.lim(low, high).ticks(ticks, [f"{tick:,.9g}" for tick in ticks])
