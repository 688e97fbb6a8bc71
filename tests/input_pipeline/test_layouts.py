"""Folders of image files, in every arrangement."""

import os
import random
import shutil

import numpy as np
import pytest
import scipy.io

from input_pipeline import index_cache
from input_pipeline.errors import DataError
from input_pipeline.layouts import open_dataset
from input_pipeline.layouts.label_files import classes_from_table
from tests.datasets import (
    WNIDS,
    classes_by_name,
    encode,
    pixels,
    snapshot,
    write,
    write_class_folders,
    write_tiny_imagenet,
)


def val_classes(root):
    dataset = open_dataset(root)
    return classes_by_name(dataset, dataset.val)


def test_tiny_imagenet_as_unzipped(tmp_path):
    truth = write_tiny_imagenet(tmp_path / "tiny-imagenet-200")
    dataset = open_dataset(tmp_path / "tiny-imagenet-200")
    assert (dataset.layout, dataset.classes, dataset.problems) == ("tiny-imagenet", WNIDS, ())
    assert dataset.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert val_classes(tmp_path) == truth  # also from the folder above


def test_the_real_tiny_imagenet(tiny_imagenet_20):
    dataset = open_dataset(tiny_imagenet_20)
    assert np.bincount(dataset.train.labels).tolist() == [500] * 20
    assert np.bincount(dataset.val.labels).tolist() == [50] * 20
    assert val_classes(tiny_imagenet_20)["val_2.JPEG"] == "n04070727"


@pytest.mark.parametrize("keep_text", [True, False])
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copy])
@pytest.mark.parametrize("place", ["{}", "{}/images", "images/{}", "images_folder/{}"])
def test_tiny_imagenet_rearranged(tmp_path, place, transfer, keep_text):
    truth = write_tiny_imagenet(tmp_path)
    for name, wnid in truth.items():
        (folder := tmp_path / "val" / place.format(wnid)).mkdir(parents=True, exist_ok=True)
        transfer(tmp_path / "val" / "images" / name, folder)
    for image in list(tmp_path.glob("train/*/images/*")):
        shutil.move(image, image.parents[1])
    for text in [] if keep_text else list(tmp_path.rglob("*.txt")):
        text.unlink()
    dataset = open_dataset(tmp_path)
    assert (len(dataset.train), dataset.problems) == (6, ())
    assert val_classes(tmp_path) == truth


def test_tiny_imagenet_half_sorted_and_renamed_to_test(tmp_path):
    truth = write_tiny_imagenet(tmp_path)
    (tmp_path / "val" / truth["val_3.JPEG"]).mkdir()
    shutil.move(tmp_path / "val/images/val_3.JPEG", tmp_path / "val" / truth["val_3.JPEG"])
    assert val_classes(tmp_path) == truth
    shutil.rmtree(tmp_path / "test")
    (tmp_path / "val").rename(tmp_path / "test")
    assert val_classes(tmp_path) == truth
    assert "only held-out split" in open_dataset(tmp_path).notes[0]


def write_imagenet(train, val):
    for wnid in WNIDS:
        write(train / wnid / f"{wnid}_1.JPEG", "")
    truth = {f"ILSVRC2012_val_{n + 1:08}.JPEG": WNIDS[k] for n, k in enumerate([2, 0, 1, 1])}
    for name in truth:
        write(val / name, "")
    return truth


def write_solution(folder, truth):
    rows = [f"{name[:-5]},{wnid} 1 2 3 4 {wnid} 5 6 7 8 " for name, wnid in reversed(truth.items())]
    write(folder / "LOC_val_solution.csv", "\n".join(["ImageId,PredictionString", *rows]))


@pytest.mark.parametrize("extra", ["", "imagenet_object_localization_patched2019"])
def test_kaggle_from_every_level_and_from_its_xml_files(tmp_path, extra):
    base = tmp_path / extra / "ILSVRC" / "Data" / "CLS-LOC"
    truth = write_imagenet(base / "train", base / "val")
    write(base / "test" / "ILSVRC2012_test_00000001.JPEG", "")
    write(base.parents[1] / "ImageSets" / "CLS-LOC" / "val.txt", "ILSVRC2012_val_00000001 1")
    write_solution(tmp_path, truth)
    for level in (tmp_path, *base.parents[:3], base):
        assert val_classes(level) == truth
    assert open_dataset(tmp_path).layout == "imagenet-kaggle"

    (tmp_path / "LOC_val_solution.csv").unlink()
    with pytest.raises(DataError, match=r"Wanted: Kaggle's LOC_val_solution\.csv"):
        open_dataset(tmp_path)
    for name, wnid in truth.items():
        xml = f"<annotation><object><name>{wnid}</name></object></annotation>"
        write(base.parents[1] / "Annotations" / "CLS-LOC" / "val" / f"{name[:-5]}.xml", xml)
    assert val_classes(tmp_path) == truth


def test_kaggle_with_the_splits_moved_up(tmp_path):
    truth = write_imagenet(tmp_path / "train", tmp_path / "val")
    write_solution(tmp_path, truth)
    (tmp_path / "ILSVRC" / "Data" / "CLS-LOC").mkdir(parents=True)
    assert val_classes(tmp_path) == truth


@pytest.mark.parametrize("table", ["meta.mat", "map_clsloc.txt"])
def test_the_official_archives_go_from_ids_through_wnids(tmp_path, table):
    truth = write_imagenet(tmp_path / "ILSVRC2012_img_train", tmp_path / "ILSVRC2012_img_val")
    data, ids = (
        tmp_path / "ILSVRC2012_devkit_t12" / "data",
        dict(zip(WNIDS, [3, 1, 2], strict=True)),
    )
    lines = "".join(f"{ids[wnid]}\r\n" for wnid in truth.values())
    labels = write(data / "ILSVRC2012_validation_ground_truth.txt", lines)
    with pytest.raises(DataError, match=r"meta\.mat is missing"):
        open_dataset(tmp_path)
    if table == "meta.mat":
        rows = [(number, wnid, 0) for wnid, number in ids.items()] + [(4, "n00001740", 3)]
        fields = [("ILSVRC2012_ID", object), ("WNID", object), ("num_children", object)]
        scipy.io.savemat(data / table, {"synsets": np.array(rows, fields)[:, None]})
    else:
        write(data / table, "".join(f"{wnid} {number} name\n" for wnid, number in ids.items()))
    assert val_classes(tmp_path) == truth
    for text, message in (
        ("1\n4\n1\n1", "line 2: '4' is not"),
        ("1\n2", "has 2 labels"),
        ("1\n" * 5, "5 labels for 4"),
    ):
        write(labels, text)
        with pytest.raises(DataError, match=message):
            open_dataset(tmp_path)


def test_official_archives_that_are_not_fully_unpacked(tmp_path):
    write(tmp_path / "ILSVRC2012_img_train.tar", "")
    with pytest.raises(DataError, match=r"tar -xf ILSVRC2012_img_train\.tar"):
        open_dataset(tmp_path)
    write(tmp_path / "train" / "n01440764.tar", "")
    with pytest.raises(DataError, match="each into a folder of its own"):
        open_dataset(tmp_path)


def test_a_label_file_gives_the_same_index_however_it_was_saved(tmp_path):
    truth, rng = write_tiny_imagenet(tmp_path), random.Random(0)
    for _ in range(200):
        case, form = rng.choice([str, str.upper, str.lower]), rng.choice(["{}", '"{}"', "'{}'"])
        rows = [[name[: rng.choice([-5, None])], wnid, *"0799"] for name, wnid in truth.items()]
        if rng.random() < 0.2:
            rows = [[name, " ".join(rest)] for name, *rest in rows]  # as in Kaggle's file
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
        (None, "with an image's name and its class"),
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


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x.jpg\tsea lion\t1", "sea lion"),
        ('x.jpg "sea lion"', "sea lion"),
        ("x.jpg,A", "A"),
        ("x.jpg,a", "a"),
        ("x.jpg\t\tsea lion", "sea lion"),
        ('"x.jpg\tsea\t0"', "sea"),
        ("x.jpg,,0,0,9,9", None),
        ("x.jpg sea a", None),
        ("x,sea 1 2 3 4 a 1 2 3 4", None),
    ],
)
def test_a_line_gives_its_own_class_or_an_error(tmp_path, line, expected):
    arguments = write(tmp_path / "t", line), ["x.jpg"], ["0", "A", "a", "sea", "sea lion"]
    if expected:
        assert classes_from_table(*arguments) == [expected]
    else:
        with pytest.raises(DataError, match="line 1"):
            classes_from_table(*arguments)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("seg_train/a/0 seg_train/b/0 seg_test/a/0", (2, 1)),
        ("train/a/0 train/b/0 val_set/a/0 test/b/0 test/b/1", (2, 1)),
        ("train/a/0 train/a/1 train/b/0 test/unknown/0 test/unknown/1", (2, 1)),
        ("train/a/0 train/b/0 val/a/0 val/images_folder/a/0 val/images_folder/b/1", (2, 2)),
        ("valid/0 valid/1 invalid/0", (2, 1)),
        ("bullet_train/0 bullet_train/1 test_tube/0 airport/0", (3, 1)),
        ("train_images/0 val_images/0 test_images/0", "no images in class folders"),
        ("set/train/a/0 set/val/a/0 outputs/0", "looks like the data set"),
        ("train/a/0 train/b/0 test/images/val_0", "val_annotations.txt"),
    ],
)
def test_splits_are_never_taken_for_classes_or_passed_over(tmp_path, files, expected):
    for name in files.split():
        write(tmp_path / f"{name}.jpg", "")
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            open_dataset(tmp_path)
    else:
        dataset = open_dataset(tmp_path)
        assert (len(dataset.train), len(dataset.val)) == expected


@pytest.mark.parametrize("link", ["val", "train/dog"])
def test_a_broken_link_is_an_error(tmp_path, link):
    write_class_folders(tmp_path, train=2)
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=f"{link} is a broken link"):
        open_dataset(tmp_path)


def test_a_row_number_is_never_taken_for_a_class(tmp_path):
    images, classes = ["a.jpg", "b.jpg"], ["0", "1", "ant"]
    table = write(tmp_path / "labels.csv", ",file,class\n0,a.jpg,1\nant,5,6,b.jpg")
    assert classes_from_table(table, images, classes) == ["1", "ant"]
    with pytest.raises(DataError, match=r"line 2: b\.jpg has the class '7'"):
        classes_from_table(write(table, "0,a.jpg,1\n1,b.jpg,7"), images, classes)


def test_strays_loops_and_a_class_missing_from_val_shift_no_label(tmp_path):
    write_class_folders(tmp_path, train=2, val=1)
    shutil.rmtree(tmp_path / "val" / "ant")
    for stray in (".ipynb_checkpoints/0.png", "__MACOSX/0.png", "bee/._0.png", "bee/notes.txt"):
        write(tmp_path / "train" / stray, encode(pixels(0)))
    for name, target in {"again": ".", "up": "..", "top": "../..", "self": "self"}.items():
        (tmp_path / "train" / "cat" / name).symlink_to(target)
    os.mkfifo(tmp_path / "train" / "cat" / "pipe.png")
    (tmp_path / "train" / "ant").rename(tmp_path / "elsewhere")
    (tmp_path / "train" / "ant").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "train" / "bat").mkdir()
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("ant", "bee", "cat")
    assert dataset.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert dataset.val.labels.tolist() == [1, 2]
    assert [problem.kind for problem in dataset.problems] == ["empty-class"] * 2


def test_a_validation_class_must_be_a_training_class(tmp_path):
    write_class_folders(tmp_path, train=1, val=1)
    (tmp_path / "val" / "cat").rename(tmp_path / "val" / "dog")
    with pytest.raises(DataError, match="'dog', with no training images"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_a_set_without_splits_holds_out_a_share_of_each_class(tmp_path, seed):
    rng = random.Random(seed)
    sizes = {"10": rng.randrange(2, 60), "2": 1, "Data": 40, "train": rng.randrange(2, 60)}
    for name, size in sizes.items():
        for number in range(size):
            write(tmp_path / "set" / name / f"{number}.jpg", "")
    dataset = open_dataset(tmp_path / "set", holdout=0.25)
    train, val = set(dataset.train.records.names), set(dataset.val.records.names)
    assert dataset.classes == tuple(sizes)
    assert len(train | val) == len(train) + len(val) == sum(sizes.values())
    expected = [min(max(round(size / 4), 1), size - 1) for size in sizes.values()]
    assert np.bincount(dataset.val.labels).tolist() == expected
    assert "25% of each class is held out" in dataset.notes[0]
    assert "so 0.2% of each" in open_dataset(tmp_path / "set", holdout=0.002).notes[0]
    moved = (tmp_path / "set").rename(tmp_path / "moved")
    assert set(open_dataset(moved, holdout=0.25).val.records.names) == val


def test_an_unlabelled_test_folder_is_not_validation(tmp_path):
    write_class_folders(tmp_path, train=10)
    write(tmp_path / "test" / "0.png", "")
    assert len(open_dataset(tmp_path).val) == 3


def test_the_index_is_cached_outside_the_set_and_notices_changes(tmp_path, monkeypatch):
    root, cache = write_class_folders(tmp_path / "set", train=2, val=1), tmp_path / "cache"
    monkeypatch.setattr(index_cache, "_SETTLED_NS", -1)
    before, first = snapshot(root), open_dataset(root, cache_folder=cache)
    assert snapshot(root) == before

    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert open_dataset(root, cache_folder=cache).train.records == first.train.records
    assert not listed
    (root / "train" / "bee" / "0.png").rename(root / "train" / "cat" / "9.png")
    for name in ("bee", "cat"):
        os.utime(root / "train" / name, (0, 0))  # certainly another time stamp
    assert open_dataset(root, cache_folder=cache).train.labels.tolist() == [0, 0, 1, 2, 2, 2]
    assert [path.name for path in listed] == ["bee", "cat"]

    write(next(cache.iterdir()), '{"cut off')
    assert len(open_dataset(root, cache_folder=cache).train) == 6


def test_a_folder_changed_just_now_is_not_trusted_to_the_cache(tmp_path):
    for expected in ("first", "second"):
        cache = index_cache.IndexCache(tmp_path / "set", tmp_path / "cache")
        assert (
            cache.get("kind", write(tmp_path / "f", "").parent, lambda _, e=expected: e) == expected
        )
        cache.save()
