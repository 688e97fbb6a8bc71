"""SSD300 on VGG-16 (Liu et al. 2016) and its default boxes, as in torchvision."""

import math
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.kernels.conv import Geometry
from resnet_jax.kernels.max_pool import Window
from resnet_jax.kernels.norm import widen
from resnet_jax.models.classic import HALVING, vgg_block
from resnet_jax.models.convnet import TRUE_WIDTH, Block
from resnet_jax.models.fast_layers import Layers
from resnet_jax.models.pieces import Chain, Conv, same, valid
from resnet_jax.models.remat import Remat

_IMAGE = 300
FIRST_GAIN = 20.0
"""The length that the first level's feature vectors start with."""


class _Level(NamedTuple):
    """A block from whose output boxes are predicted. Lengths are in pixels."""

    cells: int
    step: int
    size: int
    next_size: int
    aspects: tuple[int, ...]

    def shapes(self) -> list[tuple[float, float]]:
        """The width and height of each box of a cell."""
        between = math.sqrt(self.size * self.next_size)
        shapes = [(self.size, self.size), (between, between)]
        for root in map(math.sqrt, self.aspects):
            shapes += [(self.size * root, self.size / root), (self.size / root, self.size * root)]
        return shapes


_LEVELS = {
    3: _Level(38, 8, 21, 45, (2,)),
    4: _Level(19, 16, 45, 99, (2, 3)),
    5: _Level(10, 32, 99, 153, (2, 3)),
    6: _Level(5, 64, 153, 207, (2, 3)),
    7: _Level(3, 100, 207, 261, (2,)),
    8: _Level(1, 300, 261, 315, (2,)),
}


def default_boxes() -> np.ndarray:
    """`[8732, 4]`: left, top, right and bottom in pixels, in the order of the predictions."""
    boxes = []
    for level in _LEVELS.values():
        centres = (np.arange(level.cells) + 0.5) * level.step
        points = np.stack(np.meshgrid(centres, centres), axis=-1).reshape(-1, 1, 2)
        halves = np.minimum(level.shapes(), _IMAGE) / 2
        boxes.append(np.concatenate([points - halves, points + halves], axis=-1).reshape(-1, 4))
    return np.concatenate(boxes).astype(np.float32)


class Detections(NamedTuple):
    logits: Array
    """`[batch, default boxes, classes]`, where class 0 is the background."""
    offsets: Array
    """`[batch, default boxes, 4]`"""


class _Head(nn.Module):
    layers: Layers
    boxes: int
    num_classes: int
    rescales: bool

    @nn.compact
    def __call__(self, x: Array) -> Detections:
        if self.rescales:
            gain = self.param("gain", nn.initializers.constant(FIRST_GAIN), x.shape[-1:])
            squares = jnp.square(widen(x)).sum(axis=-1, keepdims=True)
            x = (widen(x) / jnp.sqrt(jnp.maximum(squares, 1e-24)) * gain).astype(x.dtype)
        columns = {1: self.num_classes, 2: 4}
        convs = {n: same(self.boxes * c, 3)._replace(relu=False) for n, c in columns.items()}
        outputs = self.layers.convs(x, convs, None)
        return Detections(*(outputs[n].reshape(len(x), -1, c) for n, c in columns.items()))


def _halving(narrow: int, wide: int) -> Chain:
    return same(narrow, 1), Conv(wide, Geometry((3, 3), stride=2, padding=(1, 1)))


class SSD300(nn.Module):
    """Normalised images `[batch, 300, 300, 3]` to float32 `Detections`."""

    blocks: ClassVar[tuple[Chain, ...]] = (
        vgg_block(64, 2),
        vgg_block(128, 2),
        vgg_block(256, 3, Window(2, 2, (0, 1))),  # 75 pixels become 38
        vgg_block(512, 3, None),
        (
            HALVING,
            *vgg_block(512, 3, Window(3, 1, (1, 1))),
            Conv(1024, Geometry((3, 3), padding=(6, 6), dilation=6)),
            same(1024, 1),
        ),
        _halving(256, 512),
        _halving(128, 256),
        *[(same(128, 1), valid(256, 3))] * 2,
    )

    layers: Layers
    num_classes: int
    width: int = TRUE_WIDTH
    dtype: Any = jnp.float32
    remat: Remat = Remat()

    @nn.compact
    def __call__(self, images: Array) -> Detections:
        x, found = images.astype(self.dtype), list[Detections]()
        for index, chain in enumerate(self.blocks):
            block = Block(self.layers, chain, self.width, name=f"block{index + 1}")
            x = self.remat.run(index, block, x)
            if level := _LEVELS.get(index):
                boxes, name = len(level.shapes()), f"head{len(found) + 1}"
                found.append(_Head(self.layers, boxes, self.num_classes, not found, name=name)(x))
        return Detections(*(widen(jnp.concatenate(part, 1)) for part in zip(*found, strict=True)))
