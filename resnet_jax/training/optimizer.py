"""The optimizer and its learning-rate schedule."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from resnet_jax.config import Config, OptimizerConfig

_LONGEST_WARMUP = 0.2  # of the run


class Schedule(NamedTuple):
    """A linear warm-up into a cosine that ends at zero.

    It is an argument of the step, so another rate or run length reuses the compiled program.
    """

    peak: Any
    warmup_steps: Any
    total_steps: Any

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int) -> "Schedule":
        total = config.epochs * steps_per_epoch
        warmup = min(config.optimizer.warmup_epochs * steps_per_epoch, _LONGEST_WARMUP * total)
        end = np.inf if config.optimizer.schedule == "constant" else total
        return cls(np.float32(peak_rate(config)), np.float32(int(warmup)), np.float32(end))

    @classmethod
    def constant(cls, rate: float) -> "Schedule":
        return cls(np.float32(rate), np.float32(0), np.float32(np.inf))

    def rate(self, step: Any, xp: Any = jnp) -> Any:
        """The rate of `step`, counted from 0. With `xp=numpy` it is computed on the host."""
        rising = (step + 1) / (self.warmup_steps + 1)
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        falling = xp.cos(xp.pi / 2 * xp.clip(progress, 0, 1)) ** 2
        return self.peak * xp.minimum(rising, falling)


def peak_rate(config: Config) -> float:
    """With the linear scaling of Goyal et al. 2017, if it is on."""
    meant_for = config.optimizer.lr_batch_size
    return config.optimizer.lr * (config.batch_size / meant_for if meant_for else 1)


def build_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """PyTorch's SGD or AdamW, up to the factor of minus the rate, which the step applies."""

    def decayed(params: Any) -> Any:
        return jax.tree.map(lambda p: config.decay_norms_and_biases or p.ndim > 1, params)

    decay = optax.add_decayed_weights(config.weight_decay, decayed)
    if config.name == "sgd":
        return optax.chain(decay, optax.trace(config.momentum))
    return optax.chain(optax.scale_by_adam(b1=config.momentum), decay)


def head_only(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """A gradient of zero is not enough to hold the other layers still: they would decay."""

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grads, state, params)
        return jax.tree.map(jnp.zeros_like, updates) | {"head": updates["head"]}, state

    return optax.GradientTransformation(optimizer.init, update)


class Hyperparameters(NamedTuple):
    schedule: Schedule
    seed: Any
    momentum: Any
    weight_decay: Any

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int) -> "Hyperparameters":
        rest = np.float32(config.optimizer.momentum), np.float32(config.optimizer.weight_decay)
        return cls(Schedule.of(config, steps_per_epoch), np.uint32(config.seed), *rest)

    def optimizer(self, config: OptimizerConfig) -> optax.GradientTransformation:
        return build_optimizer(
            dataclasses.replace(config, momentum=self.momentum, weight_decay=self.weight_decay)
        )


def stack(trees: list[Any]) -> Any:
    """NumPy trees as one, with a first axis that counts them."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
