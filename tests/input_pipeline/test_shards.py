"""Parquet, WebDataset, and our own packed layout."""

import io
import json
import re
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline import pack as packing
from input_pipeline.errors import DataError
from input_pipeline.index import Unused
from input_pipeline.layouts import find_images, open_dataset, packed
from input_pipeline.loader import Loader, LoaderSettings
from input_pipeline.pack import pack
from tests.datasets import WNIDS, encode, pixels, write, write_class_folders


def assert_holds(dataset, split, seeds, classes):
    assert [dataset.classes[label] for label in split.labels] == classes
    for index, seed in enumerate(seeds):
        np.testing.assert_array_equal(split.load(index)[1], pixels(seed))


def write_parquet(path, seeds, labels, names=None):
    images = [{"bytes": encode(pixels(seed)), "path": None} for seed in seeds]
    table = pa.table({"image": images, "label": labels})
    if names:
        info = {"info": {"features": {"label": {"names": names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(info)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=2)


@pytest.mark.parametrize("where", ["metadata", "dataset_infos"])
@pytest.mark.parametrize("val", ["validation", "valid"])
def test_parquet_labels_go_through_their_wnids(tmp_path, where, val):
    names = [WNIDS[2], WNIDS[0], WNIDS[1]]
    inside = names if where == "metadata" else None
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", [0, 1, 2], [0, 1, 2], inside)
    write_parquet(tmp_path / "data/train-00001-of-00002-1359a.parquet", [3], [1], inside)
    write_parquet(tmp_path / f"data/{val}-00000-of-00001.parquet", [4, 5], [2, 0], inside)
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [6], [-1], inside)
    if not inside:
        infos = {"tiny": {"features": {"label": {"names": names}}}}
        write(tmp_path / "dataset_infos.json", json.dumps(infos))
    for level in (tmp_path, tmp_path / "data"):
        dataset = open_dataset(level)
        assert (dataset.layout, dataset.classes) == ("parquet", WNIDS)
        assert_holds(dataset, dataset.train, range(4), [names[n] for n in (0, 1, 2, 1)])
        assert_holds(dataset, dataset.val, [4, 5], [names[2], names[0]])


def test_parquet_keeps_the_order_of_other_names_and_holds_out_beside_an_unlabelled_test(tmp_path):
    write_parquet(tmp_path / "train.parquet", range(6), [0, 1, 2] * 2, ["tench", "crane", "crane"])
    write_parquet(tmp_path / "test.parquet", [6], [-1])
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("tench", "crane (1)", "crane (2)")
    assert (len(dataset.train), len(dataset.val)) == (3, 3)


def test_parquet_shards_must_all_be_there_and_agree_on_the_classes(tmp_path):
    write_parquet(tmp_path / "train-00000-of-00294.parquet", range(4), [0, 1] * 2, ["ant", "bee"])
    assert "one of 294 shards" in open_dataset(tmp_path).problems[0].message
    write_parquet(tmp_path / "val.parquet", [4], [0], ["bee"])
    with pytest.raises(DataError, match=r"val\.parquet lists other classes"):
        open_dataset(tmp_path)


def test_parquet_faults(tmp_path, monkeypatch):
    write(tmp_path / "train-0.parquet", "version https://git-lfs")
    with pytest.raises(DataError, match=r"train-0\.parquet cannot be read"):
        open_dataset(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match="the parquet extra"):
        open_dataset(tmp_path)


def write_tar(path, labels, mode="w"):
    with tarfile.open(path, mode) as archive:
        for seed, label in labels.items():
            members = {f"._{seed}.png": b"", f"{seed}.png": encode(pixels(seed))}
            members |= {f"{seed}.json": b"{}"} | ({f"{seed}.cls": label} if label else {})
            for name, data in members.items():
                info = tarfile.TarInfo(f"./{name}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))


def test_webdataset(tmp_path):
    write_tar(tmp_path / "imagenet1k-train-0000.tar", {0: b"10", 1: b"2\n"})
    write_tar(tmp_path / "imagenet1k-train-0001.tar", {2: b"0"})
    val = tmp_path / "imagenet1k-validation-00.tar"
    write_tar(val, {3: b"2", 4: b"10"})
    dataset = open_dataset(tmp_path)
    assert (dataset.layout, dataset.classes) == ("webdataset", ("0", "2", "10"))
    assert_holds(dataset, dataset.train, [0, 1, 2], ["10", "2", "0"])
    assert_holds(dataset, dataset.val, [3, 4], ["2", "10"])

    write_tar(val, {3: b"0"}, "a")  # a key for the second time
    assert open_dataset(tmp_path).val.labels.tolist() == [1, 2, 0]

    whole = val.read_bytes()
    for cut in (512, 1000, 2048):
        val.write_bytes(whole[:cut])
        with pytest.raises(DataError, match=r"validation-00\.tar is truncated"):
            open_dataset(tmp_path)
    write_tar(val, {3: b"2", 4: None})
    with pytest.raises(DataError, match=r"4\.png has no \.cls"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("shard_bytes", [1, 5000, 2**30])
def test_a_packed_set_gives_the_batches_of_its_source(
    small_set, tmp_path, monkeypatch, shard_bytes
):
    monkeypatch.setattr(packing, "SHARD_BYTES", shard_bytes)
    pack(open_dataset(small_set), tmp_path / "out", workers=3)
    settings = LoaderSettings(7, 12, crop="resized")
    source, copy = (Loader(open_dataset(root), settings) for root in (small_set, tmp_path / "out"))
    assert (copy.dataset.layout, copy.dataset.classes) == ("packed", source.dataset.classes)
    np.testing.assert_equal(copy.train_window(0, 12), source.train_window(0, 12))
    np.testing.assert_equal(*([loader.val_batch(n) for n in range(3)] for loader in (copy, source)))


def test_packing_shrinks_only_what_is_larger(tmp_path):
    root = write_class_folders(tmp_path / "set", train=1, val=1)
    write(root / "train" / "ant" / "0.png", encode(np.full((90, 40, 3), (200, 30, 90), np.uint8)))
    pack(open_dataset(root), tmp_path / "out", short_side=20)
    train = open_dataset(tmp_path / "out").train
    np.testing.assert_allclose(train.load(0)[1], np.full((45, 20, 3), (200, 30, 90)), atol=2)
    assert train.load(1)[0] == (root / "train" / "bee" / "0.png").read_bytes()


def test_a_damaged_or_newer_packed_set_is_named(small_set, tmp_path):
    pack(open_dataset(small_set), out := tmp_path / "out")
    shard = out / "train-00000.array_record"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:300] + bytes(600) + whole[900:])
    with pytest.raises(DataError, match=r"train-00000\.array_record is damaged"):
        open_dataset(out).train.load(0)
    shard.write_bytes(whole[:-1])
    with pytest.raises(DataError, match="missing or incomplete"):
        open_dataset(out)
    for text, message in (('{"format_version": 3}', "Upgrade"), ("[1", "is damaged")):
        write(out / packed.MANIFEST, text)
        with pytest.raises(DataError, match=message):
            open_dataset(out)


def write_members(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            data = encode(pixels(data)) if isinstance(data, int) else data
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))


def test_a_shards_labels_are_paired_by_whole_name(tmp_path):
    images = [("a.1.png", 0), ("a.2.png", 1), ("caf\xe9.png", 2), ("b.left.png", 3), ("c.img", 4)]
    labels = [("c.cls", b"4"), ("b.cls", b"3"), ("cafe\u0301.cls", b"2")]
    labels += [("a.2.cls", b"1"), ("a.1.cls", b"0")]
    write_members(shard := tmp_path / "shard-000000.tar", images + labels)
    split = find_images(tmp_path).training.numbered("01234")
    assert split.labels.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal([split.load(n)[1] for n in range(5)], list(map(pixels, range(5))))
    write_members(shard, [("x.png", 0), ("x.png", 1), ("x.cls", b"0"), ("x.cls", b"1")])
    with pytest.raises(DataError, match="cannot be paired"):
        find_images(tmp_path)
    write_members(shard, [("x.1.png", 0), ("x.2.cls", b"0")])
    with pytest.raises(DataError, match=r"x\.1\.png has no \.cls"):
        find_images(tmp_path)


def test_shards_have_three_splits_or_one_and_the_rest_is_counted(tmp_path):
    for name, labels in {"train": [0, 1] * 2, "dev": [0, 1], "testing": [1]}.items():
        write_parquet(tmp_path / "data" / f"{name}-00000-of-00001.parquet", labels, labels)
    write(tmp_path / "README.md", "")
    dataset = open_dataset(tmp_path)
    assert list(map(len, dataset.splits.values())) == [4, 2, 1]
    assert dataset.unused == (Unused(".", 1, "not images"),)
    write_parquet(tmp_path / "data/testing-00000-of-00001.parquet", [0], [-1])
    assert Unused("data", 1, "shards of images without labels") in open_dataset(tmp_path).unused
    (tmp_path / "data/train-00000-of-00001.parquet").unlink()
    assert {n: s.classes for n, s in find_images(tmp_path).splits.items()} == {"val": ["0", "1"]}


def test_parquet_with_several_configurations_is_explained(tmp_path):
    for size, folder in ((2, "160px"), (4, "320px")):
        for split in ("train", "test"):
            path = tmp_path / folder / f"{split}-00000-of-00001.parquet"
            write_parquet(path, range(size), [0, 1] * (size // 2))
    with pytest.raises(DataError, match="2 configurations") as refusal:
        open_dataset(tmp_path)
    setting = str(refusal.value).rpartition("data.splits=")[2].strip("'")
    assert len(open_dataset(tmp_path, splits=setting).train) == 4
    assert len(open_dataset(tmp_path / "160px").train) == 2


@pytest.mark.parametrize("form", ["absolute", "relative", "text"])
def test_parquet_that_holds_paths(tmp_path, form):
    names = [f"images/{seed}.png" for seed in range(4)]
    files = [write(tmp_path / name, encode(pixels(seed))) for seed, name in enumerate(names)]
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    paths = list(map(str, files)) if form == "absolute" else names
    column = paths if form == "text" else pa.array([{"path": path} for path in paths], kind)
    for split, rows in (("train", slice(2)), ("val", slice(2, 4))):
        table = pa.table({"image": column, "label": [0, 1] * 2})[rows]
        pq.write_table(table, tmp_path / f"{split}.parquet")
    dataset = open_dataset(tmp_path)
    assert_holds(dataset, dataset.val, [2, 3], ["0", "1"])
    assert dataset.unused == ()
    files[0].unlink()
    with pytest.raises(DataError, match="holds the paths of its images"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "is_one_split"),
    [
        ("train-0 train-1 train_part2 train-a", True),
        ("train-00000-of-00002-1f2e3d4c train-00001-of-00002-a9b8c7d6", True),
        ("set1k-train-0000 set1k-train-0001", True),
        ("train-0 trainval-0", False),
        ("train train_aug", False),
        ("fold0_train fold1_train", False),
        ("cifar-train-0 mnist-train-0", False),
    ],
)
def test_only_shards_that_differ_in_their_number_are_one_split(tmp_path, names, is_one_split):
    for name in (*names.split(), "val-0"):
        write_tar(tmp_path / f"{name}.tar", {0: b"0", 1: b"1"})
    if is_one_split:
        assert len(open_dataset(tmp_path).train) == 2 * len(names.split())
        return
    with pytest.raises(DataError, match="more than one train split") as refusal:
        open_dataset(tmp_path)
    settings = re.findall(r"data\.splits=([^'\n]*)", str(refusal.value))
    assert [len(open_dataset(tmp_path, splits=text).train) for text in settings] == [2, 2, 4]
