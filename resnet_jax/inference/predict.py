"""`predict`: the likeliest classes of image files."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from input_pipeline.loose import LooseFiles
from resnet_jax.inference.classifier import classify, log_probabilities
from resnet_jax.weights.pretrained import PretrainedModel


@dataclass(frozen=True)
class Guess:
    index: int
    name: str
    probability: float
    label: str
    """The class as its data set calls it, such as a wnid."""


@dataclass(frozen=True)
class Prediction:
    file: str
    top: list[Guess]


@dataclass(frozen=True)
class Unreadable:
    file: str
    error: str


def predict(
    trained: PretrainedModel, files: LooseFiles, top: int, batch_size: int | None = None
) -> Iterator[Prediction | Unreadable]:
    files = LooseFiles(files.paths, trained.preprocessing.pixel_range)
    for file, answer in zip(files.paths, classify(trained, files, batch_size), strict=True):
        if isinstance(answer, str):
            yield Unreadable(file, answer)
            continue
        probabilities = np.exp(log_probabilities(trained, answer))
        guesses = [
            Guess(
                index,
                trained.class_names[index],
                float(probabilities[index]),
                trained.classes[index],
            )
            for index in np.argsort(-answer, kind="stable")[:top].tolist()
        ]
        yield Prediction(file, guesses)
