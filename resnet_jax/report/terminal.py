"""A document on the terminal: its words, and the first rows of each table."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from resnet_jax.report.document import Document
from resnet_jax.text import printable, shortened

ROWS = 12
_NAME_LENGTH = 48
_LOG_WIDTH = 200


def print_document(document: Document, console: Console, *, whole: bool = False) -> None:
    """With `whole`, no row or name is cut."""
    for verdict in document.verdicts:
        console.print(printable(verdict), style="bold", end="\n\n")
    for point in document.points:
        console.print(printable(point.title), style="bold")
        console.print(
            Padding(Text("\n".join(map(printable, point.lines))), (0, 0, 1, 3), expand=False)
        )
    for table in document.tables:
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading, form in table.columns.items():
            drawn.add_column(
                Text(printable(heading)), justify="right" if form else "left", overflow="fold"
            )
        rows = table.rows if whole else table.rows[:ROWS]
        for row in rows:
            cells = (cell if whole else shortened(cell, _NAME_LENGTH) for cell in table.cells(row))
            drawn.add_row(*map(Text, cells))
        more = f" (the first {ROWS} of {len(table.rows):,})" if len(rows) < len(table.rows) else ""
        console.print(printable(table.title) + more, style="bold")
        if whole and not console.is_terminal:  # a log has no right edge at which to fold
            drawn.width = console.measure(
                drawn, options=console.options.update_width(_LOG_WIDTH)
            ).maximum
        console.print(drawn, crop=False)
        console.print(f"{table.note}\n" if table.note else "")
    for fact in document.facts:
        console.print(printable(fact), soft_wrap=True)
