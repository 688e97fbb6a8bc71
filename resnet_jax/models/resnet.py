"""ResNet v1.5 in plain Linen, layer for layer as in torchvision. Copy it out, and it runs:

    net = ResNet(*ARCHITECTURES["resnet50"], num_classes=1000)
    variables = net.init(jax.random.key(0), images, train=False)
    logits, changed = net.apply(variables, images, train=True, mutable="batch_stats")

ResNet-D, ResNeXt and Wide ResNet are options of it, as in timm: see `Variant`.
`fused_resnet.py` computes the same network from the same variables, with faster kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

ModuleDef = Callable[..., nn.Module]


class Variant(NamedTuple):
    groups: int = 1
    """Of a bottleneck's 3x3 convolution: a ResNeXt has many (Xie et al. 2017)."""
    group_width: int = 64
    """A group's channels in the first stage, at a width of 64. A Wide ResNet has 128."""
    d: bool = False
    """ResNet-D (He et al. 2019): a stem of three 3x3s, and shortcuts that average to shrink."""

    def inner_width(self, width: int) -> int:
        return max(width * self.group_width // 64, 1) * self.groups

    def before_shortcut(self, x: Array, stride: int) -> tuple[Array, int]:
        """The input and the stride of a shortcut's convolution."""
        if not self.d or stride == 1:
            return x, stride
        return nn.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False), 1


class _Unit(nn.Module):
    conv: ModuleDef
    norm: ModuleDef
    variant: Variant
    width: int
    stride: int

    @nn.nowrap
    def conv_norm(
        self, x: Array, suffix: str, features: int, size: int, stride: int = 1, groups: int = 1
    ) -> Array:
        # Explicit padding: at stride 2, "SAME" pads one side more than the other.
        options = {"padding": size // 2, "feature_group_count": groups}
        x = self.conv(features, (size, size), stride, name=f"conv{suffix}", **options)(x)
        return self.norm(name=f"norm{suffix}")(x)

    @nn.nowrap
    def shortcut(self, x: Array, features: int) -> Array:
        if self.stride == 1 and x.shape[-1] == features:
            return x
        x, stride = self.variant.before_shortcut(x, self.stride)
        return self.conv_norm(x, "_skip", features, 1, stride)


class Stem(_Unit):
    """With a stride of 4, ImageNet's 7x7 convolution and max pool. With 1, a 3x3 convolution."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        size, stride = (3, 1) if self.stride == 1 else (7, 2)
        if self.variant.d:
            x = nn.relu(self.conv_norm(x, "1", self.width // 2, 3, stride))
            x = nn.relu(self.conv_norm(x, "2", self.width // 2, 3))
            x = nn.relu(self.conv_norm(x, "3", self.width, 3))
        else:
            x = nn.relu(self.conv_norm(x, "", self.width, size, stride))
        return x if stride == 1 else nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))


class BasicBlock(_Unit):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = nn.relu(self.conv_norm(x, "1", self.width, 3, self.stride))
        y = self.conv_norm(y, "2", self.width, 3)
        return nn.relu(y + self.shortcut(x, self.width))


class Bottleneck(_Unit):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        inner = self.variant.inner_width(self.width)
        y = nn.relu(self.conv_norm(x, "1", inner, 1))
        y = nn.relu(self.conv_norm(y, "2", inner, 3, self.stride, self.variant.groups))
        y = self.conv_norm(y, "3", 4 * self.width, 1)
        return nn.relu(y + self.shortcut(x, 4 * self.width))


ARCHITECTURES: dict[str, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (3, 4, 6, 3)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
    "resnet101": (Bottleneck, (3, 4, 23, 3)),
    "resnet152": (Bottleneck, (3, 8, 36, 3)),
}
VARIANTS: dict[str, tuple[str, Variant]] = {
    **{f"{name}d": (name, Variant(d=True)) for name in ARCHITECTURES},
    "resnext50_32x4d": ("resnet50", Variant(32, 4)),
    "resnext50d_32x4d": ("resnet50", Variant(32, 4, d=True)),
    "resnext101_32x4d": ("resnet101", Variant(32, 4)),
    "resnext101_32x8d": ("resnet101", Variant(32, 8)),
    "resnext101_32x16d": ("resnet101", Variant(32, 16)),
    "resnext101_64x4d": ("resnet101", Variant(64, 4)),
    "wide_resnet50_2": ("resnet50", Variant(group_width=128)),
    "wide_resnet101_2": ("resnet101", Variant(group_width=128)),
}


def layout(name: str) -> tuple[type[BasicBlock | Bottleneck], tuple[int, ...], Variant]:
    plain, variant = VARIANTS.get(name, (name, Variant()))
    return *ARCHITECTURES[plain], variant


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
    variant: Variant = Variant()

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        conv = partial(self.conv, use_bias=False, kernel_init=he_normal, dtype=self.dtype)
        norm = partial(self.norm, use_running_average=not train, dtype=self.dtype)

        parts = (conv, norm, self.variant)
        x = Stem(*parts, self.width, 1 if self.small_stem else 4, name="stem")(images)
        for index, depth in enumerate(self.depths):
            block = partial(self.block, *parts, self.width * 2**index)
            x = Stage(block, depth, 2 if index else 1, name=f"stage{index + 1}")(x)
        logits = nn.Dense(self.num_classes, dtype=self.dtype, name="head")(x.mean(axis=(1, 2)))
        return logits.astype(jnp.promote_types(self.dtype, jnp.float32))
