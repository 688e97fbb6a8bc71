"""Telling splits from classes, and accounting for every file."""

import os
import random
import re
import shlex

import pytest

from input_pipeline.errors import DataError
from input_pipeline.layouts import find_images, open_dataset, scan
from input_pipeline.layouts.classes import assemble
from tests.datasets import encode, pixels, write, write_tiny_imagenet


def tree(root, folders, each=4):
    """`a/{x,y}` stands for `a/x` and `a/y`."""
    for pattern in folders.split():
        names = [pattern]
        while found := re.search(r"\{(.*?)\}", names[0]):
            names = [n.replace(found[0], one, 1) for n in names for one in found[1].split(",")]
        for name in names:
            for number in range(each):
                write(root / name / f"{number}.jpg", "")
    return root


def counts(dataset):
    return " ".join(dataset.classes), *map(len, dataset.splits.values())


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("{Training,Testing}/{a,b}", ("a b", 8, 8)),
        ("{trainset,testset}/{a,b}", ("a b", 8, 8)),
        ("{TrainSet,ValSet,TestSet}/{a,b}", ("a b", 8, 8, 8)),
        ("{traindata,testing_data}/{a,b}", ("a b", 8, 8)),
        ("{train,dev}/{a,b} eval/a", ("a b", 8, 8, 4)),
        ("{train_1,train_2,val}/{a,b}", ("a b", 16, 8)),
        ("seg_train/seg_train/{a,b} seg_test/seg_test/{a,b} seg_pred/seg_pred", ("a b", 8, 8)),
        ("{train,val}/images/{a,b}", ("a b", 8, 8)),
        ("{a,b}/{train,test}", ("a b", 8, 8)),
        ("{a,b}/{Train,Valid,Test} c/Train", ("a b c", 12, 8, 8)),
        ("train_test/{train,test}/{a,b}", ("a b", 8, 8)),
        ("{bus,train}/{train,test}", ("bus train", 8, 8)),
        ("{a,b} {a,b}/test", ("a b", 8, 8)),
        ("{train,val,holdout}/{a,b}", ("a b", 8, 8, 8)),
        ("{train,val,test_here,test_abroad}/{a,b}", ("a b", 8, 8)),
        ("bullet_train/{a,b} toy_train/{c,d}", ("bullet_train toy_train", 14, 2)),
        ("{bus,car,train}", ("bus car train", 9, 3)),
        ("train_station/{in,out} dev_kit airport", ("airport dev_kit train_station", 13, 3)),
        ("cat/{tabby,siamese} dog/{pug,collie}", ("cat dog", 14, 2)),
        ("{class_1,class_2}", ("class_1 class_2", 6, 2)),
        ("train/{caf\xe9,tea} val/{cafe\u0301,tea}", ("caf\xe9 tea", 8, 8)),
        ("train/{caf\xe9,cafe\u0301,tea} val/{caf\xe9,tea}", ("cafe\u0301 tea", 12, 8)),
    ],
)
def test_splits_are_known_as_people_name_them(tmp_path, folders, expected):
    assert counts(open_dataset(tree(tmp_path, folders))) == expected


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("{A,B}/{cat,dog}", ["A B", "cat dog", "cat dog"]),
        ("{car,plane,train}/{day,night}", ["day night"] * 3 + ["car plane train"]),
        ("{bus,car} train/{diesel,steam}", ["diesel steam", "bus car train"]),
        ("{train,val,extra}/{a,b}", ["a b"] * 3 + ["extra train val"]),
        ("{train,train_augmented,val}/{a,b}", ["a b"] * 3),
        ("{train_1,train_2,val_1,val_2}/{a,b}", ["a b"] * 3),
        ("{train_224,train_512}/{a,b}", ["a b"] * 3),
        ("{learn,val}/{a,b}", ["a b", "a b", "learn val"]),
        ("Dataset/{0,1} Examples", ["0 1", "Dataset Examples"]),
        ("{images_part_1,images_part_2}", ["images_part_1 images_part_2"]),
        ("{train,val}/{images,masks}", ["images masks"]),
        ("{images,masks}/{train,val}", ["images masks"]),
        ("{nut,bolt}/train/good {nut,bolt}/test/{good,broken}", ["bolt nut"]),
        ("learn/{cat,dog} check/{Cat,Dog}", ["check learn", "Cat Dog cat dog", "Cat Dog"]),
        ("train/{a,b} train/val/{a,b}", ["a b val"]),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused_with_a_setting_for_each(
    tmp_path, folders, classes
):
    with pytest.raises(DataError) as refusal:
        open_dataset(tree(tmp_path, folders))
    offered = re.findall(r"--set (.*)", str(refusal.value))
    settings = [shlex.split(text)[0].removeprefix("data.splits=") for text in offered]
    first_splits = [next(iter(find_images(tmp_path, text).splits.values())) for text in settings]
    assert [" ".join(sorted(set(split.classes))) for split in first_splits] == classes


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train=A,val=C", "names C, which is not in"),
        ("train=A,val=A", "uses A twice"),
        ("train=A,val=A/cat", "uses A/cat twice"),
        ("A,B", "must be none, or name folders"),
        ("train=../A", "is not in"),
    ],
)
def test_a_faulty_setting_is_explained(tmp_path, setting, message):
    with pytest.raises(DataError, match=message):
        open_dataset(tree(tmp_path, "{A,B}/{cat,dog}"), splits=setting)


def test_a_test_split_that_validates_must_have_the_training_classes(tmp_path):
    with pytest.raises(DataError, match="'Cat', 'Dog'"):
        open_dataset(tree(tmp_path, "train/{cat,dog} test/{Cat,Dog}"))


def test_a_table_of_labels_is_never_overruled_by_folders(tmp_path):
    root, names = tree(tmp_path / "set", "{x,y}"), [f"{c}/{n}.jpg" for c in "xy" for n in range(4)]
    write(root / "meta.csv", "file,label\n" + "".join(f"{n},{n[0]}!\n" for n in names))
    assert open_dataset(root).classes == ("x", "y")
    write(root / "meta.csv", "file,label\n" + "".join(f"{n},{n[2]}\n" for n in names))
    with pytest.raises(DataError, match=r"labels in .*meta\.csv are not the folders.*--target"):
        open_dataset(root)


def test_content_decides_only_where_the_ending_does_not(tmp_path, monkeypatch):
    root, jpeg = tree(tmp_path, "{a,b}", each=2), encode(pixels(0), "JPEG")
    for name in ("IMG1", "x.jpg_large", "y.heif", "copy.txt", "z.NEF"):
        write(root / "a" / name, jpeg)
    write(root / "a" / "z.jp2", encode(pixels(0), "JPEG2000"))
    write(root / "b" / "BMI", "BMI is no bitmap")
    write(root / "b" / "IM0001", bytes(128) + b"DICM")
    opened, by_content = [], scan.type_by_content
    monkeypatch.setattr(scan, "type_by_content", lambda p: opened.append(p) or by_content(p))
    dataset = open_dataset(root)
    assert len(dataset.train) + len(dataset.val) == 4 + 4
    unknown = {"IMG1", "x.jpg_large", "y.heif", "z.jp2", "BMI", "IM0001"}
    assert sorted(map(os.path.basename, opened)) == sorted(unknown)
    reasons = {(one.path, one.reason.split()[0]): one.files for one in dataset.unused}
    assert reasons == {("a", "not"): 1, ("a", "camera"): 1, ("b", "not"): 1, ("b", "DICOM"): 1}
    assert [problem.kind for problem in dataset.problems] == ["unread-format"] * 2


@pytest.mark.parametrize("link", ["st. bernard", "cat/batch2"])
def test_a_broken_link_is_refused_until_it_is_mounted(tmp_path, link, monkeypatch):
    monkeypatch.setattr("input_pipeline.index_cache._SETTLED_NS", -1)
    root, cache = tree(tmp_path / "set", "{cat,dog}"), tmp_path / "cache"
    (root / link).symlink_to(tmp_path / "mount")
    with pytest.raises(DataError, match=f"{link} is a broken link"):
        open_dataset(root, cache_folder=cache)
    tree(tmp_path, "mount")
    assert sum(counts(open_dataset(root, cache_folder=cache))[1:]) == 12


def test_what_tiny_imagenet_leaves_unused(tmp_path):
    write_tiny_imagenet(tmp_path / "tiny")
    found = {(one.path, one.reason): one.files for one in open_dataset(tmp_path).unused}
    assert found.pop(("tiny/test", "images without labels")) == 1
    assert found.pop(("tiny", "not images")) == 1
    assert [path.rpartition("/")[0] for path, _ in found] == ["tiny/train"] * 3


@pytest.mark.parametrize("level", ["", "val"])
def test_a_download_with_only_its_validation_split_can_be_scored(tmp_path, level):
    truth = write_tiny_imagenet(tmp_path / "whole")
    (tmp_path / "part").mkdir()
    (tmp_path / "whole" / "val").rename(tmp_path / "part" / "val")
    ((name, val),) = find_images(tmp_path / "part" / level).splits.items()
    names = map(os.path.basename, val.records.names)
    assert (name, dict(zip(names, val.classes, strict=True))) == ("val", truth)
    with pytest.raises(DataError, match="no train split"):
        open_dataset(tmp_path / "part" / level)


def test_used_and_unused_files_add_up_to_all_files(tmp_path):
    tops = ["train", "Training", "val", "dev", "test", "train_1", "cat", "dog", "pred", ".git"]
    inner = ["a", "b", "c", "images", "train", "test", "__MACOSX"]
    files = {"0.jpg": b"", "1.PNG": b"", "raw": encode(pixels(0)), "x.txt": b"", ".hidden": b""}
    files |= {"scan.dcm": b"", "LICENSE": b"text"}
    read = 0
    for seed in range(300):
        rng, root = random.Random(seed), tmp_path / str(seed)
        for top in rng.sample(tops, rng.randint(1, 3)):
            for _ in range(rng.randint(1, 6)):
                folder = [top, *rng.choices(inner, [6, 6, 2, 1, 1, 1, 1], k=rng.choice([1, 1, 2]))]
                for name in rng.sample(sorted(files), rng.randint(1, 5)):
                    write(root.joinpath(*folder[: rng.choice([0, 1, *[3] * 8])], name), files[name])
        for setting in (None, "none", f"train={min(os.listdir(root))}"):
            try:
                found = find_images(root, setting)
                dataset = assemble(found, 0.3, always_hold_out=seed % 4 == 0)
            except DataError:
                continue
            used = [name for split in dataset.splits.values() for name in split.records.names]
            assert all(one.files > 0 and (root / one.path).is_dir() for one in dataset.unused)
            total = sum(len(names) for _, _, names in os.walk(root))
            assert len(set(used)) == len(used) == total - sum(u.files for u in dataset.unused), seed
            read += 1
    assert read > 300
