"""ResNet-50 on ImageNet-1k by the standard 90-epoch recipe, with a cosine schedule.

    resnet-jax train --config imagenet --data /path/to/imagenet

torchvision publishes 76.1% top-1 for 90 epochs. This file has not been run on the full set.
"""

from resnet_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        batch_size=256,
        epochs=90,
        precision="bf16",
        model=ModelConfig(name="resnet50"),
        data=DataConfig(image_size=224, crop="resized", flip=True),
        optimizer=OptimizerConfig(name="sgd", lr=0.1, weight_decay=1e-4, warmup_epochs=5),
    )
