"""From a config to a network."""

from resnet_jax.config import Config
from resnet_jax.models.resnet import ARCHITECTURES, Layers, ResNet
from resnet_jax.runtime.precision import PRECISIONS


def build_model(config: Config, num_classes: int, layers: Layers) -> ResNet:
    block, depths = ARCHITECTURES[config.model.name]
    return ResNet(
        layers,
        block,
        depths,
        num_classes,
        width=config.model.width,
        small_stem=config.model.stem == "small",
        dtype=PRECISIONS[config.precision].dtype,
    )
