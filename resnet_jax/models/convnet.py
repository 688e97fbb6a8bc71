"""Modules that compute a network which is written down in `pieces`."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.norm import widen
from resnet_jax.models.fast_layers import Layers
from resnet_jax.models.hopper_layers import HopperLayers, is_pair
from resnet_jax.models.pieces import Branches, Chain, Conv, count_convs
from resnet_jax.models.remat import Remat

TRUE_WIDTH = 64
"""The `model.width` at which a network has its published channels."""


class Block(nn.Module):
    """Its convolutions are numbered from 1, in the order in which `chain` lists them."""

    layers: Layers
    chain: Chain
    width: int = TRUE_WIDTH
    epsilon: float | None = None
    """Of the norms. With None, each convolution has a bias instead."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        chain: Any = self.chain
        as_published = self.width == TRUE_WIDTH and self.epsilon is None
        if isinstance(self.layers, HopperLayers) and as_published and is_pair(chain, x):
            return self.layers.pair(x, chain[1])
        return self._follow(chain, x, 1)

    @nn.nowrap
    def _follow(self, chain: Chain, x: Array, number: int) -> Array:
        for piece in chain:
            if isinstance(piece, Branches):
                x = self._branch(piece.chains, x, number)
            elif isinstance(piece, Conv):
                x = self._convs(x, {number: piece})[number]
            else:
                x = self.layers.max_pool(x, piece)
            number += count_convs((piece,))
        return x

    @nn.nowrap
    def _branch(self, chains: tuple[Chain, ...], x: Array, number: int) -> Array:
        """The chains' first convolutions go to the layers together, which may merge them."""
        starts = [number + sum(map(count_convs, chains[:index])) for index in range(len(chains))]
        firsts = {n: c[0] for n, c in zip(starts, chains, strict=True) if isinstance(c[0], Conv)}
        begun = self._convs(x, firsts)
        outputs = [
            self._follow(chain[1:], begun[start], start + 1)
            if isinstance(chain[0], Conv)
            else self._follow(chain, x, start)
            for start, chain in zip(starts, chains, strict=True)
        ]
        return jnp.concatenate(outputs, axis=-1)

    @nn.nowrap
    def _convs(self, x: Array, convs: dict[int, Conv]) -> dict[int, Array]:
        scaled = {
            number: conv._replace(features=conv.features * self.width // TRUE_WIDTH)
            for number, conv in convs.items()
        }
        return self.layers.convs(x, scaled, self.epsilon)


class Classifier(nn.Module):
    """Normalised images `[batch, height, width, 3]` to float32 logits `[batch, classes]`.

    Given a random key for each image, it applies dropout.
    """

    blocks: ClassVar[tuple[Chain, ...]]
    epsilon: ClassVar[float | None] = None
    grid: ClassVar[int] = 1
    """The side to which the last block's output is averaged."""
    hidden: ClassVar[tuple[int, ...]] = ()
    dropped: ClassVar[tuple[int, ...]] = (0,)
    """The dense layers, counted from 0, whose input has dropout."""

    layers: Layers
    num_classes: int
    width: int = TRUE_WIDTH
    dropout: float = 0.0
    dtype: Any = jnp.float32
    remat: Remat = Remat()

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> Array:
        x = images.astype(self.dtype)
        for index, chain in enumerate(self.blocks):
            block = Block(self.layers, chain, self.width, self.epsilon, name=f"block{index + 1}")
            x = self.remat.run(index, block, x)
        # Channels first, so that the first dense layer has PyTorch's weights in PyTorch's order.
        x = _average_to(x, self.grid).transpose(0, 3, 1, 2).reshape(x.shape[0], -1)
        for index, features in enumerate(self.hidden):
            x, features = self._drop(x, keys, index), features * self.width // TRUE_WIDTH
            x = self.layers.dense(x, f"dense{index + 1}", features, relu=True)
        x = self._drop(x, keys, len(self.hidden))
        return widen(self.layers.dense(x, "head", self.num_classes, relu=False))

    @nn.nowrap
    def _drop(self, x: Array, keys: Array | None, layer: int) -> Array:
        if keys is None or layer not in self.dropped:
            return x
        return dropout(x, self.dropout, keys, layer)


def dropout(x: Array, rate: float, keys: Array, layer: int) -> Array:
    """Each row's mask follows from its own key, so no way of splitting a batch changes it."""

    def draw(key: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, layer), x.shape[1:], jnp.float32)

    with jax.named_scope("dropout"):
        return jnp.where(jax.vmap(draw)(keys) >= rate, widen(x) / (1 - rate), 0).astype(x.dtype)


def _average_to(x: Array, side: int) -> Array:
    """PyTorch's adaptive average pool."""
    if side == 1:
        return x.mean(axis=(1, 2), keepdims=True)
    for axis in (1, 2):
        if (size := x.shape[axis]) != side:
            bins = [(i * size // side, -(-(i + 1) * size // side)) for i in range(side)]
            means = [jax.lax.slice_in_dim(x, *ends, axis=axis).mean(axis) for ends in bins]
            x = jnp.stack(means, axis)
    return x
