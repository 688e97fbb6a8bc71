"""From class folders or a table of labels to a good model, starting from timm's ResNet-50.

    resnet-jax train --config finetune --data my-images

Measured, with one seed: 92.0% top-1 in 55 s on one H200, on 20 classes of Tiny ImageNet, which were
in the pretraining data. For a few dozen images a class, add
`--set model.freeze_backbone=true --lr 0.01`.
"""

from resnet_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        batch_size=32,
        epochs=8,
        label_smoothing=0.1,
        best_by="balanced_accuracy",
        model=ModelConfig(name="resnet50", weights="hf:timm/resnet50.a1_in1k"),
        data=DataConfig(image_size=224, crop="resized", flip=True),
        optimizer=OptimizerConfig(name="adamw", lr=1e-3, weight_decay=0.01, warmup_epochs=0.5),
    )
