"""ResNet v1.5 in plain Linen, layer for layer as in torchvision. Copy it out, and it runs:

    net = ResNet(*ARCHITECTURES["resnet50"], num_classes=1000)
    variables = net.init(jax.random.key(0), images, train=False)
    logits, changed = net.apply(variables, images, train=True, mutable="batch_stats")

`fused_resnet.py` computes the same network from the same variables, with faster kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

ModuleDef = Callable[..., nn.Module]


class _Unit(nn.Module):
    conv: ModuleDef
    norm: ModuleDef
    width: int
    stride: int

    @nn.nowrap
    def conv_norm(self, x: Array, suffix: str, features: int, size: int, stride: int = 1) -> Array:
        # Explicit padding: at stride 2, "SAME" pads one side more than the other.
        x = self.conv(features, (size, size), stride, padding=size // 2, name=f"conv{suffix}")(x)
        return self.norm(name=f"norm{suffix}")(x)

    @nn.nowrap
    def shortcut(self, x: Array, features: int) -> Array:
        if self.stride == 1 and x.shape[-1] == features:
            return x
        return self.conv_norm(x, "_skip", features, 1, self.stride)


class Stem(_Unit):
    """With a stride of 4, ImageNet's 7x7 convolution and max pool. With 1, a 3x3 convolution."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.stride == 1:
            return nn.relu(self.conv_norm(x, "", self.width, 3))
        x = nn.relu(self.conv_norm(x, "", self.width, 7, 2))
        return nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))


class BasicBlock(_Unit):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = nn.relu(self.conv_norm(x, "1", self.width, 3, self.stride))
        y = self.conv_norm(y, "2", self.width, 3)
        return nn.relu(y + self.shortcut(x, self.width))


class Bottleneck(_Unit):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = nn.relu(self.conv_norm(x, "1", self.width, 1))
        y = nn.relu(self.conv_norm(y, "2", self.width, 3, self.stride))
        y = self.conv_norm(y, "3", 4 * self.width, 1)
        return nn.relu(y + self.shortcut(x, 4 * self.width))


ARCHITECTURES: dict[str, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (3, 4, 6, 3)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
    "resnet101": (Bottleneck, (3, 4, 23, 3)),
    "resnet152": (Bottleneck, (3, 8, 36, 3)),
}


class Stage(nn.Module):
    block: ModuleDef
    depth: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index in range(self.depth):
            x = self.block(stride=1 if index else self.stride, name=f"block{index + 1}")(x)
        return x


class ResNet(nn.Module):
    """Normalised images `[batch, height, width, 3]` to float32 logits `[batch, classes]`."""

    block: type[BasicBlock | Bottleneck]
    depths: tuple[int, ...]
    num_classes: int
    width: int = 64
    small_stem: bool = False
    dtype: Any = jnp.float32
    norm: ModuleDef = partial(nn.BatchNorm, momentum=0.9, epsilon=1e-5)
    conv: ModuleDef = nn.Conv

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        conv = partial(self.conv, use_bias=False, kernel_init=he_normal, dtype=self.dtype)
        norm = partial(self.norm, use_running_average=not train, dtype=self.dtype)

        x = Stem(conv, norm, self.width, 1 if self.small_stem else 4, name="stem")(images)
        for index, depth in enumerate(self.depths):
            block = partial(self.block, conv, norm, self.width * 2**index)
            x = Stage(block, depth, 2 if index else 1, name=f"stage{index + 1}")(x)
        logits = nn.Dense(self.num_classes, dtype=self.dtype, name="head")(x.mean(axis=(1, 2)))
        return logits.astype(jnp.promote_types(self.dtype, jnp.float32))
