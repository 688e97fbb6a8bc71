"""The terms in which the networks other than the ResNets are written down."""

from typing import NamedTuple

import flax.linen as nn
from jax import Array

from resnet_jax.kernels.conv import Geometry
from resnet_jax.kernels.max_pool import Window


class Average(NamedTuple):
    """A 3x3 average pool that keeps the size."""

    counts_padding: bool

    def __call__(self, x: Array) -> Array:
        return nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=self.counts_padding)


class Conv(NamedTuple):
    """A convolution, then a norm or a bias, then a ReLU.

    The pools beside it belong to it, because the fast layers apply them in another order.
    """

    features: int
    geometry: Geometry
    average: Average | None = None
    """Of the input."""
    pool: Window | None = None
    """Of the output."""
    relu: bool = True


class Branches(NamedTuple):
    """Chains that read the same input, and whose outputs are concatenated."""

    chains: tuple["Chain", ...]


Piece = Conv | Window | Branches
Chain = tuple[Piece, ...]


def same(features: int, height: int, width: int | None = None, pool: Window | None = None) -> Conv:
    """A convolution that is padded to keep the size."""
    size = (height, width or height)
    return Conv(features, Geometry(size, padding=(size[0] // 2, size[1] // 2)), pool=pool)


def valid(features: int, size: int, stride: int = 1, pool: Window | None = None) -> Conv:
    """A convolution without padding."""
    return Conv(features, Geometry((size, size), stride), pool=pool)


def branches(*chains: Piece | list[Piece]) -> Branches:
    return Branches(tuple(tuple(c) if isinstance(c, list) else (c,) for c in chains))


def count_convs(chain: Chain) -> int:
    return sum(
        sum(map(count_convs, piece.chains)) if isinstance(piece, Branches) else type(piece) is Conv
        for piece in chain
    )
