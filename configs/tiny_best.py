"""ResNet-50 from scratch on all of Tiny ImageNet, for the highest accuracy in ten minutes.

    resnet-jax train --config tiny_best --data tiny-imagenet-200

It is `tiny_fast` for longer, on larger images, and with Mixup and CutMix against the overfitting
that already limits that one. Its accuracy and its time are unmeasured.
"""

from resnet_jax.config import (
    AugmentConfig,
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    ResizingConfig,
)


def get_config() -> Config:
    return Config(
        batch_size=512,
        epochs=120,
        precision="bf16",
        label_smoothing=0.1,
        model=ModelConfig(name="resnet50", zero_init_residual=True),
        data=DataConfig(
            image_size=64, val_image_size=192, crop="pad", padding=8, synthetic_classes=200
        ),
        resizing=ResizingConfig(start=128, end=192, until=0.77),
        augment=AugmentConfig(trivial=True, erase=0.25, mixup=0.2, cutmix=1.0),
        optimizer=OptimizerConfig(
            name="muon", lr=0.004, momentum=0.85, weight_decay=0.25, warmup_epochs=2, ema=0.999
        ),
    )
