import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from input_pipeline import index_cache, workers
from input_pipeline.errors import DataError
from input_pipeline.index import Files, Split
from input_pipeline.layouts import find_images, identical, open_dataset
from input_pipeline.partition import fold_of_each, held_out
from tests.datasets import write


def split_of(labels, groups):
    names = [f"{n}.jpg" for n in range(len(labels))]
    return Split(Files(Path(), names), np.asarray(labels), groups=groups)


def patients(rng, count, shares=(0.6, 0.25, 0.15)):
    """Of very different sizes, each with mostly one class."""
    groups = np.repeat(np.arange(count), rng.geometric(0.1, count))
    own = rng.choice(len(shares), count, p=shares)[groups]
    labels = np.where(rng.random(len(groups)) < 0.1, 0, own)
    return split_of(np.unique(labels, return_inverse=True)[1], groups)


@pytest.mark.parametrize("count", [150, 1500])
def test_groups_stay_whole_and_classes_in_proportion(count):
    split = patients(np.random.default_rng(count), count)
    totals, is_held = np.bincount(split.labels), held_out(split, 0.2, "classes")
    assert not set(split.groups[is_held]) & set(split.groups[~is_held])
    assert np.bincount(split.labels[is_held]) / totals == pytest.approx(0.2, abs=0.02)
    folds = fold_of_each(split, 3, "classes")
    assert len(set(zip(split.groups, folds, strict=True))) == count
    for fold in range(3):
        assert np.bincount(split.labels[folds == fold]) / totals == pytest.approx(1 / 3, abs=0.04)


def test_few_groups_are_divided_nearly_as_well_as_by_trying_every_way():
    for seed in range(20):
        split = patients(np.random.default_rng(seed), 9, (0.6, 0.4))
        totals = np.bincount(split.labels)

        def faults(is_held, split=split, totals=totals):
            shares = np.bincount(split.labels[is_held], minlength=len(totals)) / totals
            return sum(shares == 1), sum(shares == 0), np.linalg.norm(shares - 0.25)

        ways = itertools.product([False, True], repeat=9)
        best = min(faults(np.array(way)[split.groups]) for way in ways)
        ours = faults(held_out(split, 0.25, "classes"))
        assert ours[:2] == best[:2]
        assert ours[2] < best[2] + 0.06


def test_every_class_with_two_groups_is_on_both_sides():
    groups = np.arange(3000) // 2
    is_held = held_out(split := split_of(groups // 3, groups), 0.1, "classes")
    assert set(np.bincount(split.labels[is_held], minlength=500)) == {2}


def test_single_images_are_held_out_as_without_groups_and_fill_folds_evenly():
    labels = np.random.default_rng(0).integers(0, 40, 200)
    alone = split_of(labels, np.arange(200))
    plain = held_out(split_of(labels, None), 0.1, "classes")
    assert np.array_equal(held_out(alone, 0.1, "classes"), plain)
    folds = fold_of_each(alone, 7, "classes")
    assert np.ptp(np.bincount(folds)) <= 2
    assert all(np.ptp(np.bincount(folds[labels == n], minlength=7)) <= 1 for n in range(40))


def test_rare_labels_and_the_range_of_a_target_reach_both_sides():
    rng, groups = np.random.default_rng(0), np.arange(600) // 3
    labels = (rng.random((600, 3)) < [0.5, 0.2, 0.01]).astype(np.float32)
    is_held = held_out(split_of(labels, groups), 0.1, "multilabel")
    assert labels[is_held].any(axis=0).all()
    assert is_held.mean() == pytest.approx(0.1, abs=0.02)
    values = rng.lognormal(size=(200, 1))[groups]
    is_held = held_out(split_of(values, groups), 0.1, "regression")
    deciles = np.searchsorted(np.quantile(values, np.arange(1, 10) / 10), values[is_held, 0])
    assert np.bincount(deciles).tolist() == [6] * 10


def test_identical_images_are_never_parted_and_few_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "_SETTLED_NS", -1)
    root, read, glimpse = tmp_path / "set", [], identical._glimpses
    monkeypatch.setattr(identical, "_glimpses", lambda files: read.extend(files) or glimpse(files))
    for n in range(60):  # the same in the middle, so only the whole file tells
        write(root / "ab"[n % 2] / f"{n}.jpg", f"{n % 15:02}" + "x" * 9000)
    write(root / "a/alone.jpg", "of another size")

    def contents():
        dataset = open_dataset(root, holdout=0.3, cache_folder=tmp_path / "cache")
        return [{s.source(n).stored() for n in range(len(s))} for s in dataset.splits.values()]

    train, val = contents()
    assert (train & val, len(train | val), len(read)) == (set(), 16, 60)
    assert len(val) in (4, 5, 6)
    assert (contents(), len(read)) == ([train, val], 60)
    os.utime(write(root / "a/0.jpg", "01" + "x" * 9000), (0, 0))
    assert (set.intersection(*contents()), len(read)) == (set(), 120)


def test_processes_find_the_same_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(identical, "_BLOCK", 7)
    monkeypatch.setattr(workers, "START_AFTER_IMAGES", 0)
    for n in range(40):
        write(tmp_path / "ab"[n % 2] / f"{n:02}.jpg", f"{n % 13:02}")
    found = find_images(tmp_path)
    names = found.training.records.names
    sets = [sorted(int(names[n][2:4]) for n in same) for same in identical._identical(found, None)]
    assert sorted(sets) == [list(range(first, 40, 13)) for first in range(13)]


def test_copies_of_one_image_cannot_be_split(tmp_path):
    for n in range(8):
        write(tmp_path / "ab"[n % 2] / f"{n}.jpg", "the same")
    with pytest.raises(DataError, match="identical ones stay together"):
        open_dataset(tmp_path)
