"""The pieces of our networks in training mode, computed with our kernels for Hopper cards."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.conv import (
    conv,
    paired_conv,
    stem_conv,
    subsample,
    windowed_conv,
)
from resnet_jax.kernels.hopper import block_boundary, convolutions, fusions, norm
from resnet_jax.kernels.hopper.cuda import conv as cuda_conv
from resnet_jax.kernels.hopper.cuda import conv_tf32, sums
from resnet_jax.kernels.hopper.cuda import pool as cuda_pool
from resnet_jax.kernels.hopper.cuda import stem as cuda_stem
from resnet_jax.kernels.hopper.cuda.launching import CHANNELS, in_chunks
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.max_pool import Unpool
from resnet_jax.kernels.norm import Moments, batch_norm, relu
from resnet_jax.kernels.pool import norm_relu_pool
from resnet_jax.models.fast_layers import ConvVariables, FastLayers, NormVariables
from resnet_jax.models.layers import needs_projection
from resnet_jax.models.pieces import Average, Chain, Conv, same


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OpenBlock:
    """A bottleneck whose last product waits to share a kernel with what follows."""

    pending: block_boundary.Pending
    name: str = dataclasses.field(metadata={"static": True})

    @property
    def channels(self) -> int:
        return self.pending.block.layers[0][0].shape[1]

    def lean(self) -> "OpenBlock":
        """Without what is cheap to compute again, which is a sixth of its bytes or more."""
        return OpenBlock(self.pending._replace(centred=()), self.name)


def is_pair(chain: Chain, x: Array) -> bool:
    """Whether it is VGG's first block, whose second convolution our kernel takes."""
    unpooled = [piece._replace(pool=None) for piece in chain if isinstance(piece, Conv)]
    fits = cuda_conv.fits(jax.ShapeDtypeStruct((*x.shape[:-1], CHANNELS), x.dtype), CHANNELS)
    return fits and unpooled == [chain[0]] * len(chain) == [same(CHANNELS, 3)] * 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperLayers(FastLayers):
    """For a step that is bound by memory."""

    run: Runner

    def stem(self, x: Array, features: int) -> Array:
        if cuda_stem.fits(x, features):
            kernel = ConvVariables((7, 7, 3, features), name="conv").kernel
            after = NormVariables(features, self.axis, name="norm")
            with jax.named_scope("conv"):
                parameters = (kernel, after.scale, after.bias)
                y, batch = convolutions.stem_norm_relu_pool(self.run, self.axis, x, *parameters)
            after.record(batch, (*subsample(x, 2).shape[:-1], features))
            return y
        x = ConvVariables((7, 7, 3, features), name="conv")(x, stem_conv)

        def pool(x: Array, scale: Array, bias: Array, axis: str | None) -> tuple[Array, Moments]:
            batch = norm.moments(self.run, x, axis)
            return norm_relu_pool(x, scale, bias, axis, batch, unpool=self._unpool)

        return NormVariables(features, self.axis, name="norm")(x, pool)

    def conv_norm_relu(
        self, x: Array, suffix: str, features: int, *, size: int, stride: int = 1
    ) -> Array:
        layer = ConvVariables((size, size, x.shape[-1], features), name=f"conv{suffix}")
        return self._activate(layer(x, partial(conv, stride=stride)), suffix, None)

    def basic(self, x: Array, width: int, stride: int) -> Array:
        layer = ConvVariables((3, 3, x.shape[-1], width), name="conv1")
        with jax.named_scope("conv1"):
            if stride == 1 and cuda_conv.fits(x, width):  # `x` has been through a ReLU
                y, batch = convolutions.bias_relu_conv(
                    self.run, self.axis, x, jnp.zeros(width), layer.kernel
                )
            else:
                y, batch = self._convolve(x, layer.kernel, stride)
        y, batch = self._second_conv(y, batch, 1)
        last = NormVariables(width, self.axis, name="norm2")
        y = last(y, partial(batch_norm, relu=False, batch=batch))
        if needs_projection(x, width, stride):
            x = self._conv_norm(x, "_skip", width, 1, stride, relu=False)
        return relu(y + x)

    def pair(self, x: Array, second: Conv) -> Array:
        """Two convolutions with biases, for which `is_pair` holds."""
        one = ConvVariables((3, 3, x.shape[-1], CHANNELS), True, name="conv1")
        two = ConvVariables((3, 3, CHANNELS, CHANNELS), True, name="conv2")
        y = one(x, windowed_conv)
        with jax.named_scope("conv2"):
            y, _ = convolutions.bias_relu_conv(self.run, None, y, one.bias, two.kernel)
        return self._finish(y, 2, second, two, None)

    def bottleneck(self, x: Array | OpenBlock, width: int, stride: int, name: str) -> OpenBlock:
        channels = x.channels if isinstance(x, OpenBlock) else x.shape[-1]
        weights = ConvVariables((1, 1, channels, width), name="conv1").kernel[0, 0]
        if isinstance(x, OpenBlock):
            x, y, batch = self.close(x, weights, stride)
        else:
            with jax.named_scope("conv1"):
                x, y, batch = block_boundary.begin(self.run, self.axis, x, weights)
            x = subsample(x, stride)
        y, batch = self._second_conv(y, batch, stride)

        inputs = {"3": width}
        if needs_projection(x, 4 * width, stride):
            inputs["_skip"] = channels
        norms, layers = [NormVariables(width, self.axis, name="norm2")], []
        for suffix, depth in inputs.items():
            kernel = ConvVariables((1, 1, depth, 4 * width), name=f"conv{suffix}").kernel
            norms.append(NormVariables(4 * width, self.axis, name=f"norm{suffix}"))
            layers.append((kernel[0, 0], norms[-1].scale, norms[-1].bias))
        with jax.named_scope("junction"):
            block = block_boundary.Block(y, norms[0].scale, norms[0].bias, x, (*layers,))
            pending, moments = block_boundary.prepare(self.run, self.axis, block, batch)
        for variables, each in zip(norms, (batch, *moments), strict=True):
            variables.record(each, y.shape)
        return OpenBlock(pending, name)

    def close(
        self, block: OpenBlock, next_weights: Array | None = None, stride: int = 1
    ) -> block_boundary.Finished:
        with jax.named_scope(f"{block.name}/junction"):  # a profile counts it to that block
            return block_boundary.finish(self.run, self.axis, block.pending, next_weights, stride)

    @property
    def _unpool(self) -> Unpool:
        return cuda_pool.unpool if self.run.cuda else super()._unpool

    def _average(self, x: Array, average: Average) -> Array:
        if self.run.cuda and in_chunks(x):
            return cuda_pool.average_pool(x, average.counts_padding)
        return super()._average(x, average)

    @property
    def _sums(self) -> fusions.Run:
        """For the other networks. XLA fuses their elementwise passes with the concatenations."""
        return self.run.either(sums.run, fusions.reference)

    def _moments(self, x: Array) -> Moments:
        return norm.moments(self._sums, x, self.axis)

    def _merged_moments(self, x: Array) -> Moments:
        return self._moments(x)

    def _norm_relu(self, x: Array, scale: Array, bias: Array, batch: Moments) -> Array:
        return norm.activate(self._sums, self.axis, x, batch, scale, bias)

    def _bias_relu(self, x: Array, bias: Array) -> Array:
        return norm.bias_relu(self._sums, x, bias)

    def _second_conv(self, x: Array, batch: Moments, stride: int) -> tuple[Array, Moments]:
        """A block's first norm, whose moments are `batch`, its ReLU, and the 3x3 convolution."""
        width = x.shape[-1]
        kernel = ConvVariables((3, 3, width, width), name="conv2").kernel
        if stride > 1 or not cuda_conv.fits(x, width):
            x = self._activate(x, "1", batch)
            with jax.named_scope("conv2"):
                return self._convolve(x, kernel, stride)
        first = NormVariables(width, self.axis, name="norm1")
        first.record(batch, x.shape)
        with jax.named_scope("conv2"):
            parameters = (first.scale, first.bias, kernel)
            return convolutions.norm_relu_conv(self.run, self.axis, x, batch, *parameters)

    def _convolve(self, x: Array, kernel: Array, stride: int) -> tuple[Array, Moments]:
        """In cuDNN, but for the kernel's gradient in TF32."""
        paired = x.dtype == "float32" and (kernel.shape[-1], stride, x.shape[2] % 2) == (64, 1, 0)
        convolve = paired_conv if paired else partial(conv, stride=stride)
        if stride == 1 and conv_tf32.fits(x, kernel.shape[-1]):
            convolve = partial(convolutions.with_tf32_gradient, self.run, convolve)
        y = convolve(x, kernel)
        return y, norm.moments(self.run, y, self.axis)

    def _activate(self, x: Array, suffix: str, known: Moments | None) -> Array:
        def op(x: Array, scale: Array, bias: Array, axis: str | None) -> tuple[Array, Moments]:
            batch = known or norm.moments(self.run, x, axis)
            return norm.activate(self.run, axis, x, batch, scale, bias), batch

        return NormVariables(x.shape[-1], self.axis, name=f"norm{suffix}")(x, op)
