"""A ResNet's pieces in the forms that suit a CPU."""

import dataclasses
from functools import partial
from typing import Any

import jax
from jax import Array

from resnet_jax.kernels.cpu.conv import collapses, conv, conv_of_small_map
from resnet_jax.kernels.cpu.grouped import by_groups, depthwise
from resnet_jax.kernels.cpu.max_pool import max_pool
from resnet_jax.kernels.cpu.norm import batch_norm
from resnet_jax.kernels.pool import WINDOW
from resnet_jax.models.fast_layers import ConvVariables, FastLayers, NormVariables


@dataclasses.dataclass(frozen=True)
class CpuLayers(FastLayers):
    def stem(self, x: Array, features: int) -> Array:
        return max_pool(self._conv_norm(x, "", features, 7, 2, relu=True), WINDOW)

    def _conv_norm(
        self, x: Array, suffix: str, features: int, size: int, stride: int, *, relu: bool
    ) -> Array:
        layer = ConvVariables((size, size, x.shape[-1], features), name=f"conv{suffix}")
        return NormVariables(features, self.axis, name=f"norm{suffix}")(
            layer(x, partial(conv, stride=stride)), partial(batch_norm, relu=relu)
        )


def plain_conv(
    x: Array, kernel: Array, strides: Any, padding: Any, *, train: bool, **options: Any
) -> Array:
    """`conv_general_dilated` for the plain models, whose kernels and strides are square."""
    channels, stride = kernel.shape[2], strides[0]
    dilations = {*(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ())}
    is_centred = len(kernel) % 2 and set(padding) == {(len(kernel) // 2,) * 2}
    if is_centred and dilations <= {1}:
        if channels == x.shape[-1]:
            if collapses(x, kernel, stride):
                return conv_of_small_map(x, kernel, stride)
        elif channels == stride == 1 and x.shape[-1] == kernel.shape[3]:
            return depthwise(x, kernel)
        elif train:  # only XLA's gradient is slow
            return by_groups(x, kernel, stride)
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
