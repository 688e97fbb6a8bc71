"""Trained weights in a user's own program: what `resnet_jax.load` gives."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.depth import PixelRange
from input_pipeline.index import Source, read_file
from resnet_jax.errors import InputError
from resnet_jax.inference.predictor import Answer, Predictor, link
from resnet_jax.sweep import records, results
from resnet_jax.training.trained import load_pretrained
from resnet_jax.weights.pretrained import Build, PretrainedModel

Images = Iterable[str | os.PathLike[str] | np.ndarray] | os.PathLike[str]

log = logging.getLogger(__name__)


def load_weights(
    source: str, member: int | None, build: Build | None, *, latest: bool
) -> PretrainedModel:
    """`WEIGHTS`, or a sweep's folder."""
    if records.is_sweep(workdir := Path(os.path.expanduser(source))):
        number = results.read_results(workdir).member(member).member
        source = str(records.member_folder(workdir, number))
        log.info(f"Using member {number}.")
    elif member is not None:
        raise InputError(f"--member is for a sweep's folder, which {source} is not.")
    return load_pretrained(source, latest=latest, build=build)


class LoadedModel:
    """Images are paths or uint8 arrays `[height, width, 3]`, of any sizes. Each gives a row.

    One that cannot be read raises `errors.InputError`.
    """

    def __init__(self, trained: PretrainedModel) -> None:
        self._trained, self._predictor = trained, Predictor(trained)
        self.classes = list(trained.classes)
        """The outputs as the data set names them: classes, labels or targets."""
        self.class_names = list(trained.class_names)
        """As people do, where the former are ImageNet's wnids."""
        self.task = "classes" if trained.task == "binary" else trained.task

    def predict(self, images: Images, batch_size: int | None = None) -> np.ndarray:
        """Probabilities `[n, classes]`, or a regression's values in its targets' units."""
        rows = [answer.outputs for answer in self._answers(self._predictor, images, batch_size)]
        return link(self._trained)(np.array(rows, np.float64).reshape(-1, len(self.classes)))

    def embed(self, images: Images, batch_size: int | None = None) -> np.ndarray:
        """float32 `[n, features]`: what the network's last layer reads."""
        rows = [answer.embedding for answer in self._answers(self._embedder, images, batch_size)]
        return np.array(rows, np.float32).reshape(-1, self._embedder.embedding_size)

    @functools.cached_property
    def _embedder(self) -> Predictor:
        return Predictor(self._trained, embed=True)

    def _answers(
        self, predictor: Predictor, images: Any, batch_size: int | None
    ) -> Iterable[Answer]:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size is {batch_size}, but must be at least 1.")
        is_one = isinstance(images, str | os.PathLike) or getattr(images, "ndim", 0) == 3
        given = _Given(
            [images] if is_one else list(images), self._trained.preprocessing.pixel_range
        )
        for answer in predictor.answers(given, batch_size):
            if isinstance(answer, str):
                raise InputError(answer)
            yield answer


@dataclass(frozen=True)
class _Given:
    images: Sequence[Any]
    pixel_range: PixelRange | None

    def __len__(self) -> int:
        return len(self.images)

    def source(self, index: int) -> Source:
        if isinstance(image := self.images[index], str | os.PathLike):
            path = os.path.expanduser(image)
            return Source(path, read_file, (path,), self.pixel_range)
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise InputError(
                f"Image {index} is {pixels.dtype} {list(pixels.shape)}. Give a path, or uint8 "
                "[height, width, 3] from 0 to 255."
            )
        # As a PPM, which is the pixels behind a header, it takes the same way as a file.
        data = b"P6 %d %d 255\n" % pixels.shape[1::-1] + pixels.tobytes()
        return Source(f"image {index}", bytes, (data,))
