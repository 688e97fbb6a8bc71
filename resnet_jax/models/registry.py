"""From a config to a network."""

from resnet_jax.config import Config
from resnet_jax.gpu.devices import PRECISIONS
from resnet_jax.models.classic import VGG16, AlexNet
from resnet_jax.models.convnet import Classifier
from resnet_jax.models.fused_resnet import ARCHITECTURES, Layers, ResNet
from resnet_jax.models.inception import Inception3, Inception4
from resnet_jax.models.remat import Remat
from resnet_jax.models.ssd import SSD300
from resnet_jax.networks import NETWORKS

Model = ResNet | Classifier | SSD300

_CLASSIFIERS: dict[str, type[Classifier]] = {
    "inception3": Inception3,
    "inception4": Inception4,
    "vgg16": VGG16,
    "alexnet": AlexNet,
}


def build_model(
    config: Config, num_classes: int, layers: Layers, recompute: Remat | None = None
) -> Model:
    name, width, dtype = config.model.name, config.model.width, PRECISIONS[config.precision].dtype
    recompute = recompute or Remat()
    if name in ARCHITECTURES:
        small_stem = config.model.stem == "small"
        block, depths = ARCHITECTURES[name]
        return ResNet(layers, block, depths, num_classes, width, small_stem, dtype, recompute)
    if name in _CLASSIFIERS:
        dropout = NETWORKS[name].dropout
        return _CLASSIFIERS[name](layers, num_classes, width, dropout, dtype, recompute)
    return SSD300(layers, num_classes, width, dtype, recompute)


def count_blocks(name: str) -> int:
    """Those that `Remat` counts, of which a ResNet's stem is the first."""
    if name in ARCHITECTURES:
        return 1 + sum(ARCHITECTURES[name][1])
    return len(_CLASSIFIERS.get(name, SSD300).blocks)
