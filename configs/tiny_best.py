"""ResNet-50 from scratch on all of Tiny ImageNet, for a higher accuracy within ten minutes.

    resnet-jax train --config tiny_best --data tiny-imagenet-200

It is `tiny_fast` for longer and with less decay. Mixup and CutMix replace erasing, against the
overfitting that limits that one. docs/results.md has its accuracy and time. Ten minutes of an H200
have room for `--epochs 160`, which is unmeasured.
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
        epochs=60,
        precision="bf16",
        label_smoothing=0.1,
        model=ModelConfig(name="resnet50", zero_init_residual=True),
        data=DataConfig(
            image_size=64, val_image_size=160, crop="pad", padding=8, synthetic_classes=200
        ),
        resizing=ResizingConfig(start=96, end=160, until=0.7),
        augment=AugmentConfig(trivial=True, mixup=0.2, cutmix=1.0),
        optimizer=OptimizerConfig(
            name="muon", lr=0.004, momentum=0.85, weight_decay=0.35, warmup_epochs=2, ema=0.998
        ),
    )
