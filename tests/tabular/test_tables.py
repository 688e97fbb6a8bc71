import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from input_pipeline.errors import DataError
from input_pipeline.text_tables import read_text_table
from resnet_jax.tabular.data import is_constant
from resnet_jax.tabular.tables import read_inputs, read_table

CLEAN = "a,y,b\n1.5,10,-2\n0.25,20,3e2\n-7,30.125,4\n"
VALUES = [[1.5, -2, 10], [0.25, 300, 20], [-7, 4, 30.125]]


def saved(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "table.csv").write_bytes(text.encode(encoding))
    return path


def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        mark, rows = rng.choice(",;\t"), [line.split(",") for line in CLEAN.split()]
        commas, quoted = rng.random() < 0.5, rng.random() < 0.3
        rows = [[cell.replace(".", "," if commas else ".") for cell in row] for row in rows]
        if quoted or (commas and mark == ","):
            rows = [[f'"{cell}"' for cell in row] for row in rows]
        margin = rng.choice([[], [""]])
        rows = [margin + row + margin for row in rows]
        rows.insert(rng.randrange(5), rng.choice([[], [""] * 3]))
        rows[:0] = rng.choice([[], [["Café, March 2024"]], [["Results", "", ""], []], [["y"]]])
        text = rng.choice(["\n", "\r\n", "\r"]).join(map(mark.join, rows))
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        table = read_table(saved(tmp_path, text, encoding), "y")
        assert (table.columns, table.values.tolist()) == (("a", "b", "y"), VALUES), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\na,y\n1,2\n,3\n", "row 5, column 'a', is empty"),
        ("a,y\n1,2\n3\n", "row 3, column 'y', is empty"),
        ("a,y\nn/a,n/a\n1,2\n", "row 2, column 'a', is 'n/a', not a number"),
        ("a,y\n1,2\n1_0,2\n", "row 3, column 'a', is '1_0'"),
        ("a,y\n1,2\n3,nan\n", "row 3, column 'y', is empty or NaN"),
        ("a,y\n1,2\n1e40,2\n", "row 3, column 'a', is 1e.40"),
        ("a,y\n1,5,2,5\n", "row 2, has 4 cells"),
        ('a,y\n"1,234",2\n', "decimals or thousands"),
        ("a;y\n1.234;2\n", "decimals or thousands"),
        ("a;y\n1,5;2,5\n1.234;2\n", "row 3, column 'a', is '1.234', while row 2"),
        ("a\ty\n1\t250.000\n2\t950\n", "decimals or thousands"),
        ('a,y,n\n1,2,"12 inch\n3,4,x\n5,6,b\n', "row 2, opens a quote"),
        ('a\tn\ty\n1\t"\t2\n3\t"\t4\n', "row 2, opens a quote"),
        ("1,2\n3,4\n", "no header"),
        ("a,b\n1,2\n", "no column 'y'. Its columns are: a, b"),
        ("a,a,y\n1,2,3\n", "2 columns named 'a'"),
        (",a,y\n0,1,2\n0,3,4\n", "column 1 has values but no name"),
        ("name,a,y\nx,1,2\nSubtotal,9,7\nz,3,4\n", "row 3, is labelled 'Subtotal'"),
        ("id,y\n1,5\n2,3\n", "id names the rows"),
        ("a,y\n1,5,2\n2,5,3\n", "row 2, has 3 cells"),
        ("a\ty\n0.5\t1\t2\n0.7\t3\t4\n", "row 2, has 3 cells"),
        ("a b y\n1 2 3\n4 6\n", "row 3, has 2 cells"),
        ("a\tsale y\n1\t2\n", "no column 'y'. Its columns are: a, sale y"),
        ("a,y\n1.5,1\nTrue,2\n3,4\n", "row 3, column 'a', is 'True'"),
        ("name,a,y\nx,1,2\nz,3,4\nTotal,90,70\n", "row 4, is labelled 'Total', but"),
        ("y\n1\n", "at least one input"),
        ("a,y\n", "no rows"),
        ("\n", "is empty"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=f"table.csv.*{message}"):
        read_table(saved(tmp_path, text), "y")


def test_any_text_is_read_as_finite_numbers_or_refused(tmp_path):
    rng, outcomes = random.Random(1), set()
    for _ in range(600):
        text = rng.choice(["", "a,y\n", "a,y\n1,2"]) + "".join(
            rng.choices('ay112,,;.\n\n"e- ', k=rng.randrange(9))
        )
        try:
            outcomes.add(bool(np.isfinite(read_table(saved(tmp_path, text), "y").values).all()))
        except DataError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_columns_that_are_not_asked_for_may_hold_anything(tmp_path):
    path = saved(tmp_path, "name,B,y,a\nfirst,1,2,3\n,4,5,6\n")
    assert read_table(path, "y", ["a", "b"]).values.tolist() == [[3, 1, 2], [6, 4, 5]]


@pytest.mark.parametrize("note", ["Action|Drama", "good; cheap", '"two\nlines, of text"'])
def test_a_note_changes_no_number(tmp_path, note):
    path = saved(tmp_path, f"a,note,y\n1,{note},2\n3,{note},4\n")
    assert read_table(path, "y", ["a"]).values.tolist() == [[1, 2], [3, 4]]


def test_with_one_column_an_empty_row_is_an_empty_cell(tmp_path):
    with pytest.raises(DataError, match="row 3, column 'a', is empty"):
        read_table(saved(tmp_path, 'a\n1\n""\n3\n'), None, ["a"])


def test_parquet_and_npz(tmp_path):
    a, b, y = np.array(VALUES).T
    pyarrow.parquet.write_table(pyarrow.table({"a": a, "y": y, "b": b}), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", y=y, x=np.stack([a, b], 1))
    for name, columns in (("t.parquet", ("a", "b", "y")), ("t.npz", ("x0", "x1", "y"))):
        table = read_table(tmp_path / name, "y")
        assert (table.columns, table.values.tolist()) == (columns, VALUES)

    pyarrow.parquet.write_table(
        pyarrow.table({"a": [1, None], "y": [1, 2]}), tmp_path / "t.parquet"
    )
    with pytest.raises(DataError, match="row 2, column 'a', is empty"):
        read_table(tmp_path / "t.parquet", "y")
    np.savez(tmp_path / "t.npz", y=y, x=np.array([{}, {}, {}]))
    with pytest.raises(DataError, match="more than plain arrays"):
        read_table(tmp_path / "t.npz", "y")


def test_a_null_among_categories_is_an_empty_cell(tmp_path):
    def read(grades):
        table = pyarrow.table({"grade": pyarrow.array(grades).dictionary_encode(), "y": [1, 2, 4]})
        pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
        return read_table(tmp_path / "t.parquet", "y").values[:, 0].tolist()

    assert read(["7", "5", "7"]) == [7, 5, 7]
    with pytest.raises(DataError, match="row 2, column 'grade', is empty"):
        read(["5", None, "7"])


def test_cells_stay_text_and_know_their_lines(tmp_path):
    text = 'Labels\n\nfile;note\n007.jpg;"two\nlines"\n;\n\né.jpg\n;\n'
    table = read_text_table(saved(tmp_path, text, "utf-16"), "File")
    assert table.header == ["file", "note"]
    assert table.rows == [["007.jpg", "two\nlines"], ["é.jpg", ""]]
    assert (table.lines, table.empty_lines) == ([4, 8], [6])


@pytest.mark.parametrize(
    "text",
    [
        "a,b,y\n1.5,True,2\n-3,false,4\n",
        '"a"\t"b"\t"y"\n"1"\t1.5\tTRUE\t2\n"2"\t-3\tFALSE\t4\n',
        '"a" "b" "y"\n"Mazda RX4" 1.5 1 2\n"Fiat 128" -3 0 4\n',
        '"a","b","y"\n"1",1.5,1,2\n"2",-3,0,4\n',
        '"","a","b","y"\n"1",1.5,1,2\n"2",-3,0,4\n',
        "     a  b  y\n0  1.5  1  2 \n1   -3\t0  4\n",
        "# a b y\n1.5e+00 1 2\n-3 0 4\n",
        "a b y\n1,5 1 2\n-3 0 4\n",
    ],
)
def test_tables_as_pandas_r_and_numpy_write_them(tmp_path, text):
    table = read_table(saved(tmp_path, text), "y")
    assert (table.columns, table.values.tolist()) == (("a", "b", "y"), [[1.5, 1, 2], [-3, 0, 4]])


@pytest.mark.parametrize(
    ("name", "cells", "is_input"),
    [
        *[(name, "7 3 5", False) for name in ("", "ID", "index", "Unnamed: 0", "PassengerId", "#")],
        *[(name, "7 3 5", False) for name in ("Unnamed: 0.1", "...1", "index_col", "id1", "pk")],
        *[(name, "7 3 5", False) for name in ("patientid", "PATIENTID", "OBJECTID", "FID")],
        ("X", "1 2 3", False),
        ("X", "1 3 2", True),
        ("FID", "0.7 0.3 0.5", True),
        ("sample_id", "s1 s2 s3", False),
        ("store_id", "7 3 7", True),
        ("NO", "0.7 0.3 0.5", True),
        *[(name, "7 3 5", True) for name in ("heat index", "humid", "fattyacid", "1", "x", "%")],
    ],
)
def test_an_identifier_is_no_input(tmp_path, name, cells, is_input):
    rows = [f"{cell},{n},{9 - n}" for n, cell in enumerate(cells.split())]
    table = read_table(saved(tmp_path, "\n".join([f"{name},a,y", *rows])), "y")
    assert table.columns == ((name, "a", "y") if is_input else ("a", "y"))
    assert table.identifiers == (() if is_input else (name or "column 1",))


def test_x_that_counts_the_rows_stays_if_it_is_the_only_input(tmp_path):
    assert read_table(saved(tmp_path, "X,y\n1,5\n2,3\n3,4\n"), "y").columns == ("X", "y")


def test_an_identifier_keeps_every_digit_and_may_be_listed(tmp_path):
    columns = {"id": [2**60 + 1, 2**60], "a": [1.0, 2.0], "y": [3, 4]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", **columns)
    for path in (tmp_path / "t.parquet", tmp_path / "t.npz"):
        assert read_table(path, "y").columns == ("a", "y")
        assert read_table(path, "y", ["id", "a"]).columns == ("id", "a", "y")
        assert read_inputs(path, ["a"]).identifiers == [("id", [str(2**60 + 1), str(2**60)])]


def test_totals_are_left_out_and_examples_never(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(300):
        exact = rng.normal(rng.choice([0, 30]), 4, (rng.integers(20, 60), 2))
        values = exact.round(rng.choice([2, 4]))
        rows = [[f"h{n}", *row] for n, row in enumerate(values)]
        rows[9][0] = rng.choice(["h9", "Total Recall", "Average"])
        total, far = exact.sum(axis=0).round(4), values.min() > 0
        forms = [
            rows,
            [*rows, ["Total", *total]],
            [["Grand total:", *total], *rows],
            [*rows, ["Sum", "", total[1]], ["Max", *values.max(axis=0)]],
            [*rows, ["Mean", *exact.mean(axis=0).round(4)]],
            [*rows[:5], ["", *total], *rows[5:]] if far else rows,
            [*rows, ["", "Yhteensä", total[1]]] if far else rows,
        ]
        if rows[9][0] == "h9":
            north, south = (["Subtotal", *part.sum(axis=0)] for part in np.split(values, [8]))
            forms.append([*rows[:8], north, *rows[8:], south, ["Total", *total]])
        form = forms[rng.integers(len(forms))]
        text = "\n".join(["id,a,y", *(",".join(map(str, row)) for row in form)])
        table = read_table(saved(tmp_path, text), "y")
        assert table.values.tolist() == values.tolist(), text
        assert list(table.totals) == [n for n, row in enumerate(form, 2) if row not in rows]


MEASURED = np.random.default_rng(0).uniform(1, 9, (60, 3)).round(2)
SUM, MEAN = MEASURED.sum(axis=0).round(2), MEASURED.mean(axis=0).round(2)


def with_footer(tmp_path, footer):
    """The table has a column of identifiers if the footer's rows have four cells."""
    rows = [["id", "a", "b", "y"], *([n, *row] for n, row in enumerate(MEASURED)), *footer]
    lines = (",".join(map(str, row[-len(footer[0]) :])) for row in rows)
    return read_table(saved(tmp_path, "\n".join(lines)), "y")


@pytest.mark.parametrize(
    "footer",
    [
        [SUM, MEAN],
        [MEAN, SUM],
        [SUM, SUM],
        [[0, 0, SUM[2]]],
        [[*MEAN[:2], SUM[2]]],
        [[2024, *SUM[1:]]],
        [["All", *MEAN[:2], SUM[2]]],
        *[[[label, *MEAN]] for label in ("Overall", "Averages", "", "Keskiarvo")],
        [["Total", *SUM], ["", *MEAN]],
        [["Median", *np.median(MEASURED, axis=0)], ["Max", *MEASURED.max(axis=0)]],
    ],
)
def test_a_footer_that_restates_the_table_is_left_out(tmp_path, footer):
    table = with_footer(tmp_path, footer)
    assert table.values.tolist() == MEASURED.tolist()
    assert table.totals == tuple(range(62, 62 + len(footer)))


@pytest.mark.parametrize(
    ("footer", "message"),
    [
        ([["", 1, 2, 3]], "row 62, has no identifier"),
        ([["spare", 1, 2, 3], [61, 3, 2, 1]], "row 62, is labelled 'spare'"),
        ([["Median", 5, 5, 15], ["Max", 9, 9, 27]], "row 62, is labelled 'Median'"),
        ([SUM, [1, 2, 3]], "row 63, is in or beside a row that holds a column's sum"),
        ([[1, 2, SUM[2]]], "row 62, is in or beside"),
    ],
)
def test_a_footer_without_proof_is_refused(tmp_path, footer, message):
    with pytest.raises(DataError, match=message):
        with_footer(tmp_path, footer)


def test_no_example_is_taken_for_a_total(tmp_path):
    rng = np.random.default_rng(1)
    draws = (rng.normal, rng.lognormal, lambda size: rng.poisson(0.7, size))
    for _ in range(300):
        values = draws[rng.integers(3)](size=(rng.integers(6, 40), 3)).round(2)
        names = [f"n{n}" for n in range(len(values) - 1)] + [rng.choice(["Ann", "Max", "SD"])]
        rows = [",".join(map(str, [name, *row])) for name, row in zip(names, values, strict=True)]
        table = read_table(saved(tmp_path, "\n".join(["name,a,b,y", *rows])), "y")
        assert table.values.tolist() == values.tolist(), rows


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([0.3, 0.1 + 0.2], True),
        ([0.1, np.float32(0.1)], True),
        ([99.99999, 100, 100.00001], True),
        ([0, 0.1 + 0.2 - 0.3], True),
        ([1.7e9, 1.7e9 + 0.5], False),
        ([1e15, 1e15 + 1], False),
        ([1.6e-19, 3.2e-19], False),
        (47.1 + np.linspace(0, 1e-5, 50), False),
    ],
)
def test_rounding_is_told_from_a_small_signal(column, expected):
    assert is_constant(np.array([column], float)).tolist() == [expected]
