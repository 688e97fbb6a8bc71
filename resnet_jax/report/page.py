"""A document as one HTML file that needs no network."""

import base64
import dataclasses
import importlib.resources

import jinja2
import msgspec

from resnet_jax.report.document import Document
from resnet_jax.text import printable

_ROWS = 600
"""Of a table. The CSV export has them all."""


def render_page(document: Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("resnet_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    # msgspec writes a number that is not finite as null, which a plot leaves out.
    environment.policies["json.dumps_function"] = lambda x, **_: msgspec.json.encode(x).decode()
    plotly = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    return environment.get_template("page.html").render(
        document=document,
        figures=[dataclasses.asdict(figure) for figure in document.figures],
        most_rows=_ROWS,
        plotly=plotly.read_text(encoding="utf-8"),
    )
