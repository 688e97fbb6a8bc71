"""A table as CSV."""

import csv
import io

from resnet_jax.report.document import Table
from resnet_jax.text import csv_cell


def render_csv(table: Table) -> str:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(map(csv_cell, row) for row in (table.columns, *table.rows))
    return text.getvalue()
