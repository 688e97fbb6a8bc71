"""A config's model, optimizer and loss in PyTorch. Imports no JAX."""

import functools
import importlib
from typing import Any

import torch
import torchvision
from torch import nn

from resnet_jax.baselines.torch_ssd import Detector, multibox_loss
from resnet_jax.config import Config, ModelConfig
from resnet_jax.networks import FROM_TIMM, MEAN_RGB, NETWORKS, STD_RGB, is_convnext, is_resnet


def build_model(config: ModelConfig, num_classes: int) -> Any:
    """torchvision's network, or timm's, with the config's stem and width."""
    if config.name in FROM_TIMM:
        return _from_timm(config, num_classes)
    if is_resnet(config.name):
        return _resnet(config, num_classes)
    model = _published(config.name, num_classes)
    if config.width != 64:
        _change_width(model, config.width)
    # At a network's own image size this pool changes nothing, and yet it would cost a kernel.
    if config.name in ("vgg16", "alexnet"):
        model.avgpool = _PoolIfNeeded(model.avgpool.output_size)
    return model


def _published(name: str, num_classes: int) -> Any:
    models, dropout = torchvision.models, NETWORKS[name].dropout
    if name == "ssd300":  # without pretrained weights, no layer is frozen
        ssd = models.detection.ssd300_vgg16(num_classes=num_classes, weights_backbone=None)
        return Detector(ssd)
    if name == "inception4":
        timm = importlib.import_module("timm")
        return timm.create_model("inception_v4", num_classes=num_classes, drop_rate=dropout)
    if name == "inception3":
        return models.Inception3(num_classes, aux_logits=False, init_weights=True, dropout=dropout)
    return models.get_model(name, num_classes=num_classes, dropout=dropout)


class _PoolIfNeeded(nn.AdaptiveAvgPool2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input if tuple(input.shape[2:]) == self.output_size else super().forward(input)


def _change_width(model: Any, width: int) -> None:
    """Scale every count of channels but the image's and the outputs'."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    last = set(model.head.modules()) if isinstance(model, Detector) else {layers[-1]}
    for layer in model.modules():
        for name, tensor in layer.state_dict(keep_vars=True).items():
            if "." in name or not tensor.ndim:
                continue
            shape = list(tensor.shape)
            if layer not in last:
                shape[0] = shape[0] * width // 64
            if tensor.ndim > 1 and layer is not layers[0]:
                shape[1] = shape[1] * width // 64
            # Drawn from its own values, and scaled so that the signal keeps its size.
            values = tensor.data.flatten()[torch.randint(tensor.numel(), shape)]
            tensor.data = (
                values * (tensor.shape[1] / shape[1]) ** 0.5 if tensor.ndim > 1 else values
            )


def _from_timm(config: ModelConfig, num_classes: int) -> Any:
    create = functools.partial(
        importlib.import_module("timm").create_model, config.name, num_classes=num_classes
    )
    with torch.device("meta"):
        published, width = create(), config.width
    if is_convnext(config.name):
        return create(dims=[stage["num_chs"] * width // 64 for stage in published.feature_info])
    # Only with a deep stem does timm take another width.
    channels = [width << stage for stage in range(4)]
    model = create(channels=channels, stem_type="deep", stem_width=width // 2)
    size, stride = (3, 1) if config.stem == "small" else (7, 2)
    if isinstance(published.conv1, nn.Conv2d):
        model.conv1 = nn.Conv2d(3, width, size, stride, size // 2, bias=False)
        model.init_weights()
    else:
        model.conv1[0].stride = (stride, stride)
    if config.stem == "small":
        model.maxpool = nn.Identity()
    return model


def _resnet(config: ModelConfig, num_classes: int) -> Any:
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
    for layer in model.modules():  # as torchvision draws the layers that were not replaced
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return model


def build_optimizer(config: Config, model: nn.Module, rate: float) -> torch.optim.Optimizer:
    settings, parameters = config.optimizer, list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
        {
            "params": [p for p in parameters if p.ndim == 1],
            "weight_decay": settings.weight_decay if settings.decay_norms_and_biases else 0.0,
        },
    ]
    if settings.name == "sgd":
        sgd = torch.optim.SGD(groups, rate, settings.momentum, fused=True)
        # Its own buffers stay uninitialised if the loss scaler skips the first step.
        for parameter in parameters if settings.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    betas = (settings.momentum, 0.999)
    return torch.optim.AdamW(groups, rate, betas, fused=True, capturable=parameters[0].is_cuda)


class FromPixels(nn.Module):
    """Starts from uint8 `[batch, height, width, 3]`, so that the normalising is compiled too."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, config: Config, model: Any) -> None:
        super().__init__()
        self.model = model
        self._half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.precision)
        self.register_buffer("mean", 255 * torch.tensor(MEAN_RGB))
        self.register_buffer("std", 255 * torch.tensor(STD_RGB))

    def normalised(self, images: torch.Tensor) -> torch.Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)  # a channels-last view


class Objective(FromPixels):
    def __init__(self, config: Config, model: Any) -> None:
        super().__init__(config, model)
        self._smoothing = config.label_smoothing

    def forward(
        self, images: torch.Tensor, labels: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = self.normalised(images)
        # Autocast's cache of converted weights cannot be captured in a graph.
        with torch.autocast(x.device.type, self._half, self._half is not None, cache_enabled=False):
            outputs = self.model(x)
        if boxes is not None:
            logits, offsets = (output.to(boxes.dtype) for output in outputs)
            return multibox_loss(logits, offsets, self.model.anchors, labels, boxes)
        return nn.functional.cross_entropy(outputs.float(), labels, label_smoothing=self._smoothing)
