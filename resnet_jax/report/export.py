"""A document's figures as SVG or PDF and its tables as CSV, for papers."""

import io
import warnings
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np

from resnet_jax.report.document import Document, Figure, Matrix, Table
from resnet_jax.text import printable, shortened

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
    tables: list[Table | Matrix] = [*document.tables, *document.matrices]
    figures: list[Figure | Matrix] = [*document.figures, *document.matrices]
    files = {f"{table.key}.csv": table.as_csv().encode() for table in tables}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for figure in figures:
            drawn = io.BytesIO()
            drawing = _draw_matrix(figure) if isinstance(figure, Matrix) else _draw(figure)
            drawing.savefig(drawn, format=figure_format, metadata={"Creator": "resnet-jax"})
            files[f"{figure.key}.{figure_format}"] = drawn.getvalue()
    return files


def _draw(figure: Figure) -> matplotlib.figure.Figure:
    height = 1.4 + 0.22 * len(figure.rows) if figure.rows else 3.6
    drawing = matplotlib.figure.Figure(
        (5, 5.5) if figure.square else (6.5, height), layout="constrained"
    )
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
    if figure.fractions:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if figure.logarithmic:
        axes.set(xscale="linear" if figure.linear_x else "log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    _set_titles(axes, figure)
    names = [printable(series.name) for series in figure.series]
    columns = 2 if figure.square else 3
    drawing.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    return drawing


def _draw_matrix(matrix: Matrix) -> matplotlib.figure.Figure:
    size = (3 + 0.3 * len(matrix.columns), 2.6 + 0.3 * len(matrix.rows))
    drawing = matplotlib.figure.Figure(size, layout="constrained")
    axes, shares = drawing.subplots(), np.array(matrix.shares)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(np.array(matrix.counts)):
        colour = "white" if shares[row, column] > 0.6 else "black" if count else "silver"
        axes.text(column + 0.5, row + 0.5, f"{count:,}", c=colour, ha="center", va="center", size=8)
    for axis, names in ((axes.xaxis, matrix.columns), (axes.yaxis, matrix.rows)):
        axis.set_ticks(np.arange(len(names)) + 0.5, [shortened(printable(n), 24) for n in names])
    axes.tick_params("x", labelrotation=90)
    axes.invert_yaxis()
    _set_titles(axes, matrix)
    return drawing


def _set_titles(axes: Any, figure: Figure | Matrix) -> None:
    title, x_title, y_title = map(printable, (figure.title, figure.x_title, figure.y_title))
    axes.set(title=title, xlabel=x_title, ylabel=y_title)
