"""Several labels, regression, balancing and the best epoch."""

import dataclasses
import json

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.special import expit, huber, log_softmax
from sklearn import metrics

import resnet_jax
from input_pipeline.layouts import open_dataset
from input_pipeline.loader import Loader, LoaderSettings
from input_pipeline.targets import TargetScale
from resnet_jax.config import AugmentConfig, EarlyStoppingConfig, override
from resnet_jax.errors import InputError, Interrupted
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.recipes import load_recipe
from resnet_jax.sweep.members import Options, expand
from resnet_jax.sweep.page import sweep_document
from resnet_jax.sweep.run import sweep
from resnet_jax.training import augment, evaluate, finetune, resume
from resnet_jax.training.checkpoint import Checkpoints
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.history import best_epoch, resolve_best_by, should_stop_early
from resnet_jax.training.objective import Objective, normalize_images
from resnet_jax.training.preemption_sync import PreemptionSync
from resnet_jax.training.state import TrainState
from resnet_jax.training.trained import load_pretrained
from resnet_jax.weights.file import read_weights, write_weights
from tests.datasets import encode, write
from tests.training.small import history_of, rows_of
from tests.training.test_augment import PLAIN, augmenter
from tests.training.test_custom_parts import config_with, squared


class Colour(nn.Module):
    """Linear in one pixel at the left edge, so NumPy can follow it."""

    outputs: int
    dtype: type

    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(self.outputs, name="head")(images[:, images.shape[1] // 2, 0])


def outputs_of(params, images):
    return images[:, images.shape[1] // 2, 0] @ params["head"]["kernel"] + params["head"]["bias"]


@pytest.mark.parametrize(
    ("task", "weighted", "loss"),
    [
        ("classes", True, None),
        ("multilabel", True, None),
        ("regression", False, None),
        ("multilabel", True, squared),
    ],
)
def test_a_mixed_and_smoothed_step_in_microbatches_on_two_devices(
    task, weighted, loss, monkeypatch
):
    share = 0.3  # drawing it takes seconds to compile
    monkeypatch.setattr(augment, "_partner_weights", lambda *_: np.full((16, 16), share, "f"))
    changes = {"batch_size": 8, "label_smoothing": 0.2, "optimizer__accumulate": 2}
    config, rng = (
        config_with(Colour, loss=loss, augment__mixup=2.0, **changes),
        np.random.default_rng(0),
    )
    images = rng.integers(0, 256, (8, 1, 1, 3), np.uint8).repeat(16, 1).repeat(16, 2)
    labels = {
        "classes": rng.integers(0, 3, 8, np.int32),
        "multilabel": np.float32(rng.random((8, 3)) < 0.4),
        "regression": 2 * rng.standard_normal((8, 3), np.float32),
    }[task]
    weights = rng.uniform(0.2, 5, labels.shape).astype(np.float32)
    step = TrainStep(config, 3, data_mesh(8), objective=Objective(task, weighted))
    state = step.shard(initial := step.initial_state())
    batch = step.repeated((images, labels, weights)[: 2 + weighted])
    found = float(step.compile(state)(state, step.constant_rate(0), batch).latest.loss)

    def mixed(x):
        return (1 - share) * x + share * np.roll(x, 1, axis=0)

    z = outputs_of(initial.params, mixed(np.asarray(normalize_images(images))))
    if loss:
        smoothed = 0.8 * mixed(weights * labels) / mixed(weights) + 0.1
        expected = mixed(weights).mean(axis=1) * ((z - smoothed) ** 2).sum(axis=1)
    elif task == "classes":
        expected = -(
            mixed(weights[:, None] * (0.8 * np.eye(3)[labels] + 0.2 / 3)) * log_softmax(z, 1)
        ).sum(1)
    elif task == "multilabel":
        yes, no = (mixed(weights * (0.8 * y + 0.1)) for y in (labels, 1 - labels))
        expected = -yes * np.log(expit(z)) - no * np.log(expit(-z))
    else:
        expected = huber(1, z - mixed(labels))
    assert found == pytest.approx(expected.mean(), rel=1e-4)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Wide images whose colour lies outside their centre square, and labels that follow it."""
    folder, rng = tmp_path_factory.mktemp("table"), np.random.default_rng(0)
    colours, lines = rng.integers(0, 256, (61, 3)), ["file,split,mass,tiny,red,green"]
    for number, (red, green, blue) in enumerate(colours):
        image = np.zeros((8, 32, 3), np.uint8)
        image[:, :11] = image[:, -11:] = red, green, blue
        write(folder / f"{number}.png", encode(image))
        values = f"{3e6 + 1000.5 * red},{1e-6 * blue:.6f},{int(red > 190)},{int(green > 100)}"
        lines.append(f"{number}.png,{'train' if number < 48 else 'val'},{values}")
    return write(folder / "labels.csv", "\n".join(lines))


def config_for(table, workdir, target, **changes):
    changes = {"data__crop": "squash", "optimizer__lr": 0.3, "data__workers": 1} | changes
    return config_with(
        Colour, data__path=str(table), data__target=target, workdir=str(workdir), **changes
    )


def validated(trained, table, columns):
    """The true values, and the outputs for pixels that Pillow has prepared."""
    pictures = [Image.open(table.parent / f"{number}.png") for number in range(48, 61)]
    fit = ImageOps.pad if trained.preprocessing.letterbox else Image.Image.resize
    images = np.stack([fit(picture, (16, 16), Image.Resampling.BILINEAR) for picture in pictures])
    true = np.loadtxt(table, delimiter=",", skiprows=49, usecols=columns)
    return true, np.asarray(trained.model().apply(trained.variables, normalize_images(images)))


def test_a_regression_learns_any_scale_resumes_exactly_and_exports_its_units(
    table, tmp_path, monkeypatch, capsys
):
    whole, broken = (config_for(table, tmp_path / name, "mass,tiny", epochs=4) for name in "ab")
    result, said = resnet_jax.train(whole), capsys.readouterr().err
    assert all(words in said for words in ("regression of mass, tiny", "whole and squashed", "MAE"))
    assert (result.task, result.best_by, "top-1" in said) == ("regression", "loss", False)
    assert result.best.val_r2 > 0.9
    assert float(rows_of(tmp_path / "a")[-1]["val_mae"]) == pytest.approx(
        result.history[-1].val_mae
    )

    write_weights(load_pretrained(result.workdir, build=Colour), tmp_path / "w.safetensors")
    trained = read_weights(tmp_path / "w.safetensors", build=Colour)
    true, values = validated(trained, table, (2, 3))
    assert (trained.task, trained.preprocessing.squash) == ("regression", True)
    assert result.best.val_r2 == pytest.approx(metrics.r2_score(true, values), abs=0.002)
    assert result.best.val_mae == pytest.approx(metrics.mean_absolute_error(true, values), rel=0.03)

    votes = iter([False] * 3 + [True])
    with monkeypatch.context() as patch:
        patch.setattr(PreemptionSync, "vote", lambda *_, **__: (next(votes), False))
        with pytest.raises(Interrupted):
            resnet_jax.train(broken)
    continued = resnet_jax.train(broken).history
    assert [(r.train_loss, r.val_mae) for r in continued] == [
        (r.train_loss, r.val_mae) for r in result.history
    ]


def test_a_sweep_over_several_labels_ranks_by_its_metric(table, tmp_path):
    config = config_for(
        table, tmp_path, "red,green", epochs=2, data__balance="loss", data__crop="letterbox"
    )
    members = expand(override(config, {"best_by": "macro_f1"}), {"optimizer.lr": [1e-6, 0.3]})
    result = sweep(members, tmp_path, Options(strategy="vectorised"))
    trained = load_pretrained(str(tmp_path / "members" / "1"), build=Colour)
    true, logits = validated(trained, table, (4, 5))
    best = result.members[1]
    assert (trained.task, result.best_by, result.best_member) == ("multilabel", "macro_f1", 1)
    assert best.val_macro_f1 == pytest.approx(
        100 * metrics.f1_score(true, logits > 0, average="macro")
    )
    assert best.val_auc == pytest.approx(100 * metrics.roc_auc_score(true, logits))
    assert f"macro F1 {best.val_macro_f1:.2f}%" in sweep_document(result).verdicts[0]
    assert "val_macro_f1" in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize("changes", [{"data__balance": "loss"}, {"best_by": "auc"}])
def test_settings_for_classes_are_refused_for_numbers(table, tmp_path, changes):
    with pytest.raises(InputError, match=r"data\.task=classes"):
        resnet_jax.train(config_for(table, tmp_path / "run", "mass", **changes))
    assert not (tmp_path / "run").exists()


def test_many_classes_are_scored_without_their_logits(small_set):
    dataset, classes = open_dataset(small_set), evaluate.AUC_CLASSES + 1
    step = TrainStep(config_with(Colour, optimizer__accumulate=2), classes, data_mesh(8))
    kernel = np.float32(np.eye(3, classes)[[0, 2, 1]] - np.arange(classes) / 1000)
    params = {"head": {"kernel": kernel, "bias": np.zeros(classes, np.float32)}}
    variables = jax.device_put({"params": params, "batch_stats": {}}, step.replicated)
    dataset = dataclasses.replace(dataset, val=dataset.val.select(np.r_[:7, 10:14]))
    found = step.compile_evaluation()(variables, Loader(dataset, LoaderSettings(8, 16)))
    images = np.stack([dataset.val.load(index)[1] for index in range(11)])
    logits, labels = outputs_of(params, np.asarray(normalize_images(images))), dataset.val.labels
    expected = {
        "top1": metrics.accuracy_score(labels, logits.argmax(1)),
        "top5": metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(classes)),
        "balanced_accuracy": metrics.recall_score(
            labels, logits.argmax(1), labels=[0, 1, 2], average="macro"
        ),
        "macro_f1": metrics.f1_score(labels, logits.argmax(1), average="macro"),
    }
    assert (found.images, "auc" in found.scores) == (11, False)
    assert {name: found.scores[name] for name in expected} == pytest.approx(expected)


def test_our_networks_hold_the_units_in_their_head_and_fine_tune_from_there(narrow):
    scale = TargetScale((5e6, -2, 0), (1e4, 0.5, 1e-6))
    trained = dataclasses.replace(narrow, task="regression").in_units(scale)
    before, after = (one.variables["params"] for one in (narrow, trained))
    features = np.random.default_rng(0).random((4, 1, 1, 32))
    expected = outputs_of(before, features) * scale.deviation + scale.mean
    np.testing.assert_allclose(outputs_of(after, features), expected, rtol=1e-4)

    new = {"params": {"head": "new"}}
    again = finetune.start_from(trained, new, trained.classes, "regression", scale)["params"]
    np.testing.assert_allclose(outputs_of(again, features), outputs_of(before, features), atol=1e-4)
    assert finetune.start_from(trained, new, trained.classes)["params"]["head"] == "new"


def test_finetunes_best_epoch_is_not_the_one_that_ignores_a_rare_class():
    rows = zip(history_of([95, 90, 95]), (50, 88, 50), (0.3, 0.4, 0.2), strict=True)
    history = [dataclasses.replace(r, val_balanced_accuracy=b, val_loss=x) for r, b, x in rows]
    rule, patience = load_recipe("finetune").best_by, EarlyStoppingConfig(2)
    assert best_epoch(history, resolve_best_by(rule, "classes")).epoch == 2
    assert best_epoch(history, resolve_best_by(rule, "regression")).epoch == 3
    stops = [should_stop_early(history, patience, 0, by) for by in ("top1", rule, "loss")]
    assert stops == [True, False, False]


def test_a_run_keeps_its_rule_unless_a_change_is_accepted(copy, tmp_path):
    saved = Checkpoints(tmp_path / "run").newest_record()
    older = dataclasses.replace(
        saved, settings={k: v for k, v in saved.settings.items() if k != "best_by"}
    )
    config = override(copy, {"epochs": 4, "best_by": "auc"})
    wanted = dataclasses.replace(saved, settings=saved.settings | {"best_by": "auc"}, best_by="auc")

    def continued(record):
        changes, state = resume._changes(record, wanted), TrainState({}, {}, {}, np.int32(15))
        return list(changes), resume._continued(state, record, wanted, config, changes).record

    changes, record = continued(older)
    assert (changes, record.best_by, record.best) == ([], "top1", saved.best)
    assert continued(record)[1].best_by == "top1"
    changes, record = continued(saved)
    assert (changes, record.best_by, record.best) == (["best_by"], "auc", None)
    assert json.loads((tmp_path / "run/config.json").read_text())["resolved"]["best_by"] == "top1"


@pytest.mark.parametrize(
    ("flip", "turn", "kinds"), [(True, False, 2), (False, True, 4), (True, True, 8)]
)
def test_flips_and_turns_give_each_orientation_equally_often(flip, turn, kinds):
    run, seen = augmenter(AugmentConfig(vertical_flip=flip, quarter_turns=turn), 2), []
    forms = [
        np.rot90(x, k, (1, 2))
        for k in range(1 + 3 * turn)
        for x in (PLAIN, PLAIN[:, ::-1])[: 1 + flip]
    ]
    for step in range(100):
        seen.append(np.isclose(run(step).images, forms, atol=1e-5).all(axis=(2, 3, 4)))
    assert (np.sum(seen, axis=1) == 1).all()
    np.testing.assert_allclose(np.mean(seen, axis=(0, 2)), 1 / kinds, atol=0.05)
