"""Which images `evaluate` scores."""

import dataclasses
import shutil

import pytest

from input_pipeline import fingerprint
from input_pipeline.fingerprint import Seen, index_fingerprint
from input_pipeline.layouts import find_images, open_dataset
from input_pipeline.pack import pack
from resnet_jax.errors import InputError
from resnet_jax.inference.choose import choose_images
from resnet_jax.weights.pretrained import Holdout
from tests.datasets import encode, pixels, write, write_class_folders


def trained_on(dataset, weights):
    holdout = Holdout(0.3, index_fingerprint(dataset.val)["file names"])
    names = {"classes": dataset.classes, "class_names": dataset.classes}
    return dataclasses.replace(weights, **names, holdout=holdout, seen=Seen.of(dataset))


def contents(split):
    return {split.source(n).stored() for n in range(len(split))}


def scored(folder, trained, asked=None):
    return contents(choose_images(find_images(folder), trained, asked)[0])


@pytest.fixture(params=["all are known", "a sample of those trained on", "a sample of both"])
def own(request, tmp_path, narrow, monkeypatch):
    if "sample" in request.param:
        monkeypatch.setattr(fingerprint, "_KNOWN_IMAGES", 10)
    if "both" in request.param:
        monkeypatch.setattr(fingerprint, "KNOWN_HELD_OUT", 7)
    root = write_class_folders(tmp_path, own=14) / "own"
    dataset = open_dataset(root, holdout=0.3)
    return root, contents(dataset.val), trained_on(dataset, narrow)


def test_of_its_own_set_only_what_was_held_out_is_scored(own, tmp_path):
    root, held, trained = own
    assert (len(held), scored(root, trained)) == (12, held)
    assert len(scored(root, trained, "train") - held) == 30
    (root / "bee").rename(root / "BEE")  # which changes the holdout that names would give
    shutil.copytree(root / "ant", tmp_path / "one" / "ant")
    for folder, count in ((root, 12), (tmp_path / "one", 4)):
        found = scored(folder, trained)
        assert found <= held
        assert len(found) == count or trained.seen.validated_share < 1


def test_other_images_under_the_same_names_are_all_scored(own):
    root, _, trained = own
    for seed, path in enumerate(root.glob("*/*.png"), start=1000):
        write(path, encode(pixels(seed)))
    assert len(scored(root, trained)) == 42


def test_training_images_are_known_under_any_name(own, tmp_path):
    root, held, trained = own
    for path in root.glob("*/*.png"):
        if path.read_bytes() not in held:
            for folder in ("renamed", "leaky/val", "leaky/train"):
                write(tmp_path / folder / path.parent.name / f"x{path.name}", path.read_bytes())
    with pytest.raises(InputError, match="images that the model was trained on"):
        scored(tmp_path / "renamed", trained)
    with pytest.raises(InputError, match="was trained on the validation split"):
        scored(tmp_path / "leaky", trained)
    _, what = choose_images(find_images(tmp_path / "leaky"), trained, "val")
    assert "30 of its 30 images" in what


def test_a_model_of_a_shrunk_packed_set_knows_the_originals(tmp_path, narrow):
    dataset = open_dataset(write_class_folders(tmp_path, own=14) / "own", holdout=0.3)
    pack(dataset, tmp_path / "packed", short_side=8, workers=1)
    trained = trained_on(open_dataset(tmp_path / "packed"), narrow)
    assert scored(dataset.root, trained) == contents(dataset.val)


def test_a_split_is_scored_by_name_and_training_only_when_asked(tmp_path, narrow):
    root = write_class_folders(tmp_path, narrow.classes, train=3, val=2, test=1)
    assert [len(scored(root, narrow, s)) for s in (None, "train", "val", "test")] == [6, 9, 6, 3]
    assert len(scored(root / "val", narrow)) == 6
    shutil.rmtree(root / "val")
    assert len(scored(root, narrow)) == 3
    with pytest.raises(InputError, match="no labelled val split"):
        scored(root, narrow, "val")
    shutil.rmtree(root / "test")
    shutil.copytree(root / "train", tmp_path.with_name(f"{tmp_path.name}-x") / "seg_train")
    for folder in (root, root / "train", tmp_path.with_name(f"{tmp_path.name}-x")):
        with pytest.raises(InputError, match="--split train"):
            scored(folder, narrow)
        assert len(scored(folder, narrow, "train")) == 9


def test_weights_that_know_only_names_still_find_their_holdout(own):
    root, held, trained = own
    assert scored(root, dataclasses.replace(trained, seen=None)) == held
