"""A document's figures as SVG or PDF and its tables as CSV, for papers."""

import io
import warnings
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np

from resnet_jax.report.document import Document, Figure
from resnet_jax.text import printable

_STYLE: Any = {
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MARKS = {"line": "-", "dashes": "--", "points": "o", "crosses": "x"}


def render_files(document: Document, figure_format: str) -> dict[str, bytes]:
    """By their names."""
    files = {f"{table.key}.csv": table.as_csv().encode() for table in document.tables}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for figure in document.figures:
            drawn = io.BytesIO()
            _draw(figure).savefig(drawn, format=figure_format, metadata={"Creator": "resnet-jax"})
            files[f"{figure.key}.{figure_format}"] = drawn.getvalue()
    return files


def _draw(figure: Figure) -> matplotlib.figure.Figure:
    height = 1.4 + 0.22 * len(figure.rows) if figure.rows else 3.6
    drawing = matplotlib.figure.Figure((6.5, height), layout="constrained")
    axes, handles = drawing.subplots(), []
    bars = [series for series in figure.series if series.style == "bars"]
    for series in figure.series:
        x, y = np.array(series.x, float), np.array(series.y, float)
        if series.style == "bars":
            width = 0.8 / len(bars)
            offset = width * (bars.index(series) + 0.5) - 0.4
            handle: Any = axes.barh(y + offset, x, width, color=series.colour)
        elif series.style == "spans":
            handle = axes.hlines(y, x, series.x_end, series.colour, linewidth=9)
        else:
            mark = _MARKS[series.style]
            if len(x) == 1 and series.style in ("line", "dashes"):
                mark += "o"
            (handle,) = axes.plot(x, y, mark, color=series.colour, markersize=4)
        handles.append(handle)
    if figure.rows:
        axes.set_yticks(range(len(figure.rows)), map(printable, figure.rows))
        axes.set_ylim(len(figure.rows) - 0.4, -0.6)
    if figure.logarithmic:
        axes.set(xscale="linear" if figure.linear_x else "log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    axes.set(title=printable(figure.title), xlabel=figure.x_title, ylabel=figure.y_title)
    names = [printable(series.name) for series in figure.series]
    drawing.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    return drawing
