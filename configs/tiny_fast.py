"""ResNet-50 from scratch on all of Tiny ImageNet, for the shortest time to accuracy.

    resnet-jax train --config tiny_fast --data tiny-imagenet-200

The network is torchvision's, unchanged. Its stem would leave 16 x 16 of a 64 px image, so the
device enlarges each batch after augmenting it: to 96 px at first, and for the last eight epochs
to 160. docs/results.md has its accuracy on the 10,000 validation images. Choose settings without
those images, under `--set data.always_hold_out=true`.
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
        epochs=33,
        precision="bf16",
        label_smoothing=0.1,
        model=ModelConfig(name="resnet50", zero_init_residual=True),
        data=DataConfig(
            image_size=64, val_image_size=160, crop="pad", padding=8, synthetic_classes=200
        ),
        resizing=ResizingConfig(start=96, end=160, until=0.77),
        augment=AugmentConfig(trivial=True, erase=0.25),
        optimizer=OptimizerConfig(
            name="muon", lr=0.004, momentum=0.85, weight_decay=0.55, warmup_epochs=1, ema=0.997
        ),
    )
