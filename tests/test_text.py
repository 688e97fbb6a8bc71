import csv

import pytest

from resnet_jax.report.document import Table
from resnet_jax.text import counted, csv_text, first_few, format_bytes, format_duration


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *[(text, f"'{text}") for text in ("=1+1", "+a", "-a", "@a", "  =1")],
        ("\t=1", "\ufffd=1"),
        ("a\r=1\x1b", "a\ufffd=1\ufffd"),
        ("caf\xe9, a=b", "caf\xe9, a=b"),
        ("10.00\u202fAM.png", "10.00\u202fAM.png"),
        ("-1", "-1"),
        ("-1+A1", "'-1+A1"),
        (-1.5, "-1.5"),
        (None, ""),
    ],
)
def test_text_stays_text_in_a_report_and_in_a_sweeps_results(value, cell):
    report = Table("key", "Title", {"name": ""}, [[value]]).as_csv()
    for text in (report, csv_text([["name"], [value]])):
        assert list(csv.reader(text.splitlines())) == [["name"], [cell]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_bytes(512), "512 B"),
        (format_bytes(1000), "0.977 KiB"),
        (format_bytes(2**20 - 4), "1 MiB"),
        (format_bytes(1.25 * 2**30), "1.25 GiB"),
        (format_duration(4.24), "4.2 s"),
        (format_duration(3665), "1:01:05"),
        (counted(1, "class", "classes"), "1 class"),
        (counted(1024, "row"), "1,024 rows"),
        (first_few("abcde", 2), "a, b, and 3 more"),
        (first_few("ab", 2), "a, b"),
    ],
)
def test_quantities_in_words(text, expected):
    assert text == expected
