import random
import shutil

import numpy as np
import pytest

from input_pipeline.errors import DataError
from input_pipeline.layouts import open_dataset
from tests.datasets import WNIDS, encode, pixels, write, write_class_folders, write_tiny_imagenet


def val_classes(root):
    dataset = open_dataset(root)
    names = (dataset.val.records.name(i).rpartition("/")[2] for i in range(len(dataset.val)))
    return dict(zip(names, (dataset.classes[i] for i in dataset.val.labels), strict=True))


def test_tiny_imagenet_as_unzipped(tmp_path):
    truth = write_tiny_imagenet(tmp_path / "tiny-imagenet-200")
    dataset = open_dataset(tmp_path / "tiny-imagenet-200")
    assert (dataset.layout, dataset.classes) == ("tiny-imagenet", WNIDS)
    assert dataset.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert val_classes(tmp_path) == truth  # also from the folder above


def test_the_real_tiny_imagenet(tiny_imagenet_20):
    dataset = open_dataset(tiny_imagenet_20)
    assert np.bincount(dataset.train.labels).tolist() == [500] * 20
    assert np.bincount(dataset.val.labels).tolist() == [50] * 20
    assert val_classes(tiny_imagenet_20)["val_2.JPEG"] == "n04070727"


def test_a_label_file_gives_the_same_index_however_it_was_saved(tmp_path):
    truth, rng = write_tiny_imagenet(tmp_path), random.Random(0)
    for _ in range(200):
        case, form = rng.choice([str, str.upper, str.lower]), rng.choice(["{}", '"{}"', "'{}'"])
        rows = [[name[: rng.choice([-5, None])], wnid, "0", "7"] for name, wnid in truth.items()]
        rows += [[]] * rng.randrange(3) + rows[: rng.randrange(2)]
        rng.shuffle(rows)
        rows = [["file name", "class", "x", "y"]] * rng.randrange(2) + rows
        separator = rng.choice(["\t", " ", "   ", ",", ", ", ";"])
        lines = [separator.join(form.format(case(field)) for field in row) for row in rows]
        text = rng.choice(["\n", "\r\n", "\r"]).join(lines)
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        write(tmp_path / "val" / "val_annotations.txt", text.encode(encoding))
        assert val_classes(tmp_path) == truth, text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: lines[1:], "no line for 1 of the 12 .*val_0.JPEG"),
        (lambda lines: [*lines, f"val_0.JPEG {WNIDS[1]}"], "line 13: .* on line 1"),
        (lambda lines: ["val_0.JPEG n999", *lines[1:]], "line 1: .*'n999'"),
        (lambda lines: ["val_0.JPEG", *lines[1:]], "line 1: .*no class"),
        (None, "is missing"),
    ],
)
def test_a_faulty_label_file_is_explained(tmp_path, edit, message):
    write_tiny_imagenet(tmp_path)
    path = tmp_path / "val" / "val_annotations.txt"
    lines = path.read_text().splitlines()
    path.unlink()
    if edit:
        write(path, "\n".join(edit(lines)))
    with pytest.raises(DataError, match=f"val_annotations.txt.*{message}"):
        open_dataset(tmp_path)


def test_strays_loops_and_a_class_missing_from_val_shift_no_label(tmp_path):
    write_class_folders(tmp_path, train=2, val=1)
    shutil.rmtree(tmp_path / "val" / "ant")
    for stray in (".ipynb_checkpoints/0.png", "__MACOSX/0.png", "bee/._0.png", "bee/notes.txt"):
        write(tmp_path / "train" / stray, encode(pixels(0)))
    (tmp_path / "train" / "cat" / "again").symlink_to(".")
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("ant", "bee", "cat")
    assert dataset.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert dataset.val.labels.tolist() == [1, 2]


def test_a_validation_class_must_be_a_training_class(tmp_path):
    write_class_folders(tmp_path, train=1, val=1)
    (tmp_path / "val" / "cat").rename(tmp_path / "val" / "dog")
    with pytest.raises(DataError, match="'dog', which has no training images"):
        open_dataset(tmp_path)
