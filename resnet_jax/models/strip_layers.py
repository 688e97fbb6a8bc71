"""The pieces of a ResNet for a step on a Hopper card that is bound by its launches."""

import dataclasses
import math
from functools import partial

import jax
from jax import Array

from resnet_jax.kernels.conv import conv
from resnet_jax.kernels.hopper.cuda import small_norm
from resnet_jax.models.fast_layers import ConvVariables, FastLayers, NormVariables
from resnet_jax.models.layers import needs_projection


@dataclasses.dataclass(frozen=True)
class StripLayers(FastLayers):
    """Each norm of few enough rows is one kernel."""

    def conv_norm_relu(
        self, x: Array, suffix: str, features: int, *, size: int, stride: int = 1
    ) -> Array:
        if not self._fits(x, stride, features):
            return super().conv_norm_relu(x, suffix, features, size=size, stride=stride)
        return self._strips(x, suffix, features, size, stride, None, relu=True)

    def block_end(
        self, x: Array, skip: Array, suffix: str, features: int, *, size: int, skip_stride: int
    ) -> Array:
        if not self._fits(x, 1, features):
            return super().block_end(x, skip, suffix, features, size=size, skip_stride=skip_stride)
        if needs_projection(skip, features, skip_stride):
            skip = self._strips(skip, "_skip", features, 1, skip_stride, None, relu=False)
        return self._strips(x, suffix, features, size, 1, skip, relu=True)

    def _fits(self, x: Array, stride: int, features: int) -> bool:
        rows = len(x) * math.prod(math.ceil(side / stride) for side in x.shape[1:3])
        return self.axis is None and small_norm.fits(rows, features)

    def _strips(
        self,
        x: Array,
        suffix: str,
        features: int,
        size: int,
        stride: int,
        shortcut: Array | None,
        *,
        relu: bool,
    ) -> Array:
        layer = ConvVariables((size, size, x.shape[-1], features), name=f"conv{suffix}")
        y = layer(x, partial(conv, stride=stride))
        held = NormVariables(features, None, name=f"norm{suffix}")
        with jax.named_scope(f"norm{suffix}"):
            y, batch = small_norm.small_batch_norm(y, held.scale, held.bias, shortcut, relu=relu)
        held.mean.value, held.var.value = batch
        return y
