"""The pieces of every network in training mode, computed with the fast operations."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.kernels.conv import add_bias, affine, conv, convolve, stem_conv, subsample
from resnet_jax.kernels.fold import Branch, fold
from resnet_jax.kernels.max_pool import Unpool, Window, max_pool, unpool
from resnet_jax.kernels.norm import Moments, batch_norm, moments, relu, widen, with_epsilon
from resnet_jax.kernels.pool import norm_relu_pool
from resnet_jax.models.layers import ReferenceLayers, needs_projection, unbiased
from resnet_jax.models.pieces import Average, Conv


class ConvVariables(nn.Module):
    """Holds the variables of an `nn.Conv` or an `nn.Dense`."""

    shape: tuple[int, ...]
    biased: bool = False

    def setup(self) -> None:
        # `initializers` draws the weights. Flax traces this one for its shape, in every layer.
        self.kernel = self.param("kernel", nn.initializers.zeros, self.shape)
        if self.biased:
            self.bias = self.param("bias", nn.initializers.zeros, self.shape[-1:])

    def __call__(self, x: Array, op: Callable[[Array, Array], Array]) -> Array:
        return op(x, self.kernel)


class NormVariables(nn.Module):
    """Holds the variables of an `nn.BatchNorm`."""

    features: int
    axis: str | None

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,))
        self.var = self.variable("batch_stats", "var", jnp.ones, (self.features,))

    def __call__(self, x: Array, op: Callable[..., tuple[Array, Moments]]) -> Array:
        y, batch = op(x, self.scale, self.bias, axis=self.axis)
        self.record(batch, x.shape)
        return y

    def record(self, batch: Moments, shape: tuple[int, ...]) -> None:
        self.mean.value, self.var.value = batch.mean, unbiased(batch.var, shape, self.axis)


@dataclasses.dataclass(frozen=True)
class FastLayers:
    folds: Callable[[int, int], bool]
    """Whether to fold a bottleneck's last norm, given the rows and channels of its narrow input."""
    axis: str | None = None

    def stem(self, x: Array, features: int) -> Array:
        x = ConvVariables((7, 7, 3, features), name="conv")(x, stem_conv)
        return NormVariables(features, self.axis, name="norm")(x, norm_relu_pool)

    def conv_norm_relu(
        self, x: Array, suffix: str, features: int, *, size: int, stride: int = 1
    ) -> Array:
        return self._conv_norm(x, suffix, features, size, stride, relu=True)

    def block_end(
        self, x: Array, skip: Array, suffix: str, features: int, *, size: int, skip_stride: int
    ) -> Array:
        project = needs_projection(skip, features, skip_stride)
        if size == 1 and self.folds(math.prod(x.shape[:-1]), x.shape[-1]):
            if project:
                return self._fold(
                    {suffix: x, "_skip": subsample(skip, skip_stride)}, None, features
                )
            return self._fold({suffix: x}, skip, features)
        x = self._conv_norm(x, suffix, features, size, 1, relu=False)
        if project:
            skip = self._conv_norm(skip, "_skip", features, 1, skip_stride, relu=False)
        return relu(x + skip)

    def convs(self, x: Array, convs: dict[int, Conv], epsilon: float | None) -> dict[int, Array]:
        """Those of one geometry run as one convolution, which reads `x` once."""
        held = {
            n: ConvVariables(
                (*c.geometry.size, x.shape[-1], c.features), epsilon is None, name=f"conv{n}"
            )
            for n, c in convs.items()
        }
        outputs: dict[int, Array] = {}
        for geometry in dict.fromkeys(c.geometry for c in convs.values()):
            numbers = [n for n, c in convs.items() if c.geometry == geometry]
            with jax.named_scope(f"conv{numbers[0]}"):
                y = convolve(x, jnp.concatenate([held[n].kernel for n in numbers], -1), geometry)
                ends = np.cumsum([convs[n].features for n in numbers])
                parts = jnp.split(y, ends[:-1], axis=-1) if len(numbers) > 1 else [y]
            with jax.named_scope(f"norm{numbers[0]}"):
                batch = None if epsilon is None else self._merged_moments(y)
            for n, part, end in zip(numbers, parts, ends, strict=True):
                own = batch and Moments(*(each[end - convs[n].features : end] for each in batch))
                outputs[n] = self._finish(part, n, convs[n], held[n], epsilon, own)
        return outputs

    def max_pool(self, x: Array, window: Window) -> Array:
        return max_pool(x, window, self._unpool)

    def dense(self, x: Array, name: str, features: int, *, relu: bool) -> Array:
        layer = ConvVariables((x.shape[-1], features), biased=True, name=name)
        return layer(x, lambda x, kernel: _relu_if(relu, affine(x, kernel, layer.bias)))

    @property
    def _unpool(self) -> Unpool:
        return unpool

    def _average(self, x: Array, average: Average) -> Array:
        return average(widen(x)).astype(x.dtype)

    def _moments(self, x: Array) -> Moments:
        return moments(jax.lax.stop_gradient(x), self.axis)

    def _merged_moments(self, x: Array) -> Moments | None:
        """Of several convolutions at once. XLA does better with each one's slice."""
        return None

    def _norm_relu(self, x: Array, scale: Array, bias: Array, batch: Moments) -> Array:
        return batch_norm(x, scale, bias, relu=True, axis=self.axis, batch=batch)[0]

    def _bias_relu(self, x: Array, bias: Array) -> Array:
        return relu(add_bias(x, bias))

    def _finish(
        self,
        y: Array,
        number: int,
        conv: Conv,
        held: ConvVariables,
        epsilon: float | None,
        known: Moments | None = None,
    ) -> Array:
        """All that `conv` does besides its convolution, whose output is `y`, of `known` moments."""
        with jax.named_scope(f"conv{number}"):
            if conv.average:  # it commutes with a 1x1 convolution, whose output is narrower
                y, known = self._average(y, conv.average), None
            if epsilon is None:
                # Bias and ReLU are monotonic, so pool first. The large `y` is then never kept.
                y = self.max_pool(y, conv.pool) if conv.pool else y
                return (self._bias_relu if conv.relu else add_bias)(y, held.bias)

        def op(x: Array, scale: Array, bias: Array, axis: str | None) -> tuple[Array, Moments]:
            batch = known or self._moments(x)
            if conv.pool:
                pool = partial(norm_relu_pool, window=conv.pool, unpool=self._unpool)
                return pool(x, scale, bias, axis, batch, epsilon=epsilon)
            return self._norm_relu(x, scale, bias, with_epsilon(batch, epsilon)), batch

        return NormVariables(conv.features, self.axis, name=f"norm{number}")(y, op)

    def _conv_norm(
        self, x: Array, suffix: str, features: int, size: int, stride: int, *, relu: bool
    ) -> Array:
        layer = ConvVariables((size, size, x.shape[-1], features), name=f"conv{suffix}")
        x = layer(x, partial(conv, stride=stride))
        return NormVariables(features, self.axis, name=f"norm{suffix}")(
            x, partial(batch_norm, relu=relu)
        )

    def _fold(self, inputs: dict[str, Array], residual: Array | None, features: int) -> Array:
        """`fold` over the 1x1 convolutions and norms named by the suffixes in `inputs`."""
        branches, norms = [], []
        for suffix, x in inputs.items():
            kernel = ConvVariables((1, 1, x.shape[-1], features), name=f"conv{suffix}").kernel
            norm = NormVariables(features, self.axis, name=f"norm{suffix}")
            branches.append(Branch(x, kernel[0, 0], norm.scale, norm.bias))
            norms.append(norm)
        with jax.named_scope("fold"):
            y, batches = fold(branches, residual, self.axis)
        for norm, batch in zip(norms, batches, strict=True):
            norm.record(batch, y.shape)
        return y


Layers = ReferenceLayers | FastLayers


def _relu_if(wanted: bool, x: Array) -> Array:
    return relu(x) if wanted else x
