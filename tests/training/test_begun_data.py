"""What a run keeps of its data when it is continued."""

import dataclasses
import json
import shutil

import imagecodecs
import numpy as np
import pytest

import resnet_jax
from input_pipeline.fingerprint import Seen, digests, fingerprint
from input_pipeline.layouts import find_images
from input_pipeline.layouts.classes import assemble
from input_pipeline.pack import pack
from resnet_jax.config import override, settings
from resnet_jax.errors import InputError
from resnet_jax.training.begun_data import require_unseen_validation
from resnet_jax.training.data import find_dataset
from resnet_jax.training.record import RunRecord
from resnet_jax.training.selection import choose_images
from tests.datasets import encode, pixels, write, write_class_folders
from tests.training.small import small_config


def record_of(config, dataset):
    dataset = choose_images(config, dataset)
    splits = {"training": fingerprint(dataset.train), "validation": fingerprint(dataset.val)}
    data = {f"{split} {k}": v for split, parts in splits.items() for k, v in parts.items()}
    fields = (settings(config), dataset.classes, len(dataset.train), "")
    return RunRecord(*fields, data=data, seen=Seen.of(dataset), held_out=dataset.held_out)


def names(dataset):
    return dataset.classes, dataset.train.records.names, dataset.val.records.names


@pytest.mark.parametrize(
    ("folders", "reading"),
    [
        (("Training", "Testing"), "train=Training"),
        (("trainset", "testset"), "none"),
        (("train_1", "train_2", "val"), "train=train_2,val=val"),
        (("train", "val", "extra"), "train=train,val=val"),
    ],
)
def test_a_run_keeps_the_splits_and_images_that_it_began_with(tmp_path, folders, reading):
    write_class_folders(tmp_path, **dict.fromkeys(folders, 4))
    config = small_config(data__path=str(tmp_path))
    then = find_dataset(override(config, {"data.splits": reading}))
    begun = record_of(config, then)
    for folder in folders:
        write(tmp_path / folder / "ant" / "no ending", encode(pixels(0)))
    now = find_dataset(config, begun)
    assert names(now) == names(then)
    assert sum(one.files for one in now.unused) + len(now.train) + len(now.val) == 13 * len(folders)


@pytest.mark.parametrize("known", [1000, 20])
def test_a_new_run_holds_out_nothing_that_its_weights_were_trained_on(tmp_path, monkeypatch, known):
    monkeypatch.setattr("input_pipeline.fingerprint._KNOWN_IMAGES", known)
    rows = [f"{n}.png,{'ab'[n % 2]},{n // 4}" for n in range(120)]
    for n in range(120):
        write(tmp_path / f"{n}.png", encode(pixels(n)))
    table = write(tmp_path / "t.csv", "\n".join(["file,label,who", *rows[:80]]))
    config = small_config(data__path=str(table), data__group="who", data__holdout=0.25)
    earlier = find_dataset(config)
    seen, (_, trained, held) = Seen.of(earlier), names(earlier)
    assert names(find_dataset(config, None, seen)) == names(earlier)

    write(table, "\n".join(["file,label,who", *rows]))
    config = override(config, {"data.holdout": 0.4})
    assert set(trained) & set(names(find_dataset(config))[2])
    now = find_dataset(config, None, seen)
    assert set(held) <= set(names(now)[2]) - set(trained) == set(names(now)[2])
    assert not set(now.train.groups) & set(now.val.groups)
    assert names(find_dataset(config, record_of(config, now))) == names(now)

    folded = find_dataset(override(config, {"data.folds": 2}), None, seen)
    assert [problem.kind for problem in folded.problems] == ["seen-by-weights"]
    write(table, "\n".join(["file,label,who", *(r for r in rows if r.split(",")[0] in trained)]))
    with pytest.raises(InputError, match="Start from other weights"):
        find_dataset(config, None, seen)


def test_a_run_keeps_its_held_out_images_when_files_move(tmp_path):
    root = write_class_folders(tmp_path, own=20) / "own"
    config = small_config(data__path=str(root), data__holdout=0.3)
    begun = record_of(config, then := find_dataset(config))
    held = {then.val.source(n).stored() for n in range(len(then.val))}
    for old, new in (("ant", "x"), ("bee", "ant"), ("x", "bee")):
        (root / old).rename(root / new)
    for seed in range(100, 120):
        write(root / "cat" / f"{seed}.png", encode(pixels(seed)))
    now = find_dataset(config, begun)
    assert {now.val.source(n).stored() for n in range(len(now.val))} == held
    assert len(now.train) == 80 - 18
    require_unseen_validation(begun, record_of(config, now), config)
    older = dataclasses.replace(begun, seen=None)
    with pytest.raises(InputError, match="no record of which"):
        require_unseen_validation(older, record_of(config, find_dataset(config, older)), config)


@pytest.mark.parametrize("knows_its_images", [True, False])
@pytest.mark.parametrize(
    ("change", "leaks"),
    [({"data.holdout": 0.5}, True), ({"data.holdout": 0.1}, False), ({"data.folds": 2}, True)],
)
def test_no_change_validates_on_what_was_trained_on(small_set, change, leaks, knows_its_images):
    config = small_config(data__path=str(small_set / "train"), data__holdout=0.3)
    begun = record_of(config, find_dataset(config))
    begun = begun if knows_its_images else dataclasses.replace(begun, seen=None)
    config = override(config, change | ({"data.fold": 0} if "data.folds" in change else {}))
    wanted = record_of(config, find_dataset(config, begun))
    if leaks:
        with pytest.raises(InputError, match="already trained on"):
            require_unseen_validation(begun, wanted, config)
    else:
        require_unseen_validation(begun, wanted, config)


def test_a_holdout_that_cannot_apply_is_refused(small_set, tmp_path):
    config = small_config(data__path=str(small_set / "train"), data__holdout=0.3)
    pack(find_dataset(config), tmp_path / "packed", workers=1)
    packed = override(config, {"data.path": str(tmp_path / "packed")})
    assert len(find_dataset(packed).val) == 12  # the share that it was packed with
    for change in ({"data.holdout": 0.5}, {"data.path": str(small_set)}, {"data.splits": "none"}):
        with pytest.raises(InputError, match="cannot apply"):
            find_dataset(override(packed, change))


def test_after_a_change_of_labels_earlier_epochs_are_not_best(cli, copy, small_set, tmp_path):
    root = shutil.copytree(small_set, tmp_path / "set")
    for old, new in (("ant", "x"), ("bee", "ant"), ("cat", "bee"), ("x", "cat")):
        (root / "val" / old).rename(root / "val" / new)
    config = override(copy, {"data.path": str(root), "epochs": 4})
    result = resnet_jax.train(config, accept_changes=True)
    assert result.best.epoch == 4
    assert result.best.val_acc < max(row.val_acc for row in result.history)
    score = json.loads(cli("evaluate", config.workdir, "--data", root, "--json")[1])
    assert score["loss"] == pytest.approx(result.best.val_loss, rel=1e-4)

    shutil.copy(root / "train/ant/0.png", root / "val/ant/moved.png")
    with pytest.raises(InputError, match="already trained on"):
        resnet_jax.train(override(config, {"epochs": 5}), accept_changes=True)


def test_the_pixel_range_goes_from_the_data_to_the_run_and_its_export(cli, finished, tmp_path):
    """The same pictures in 12 bits train to the very same weights as in 8."""
    config, result, _ = finished
    source = find_dataset(config)
    for split in (source.train, source.val):
        for n, name in enumerate(split.records.names):
            deep = imagecodecs.png_encode(16 * np.uint16(split.load(n)[1]))
            write(tmp_path / "deep" / name, deep)
    changes = {"data.path": str(tmp_path / "deep"), "workdir": "run", "data.pixel_range": "0,4095"}
    assert resnet_jax.train(override(config, changes)).best.val_loss == result.best.val_loss
    assert cli("export", "run", "deep.safetensors")[0] == 0
    write(tmp_path / "dim.png", imagecodecs.png_encode(16 * np.uint16(pixels(0) // 8)))
    write(tmp_path / "dim8.png", encode(pixels(0) // 8))
    answers = json.loads(cli("predict", "deep.safetensors", "dim.png", "dim8.png", "--json")[1])
    deep, plain = ([g["probability"] for g in one["top"]] for one in answers["predictions"])
    assert deep == pytest.approx(plain, rel=1e-5)


def test_only_a_new_run_keeps_identical_images_together(tmp_path):
    for n in range(40):
        write(tmp_path / "ab"[n % 2] / f"{n}.png", encode(pixels(n % 20)))
    config = small_config(data__path=str(tmp_path), data__holdout=0.3)

    def in_both(dataset):
        return set(digests(dataset.train)) & set(digests(dataset.val))

    old = assemble(find_images(tmp_path), 0.3)
    assert in_both(old)
    kept = find_dataset(config, record_of(config, old))
    assert (names(kept), kept.joins_identical) == (names(old), False)
    new = find_dataset(config)
    assert not in_both(new)
    begun = dataclasses.replace(record_of(config, new), joins_identical=new.joins_identical)
    assert names(find_dataset(config, begun)) == names(new)


def patients_table(folder, count):
    """Image n is of patient n modulo 12."""
    for n in range(count):
        write(folder / f"{n}.png", encode(pixels(n)))
    rows = "".join(f"{n}.png,P{n % 12},{n / 8}\n" for n in range(count))
    return str(write(folder / "t.csv", f"file,patient,size\n{rows}"))


def patients_of(split):
    return {int(name[:-4]) % 12 for name in split.records.names}


def test_new_images_of_a_held_out_patient_are_held_out(tmp_path):
    config = small_config(data__path=patients_table(tmp_path, 24), data__group="patient")
    begun = record_of(config, then := find_dataset(config))
    patients_table(tmp_path, 48)
    now = find_dataset(config, begun)
    assert patients_of(now.val) == patients_of(then.val) == set(range(12)) - patients_of(now.train)


def test_a_packed_table_keeps_its_labels_and_its_folds_by_patient(tmp_path):
    config = small_config(data__path=patients_table(tmp_path / "set", 36), data__group="patient")
    pack(source := find_dataset(config), tmp_path / "packed")
    packed, folds = find_dataset(override(config, {"data.path": str(tmp_path / "packed")})), []
    for fold in range(3):
        own = override(config, {"data.folds": 3, "data.fold": fold})
        ours, theirs = choose_images(own, packed), choose_images(own, source)
        assert (ours.task, names(ours)) == ("regression", names(theirs))
        assert ours.val.labels.tolist() == [[int(n[:-4]) / 8] for n in ours.val.records.names]
        assert not patients_of(ours.train) & patients_of(ours.val)
        folds += ours.val.records.names
    assert sorted(folds) == sorted(source.train.records.names)
    with pytest.raises(InputError, match="groups by patient"):
        choose_images(override(own, {"data.folds": 20}), packed)
