"""A recipe with a model, an optimizer and a loss of its own, on the demo's generated images.

    resnet-jax train --config custom    # under a minute on a CPU

Copy it, and put your own in their place. docs/python.md has the rules.
"""

from typing import Any

import flax.linen as nn
import jax
import optax
from jax import Array

from resnet_jax.config import DEMO_DATA, Config, DataConfig, ModelConfig, OptimizerConfig


class Block(nn.Module):
    features: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for stride in (2, 1):
            x = nn.Conv(self.features, (3, 3), stride, use_bias=False, dtype=self.dtype)(x)
            x = nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype)(x)
            x = nn.gelu(x)
        return x


class SmallNet(nn.Module):
    num_classes: int
    dtype: Any

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = images
        for number, features in enumerate((16, 32, 64), start=1):
            x = Block(features, self.dtype, name=f"block{number}")(x, train)
        x = nn.Dropout(0.1, deterministic=not train)(x.mean(axis=(1, 2)))
        return nn.Dense(self.num_classes, dtype=self.dtype, name="head")(x)


def focal_loss(logits: Array, targets: Array) -> Array:
    """Lin et al. 2017: the cross-entropy, with less weight on what is already learned."""
    log_p = jax.nn.log_softmax(logits)
    return -(targets * (1 - jax.numpy.exp(log_p)) ** 2 * log_p).sum(axis=-1)


def nadam(schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.nadamw(schedule, weight_decay=0.01))


def get_config() -> Config:
    return Config(
        epochs=12,
        batch_size=64,
        model=ModelConfig(build=SmallNet),
        data=DataConfig(DEMO_DATA, image_size=32),
        loss=focal_loss,
        optimizer=OptimizerConfig(build=nadam, lr=0.005, warmup_epochs=1),
    )
