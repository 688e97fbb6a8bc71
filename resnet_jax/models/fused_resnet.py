"""`resnet.py`'s network and variables, in three pieces that a set of layers may fuse.

The pieces are `stem`, `conv_norm_relu` and `block_end`. None of them has groups, and the Hopper
layers know only the plain ResNet.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.norm import widen
from resnet_jax.kernels.pool import WINDOW
from resnet_jax.models import resnet
from resnet_jax.models.fast_layers import FastLayers
from resnet_jax.models.folded_layers import FoldedLayers
from resnet_jax.models.hopper_layers import HopperLayers, OpenBlock
from resnet_jax.models.remat import Remat
from resnet_jax.models.resnet import Variant

Layers = FastLayers | FoldedLayers


class _Block(nn.Module):
    layers: Layers
    width: int
    stride: int
    before_recomputed: bool = False
    """Whether the next block keeps only its input."""
    variant: Variant = Variant()


class BasicBlock(_Block):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        if isinstance(self.layers, HopperLayers):
            return self.layers.basic(x, self.width, self.stride)
        y = self.layers.conv_norm_relu(x, "1", self.width, size=3, stride=self.stride)
        x, stride = self.variant.before_shortcut(x, self.stride)
        return self.layers.block_end(y, x, "2", self.width, size=3, skip_stride=stride)


class Bottleneck(_Block):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        if isinstance(self.layers, HopperLayers):
            block = self.layers.bottleneck(x, self.width, self.stride, "/".join(self.path))
            return block.lean() if self.before_recomputed else block
        inner = self.variant.inner_width(self.width)
        y = self.layers.conv_norm_relu(x, "1", inner, size=1)
        y = self.layers.conv_norm_relu(y, "2", inner, size=3, stride=self.stride)
        x, stride = self.variant.before_shortcut(x, self.stride)
        return self.layers.block_end(y, x, "3", 4 * self.width, size=1, skip_stride=stride)


class Stem(nn.Module):
    layers: Layers
    width: int
    small: bool
    deep: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.deep:
            stride = 1 if self.small else 2
            x = self.layers.conv_norm_relu(x, "1", self.width // 2, size=3, stride=stride)
            x = self.layers.conv_norm_relu(x, "2", self.width // 2, size=3)
            x = self.layers.conv_norm_relu(x, "3", self.width, size=3)
            return x if self.small else self.layers.max_pool(x, WINDOW)
        if self.small:
            return self.layers.conv_norm_relu(x, "", self.width, size=3)
        return self.layers.stem(x, self.width)


class Stage(nn.Module):
    layers: Layers
    block: type[BasicBlock | Bottleneck]
    depth: int
    width: int
    stride: int
    remat: Remat = Remat()
    blocks_before: int = 0
    variant: Variant = Variant()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index in range(self.depth):
            stride, number = self.stride if index == 0 else 1, self.blocks_before + index
            before_recomputed = number + 1 < self.remat.blocks
            shape = (self.width, stride, before_recomputed, self.variant)
            block = self.block(self.layers, *shape, name=f"block{index + 1}")
            x = self.remat.run(number, block, x)
        return x


class FusedResNet(nn.Module):
    """Normalised images `[batch, height, width, 3]` to float32 logits `[batch, classes]`."""

    layers: Layers
    block: type[resnet.BasicBlock | resnet.Bottleneck]
    depths: tuple[int, ...]
    num_classes: int
    width: int = 64
    small_stem: bool = False
    dtype: Any = jnp.float32
    remat: Remat = Remat()
    variant: Variant = Variant()

    @nn.compact
    def __call__(self, images: Array) -> Array:
        assert self.variant.groups == 1
        assert self.variant == Variant() or not isinstance(self.layers, HopperLayers)
        stem = Stem(self.layers, self.width, self.small_stem, self.variant.d, name="stem")
        x = self.remat.run(0, stem, images.astype(self.dtype))
        block = Bottleneck if self.block is resnet.Bottleneck else BasicBlock
        for index, depth in enumerate(self.depths):
            width, stride = self.width * 2**index, 2 if index else 1
            before, name = 1 + sum(self.depths[:index]), f"stage{index + 1}"
            shape = (block, depth, width, stride)
            x = Stage(self.layers, *shape, self.remat, before, self.variant, name=name)(x)
        if isinstance(self.layers, HopperLayers) and isinstance(x, OpenBlock):
            x = self.layers.close(x).wide
        head = nn.Dense(self.num_classes, dtype=self.dtype, name="head")
        return widen(head(x.mean(axis=(1, 2))))
