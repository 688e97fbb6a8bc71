"""The demo set: eight shapes, drawn on the spot.

Colour, place, size, angle and noise are random and say nothing about the class: only form does.
"""

import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("bar", "cross", "disc", "frame", "ring", "square", "star", "triangle")
SIZE = 32
IMAGES_PER_CLASS = {"train": 400, "val": 50}
_FOLDER = "shapes-v1"  # rename it whenever the images change
_OVERSAMPLING = 4


def ensure_demo_set(parent: Path) -> Path:
    """The set's folder under `parent`, drawn first if it is not there. Safe for concurrent jobs."""
    folder = parent / _FOLDER
    whole = sum(path.read_bytes().endswith(b"\xff\xd9") for path in folder.glob("*/*/*.jpg"))
    if whole == len(CLASSES) * sum(IMAGES_PER_CLASS.values()):
        return folder
    shutil.rmtree(folder, ignore_errors=True)  # scratch space gets purged file by file
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        partial = Path(scratch, _FOLDER)
        _write(partial)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another job was faster
                raise
    return folder


def _write(root: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in IMAGES_PER_CLASS.items():
        for name in CLASSES:
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                image = Image.fromarray(draw(name, rng))
                image.save(root / split / name / f"{number:03}.jpg", quality=92)


def draw(name: str, rng: np.random.Generator) -> np.ndarray:
    """One image of the class `name`, uint8 `[SIZE, SIZE, 3]`."""
    side = SIZE * _OVERSAMPLING
    radius = rng.uniform(0.28, 0.42) * side
    centre = complex(*rng.uniform(radius, side - radius, 2))
    turn = radius * np.exp(1j * rng.uniform(0, 2 * math.pi))
    mask = Image.new("L", (side, side))
    for outline, ink in _outlines(name):
        ImageDraw.Draw(mask).polygon([(p.real, p.imag) for p in centre + turn * outline], ink)
    alpha = np.asarray(mask.reduce(_OVERSAMPLING))[..., None] / 255

    background = rng.uniform(0, 255, 3)
    foreground = (background + rng.uniform(80, 175, 3)) % 255  # always some contrast
    pixels = background + alpha * (foreground - background) + rng.normal(0, 10, (SIZE, SIZE, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def _outlines(name: str) -> list[tuple[np.ndarray, int]]:
    """Polygons in the complex unit disc, each painted (255) or cut out (0)."""

    def corners(count: int) -> np.ndarray:
        return np.exp(2j * np.pi * np.arange(count) / count)

    bar = np.array([1 + 0.25j, -1 + 0.25j, -1 - 0.25j, 1 - 0.25j])
    return {
        "bar": [(bar, 255)],
        "cross": [(bar, 255), (1j * bar, 255)],
        "disc": [(corners(40), 255)],
        "frame": [(corners(4), 255), (0.55 * corners(4), 0)],
        "ring": [(corners(40), 255), (0.6 * corners(40), 0)],
        "square": [(corners(4), 255)],
        "star": [(corners(10) * np.tile([1, 0.45], 5), 255)],
        "triangle": [(corners(3), 255)],
    }[name]
