"""ConvNeXt (Liu et al. 2022) in plain Linen, layer for layer as in timm. It too stands alone:

    net = ConvNeXt(*ARCHITECTURES["convnext_tiny"], num_classes=1000)
    logits, variables = net.init_with_output(jax.random.key(0), images)

It has no stochastic depth, which timm too leaves off unless asked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

ModuleDef = Callable[..., nn.Module]

FIRST_LAYER_SCALE = 1e-6
WEIGHT_STD = 0.02

ARCHITECTURES: dict[str, tuple[int, tuple[int, ...]]] = {
    "convnext_atto": (40, (2, 2, 6, 2)),
    "convnext_femto": (48, (2, 2, 6, 2)),
    "convnext_pico": (64, (2, 2, 6, 2)),
    "convnext_nano": (80, (2, 2, 8, 2)),
    "convnext_tiny": (96, (3, 3, 9, 3)),
    "convnext_small": (96, (3, 3, 27, 3)),
    "convnext_base": (128, (3, 3, 27, 3)),
    "convnext_large": (192, (3, 3, 27, 3)),
    "convnext_xlarge": (256, (3, 3, 27, 3)),
}
"""The first stage's channels, and each stage's blocks."""


class Unit(nn.Module):
    conv: ModuleDef
    dense: ModuleDef
    norm: ModuleDef
    features: int


class Stem(Unit):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = self.conv(self.features, (4, 4), 4, padding=0, name="conv")(x)
        return self.norm(name="norm")(x)


class Downsample(Unit):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = self.norm(name="norm")(x)
        return self.conv(self.features, (2, 2), 2, padding=0, name="conv")(x)


class Block(Unit):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = self.features
        y = self.conv(width, (7, 7), padding=3, feature_group_count=width, name="conv")(x)
        y = self.dense(4 * width, name="dense1")(self.norm(name="norm")(y))
        y = self.dense(width, name="dense2")(nn.gelu(y, approximate=False))
        scale = self.param("layer_scale", nn.initializers.constant(FIRST_LAYER_SCALE), (width,))
        return (x + scale * y).astype(x.dtype)  # in float32, as float16 cannot hold the scale


class Stage(nn.Module):
    layers: tuple[ModuleDef, ModuleDef, ModuleDef]
    features: int
    depth: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if x.shape[-1] != self.features:
            x = Downsample(*self.layers, self.features, name="downsample")(x)
        for index in range(self.depth):
            x = Block(*self.layers, self.features, name=f"block{index + 1}")(x)
        return x


class ConvNeXt(nn.Module):
    """Normalised images `[batch, height, width, 3]` to float32 logits `[batch, classes]`."""

    features: int
    depths: tuple[int, ...]
    num_classes: int
    dtype: Any = jnp.float32
    conv: ModuleDef = nn.Conv

    @nn.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """It trains as it predicts."""
        options: Any = {"kernel_init": nn.initializers.normal(WEIGHT_STD), "dtype": self.dtype}
        conv, dense = partial(self.conv, **options), partial(nn.Dense, **options)
        norm = partial(nn.LayerNorm, epsilon=1e-6, use_fast_variance=False, dtype=self.dtype)

        x = Stem(conv, dense, norm, self.features, name="stem")(images)
        for index, depth in enumerate(self.depths):
            features = self.features * 2**index
            x = Stage((conv, dense, norm), features, depth, name=f"stage{index + 1}")(x)
        x = norm(name="norm")(x.mean(axis=(1, 2)))
        logits = dense(features=self.num_classes, name="head")(x)
        return logits.astype(jnp.promote_types(self.dtype, jnp.float32))
