"""A config's model, optimizer and loss in PyTorch. Imports no JAX."""

from typing import Any

import torch
import torchvision
from torch import nn

from resnet_jax.config import Config, ModelConfig

MEAN_RGB = (0.485, 0.456, 0.406)
STD_RGB = (0.229, 0.224, 0.225)


def build_model(config: ModelConfig, num_classes: int) -> Any:
    """torchvision's ResNet, with the config's stem and width."""
    model = torchvision.models.get_model(config.name, num_classes=num_classes)
    width = config.width
    if width != 64:
        model.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        model.bn1, model.inplanes = nn.BatchNorm2d(width), width
        for index in range(4):
            blocks = getattr(model, f"layer{index + 1}")
            stride = 2 if index else 1
            stage = model._make_layer(type(blocks[0]), width << index, len(blocks), stride)
            setattr(model, f"layer{index + 1}", stage)
        model.fc = nn.Linear(model.inplanes, num_classes)
    if config.stem == "small":
        model.conv1 = nn.Conv2d(3, width, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    return model


def build_optimizer(config: Config, model: nn.Module, rate: float) -> torch.optim.Optimizer:
    settings, parameters = config.optimizer, list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
        {
            "params": [p for p in parameters if p.ndim == 1],
            "weight_decay": settings.weight_decay * settings.decay_norms_and_biases,
        },
    ]
    if settings.name == "sgd":
        return torch.optim.SGD(groups, rate, settings.momentum, fused=True)
    betas = (settings.momentum, 0.999)
    return torch.optim.AdamW(groups, rate, betas, fused=True, capturable=parameters[0].is_cuda)


class Objective(nn.Module):
    """From uint8 `[batch, height, width, 3]` to the loss, so that all of it is compiled."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, config: Config, model: nn.Module) -> None:
        super().__init__()
        self.model, self._smoothing = model, config.label_smoothing
        self._half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.precision)
        self.register_buffer("mean", 255 * torch.tensor(MEAN_RGB))
        self.register_buffer("std", 255 * torch.tensor(STD_RGB))

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = ((images - self.mean) / self.std).permute(0, 3, 1, 2)  # a channels-last view
        # Autocast's cache of converted weights cannot be captured in a graph.
        with torch.autocast(x.device.type, self._half, self._half is not None, cache_enabled=False):
            logits = self.model(x)
        return nn.functional.cross_entropy(logits.float(), labels, label_smoothing=self._smoothing)
