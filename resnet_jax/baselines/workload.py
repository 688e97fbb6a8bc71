"""The work that every implementation is given."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from resnet_jax.config import Config, override, settings
from resnet_jax.errors import InputError
from resnet_jax.networks import BOXES_PER_IMAGE, FROM_TIMM, NETWORKS
from resnet_jax.timing import Method

OURS = "resnet-jax"
FLAX = "flax"
TORCH_MODES = ("eager", "compile", "reduce-overhead", "cuda-graph", "max-autotune")
QUICK_TORCH_MODES = TORCH_MODES[:4]  # max-autotune tunes each network for many minutes
CPU_TORCH_MODES = TORCH_MODES[:2]

LAYERS = "layers.npz"
"""The weights for inference, as `<conv or norm>/<its place in the network>/<leaf>`."""
RATE = 1e-3
"""The learning rate while timing: low enough for every recipe to stay finite with no warm-up."""


@dataclass(frozen=True)
class Workload:
    config: Config
    num_classes: int
    method: Method
    max_devices: int | None = None

    def without_code(self) -> "Workload":
        """For PyTorch's process, in which running the recipe again would import JAX."""
        return replace(self, config=override(Config(), settings(self.config)))

    def synthetic_batch(self, rows: int | None = None) -> tuple[np.ndarray, ...]:
        """Random uint8 images and labels. A card multiplies zeros faster than real data.

        For a detector, each image has a list of labels, and a third array has their boxes.
        """
        rng = np.random.default_rng(self.config.seed)
        batch, size = rows or self.config.batch_size, self.config.data.image_size
        images = rng.integers(0, 256, (batch, size, size, 3), np.uint8)
        if not NETWORKS[self.config.model.name].detects:
            return images, rng.integers(0, self.num_classes, batch, np.int32)
        places = (batch, BOXES_PER_IMAGE)
        labels = rng.integers(1, self.num_classes, places, np.int32)
        labels[np.arange(BOXES_PER_IMAGE) > rng.integers(0, BOXES_PER_IMAGE, (batch, 1))] = 0
        sides = size * rng.uniform(0.05, 0.8, (*places, 2))
        corners = rng.uniform(0, size - sides)
        return images, labels, np.concatenate([corners, corners + sides], -1).astype(np.float32)


class Forward(NamedTuple):
    """A forward pass that is ready to run, on images that are on the device."""

    call: Callable[[], Any]
    wait: Callable[[], Any]
    logits: Callable[[], np.ndarray]


def classes_of(config: Config) -> int:
    """Of synthetic data."""
    return config.model.num_classes or config.data.synthetic_classes


def require_torch(config: Config | None = None, *, training: bool = True) -> None:
    """That PyTorch is installed and, given a config, can do the same mathematics."""
    if config and (reason := _why_not_torch(config, training=training)):
        raise InputError(f"The PyTorch baseline {reason}, or leave out --against torch.")
    name = config.model.name if config else None
    if name in ("inception4", *FROM_TIMM) and not importlib.util.find_spec("timm"):
        raise InputError(f"PyTorch's {name} is timm's: make install EXTRAS=torch.")
    if not all(importlib.util.find_spec(name) for name in ("torch", "torchvision")):
        raise InputError("--against torch needs the torch extra: make install EXTRAS=torch.")


def _why_not_torch(config: Config, *, training: bool) -> str | None:
    optimizer = config.optimizer
    if parts := [part for part in config.custom_parts if training or part == "model.build"]:
        return f"cannot run the recipe's own {' and '.join(parts)}. Use a recipe without"
    if not training:
        return None
    if optimizer.name not in ("sgd", "adamw"):
        return f"has sgd and adamw, but not {optimizer.name}. Set optimizer.name to one of them"
    if optimizer.clip_norm or optimizer.ema:
        return "neither clips nor averages. Set optimizer.clip_norm=0 and optimizer.ema=0"
    if optimizer.accumulate > 1:
        return "takes a batch whole. Set optimizer.accumulate=1"
    if config.model.freeze_backbone or config.train_size != config.data.image_size:
        return (
            "trains every layer, on images as they come. Set model.freeze_backbone=false and "
            "resizing.end=0, with the size in data.image_size"
        )
    return None
