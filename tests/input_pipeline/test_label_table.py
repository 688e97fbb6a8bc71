import json
import random

import numpy as np
import openpyxl
import pytest

from input_pipeline.errors import DataError
from input_pipeline.index import LabelColumns
from input_pipeline.layouts import find_images, open_dataset
from tests.datasets import write

IDS = [f"{n:03}" for n in range(1, 13)]
TRUTH = {f"{name}.jpg": ("cat", "dog")[int(name) % 3 == 0] for name in IDS}


def images(folder, names=TRUTH):
    """Indexing decodes nothing, so each holds its own path."""
    for name in names:
        write(folder / name, str(folder / name))


def table(path, header, rows, mark=","):
    return write(path, "".join(mark.join(map(str, row)) + "\n" for row in [header, *rows]))


def labels_of(found, split="all"):
    own = found.splits[split]
    names = [name.rpartition("/")[2] for name in own.records.names]
    return dict(zip(names, own.classes or own.values.tolist(), strict=True))


def read(path, splits=None, **columns):
    return find_images(path, splits, None, LabelColumns(**columns))


def column(tmp_path, cells, heading="y", mark=",", **columns):
    names = [f"{n:03}.jpg" for n in range(len(cells))]
    images(tmp_path, names)
    rows = zip(names, cells, strict=True)
    return read(table(tmp_path / "t.csv", ["file", heading], rows, mark), **columns)


@pytest.mark.parametrize(
    "spell",
    [
        "{}.jpg".format,
        "{}.JPG".format,
        str,
        int,
        float,
        "images/{}.jpg".format,
        ".\\images\\{}".format,
        "C:\\Users\\me\\set\\images\\{}.jpg".format,
        "/home/me/old name/{}.jpg".format,
        "/scans/{0}/{0}.jpg".format,
    ],
)
def test_images_are_found_however_they_are_named(tmp_path, spell):
    images(tmp_path / "images")
    images(tmp_path / "masks")
    rows = [(n, 12 - n, spell(name), TRUTH[f"{name}.jpg"]) for n, name in enumerate(IDS)]
    path = table(tmp_path / "labels.csv", ["", "patient", "image", "finding"], rows)
    found = read(path, target="Finding")
    assert labels_of(found) == TRUTH
    assert found.training.records.root == found.root == tmp_path / "images"
    assert labels_of(read(tmp_path, target="finding")) == TRUTH


def test_images_may_lie_elsewhere(tmp_path):
    images(tmp_path / "images")
    for start in ("../images/", "images/", f"{tmp_path}/images/", ""):
        rows = [(start + name, label) for name, label in TRUTH.items()]
        assert labels_of(read(table(tmp_path / "meta/t.csv", ["a", "b"], rows))) == TRUTH
    images(tmp_path / "far/away")
    rows = [(f"{tmp_path}/far/away/{name}", "cat") for name in ("001.jpg", "x.jpg", "002.jpg")]
    with pytest.raises(DataError, match=r"row 3, names .*x\.jpg"):
        read(table(tmp_path / "meta/t.csv", ["a", "b"], rows))


@pytest.mark.parametrize(
    "top",
    [
        "",
        "Datei;Befund\n",
        "Study 12;\nSaved;May\n\nFile name;Class\n",
        "sep=;\nfile;dx\n;(name)\n",
    ],
)
def test_titles_and_headers_are_told_from_rows(tmp_path, top):
    images(tmp_path)
    text = top + "".join(f"{name}; {label}\n" for name, label in TRUTH.items()) + ";\nTotal;12\n"
    assert labels_of(read(write(tmp_path / "t.csv", text.encode("utf-16")))) == TRUTH


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_workbook_is_read_with_its_row_numbers_and_merged_cells(tmp_path):
    images(tmp_path)
    book = openpyxl.Workbook()
    book.active.append(["label", "what it means"])
    sheet = book.create_sheet("Data")
    for row in ([], [None, "Study 12"], [None, "patient", "id", "label"]):
        sheet.append(row)
    for n, name in enumerate(IDS):
        sheet.append([None, f"P{n // 2}", int(name), TRUTH[f"{name}.jpg"]])
        if n % 2:
            sheet.merge_cells(f"B{n + 3}:B{n + 4}")
    book.save(path := tmp_path / "t.xlsx")
    found = read(path, group="patient")
    assert labels_of(found) == TRUTH
    assert found.training.groups.tolist() == [n // 2 for n in range(12)]
    sheet["D7"] = None
    book.save(path)
    with pytest.raises(DataError, match="row 7, is empty"):
        read(path)
    sheet["XFD9999"] = 1
    book.save(path)
    with pytest.raises(DataError, match="reaches to XFD9999"):
        read(path)
    with pytest.raises(DataError, match="is no workbook"):
        read(write(path, "file,label"))


@pytest.mark.parametrize("cells", [["a;b"], ["a;b", "y;a;b", "a"], ["a|b", "b"]])
def test_lists_in_most_rows_do_not_hide_the_commas(tmp_path, cells):
    for target in (None, "y"):
        found = column(tmp_path, cells * 4, target=target, task="multilabel")
        assert (found.order[:2], found.training.values[0, :2].tolist()) == (["a", "b"], [1, 1])


@pytest.mark.parametrize("spell", ["{:.2f}".format, "{:.2E}".format, "{},00".format])
def test_flags_are_flags_in_any_number_format(tmp_path, spell):
    cells = [f"{spell(a)};{spell(b)}" for a, b in ((0, 1), (1, 1), (0, 0))]
    found = column(tmp_path, cells, "a;b", ";", target="a,b")
    assert (found.task, found.training.values.tolist()) == ("multilabel", [[0, 1], [1, 1], [0, 0]])


def test_a_full_stop_makes_no_other_class(tmp_path):
    found = column(tmp_path, ["cat", "cat.", "cat", "1.5 mm", "15 mm"])
    assert (found.order, len(found.problems)) == (["1.5 mm", "15 mm", "cat"], 1)


def test_kaggle(tmp_path):
    images(tmp_path / "train_images")
    images(tmp_path / "test_images", ["001.jpg", "002.jpg"])
    rows = [(name[:-4], 40, label) for name, label in TRUTH.items()]
    table(tmp_path / "train.csv", ["id_code", "age", "animal"], rows)
    table(tmp_path / "test.csv", ["id_code", "age"], [("001", 1), ("002", 2)])
    table(tmp_path / "sample_submission.csv", ["id_code", "animal"], [("001", "cat")])
    found = read(tmp_path)
    assert (list(found.splits), labels_of(found, "train")) == (["train"], TRUTH)
    assert ("test_images", 2) in {(one.path, one.files) for one in found.unused}
    (tmp_path / "train_images/002.jpg").unlink()
    with pytest.raises(DataError, match="row 3, names '002', an image that is missing"):
        read(tmp_path)


def test_hugging_face(tmp_path):
    for split in ("train", "validation", "test"):
        images(tmp_path / "data" / split)
        lines = [json.dumps({"file_name": n, "label": c, "w": 3}) for n, c in TRUTH.items()]
        write(tmp_path / "data" / split / "metadata.jsonl", "\n".join(lines))
    found = read(tmp_path)
    assert [labels_of(found, split) for split in ("train", "val", "test")] == [TRUTH] * 3
    assert found.splits["val"].records.names[0] == "validation/001.jpg"
    assert not found.unused
    assert labels_of(read(tmp_path / "data/test"), "all") == TRUTH


def test_roboflow(tmp_path):
    images(tmp_path / "train")
    images(tmp_path / "valid", ["v.jpg"])
    rows = [(name, int(c == "cat"), int(c == "dog")) for name, c in TRUTH.items()]
    table(tmp_path / "train/_classes.csv", ["filename", "cat", "big dog"], rows, ", ")
    table(tmp_path / "valid/_classes.csv", ["filename", "big dog"], [("v.jpg", 1)], ", ")
    dataset = open_dataset(tmp_path)
    assert (dataset.task, dataset.classes) == ("classes", ("cat", "big dog"))
    assert dataset.val.labels.tolist() == [1]
    rows[0] = ("001.jpg", 1, 1)
    table(tmp_path / "train/_classes.csv", ["filename", "cat", "big dog"], rows, ", ")
    dataset = open_dataset(tmp_path)
    assert dataset.task == "multilabel"
    assert dataset.train.labels.tolist() == [list(row[1:]) for row in rows]


def test_one_name_in_several_folders_goes_by_the_row_or_is_refused(tmp_path):
    for patient in "pq":
        images(tmp_path / patient, ["1.jpg", "2.jpg"])
    rows = [("p", "1.jpg", "a"), ("q", "1.jpg", "b"), ("q", "2.jpg", "c")]
    found = read(table(tmp_path / "t.csv", ["who", "file", "label"], rows))
    assert found.training[:2] == (found.training.records, ["a", "b", "c"])
    assert found.training.records.names == ["p/1.jpg", "q/1.jpg", "q/2.jpg"]
    with pytest.raises(DataError, match=r"row 2: '1.jpg' could be .*p/1.jpg or .*q/1.jpg"):
        read(table(tmp_path / "t.csv", ["file", "label"], [row[1:] for row in rows]))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("013.jpg,cat,train", "row 14, names '013.jpg', an image that is missing"),
        ("001.png,cat,train", "row 14, names '001.png'"),
        (",cat,train", "row 14, names no image"),
        ("001.jpg,,train", "row 14, is empty in column 'label'"),
        ("001.jpg,NA,train", "row 14, has 'NA'"),
        ("001.jpg,dog,train", "row 14, and .*row 2, give 001.jpg the labels 'cat', 'dog'"),
        ("001.jpg,cat,val", "row 14, and .*row 2, give 001.jpg both train and val"),
        ("001.jpg,cat,trian", "row 14, has 'trian' in column 'split'"),
    ],
)
def test_a_faulty_row_is_named(tmp_path, last, message):
    images(tmp_path)
    rows = [*((*row, "train") for row in TRUTH.items()), [last]]
    with pytest.raises(DataError, match=message):
        read(table(tmp_path / "t.csv", ["file", "label", "split"], rows))


def test_spellings_of_a_label_are_one_class_and_say_so(tmp_path):
    found = column(tmp_path, ["Big cat", "big  cat", "big cat", "big cat", "BIGCAT", "dog"])
    assert list(found.order) == ["big cat", "dog"]
    assert "'Big cat' (1)" in found.problems[0].message


@pytest.mark.parametrize(
    ("cells", "task", "outputs", "first"),
    [
        (["2", "10", "2.0", "10"], "classes", ["2", "10"], "2"),
        (["1", "0", "1"], "classes", ["0", "1"], "1"),
        (["no tumor", "tumor"], "classes", ["no tumor", "tumor"], "no tumor"),
        (
            ["red fox", "red ant", "big ant"],
            "classes",
            ["big ant", "red ant", "red fox"],
            "red fox",
        ),
        (['"tench, Tinca"', "ant"], "classes", ["ant", "tench, Tinca"], "tench, Tinca"),
        (["34", "71", "58", "19"], "regression", ["y"], [34]),
        (["100", "500", "100", "500"], "regression", ["y"], [100]),
        (["0.5", "1", "-2e1"], "regression", ["y"], [0.5]),
        (["b c|a", "a", "d"], "multilabel", ["a", "b c", "d"], [1, 1, 0]),
        (['"b, a"', "a", "b"], "multilabel", ["a", "b"], [1, 1]),
        (["haze road", "road", "haze"], "multilabel", ["haze", "road"], [1, 1]),
        (["16 0", "7 0", "7"], "multilabel", ["0", "7", "16"], [1, 0, 1]),
        (["\"['b', 'a c']\"", "[]", "['d']"], "multilabel", ["a c", "b", "d"], [1, 1, 0]),
    ],
)
def test_the_task_is_told_from_the_labels(tmp_path, cells, task, outputs, first):
    found = column(tmp_path, cells)
    assert (found.task, list(found.order), labels_of(found)["000.jpg"]) == (task, outputs, first)


def test_the_setting_decides_otherwise(tmp_path):
    assert labels_of(column(tmp_path, "121", task="regression"))["001.jpg"] == [2]
    assert list(column(tmp_path, ["300", "71"], task="classes").order) == ["71", "300"]
    assert list(column(tmp_path, ["a|b", "a"], task="classes").order) == ["a", "a|b"]
    assert labels_of(column(tmp_path, ["a|b", "", "a"], task="multilabel"))["001.jpg"] == [0, 0]
    assert labels_of(column(tmp_path, ["1,5", "2"], mark=";"))["000.jpg"] == [1.5]
    rows = [("000.jpg", "a b"), ("000.jpg", "c"), ("001.jpg", "c")]
    found = read(table(tmp_path / "t.csv", ["file", "y"], rows), task="multilabel")
    assert labels_of(found) == {"000.jpg": [1, 1], "001.jpg": [0, 1]}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", ">9"], "row 4, has '>9'"),
        (["1.5", "2.5", "1e40"], "row 4, has '1e40'"),
        (["a|b", "", "a"], "row 3, is empty.*data.task=multilabel"),
        (['"tumour, mild"', '"tumour, grave"'], "one label or a list"),
        (["cat", "dog", "unsure; ask"], "row 4, has 'unsure; ask', which could be one label"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, cells, message):
    with pytest.raises(DataError, match=message):
        column(tmp_path, cells)


def test_several_columns(tmp_path):
    images(tmp_path, ["a.jpg", "b.jpg"])
    rows = [("a.jpg", "TRUE", 1, 2.5, -1), ("b.jpg", "FALSE", 0, 3, 0)]
    path = table(tmp_path / "t.csv", ["file", "p", "q", "r", "s"], rows)
    assert read(path, target="q, p").task == "multilabel"
    found = read(path, target="r,q")
    assert (found.task, labels_of(found)["a.jpg"]) == ("regression", [2.5, 1])
    with pytest.raises(DataError, match="row 2, has '-1' in column 's'"):
        read(path, target="q,s")
    with pytest.raises(DataError, match=r"with --target\. Its columns are: file, p, q"):
        read(path)


@pytest.mark.parametrize(
    ("heading", "values", "said"),
    [
        ("Set", ["Train", "valid", "TEST"], None),
        ("Aufteilung", ["training", "dev", "test"], None),
        ("split", "012", "train=0,val=1,test=2"),
    ],
)
def test_a_column_of_splits_is_honoured(tmp_path, heading, values, said):
    images(tmp_path)
    rows = [(*row, values[n // 4]) for n, row in enumerate(TRUTH.items())]
    path = table(tmp_path / "t.csv", ["file", "y", heading], rows)
    for data in (path, tmp_path):
        found = read(data, said)
        names = [list(labels_of(found, split)) for split in ("train", "val", "test")]
        assert names == [list(TRUTH)[n : n + 4] for n in (0, 4, 8)]
    assert labels_of(read(path, "none", target="y")) == TRUTH


def test_test_rows_may_lack_labels_and_images(tmp_path):
    images(tmp_path)
    rows = [*((*row, "train") for row in TRUTH.items()), ("later.jpg", "", "test")]
    assert list(read(table(tmp_path / "t.csv", ["file", "y", "split"], rows)).splits) == ["train"]


def test_given_splits_that_part_a_group_are_refused(tmp_path):
    images(tmp_path / "train", list(TRUTH)[:7])
    images(tmp_path / "val", list(TRUTH)[7:])
    rows = [(*row, f"P{n // 2}") for n, row in enumerate(TRUTH.items())]
    path = table(tmp_path / "t.csv", ["file", "label", "patient"], rows)
    assert len(open_dataset(path).val) == 5
    columns = LabelColumns(group="patient")
    with pytest.raises(DataError, match=r"'P3' is in train \(.*row 8\) and in val \(.*row 9\)"):
        open_dataset(path, columns=columns)
    dataset = open_dataset(tmp_path, splits="none", columns=columns)
    assert dataset.classes == ("cat", "dog")
    assert not set(dataset.train.groups) & set(dataset.val.groups)


def test_class_folders_take_their_groups_from_a_table(tmp_path):
    for name, label in TRUTH.items():
        images(tmp_path / label, [name])
    rows = [(name, n // 2, 50) for n, name in enumerate(TRUTH)]
    table(tmp_path / "patients.csv", ["file", "patient", "age"], rows)
    assert open_dataset(tmp_path).train.groups is None
    dataset = open_dataset(tmp_path, columns=LabelColumns(group="patient"))
    train, val = (
        {(int(n[-7:-4]) - 1) // 2 for n in s.records.names} for s in dataset.splits.values()
    )
    assert (dataset.layout, train & val, len(train | val)) == ("class-folders", set(), 6)


def test_the_order_of_the_rows_changes_nothing(tmp_path):
    images(tmp_path / "images")
    rows, found = [(*row, n // 2) for n, row in enumerate(TRUTH.items())], []
    for data in (tmp_path, tmp_path / "t.csv"):
        random.Random(len(found)).shuffle(rows)
        table(tmp_path / "t.csv", ["file", "label", "who"], rows)
        dataset = open_dataset(data, columns=LabelColumns(group="who"))
        found.append([(s.records.names, s.labels.tolist()) for s in dataset.splits.values()])
    assert found[0] == found[1]


def test_a_table_is_read_to_fit_the_model_that_is_scored(tmp_path):
    model = {"outputs": ("cat", "red fox", "dog"), "group": "patient"}
    found = column(tmp_path, ["DOG", "Red Fox"], task="multilabel", **model)
    assert list(found.order) == ["cat", "dog", "red fox"]
    assert np.array_equal(found.training.values, [[0, 1, 0], [0, 0, 1]])
    assert column(tmp_path, ["Dog", "Dog"], task="classes", **model).training.classes == ["dog"] * 2


@pytest.mark.parametrize(
    "names",
    [
        [*(f"{a} of {b}" for a in "23456" for b in ("clubs", "hearts", "spades")), "joker"],
        [f"{a} {b}" for a in ("ripe", "raw", "bad") for b in ("fig", "kiwi", "bell pepper")],
        ["3 + 3", "3 + 4", "4 + 3", "4 + 4", "4 + 5", "5 + 4", "benign"],
    ],
)
def test_classes_whose_names_share_words_are_no_lists(tmp_path, names):
    found = column(tmp_path, names)
    assert (found.task, found.order) == ("classes", sorted(names))


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        ([f"{n}.5%" for n in range(30)], "remove '%'"),
        ([f"{n} mm" for n in range(30)], "remove 'mm'"),
        (["[0, 1, 0]", "[0, 0, 0]", "[1, 1, 1]"], "a column of its own"),
        (["[2.5, 7.1]", "[3.5, 1.0]"], "a column of its own"),
    ],
)
def test_amounts_and_vectors_do_not_become_labels(tmp_path, cells, remedy):
    with pytest.raises(DataError, match=f"row 2.*{remedy}"):
        column(tmp_path, cells, mark="\t")
    assert len(column(tmp_path, cells, mark="\t", task="classes").order) == len(cells)


def test_a_stray_cell_does_not_hide_the_column_of_splits(tmp_path):
    images(tmp_path)
    rows = zip(TRUTH, TRUTH.values(), [*["train"] * 8, *["test"] * 3, "exclude"], strict=True)
    with pytest.raises(DataError, match="row 13, has 'exclude' in column 'phase'"):
        read(table(tmp_path / "t.csv", ["file", "y", "phase"], rows), target="y")


def test_the_groups_may_be_the_splits(tmp_path):
    images(tmp_path)
    rows = zip(TRUTH, TRUTH.values(), "AAAABBBBCCCC", strict=True)
    path = table(tmp_path / "t.csv", ["file", "y", "site"], rows)
    assert list(labels_of(read(path, "train=A+C,val=B", group="site"), "val")) == list(TRUTH)[4:8]


@pytest.mark.parametrize("heading", ["patient", "split"])
def test_a_namesake_in_another_folder_is_not_the_missing_image(tmp_path, heading):
    folders = ["p1", "p2"] if heading == "patient" else ["training", "valid"]
    images(tmp_path / folders[0])
    images(tmp_path / folders[1], list(TRUTH)[1:])
    rows = [(folder, *pair) for folder in reversed(folders) for pair in TRUTH.items()]
    del rows[12]
    with pytest.raises(DataError, match=r"row 2, names '001\.jpg', an image that is missing"):
        read(table(tmp_path / "t.csv", [heading, "file", "y"], rows), target="y")


def test_one_missing_image_does_not_switch_to_a_copy_of_the_folder(tmp_path):
    images(tmp_path / "old")
    images(tmp_path / "images", list(TRUTH)[1:])
    with pytest.raises(DataError, match=r"could be .*images/002\.jpg or .*old/002\.jpg"):
        read(table(tmp_path / "t.csv", ["file", "y"], TRUTH.items()))


def test_a_few_copies_and_namesakes_change_nothing(tmp_path):
    images(tmp_path / "a/scans")
    images(tmp_path / "a/samples", list(TRUTH)[:2])
    found = read(table(tmp_path / "a/t.csv", ["file", "y"], TRUTH.items()))
    assert found.root == tmp_path / "a/scans"
    images(tmp_path / "b/train")
    images(tmp_path / "b/test", list(TRUTH)[:8])
    rows = zip(TRUTH, TRUTH.values(), [*["train"] * 9, *["val"] * 3], strict=True)
    found = read(table(tmp_path / "b/t.csv", ["file", "y", "split"], rows))
    assert list(labels_of(found, "val")) == list(TRUTH)[9:]
