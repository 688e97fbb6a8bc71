"""Which rows, columns and groups of a label table `evaluate` takes."""

import dataclasses

import numpy as np
import pytest

from input_pipeline.fingerprint import Seen, index_fingerprint
from input_pipeline.index import LabelColumns
from input_pipeline.layouts import open_dataset
from resnet_jax.errors import InputError
from resnet_jax.inference.choose import choose_images
from resnet_jax.inference.reading import find_labelled
from resnet_jax.weights.file import read_weights, write_weights
from resnet_jax.weights.pretrained import Holdout
from tests.datasets import encode, pixels, write, write_class_folders


@pytest.fixture
def table(tmp_path):
    """Images 0 and 23 are identical."""
    for n in range(24):
        write(tmp_path / f"images/{n:02}.png", encode(pixels(n % 23)))

    def table(name="labels.csv", **columns):
        cells = [
            [f"{n:02}.png", *(str(c[n % len(c)]) for c in columns.values())] for n in range(24)
        ]
        return str(write(tmp_path / name, "\n".join(map(",".join, [["file", *columns], *cells]))))

    return table


def chosen(data, trained, split=None, **given):
    given = {f"data.{key}": value for key, value in given.items()}
    return choose_images(find_labelled(str(data), given, lambda: trained), trained, split)[0]


def test_an_export_knows_its_target_groups_and_held_out_images(table, narrow, tmp_path):
    path = table(label="xy", kind="abc", who=np.arange(24) // 3)
    val = open_dataset(path, holdout=0.3, columns=LabelColumns("kind", group="who")).val
    holdout = Holdout(0.3, index_fingerprint(val)["file names"])
    write_weights(
        dataclasses.replace(narrow, columns=("kind", "who"), holdout=holdout), tmp_path / "w"
    )
    trained = read_weights(tmp_path / "w")
    split = chosen(path, trained)
    assert (split.records.names, split.labels.tolist()) == (val.records.names, val.labels.tolist())
    assert len(set(split.groups)) == len(split) / 3
    assert len(chosen(path, trained, "train")) == 24 - len(val)

    new = table("new.csv", answer="cb", split=["val", "test", "test"])
    with pytest.raises(InputError, match=r"no column 'kind'.*--target"):
        chosen(new, trained)
    split = chosen(new, trained, "test", target="answer")
    assert (split.labels.tolist(), split.groups) == ([2 - n % 2 for n in range(24) if n % 3], None)
    with pytest.raises(InputError, match="no column 'who'"):
        chosen(new, trained, target="answer", group="who")
    assert len(chosen(write_class_folders(tmp_path / "folders", "abc", val=2), trained)) == 6


def test_a_group_that_was_trained_on_is_left_out_or_named(table, narrow, tmp_path):
    path = table(kind="abc", who=np.arange(24) // 3)
    dataset = open_dataset(path, holdout=0.3, columns=LabelColumns("kind"))
    trained = dataclasses.replace(narrow, columns=("kind", "who"), seen=Seen.of(dataset))
    found = find_labelled(path, {}, lambda: trained)
    assert "share their who with a training image" in choose_images(found, trained)[1]

    for n in range(3):
        write(tmp_path / f"images/new{n}.png", encode(pixels(100 + n)))
    rows = f"file,kind,who\n{dataset.train.records.names[0]},a,1\n"
    write(tmp_path / "later.csv", rows + "new0.png,a,1\nnew1.png,b,2\nnew2.png,c,3")
    assert chosen(tmp_path / "later.csv", trained).records.names == ["new1.png", "new2.png"]


def test_labels_and_targets_are_put_in_the_models_order(table, narrow):
    several = dataclasses.replace(narrow, task="multilabel")
    split = chosen(table(tags=["c", "c;a", ""]), several, target="tags")
    assert split.labels[:3].tolist() == [[0, 0, 1], [1, 0, 1], [0, 0, 0]]
    path = table(c=[1], a=[0, 1], b=[0])
    for trained in (several, dataclasses.replace(narrow, task="regression")):
        assert chosen(path, trained, target="c,a,b").labels[:2].tolist() == [[0, 0, 1], [1, 0, 1]]
        with pytest.raises(InputError, match="a column for each"):
            chosen(path, trained, target="c,a")


def test_a_regression_is_not_scored_on_classes(narrow, small_set):
    with pytest.raises(InputError, match="one class an image"):
        chosen(small_set, dataclasses.replace(narrow, task="regression"))
