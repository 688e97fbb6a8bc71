"""`evaluate`: how well trained weights do on labelled images."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from input_pipeline.index import Split
from resnet_jax.errors import RunError
from resnet_jax.inference.classifier import classify, log_probabilities
from resnet_jax.weights.pretrained import Preprocessing, PretrainedModel

FORMAT_VERSION = 1
CONFUSED_PAIRS = 50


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


def evaluate(
    trained: PretrainedModel,
    split: Split,
    what: str,
    batch_size: int | None,
    advance: Callable[[], None],
    loss_of: Callable[[Any, Any], Any] | None = None,
) -> Evaluation:
    """The loss is the cross-entropy, unless `loss_of` is a recipe's own."""
    own_loss = loss_of and jax.jit(loss_of)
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
        if own_loss:
            loss += float(
                own_loss(answer[None], np.eye(1, len(answer), label, dtype=np.float32))[0]
            )
        else:
            loss -= float(log_probabilities(trained, answer)[label])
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
