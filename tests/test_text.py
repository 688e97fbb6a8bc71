import csv

import pytest

from resnet_jax.report.document import Table
from resnet_jax.report.spreadsheet import render_csv
from resnet_jax.sweep.results import csv_text


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *[(text, f"'{text}") for text in ("=1+1", "+a", "-a", "@a", "  =1")],
        ("\t=1", "\ufffd=1"),
        ("a\r=1\x1b", "a\ufffd=1\ufffd"),
        ("caf\xe9, a=b", "caf\xe9, a=b"),
        (-1.5, "-1.5"),
        (None, ""),
    ],
)
def test_text_stays_text_in_a_report_and_in_a_sweeps_results(value, cell):
    report = render_csv(Table("key", "Title", {"name": ""}, [[value]]))
    for text in (report, csv_text([["name"], [value]])):
        assert list(csv.reader(text.splitlines())) == [["name"], [cell]]
