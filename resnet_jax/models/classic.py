"""AlexNet (in its one-tower form, Krizhevsky 2014) and VGG-16, as in torchvision."""

from resnet_jax.kernels.conv import Geometry
from resnet_jax.kernels.max_pool import Window
from resnet_jax.models.convnet import Classifier
from resnet_jax.models.pieces import Chain, Conv, same

_OVERLAPPING = Window(3, 2)
HALVING = Window(2, 2)


class AlexNet(Classifier):
    blocks = (
        (Conv(64, Geometry((11, 11), stride=4, padding=(2, 2)), pool=_OVERLAPPING),),
        (same(192, 5, pool=_OVERLAPPING),),
        (same(384, 3), same(256, 3), same(256, 3, pool=_OVERLAPPING)),
    )
    grid, hidden, dropped = 6, (4096, 4096), (0, 1)


def vgg_block(features: int, depth: int, pool: Window | None = HALVING) -> Chain:
    return (*[same(features, 3)] * (depth - 1), same(features, 3, pool=pool))


class VGG16(Classifier):
    blocks = (
        vgg_block(64, 2),
        vgg_block(128, 2),
        vgg_block(256, 3),
        vgg_block(512, 3),
        vgg_block(512, 3),
    )
    grid, hidden, dropped = 7, (4096, 4096), (1, 2)
