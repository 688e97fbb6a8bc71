"""A narrow ResNet-18 on eight generated shapes: the whole pipeline, with nothing to download.

    resnet-jax train --config demo

Takes under a minute on two cores and ends above 90% top-1; chance is 12.5%.
"""

from resnet_jax.config import DEMO_DATA, Config, DataConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        batch_size=32,
        epochs=6,
        model=ModelConfig(name="resnet18", stem="small", width=8),
        data=DataConfig(path=DEMO_DATA, image_size=32, synthetic_classes=8),
        optimizer=OptimizerConfig(name="adamw", lr=0.005, weight_decay=0.05, warmup_epochs=0.5),
    )
