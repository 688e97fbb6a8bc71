"""The pieces of `layers.py` for inference, with each norm folded into the weights before it.

Apply the model to NumPy variables. Folding and casting then happen on the host while the program
is traced, and the weights become its constants: a call passes none, and none ever moves.
"""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.kernels.conv import (
    Geometry,
    all_taps,
    convolve,
    convolve_reference,
    stem_conv,
    subsample,
)
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.fusions import WIDEN, Operands
from resnet_jax.kernels.hopper.norm import rows_of
from resnet_jax.kernels.hopper.tiles import Shape
from resnet_jax.kernels.norm import EPSILON
from resnet_jax.kernels.pool import WINDOW
from resnet_jax.models.fast_layers import ConvVariables, NormVariables
from resnet_jax.models.layers import ReferenceLayers, needs_projection
from resnet_jax.models.pieces import Conv, same


class Folded(NamedTuple):
    """Both in float32."""

    kernel: Any
    bias: Any


@dataclasses.dataclass(frozen=True)
class FoldedLayers(ReferenceLayers):
    """Every convolution as it stands, which a GPU gives to cuDNN."""

    train: bool = False

    def stem(self, x: Array, features: int) -> Array:
        return self.max_pool(self.conv_norm_relu(x, "", features, size=7, stride=2), WINDOW)

    def conv_norm_relu(
        self, x: Array, suffix: str, features: int, *, size: int, stride: int = 1
    ) -> Array:
        geometry = _padded(size, stride)
        return self._layer(x, _fold(x, suffix, features, geometry), geometry)

    def block_end(
        self, x: Array, skip: Array, suffix: str, features: int, *, size: int, skip_stride: int
    ) -> Array:
        if needs_projection(skip, features, skip_stride):
            strided = _padded(1, skip_stride)
            skip = self._layer(skip, _fold(skip, "_skip", features, strided), strided, relu=False)
        geometry = _padded(size, 1)
        return self._layer(x, _fold(x, suffix, features, geometry), geometry, skip)

    def convs(self, x: Array, convs: dict[int, Conv], epsilon: float | None) -> dict[int, Array]:
        outputs = {}
        for number, conv in convs.items():
            folded = _fold(x, str(number), conv.features, conv.geometry, epsilon)
            source = conv.average(x) if conv.average else x
            y = self._layer(source, folded, conv.geometry, relu=conv.relu)
            outputs[number] = self.max_pool(y, conv.pool) if conv.pool else y
        return outputs

    def _layer(
        self, x: Array, folded: Folded, geometry: Geometry, skip: Any = None, *, relu: bool = True
    ) -> Array:
        """In the order, and in the one type, in which cuDNN and cuBLASLt take an epilogue."""
        y = self._convolve(x, folded.kernel.astype(x.dtype), geometry) + folded.bias.astype(x.dtype)
        y = y if skip is None else y + skip
        return nn.relu(y) if relu else y

    def _convolve(self, x: Array, kernel: Any, geometry: Geometry) -> Array:
        return convolve_reference(x, kernel, geometry)


@dataclasses.dataclass(frozen=True)
class ProductLayers(FoldedLayers):
    """Every convolution as a product over its taps, for which XLA can generate the kernel."""

    def _convolve(self, x: Array, kernel: Any, geometry: Geometry) -> Array:
        return all_taps(x, geometry) @ kernel.reshape(-1, kernel.shape[-1])


@dataclasses.dataclass(frozen=True)
class FastFoldedLayers(FoldedLayers):
    """One kernel a layer: a 1x1 is a product with its bias, shortcut and ReLU in the epilogue."""

    run: Runner | None = None
    """Ends each bottleneck in our own kernel, where it has tiles for the shape."""

    def block_end(
        self, x: Array, skip: Array, suffix: str, features: int, *, size: int, skip_stride: int
    ) -> Array:
        if size > 1:
            return super().block_end(x, skip, suffix, features, size=size, skip_stride=skip_stride)
        inputs, addend = {suffix: x}, None
        if needs_projection(skip, features, skip_stride):  # it joins the same product
            inputs["_skip"] = subsample(skip, skip_stride)
        else:
            addend = rows_of(skip)
        layers = [_fold(y, name, features, _padded(1, 1)) for name, y in inputs.items()]
        weights = np.concatenate([layer.kernel[0, 0] for layer in layers]).astype(x.dtype)
        bias: Any = sum(layer.bias for layer in layers)
        factors = tuple(map(rows_of, inputs.values()))
        operands = Operands(factors, weights, addend, vectors=(bias,))
        if self.run and self.run.choose(Shape.of(WIDEN, operands)):
            y = self.run(WIDEN, operands).value
        else:
            joined = jnp.concatenate(factors, axis=1)
            if addend is None:  # or XLA takes it apart, and writes the wide tensor twice
                joined = jax.lax.optimization_barrier(joined)
            y = _product(joined, weights, bias, addend, relu=True)
        return y.reshape(*x.shape[:-1], features)

    def _layer(
        self, x: Array, folded: Folded, geometry: Geometry, skip: Any = None, *, relu: bool = True
    ) -> Array:
        if geometry != Geometry((1, 1)):
            return super()._layer(x, folded, geometry, skip, relu=relu)
        weights = folded.kernel[0, 0].astype(x.dtype)
        addend = None if skip is None else rows_of(skip)
        y = _product(rows_of(x), weights, folded.bias, addend, relu=relu)
        return y.reshape(*x.shape[:-1], -1)

    def _convolve(self, x: Array, kernel: Any, geometry: Geometry) -> Array:
        if geometry == _padded(7, 2) and x.shape[-1] == 3:
            return stem_conv(x, kernel)
        if x.shape[-1] == 3:
            return convolve(x, kernel, geometry)
        return super()._convolve(x, kernel, geometry)


def _fold(
    x: Array, suffix: str, features: int, geometry: Geometry, epsilon: float | None = EPSILON
) -> Folded:
    """Without an `epsilon` there is no norm, and the convolution has a bias of its own."""
    shape = (*geometry.size, x.shape[-1], features)
    conv = ConvVariables(shape, epsilon is None, name=f"conv{suffix}")
    if epsilon is None:
        return Folded(conv.kernel, conv.bias)
    norm = NormVariables(features, None, name=f"norm{suffix}")
    gain = norm.scale / np.sqrt(norm.var.value + epsilon)
    return Folded(conv.kernel * gain, norm.bias - norm.mean.value * gain)


def _padded(size: int, stride: int) -> Geometry:
    return same(0, size).geometry._replace(stride=stride)


def _product(x: Array, weights: Any, bias: Any, addend: Array | None, *, relu: bool) -> Array:
    y = x @ weights + bias.astype(x.dtype)
    y = y if addend is None else y + addend
    return jax.nn.relu(y) if relu else y
