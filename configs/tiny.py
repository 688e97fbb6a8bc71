"""ResNet-50 on Tiny ImageNet, at the small batch where a step is bound by kernel launches.

    python -m resnet_jax.main --config configs/tiny.py --data tiny-imagenet-200

Its step's measured 14,305 images/s on one H200 imply about six minutes for the 50 epochs. Its
accuracy on the whole set is unmeasured.
"""

from resnet_jax.config import Config, DataConfig, EarlyStoppingConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        batch_size=32,
        epochs=50,
        precision="tf32",
        model=ModelConfig(name="resnet50", stem="imagenet"),
        data=DataConfig(path="tiny-imagenet-200", image_size=64, flip=True, synthetic_classes=200),
        optimizer=OptimizerConfig(name="sgd", lr=0.01, weight_decay=1e-4, warmup_epochs=5),
        early_stopping=EarlyStoppingConfig(patience=15),
    )
