"""The pieces that the networks other than the ResNets are made of, in stock Linen layers.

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


class MomentsNorm(nn.BatchNorm):
    """Leaves the batch's own statistics in `batch_stats`, with the variance that PyTorch keeps."""

    momentum: float = 0.0
    epsilon: float = EPSILON

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        y = super().__call__(x)
        if not self.use_running_average:
            var: Array = self.get_variable("batch_stats", "var")
            self.put_variable("batch_stats", "var", unbiased(var, x.shape, self.axis_name))
        return y


@dataclasses.dataclass(frozen=True)
class ReferenceLayers:
    """In training, `batch_stats` receives the batch's own statistics; the step averages them."""

    dtype: Any
    train: bool
    axis: str | None = None
    """The devices whose rows a norm takes as one batch."""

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
            if epsilon is not None:
                options: Any = {"epsilon": epsilon, "dtype": self.dtype, "axis_name": self.axis}
                y = MomentsNorm(not self.train, name=f"norm{number}", **options)(y)
            y = nn.relu(y) if conv.relu else y
            outputs[number] = self.max_pool(y, conv.pool) if conv.pool else y
        return outputs

    def max_pool(self, x: Array, window: Window) -> Array:
        return nn.max_pool(x, (window.size,) * 2, (window.stride,) * 2, (window.padding,) * 2)

    def dense(self, x: Array, name: str, features: int, *, relu: bool) -> Array:
        y = nn.Dense(features, dtype=self.dtype, name=name)(x)
        return nn.relu(y) if relu else y


def needs_projection(skip: Array, features: int, stride: int) -> bool:
    return stride > 1 or skip.shape[-1] != features
