"""Pairing images with their lines in a label file."""

import random
import unicodedata

import pytest

from input_pipeline.errors import DataError
from input_pipeline.index_cache import IndexCache
from input_pipeline.layouts.label_files import classes_from_table
from input_pipeline.layouts.scan import Scanner
from input_pipeline.layouts.val_labels import find_source
from tests.datasets import write

ALIKE = ["1.jpg", "1.png", "A.png", "a.png", "a/1.jpg", "b/1.jpg", "b/a/1.jpg", "é 2.jpg"]


def classes(tmp_path, text, images, known=("cat", "dog", "0", "1")):
    table = write(tmp_path / "labels.csv", text.encode())
    return classes_from_table(table, [f"val/{name}" for name in images], known)


def test_images_whose_names_are_alike_keep_their_own_classes(tmp_path):
    rng, known = random.Random(0), [f"é{n}" for n in range(len(ALIKE))]
    for _ in range(100):
        truth = dict(zip(rng.sample(ALIKE, rng.randint(1, len(ALIKE))), known, strict=False))
        above, mark = rng.choice(["", "./", "val/", "C:\\sets\\val\\"]), rng.choice(",;\t")
        lines = [above + name + mark + label for name, label in truth.items()]
        rng.shuffle(lines)
        if rng.random() < 0.5:
            lines = [f"{n}{mark}{line}" for n, line in enumerate(lines)]
        text = unicodedata.normalize(rng.choice(["NFC", "NFD"]), "\n".join(lines))
        images = [unicodedata.normalize(rng.choice(["NFC", "NFD"]), name) for name in truth]
        assert classes(tmp_path, text, images, rng.choice([known, []])) == [*truth.values()], text


@pytest.mark.parametrize(
    ("text", "images", "expected"),
    [
        ("X,cat\ny.PNG,dog", ["a/x.jpg", "b/y.png"], ["cat", "dog"]),
        ("A,cat\na,dog", ["A.png", "a.jpg"], ["cat", "dog"]),
        ("1.jpg,cat\n1.png,dog", ["1.png"], ["dog"]),
        ("b/1.jpg,cat\na/1.jpg,dog", ["a/1.jpg"], ["dog"]),
        ("/old/1.jpg,cat\n/old/2.jpg,dog", ["2.jpg", "1.jpg"], ["dog", "cat"]),
        ("9.jpg,1\n1.jpg,0", ["1.jpg"], ["0"]),
        (",id,class\n0,1,cat\n1,0,dog", ["0.jpg", "1.jpg"], ["dog", "cat"]),
        ("n,id,class\n0,1,1\n1,0,0", ["0.jpg", "1.jpg"], "several columns"),
        ("1,cat", ["1.jpg", "1.png"], "line 1: 1 is ambiguous.*val/1.jpg or val/1.png"),
        ("1.jpg,cat", ["a/1.jpg", "b/1.jpg"], "ambiguous"),
        ("ab.png,cat", ["Ab.png", "aB.png"], "ambiguous"),
        ("1.jpg,cat", ["1.jpg", "1.png"], "no line for 1 of the 2 .*1.png"),
        ('1.jpg,"cat\n2.jpg,dog', ["1.jpg", "2.jpg"], "row 1, opens a quote"),
    ],
)
def test_a_shortened_name_must_fit_one_image(tmp_path, text, images, expected):
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            classes(tmp_path, text, images)
    else:
        assert classes(tmp_path, text, images) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x.jpg\tn01\t0\t3\t9\t9", "n01"),
        ("x,n01 1 2 3 4 n01 5 6 7 8", "n01"),
        ("x.jpg sea lion 0 0 9 9", "sea lion"),
        ("3,x.jpg,7", "7"),
        ("file,split,Label,note\nx.jpg,val,cat,blurred", "cat"),
    ],
)
def test_without_training_classes_the_file_gives_them(tmp_path, line, expected):
    assert classes(tmp_path, line, ["x.jpg"], []) == [expected]
    with pytest.raises(DataError, match="could be val or cat"):
        classes(tmp_path, "x.jpg,val,cat", ["x.jpg"], [])


def test_one_xml_file_never_labels_two_images(tmp_path):
    folder = tmp_path / "Annotations/CLS-LOC/val"
    write(folder / "1.xml", "<a><object><name>n01</name></object></a>")
    source = find_source(tmp_path / "val", Scanner(IndexCache(tmp_path, None)))
    assert (source.path, source.classes_of(["val/1.jpg"], [])) == (folder, ["n01"])
    with pytest.raises(DataError, match=r"1\.xml could be for val/1\.jpg or for val/1\.png"):
        source.classes_of(["val/1.jpg", "val/1.png"], [])
