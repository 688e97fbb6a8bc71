"""The pieces that the networks are made of, in stock Linen layers.

A ResNet takes `stem`, `conv_norm_relu` and `block_end`; the others `convs`, `max_pool` and `dense`.

`FastLayers` computes the same pieces from the same variables. The methods are called from inside a
compact module, whose children the layers become.
"""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from resnet_jax.kernels.max_pool import Window
from resnet_jax.kernels.norm import EPSILON
from resnet_jax.models.pieces import Conv


def unbiased(var: Array, shape: tuple[int, ...], axis: str | None) -> Array:
    """The variance that PyTorch keeps, from the biased one of a tensor of `shape`."""
    rows = math.prod(shape[:-1]) * (jax.lax.axis_size(axis) if axis else 1)
    return var * (rows / max(rows - 1, 1))


@dataclasses.dataclass(frozen=True)
class ReferenceLayers:
    """In training, `batch_stats` receives the batch's own statistics; the step averages them."""

    dtype: Any
    train: bool
    axis: str | None = None
    """The devices whose rows a norm takes as one batch."""

    def stem(self, x: Array, features: int) -> Array:
        """ImageNet's stem: a 7x7 convolution and a max pool, each of stride 2."""
        x = self.conv_norm_relu(x, "", features, size=7, stride=2)
        return nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))

    def conv_norm_relu(
        self, x: Array, suffix: str, features: int, *, size: int, stride: int = 1
    ) -> Array:
        return nn.relu(self._conv_norm(x, suffix, features, size, stride))

    def block_end(
        self, x: Array, skip: Array, suffix: str, features: int, *, size: int, skip_stride: int
    ) -> Array:
        """A block's last convolution and norm, the shortcut, their sum and its ReLU."""
        x = self._conv_norm(x, suffix, features, size, 1)
        if needs_projection(skip, features, skip_stride):
            skip = self._conv_norm(skip, "_skip", features, 1, skip_stride)
        return nn.relu(x + skip)

    def convs(self, x: Array, convs: dict[int, Conv], epsilon: float | None) -> dict[int, Array]:
        """Numbered convolutions of one input: with norms or, without an `epsilon`, with biases."""
        outputs = {}
        for number, conv in convs.items():
            y = nn.Conv(
                conv.features,
                conv.geometry.size,
                conv.geometry.stride,
                padding=conv.geometry.padding,
                kernel_dilation=conv.geometry.dilation,
                use_bias=epsilon is None,
                dtype=self.dtype,
                name=f"conv{number}",
            )(conv.average(x) if conv.average else x)
            y = y if epsilon is None else self._norm(y, str(number), epsilon)
            y = nn.relu(y) if conv.relu else y
            outputs[number] = self.max_pool(y, conv.pool) if conv.pool else y
        return outputs

    def max_pool(self, x: Array, window: Window) -> Array:
        return nn.max_pool(x, (window.size,) * 2, (window.stride,) * 2, (window.padding,) * 2)

    def dense(self, x: Array, name: str, features: int, *, relu: bool) -> Array:
        y = nn.Dense(features, dtype=self.dtype, name=name)(x)
        return nn.relu(y) if relu else y

    def _conv_norm(self, x: Array, suffix: str, features: int, size: int, stride: int) -> Array:
        # Explicit padding: at stride 2, "SAME" pads one side more than the other.
        x = nn.Conv(
            features,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            dtype=self.dtype,
            name=f"conv{suffix}",
        )(x)
        return self._norm(x, suffix, EPSILON)

    def _norm(self, x: Array, suffix: str, epsilon: float) -> Array:
        norm = nn.BatchNorm(
            use_running_average=not self.train,
            momentum=0.0,
            epsilon=epsilon,
            dtype=self.dtype,
            axis_name=self.axis,
            name=f"norm{suffix}",
        )
        y = norm(x)
        if self.train:
            var: Array = norm.get_variable("batch_stats", "var")
            norm.put_variable("batch_stats", "var", unbiased(var, x.shape, self.axis))
        return y


def needs_projection(skip: Array, features: int, stride: int) -> bool:
    return stride > 1 or skip.shape[-1] != features
