"""Class activation maps, drawn over their images."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np
from PIL import Image, PngImagePlugin

from input_pipeline.loose import LooseFiles
from resnet_jax.errors import InputError
from resnet_jax.inference.predictor import Answer
from resnet_jax.storage import outputs
from resnet_jax.weights.pretrained import Preprocessing, PretrainedModel

_LONGEST_SIDE = 1024
_OPACITY = 0.55
_UNSEEN = 0.3
"""The brightness of what the network's crop left out."""

is_heatmap = outputs.starts_with(rb"(?s)\x89PNG.{33}tEXtSoftware\0resnet-jax")


class Heatmaps:
    """A PNG for each image, named as it is. Each of several labels or targets has a folder."""

    def __init__(self, folder: Path, files: LooseFiles, trained: PretrainedModel) -> None:
        self._files, self._trained, self._names = files, trained, _names(files.paths)
        self._folder, self._folders = folder, [folder] * len(trained.classes)
        if trained.task in ("multilabel", "regression") and len(trained.classes) > 1:
            self._folders = [folder / _folder_name(name) for name in trained.classes]

    def check(self, guard: outputs.Guard) -> None:
        """Before the work. The guard's inputs need not list the images."""
        guard.check_folder(self._folder, "--heatmaps")
        images = {os.path.realpath(path) for path in self._files.paths}
        beside = {os.path.realpath(os.path.dirname(path)) for path in self._files.paths}
        beside |= set(map(os.path.dirname, images))
        for folder in filter(os.path.lexists, dict.fromkeys(self._folders)):
            targets = [folder / name for name in self._names]
            for parent in {path.parent for path in targets}:
                guard.check_folder(parent, "--heatmaps")
                if os.path.realpath(parent) in beside:
                    raise InputError(
                        f"{parent} holds the images themselves. Give another --heatmaps."
                    )
            for path in filter(os.path.lexists, targets):
                # The guard would search all the images' folders for each one of ours.
                if not (path.is_file() and path.lstat().st_mode & 0o200 and is_heatmap(path)):
                    guard.check(path, "--heatmaps", is_heatmap)

    def write(self, index: int, answer: Answer) -> None:
        """With several labels: for those that are predicted, or else for the likeliest."""
        picture = Image.fromarray(self._files.source(index).load()[1])
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        for place, (output, cells) in enumerate(zip(answer.explained, answer.maps, strict=True)):
            if place and self._trained.task == "multilabel" and answer.outputs[output] <= 0:
                break
            about, file = PngImagePlugin.PngInfo(), io.BytesIO()
            about.add_text("Software", "resnet-jax")
            about.add_itxt(
                "Title", self._trained.class_names[output].encode(errors="replace").decode()
            )
            drawn = draw(picture, cells, self._trained.preprocessing)
            drawn.save(file, "PNG", pnginfo=about, compress_level=1)
            outputs.write(self._folders[output] / self._names[index], file.getvalue())


def draw(picture: Image.Image, cells: np.ndarray, view: Preprocessing) -> Image.Image:
    """From clear where the map is lowest, to red where it is highest."""
    import matplotlib  # a third of a second, which predict otherwise has no need of

    left, top, width, height = _seen(*picture.size, view)
    if cells.max() > 0:  # evidence against the answer is left clear
        cells = np.maximum(cells, 0)
    scaled = (cells - cells.min()) / (np.ptp(cells) or 1)
    spread = Image.fromarray(scaled.astype(np.float32)).resize(
        (width, height), Image.Resampling.BICUBIC
    )
    box = (-left, -top, picture.width - left, picture.height - top)
    heat = np.asarray(spread.crop(box)).clip(0, 1)[..., None]
    is_seen = np.asarray(Image.new("1", spread.size, 1).crop(box))[..., None]
    colours = matplotlib.colormaps["turbo"](0.1 + 0.8 * heat[..., 0], bytes=True)[..., :3]
    opacity = _OPACITY * np.sqrt(heat)
    mixed = (1 - opacity) * np.asarray(picture) + opacity * colours
    return Image.fromarray(np.where(is_seen, mixed, _UNSEEN * mixed).round().astype(np.uint8))


def _seen(width: int, height: int, view: Preprocessing) -> tuple[int, int, int, int]:
    """Left, top, width and height of the network's input, which may reach past the image."""
    if view.letterbox:
        across = down = max(width, height)
    else:
        sides = (width, height) if view.squash else (min(width, height),) * 2
        across, down = (max(round(side * view.size / view.short_side), 1) for side in sides)
    return (width - across) // 2, (height - down) // 2, across, down


def _names(files: Sequence[str]) -> list[str]:
    """From the folder that holds them all. If two differ only in their endings, those stay."""
    whole = [os.path.abspath(file) for file in files]
    top = os.path.commonpath([os.path.dirname(path) for path in whole])
    names = [os.path.relpath(path, top) for path in whole]
    stems = [os.path.splitext(name)[0] for name in names]
    return [f"{name}.png" for name in (stems if len(set(stems)) == len(set(names)) else names)]


def _folder_name(label: str) -> str:
    """A label may be `a/b` or `..`."""
    name = "".join(quote(c, safe="") if c in "/%\0" else c for c in label)
    return name if name.strip(".") else "%2E" * len(name) or "%"
