"""Learning curves in matplotlib."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.checks import InputError, import_extra
from rlkit.results.curves import Curve, Panel, legend_entries, make_panels, y_limits
from rlkit.results.groups import Keys
from rlkit.results.runs import Sources, Where
from rlkit.results.scores import References
from rlkit.results.styles import COLORS, Style, style_of
from rlkit.run.files import StrPath, check_output, write_output

if TYPE_CHECKING:  # matplotlib is optional
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MARKERS = {
    "circle": "o",
    "square": "s",
    "triangle-up": "^",
    "diamond": "D",
    "triangle-down": "v",
    "cross": "P",
    "x": "X",
}
_MARKERS_PER_CURVE = 6
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a $ in a variant is no formula
_LEGEND: dict[str, Any] = {"frameon": False, "columnspacing": 1.4}
# Publishers refuse PDF files with matplotlib's usual Type 3 fonts.
_SAVING = {"pdf.fonttype": 42, "svg.hashsalt": "rlkit"}
_UNDATED: dict[str, dict[str, None]] = {
    ".png": {},
    ".svg": {"Date": None},
    ".pdf": {"CreationDate": None},
}


def plot(
    runs: Sources,
    y: str | Sequence[str] | None = None,
    x: str | None = None,
    *,
    output: StrPath | None = None,
    ax: Any = None,
    group_by: Keys = None,
    split_by: Keys = None,
    where: Where = None,
    statistic: str = "mean",
    confidence: float = 0.95,
    smooth: int = 1,
    rename: Mapping[str, str] | None = None,
    aggregate: bool = False,
    references: References = None,
) -> Figure:
    """Draw a curve for each group of seeds, with a bootstrap interval. Returns the figure.

    runs: paths as for `load_runs`, or its result.
    y: a column or several; by default the average return.
    x: steps, iteration, time or a column; by default steps, if the runs count them.
    output: a PNG, SVG or PDF file to write.
    ax: matplotlib axes to draw in, one for each panel.
    group_by: the variant keys that make a curve; by default all that differ, but the seed.
    split_by: those that make a panel; by default the env.
    where: only runs with these values, as for `load_runs`.
    statistic, confidence: mean or iqm over the seeds; the interval's level, or 0 for none.
    smooth: how many rows of each run are averaged.
    rename: other texts for labels, titles and columns, as in {"trpo": "TRPO"}.
    aggregate: pool the envs, as the interquartile mean of normalised scores, whatever `statistic`.
    references: the values that become 0 and 1, as in {"CartPole-v1": (0, 500)}; by default an
        env's lowest and highest final value.
    """
    file = None if output is None else check_output(output, _UNDATED)
    import_extra("matplotlib")
    axes = None if ax is None else list(np.ravel(ax))
    if axes is not None and not (axes and all(hasattr(item, "fill_between") for item in axes)):
        raise InputError(f"ax must be matplotlib axes, not {ax!r}")
    # One axes has room for several envs if each keeps its own curve, which group_by would undo.
    if split_by is None and group_by is None and axes and len(axes) == 1:
        split_by = ()
    rows = make_panels(
        runs,
        y,
        x,
        group_by=group_by,
        split_by=split_by,
        where=where,
        statistic=statistic,
        confidence=confidence,
        smooth=smooth,
        rename=rename,
        aggregate=aggregate,
        references=references,
    )
    if axes is not None:
        figure = _draw_in_axes([panel for row in rows for panel in row], axes)
    else:
        # pyplot keeps its figures alive, for show(); one that is saved needs none of that.
        figure = import_extra("matplotlib.figure").Figure() if file else new_window()
        draw_figure(rows, figure)
    if file:
        _save(figure, file)
    return figure


def new_window() -> Figure:
    return import_extra("matplotlib.pyplot").figure()


def _draw_in_axes(panels: list[Panel], axes: list[Axes]) -> Any:
    if len(axes) < len(panels):
        raise InputError(f"the plot has {len(panels)} panels, but ax has room for {len(axes)}")
    labels = list(legend_entries(panels))
    for panel, ax in zip(panels, axes, strict=False):
        # A second call on the same axes takes the next colours, and adds to the legend.
        handles, texts = ax.get_legend_handles_labels()
        lines = _draw_panel(panel, ax, [""] * len(texts) + labels)
        entries = legend_entries([panel])
        handles += [lines[label] for label in entries]
        _legend(ax, handles, texts + list(entries.values()))
    return axes[0].figure


def draw_figure(rows: list[list[Panel]], figure: Figure) -> None:
    panels = [panel for row in rows for panel in row]
    is_grid = len(rows) > 1 and len(rows[0]) > 1
    n_columns = len(rows[0]) if is_grid else math.ceil(len(panels) / math.ceil(len(panels) / 4))
    n_rows = math.ceil(len(panels) / n_columns)
    width, height = (5.6, 3.6) if len(panels) == 1 else (3.5 * n_columns, 2.8 * n_rows)

    entries = legend_entries(panels)
    if len(entries) > len(COLORS):  # many curves need room, and their legend several columns
        width, height = max(width, 11), max(1.25 * height, 5)
    handle = 0.55 if len(entries) <= len(COLORS) else 0.77
    texts = [textwrap.fill(text, int((width - handle) / 0.075)) for text in entries.values()]
    inches_each = handle + 0.075 * max(len(line) for text in texts for line in text.splitlines())
    n_lines = math.ceil(len(texts) / max(1, int(width / inches_each)))
    tallest = max(text.count("\n") + 1 for text in texts)
    figure.clear()
    figure.set_size_inches(width, height + 0.1 + 0.21 * n_lines * tallest)
    figure.set_layout_engine("constrained")

    lines: dict[str, Line2D] = {}
    for index, panel in enumerate(panels):
        ax = figure.add_subplot(n_rows, n_columns, index + 1)
        lines |= _draw_panel(panel, ax, list(entries))
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="0.9", linewidth=0.6)
        ax.set_axisbelow(True)
        ax.tick_params(labelsize=9)
        ax.margins(x=0.01)
        left, right = ax.dataLim.intervalx
        if 0 <= left < 0.1 * right:
            ax.set_xlim(left=0)
        if index % n_columns and panel.y_label == panels[index - 1].y_label:
            ax.set_ylabel("")
    handles = [lines[label] for label in entries]
    across = math.ceil(len(texts) / n_lines)
    _legend(figure, handles, texts, loc="outside lower center", ncols=across, fontsize=9.5)


def _draw_panel(panel: Panel, ax: Axes, labels: list[str]) -> dict[str, Line2D]:
    lines, entries = {}, legend_entries([panel])
    for curve in panel.curves:
        index = labels.index(curve.label)
        style = style_of(index, len(labels))
        lines[curve.label] = _draw_curve(curve, ax, style, index)
        lines[curve.label].set_label(entries[curve.label])
    if limits := y_limits(panel):
        ax.set_ylim(limits)
    ax.set_xlabel(textwrap.fill(panel.x_label, 40), **_AS_TEXT)
    ax.set_ylabel(textwrap.fill(panel.y_label, 32), **_AS_TEXT)
    if panel.title:
        ax.set_title(textwrap.fill(panel.title, 36), fontsize=11, **_AS_TEXT)
    ticker = import_extra("matplotlib.ticker")
    if ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
        if ax.get_xlim()[1] >= 10_000:
            ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    return lines


def _draw_curve(curve: Curve, ax: Any, style: Style, index: int) -> Line2D:
    """Draw a curve with its band, and return the line for the legend."""
    # Each curve's markers start at another place, so that they do not cover those of the others.
    stride = max(1, len(curve.x) // _MARKERS_PER_CURVE)
    marks = {
        "color": style.color,
        "marker": _MARKERS[style.marker] if style.marker else "",
        "markersize": 4.5,
        "markevery": (int(stride * (index * 0.38 % 1)), stride),
    }
    is_point = {"marker": marks["marker"] or "o", "markevery": None}
    (line,) = ax.plot(
        curve.x,
        np.where(curve.complete, curve.center, np.nan),
        linestyle=(0, style.dashes) if style.dashes else "-",
        linewidth=1.3 if style.marker else 1.6,
        **marks | (is_point if curve.complete.sum() == 1 else {}),
    )
    if not curve.complete.all():
        joined = np.convolve(~curve.complete, np.ones(3))[1:-1] > 0
        partial = np.where(joined, curve.center, np.nan)
        ax.plot(curve.x, partial, linestyle=":", linewidth=1.3, **marks)
    if np.isfinite(curve.low).any():
        alpha = 0.08 if style.marker else 0.18
        ax.fill_between(curve.x, curve.low, curve.high, color=style.color, alpha=alpha, linewidth=0)
    return line


def _legend(
    owner: Axes | Figure, handles: Sequence[Artist], texts: list[str], **options: Any
) -> None:
    # Beyond the colours, dashes tell curves apart, and a short line would not show them.
    options["handlelength"] = 1.6 if len(texts) <= len(COLORS) else 3.2
    # The texts come later, because matplotlib drops a label that starts with an underscore.
    legend = owner.legend(handles, ["-"] * len(texts), **_LEGEND, **options)
    for item, text in zip(legend.get_texts(), texts, strict=True):
        item.set(text=text, **_AS_TEXT)


def _save(figure: Figure, file: Path) -> None:
    data, suffix = io.BytesIO(), file.suffix.lower()
    with import_extra("matplotlib").rc_context(_SAVING):
        whole = figure.figure  # of a subfigure too
        whole.savefig(data, format=suffix[1:], dpi=200, metadata=_UNDATED[suffix])
    write_output(file, data.getvalue())
