"""How curves are told apart, in a figure and on the report page alike."""

from typing import NamedTuple

# Mostly Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#444444")
# Lengths of dashes and gaps, in line widths. Dots are kept for a curve that lacks some runs.
DASHES = ((), (4, 1.5), (7, 1.5, 2, 1.5))
MARKERS = ("circle", "square", "triangle-up", "diamond", "triangle-down", "cross", "x")


class Style(NamedTuple):
    color: str
    dashes: tuple[float, ...]
    marker: str | None


def style_of(index: int, n_curves: int) -> Style:
    """Choose a curve's colour, and once colours run out its dashes and marker: 168 styles."""
    cycle, place = divmod(index, len(COLORS))
    marker = MARKERS[index % len(MARKERS)] if n_curves > len(COLORS) else None
    return Style(COLORS[place], DASHES[cycle % len(DASHES)], marker)
