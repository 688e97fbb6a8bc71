"""`evaluate`: how well trained weights do on labelled images."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.fingerprint import fingerprint
from input_pipeline.index import Split
from input_pipeline.layouts import open_for_scoring
from input_pipeline.layouts.classes import Found, Labelled, assemble
from resnet_jax.errors import InputError, RunError
from resnet_jax.inference.classes import match_classes, number_classes
from resnet_jax.inference.classifier import classify
from resnet_jax.models.portable.trained import Preprocessing, Trained
from resnet_jax.runtime import paths
from resnet_jax.training.data import data_folder

FORMAT_VERSION = 1
CONFUSED_PAIRS = 50

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    name: str
    images: int
    top1: float


@dataclass(frozen=True)
class Confusion:
    true: str
    predicted: str
    images: int
    share: float
    """Of the true class's images."""


@dataclass(frozen=True)
class Evaluation:
    images: int
    top1: float
    """A fraction, like `top5`."""
    top5: float
    loss: float
    split: str
    model_classes: int
    """Every one of them competes, also those of which the data has no image."""
    preprocessing: Preprocessing
    classes: list[ClassScore]
    """The weakest first."""
    confused: list[Confusion]
    unreadable: list[str]
    format_version: int = FORMAT_VERSION


def find_images(data: str) -> Found:
    try:
        return open_for_scoring(data_folder(data), paths.cache_root() / "index")
    except DataError as error:
        raise InputError(str(error)) from None


def choose_images(found: Found, trained: Trained, *, by_number: bool = False) -> tuple[Split, str]:
    """Labelled with the model's outputs, and what they are in words."""
    for problem in found.problems:
        if problem.fatal:
            raise InputError(problem.message)
        log.warning(problem.message)
    if found.val is not None:
        chosen, what = found.val, "the validation split"
    elif held := _held_out(found, trained):
        chosen, what = held, "the images that were held out of training"
    else:
        chosen, what = found.train, "all the folder's images, as it has no validation split"
    if not chosen.classes:
        raise InputError(f"{found.root} has no validation images.")
    names = sorted(set(chosen.classes))
    outputs = (
        number_classes(names, trained) if by_number else match_classes(names, trained, found.order)
    )
    return Split(chosen.records, np.array([outputs[c] for c in chosen.classes], np.int32)), what


def evaluate(
    trained: Trained, split: Split, what: str, batch_size: int | None, advance: Callable[[], None]
) -> Evaluation:
    pairs: Counter[tuple[int, int]] = Counter()
    unreadable, loss, top5 = [], 0.0, 0
    answers = classify(trained, split, batch_size)
    for label, answer in zip(split.labels.tolist(), answers, strict=True):
        advance()
        if isinstance(answer, str):
            unreadable.append(answer)
            continue
        likeliest = np.argsort(-answer, kind="stable")[:5].tolist()
        pairs[label, likeliest[0]] += 1
        top5 += label in likeliest
        loss -= float(answer[label])
    if not (images := pairs.total()):
        raise RunError(f"None of the {len(split):,} images can be read. {unreadable[0]}")

    sizes: Counter[int] = Counter()
    for (label, _), count in pairs.items():
        sizes[label] += count
    names = trained.class_names
    classes = [
        ClassScore(label, trained.classes[label], names[label], size, pairs[label, label] / size)
        for label, size in sorted(sizes.items())
    ]
    wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    return Evaluation(
        images,
        sum(pairs[label, label] for label in sizes) / images,
        top5 / images,
        loss / images,
        what,
        len(trained.classes),
        trained.preprocessing,
        sorted(classes, key=lambda score: score.top1),
        [Confusion(names[a], names[b], n, n / sizes[a]) for (a, b), n in wrong[:CONFUSED_PAIRS]],
        unreadable,
    )


def _held_out(found: Found, trained: Trained) -> Labelled | None:
    """If these are the images that the model was trained on, the rest would flatter it."""
    if not trained.holdout or set(found.train.classes) != set(trained.classes):
        return None
    dataset = assemble(found, trained.holdout.share)
    if fingerprint(dataset.val)["file names"] != trained.holdout.file_names:
        log.warning(
            "These are the model's own classes, but not the split that it was validated on. "
            "Images that it was trained on, if there are any here, make the score too high."
        )
        return None
    return Labelled(dataset.val.records, [dataset.classes[n] for n in dataset.val.labels])
