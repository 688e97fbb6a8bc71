"""Inception v3 as in torchvision, without the auxiliary head, and Inception v4 as in timm."""

from resnet_jax.kernels.max_pool import Window
from resnet_jax.models.convnet import Classifier
from resnet_jax.models.pieces import Average, Branches, Chain, Conv, Piece, branches, same, valid

_POOL = Window(3, 2)


def _mixed(*chains: Piece | list[Piece]) -> Chain:
    return (branches(*chains),)


def _averaged(features: int, *, counts_padding: bool) -> Conv:
    return same(features, 1)._replace(average=Average(counts_padding))


def _across_and_down(features: int) -> Branches:
    return branches(same(features, 1, 3), same(features, 3, 1))


def _v3_at_35(pool_features: int) -> Chain:
    return _mixed(
        same(64, 1),
        [same(48, 1), same(64, 5)],
        [same(64, 1), same(96, 3), same(96, 3)],
        _averaged(pool_features, counts_padding=True),
    )


def _v3_at_17(c: int) -> Chain:
    return _mixed(
        same(192, 1),
        [same(c, 1), same(c, 1, 7), same(192, 7, 1)],
        [same(c, 1), same(c, 7, 1), same(c, 1, 7), same(c, 7, 1), same(192, 1, 7)],
        _averaged(192, counts_padding=True),
    )


_V3_TO_17 = _mixed(valid(384, 3, 2), [same(64, 1), same(96, 3), valid(96, 3, 2)], _POOL)
_V3_TO_8 = _mixed(
    [same(192, 1), valid(320, 3, 2)],
    [same(192, 1), same(192, 1, 7), same(192, 7, 1), valid(192, 3, 2)],
    _POOL,
)
_V3_AT_8 = _mixed(
    same(320, 1),
    [same(384, 1), _across_and_down(384)],
    [same(448, 1), same(384, 3), _across_and_down(384)],
    _averaged(192, counts_padding=True),
)


class Inception3(Classifier):
    blocks = (
        (valid(32, 3, 2), valid(32, 3), same(64, 3, pool=_POOL)),
        (same(80, 1), valid(192, 3, pool=_POOL)),
        *map(_v3_at_35, (32, 64, 64)),
        _V3_TO_17,
        *map(_v3_at_17, (128, 160, 160, 192)),
        _V3_TO_8,
        *[_V3_AT_8] * 2,
    )
    epsilon = 1e-3


_V4_STEM = (
    (valid(32, 3, 2), valid(32, 3), same(64, 3), branches(_POOL, valid(96, 3, 2))),
    _mixed(
        [same(64, 1), valid(96, 3)], [same(64, 1), same(64, 1, 7), same(64, 7, 1), valid(96, 3)]
    ),
    _mixed(valid(192, 3, 2), _POOL),
)
_V4_AT_35 = _mixed(
    same(96, 1),
    [same(64, 1), same(96, 3)],
    [same(64, 1), same(96, 3), same(96, 3)],
    _averaged(96, counts_padding=False),
)
_V4_TO_17 = _mixed(valid(384, 3, 2), [same(192, 1), same(224, 3), valid(256, 3, 2)], _POOL)
_V4_AT_17 = _mixed(
    same(384, 1),
    [same(192, 1), same(224, 1, 7), same(256, 7, 1)],
    [same(192, 1), same(192, 7, 1), same(224, 1, 7), same(224, 7, 1), same(256, 1, 7)],
    _averaged(128, counts_padding=False),
)
_V4_TO_8 = _mixed(
    [same(192, 1), valid(192, 3, 2)],
    [same(256, 1), same(256, 1, 7), same(320, 7, 1), valid(320, 3, 2)],
    _POOL,
)
_V4_AT_8 = _mixed(
    same(256, 1),
    [same(384, 1), _across_and_down(256)],
    [same(384, 1), same(448, 3, 1), same(512, 1, 3), _across_and_down(256)],
    _averaged(256, counts_padding=False),
)


class Inception4(Classifier):
    blocks = (*_V4_STEM, *[_V4_AT_35] * 4, _V4_TO_17, *[_V4_AT_17] * 7, _V4_TO_8, *[_V4_AT_8] * 3)
    epsilon = 1e-3
