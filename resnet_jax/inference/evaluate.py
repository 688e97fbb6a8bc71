"""`evaluate`: how well trained weights do on labelled images."""

import io
import itertools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from PIL import Image

from input_pipeline.index import Split
from resnet_jax.errors import RunError
from resnet_jax.inference.evaluation import Evaluation, Mistake, largest_errors, worst
from resnet_jax.inference.intervals import intervals
from resnet_jax.inference.predictor import Predictor, link
from resnet_jax.storage import paths
from resnet_jax.training import metrics
from resnet_jax.weights.pretrained import PretrainedModel

_THUMBNAIL = 320

Loss = Callable[[Any, Any], Any]


def outputs_of(
    trained: PretrainedModel, split: Split, batch_size: int | None, advance: Callable[[], None]
) -> tuple[Split, np.ndarray, list[str]]:
    """The images that can be read, their outputs, and why the others cannot.

    The outputs lie in a temporary file: those of ImageNet's training split take 5 GB.
    """
    unreadable: dict[int, str] = {}
    try:
        with tempfile.TemporaryFile() as file:
            for number, answer in enumerate(Predictor(trained).answers(split, batch_size)):
                advance()
                if isinstance(answer, str):
                    unreadable[number] = answer
                else:
                    file.write(answer.outputs.astype(np.float32).tobytes())
            if len(unreadable) == len(split):
                raise RunError(f"None of the {len(split):,} images can be read. {unreadable[0]}")
            file.flush()
            outputs = np.asarray(np.memmap(file, np.float32, "r")).reshape(-1, len(trained.classes))
    except OSError as error:
        raise paths.cannot_write(f"{tempfile.gettempdir()} (TMPDIR)", error) from None
    if unreadable:
        split = split.select(np.delete(np.arange(len(split)), list(unreadable)))
    return split, outputs, list(unreadable.values())


def evaluate(
    trained: PretrainedModel,
    split: Split,
    outputs: np.ndarray,
    what: str,
    unreadable: Sequence[str] = (),
    own_loss: Loss | None = None,
) -> Evaluation:
    """A model of several labels that is given one class an image is scored by its likeliest."""
    true, names, files, loss = split.labels, trained.class_names, split.records.names, None
    task = "classes" if true.ndim == 1 else trained.task
    if task == "classes":
        scored = metrics.score_classes(true, outputs, link(trained))
    else:
        scored = metrics.score(task, true, outputs)
    if task == "regression":
        mistakes = largest_errors(true, outputs, names, files)
    else:
        losses, predicted = _losses(trained, true, outputs, own_loss), scored.predicted
        loss, mistakes = float(losses.mean()), []
        for n in worst(losses, (true != predicted).reshape(len(true), -1).any(axis=1)):
            size = link(trained)(outputs[n]).max() if task == "classes" else losses[n]
            words = (_in_words(x[n], names) for x in (true, predicted))
            mistakes.append(Mistake(n, files[n], next(words), next(words), float(size)))
    return Evaluation(
        task,
        trained.classes,
        names,
        true,
        scored,
        intervals(task, true, outputs, scored, split.groups),
        mistakes,
        what,
        loss,
        unreadable=unreadable,
        conditions={"preprocessing": trained.preprocessing},
    )


def thumbnail(split: Split, index: int) -> bytes:
    """The whole image, as a JPEG."""
    picture, file = Image.fromarray(split.load(index)[1]), io.BytesIO()
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()


def _in_words(label: np.ndarray, names: Sequence[str]) -> str:
    return "; ".join(itertools.compress(names, label)) if label.ndim else names[int(label)]


def _losses(
    trained: PretrainedModel, true: np.ndarray, outputs: np.ndarray, own_loss: Loss | None
) -> np.ndarray:
    """Each image's cross-entropy, or a recipe's own loss."""
    losses, own = np.empty(len(true)), own_loss and jax.jit(own_loss)
    for rows in metrics.row_blocks(outputs):
        logits, targets = outputs[rows].astype(np.float64), true[rows]
        if true.ndim == 1:
            targets = targets[:, None] == np.arange(outputs.shape[1])
        if own:
            losses[rows] = own(outputs[rows], targets.astype(np.float32))
        elif true.ndim == 2:
            losses[rows] = (np.logaddexp(0, logits) - targets * logits).mean(axis=1)
        elif trained.task == "multilabel":
            losses[rows] = np.logaddexp(0, -logits[targets])
        else:
            losses[rows] = scipy.special.logsumexp(logits, axis=1) - logits[targets]
    return losses
