"""Inference in PyTorch: norms folded, weights cast once, channels last, and no autograd."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from resnet_jax.baselines.torch_model import FromPixels, build_model
from resnet_jax.baselines.torch_step import as_graph, start_torch
from resnet_jax.baselines.workload import LAYERS, Forward, Workload
from resnet_jax.networks import FROM_TIMM

# `torch.compile`'s mode for each of ours, and whether we then capture the call in a graph.
_MODES = {
    "eager": (None, False),
    "compile": ("default", False),
    "cuda-graph": ("default", True),
    "cudnn-graph": (None, True),
    "max-autotune": ("max-autotune-no-cudagraphs", True),
}
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class Predictor(FromPixels):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(self.normalised(images).to(self._half or torch.float32)).float()

    def cast(self) -> None:
        self.model.to(self._half or torch.float32, memory_format=torch.channels_last)


class CudnnResNet(nn.Module):
    """A folded ResNet through cuDNN's fused convolutions, as `optimize_for_inference` would run it.

    `torch.compile` does not use them: it adds each bias, shortcut and ReLU in a second kernel.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        model = self.model
        x = model.maxpool(_fused(model.conv1, x))
        for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
            *first, last = (layer for layer in block.children() if isinstance(layer, nn.Conv2d))
            skip = block.downsample(x) if block.downsample else x
            for conv in first:
                x = _fused(conv, x)
            x = _fused(last, x, skip)
        return model.fc(model.avgpool(x).flatten(1))


def _fused(conv: Any, x: torch.Tensor, skip: torch.Tensor | None = None) -> torch.Tensor:
    rest = (conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    if skip is None:
        return torch.cudnn_convolution_relu(x, conv.weight, *rest)
    return torch.cudnn_convolution_add_relu(x, conv.weight, skip, 1.0, *rest)


def load_folded(workload: Workload, folder: Path) -> Any:
    """The network with the weights in `LAYERS`, and without its norms."""
    model = build_model(workload.config.model, workload.num_classes).eval().requires_grad_(False)
    with np.load(folder / LAYERS) as arrays:
        if workload.config.model.name in FROM_TIMM:
            model.load_state_dict({name: torch.from_numpy(x) for name, x in arrays.items()})
        else:
            _load_in_order(model, arrays)
    if isinstance(getattr(model, "conv1", None), nn.Sequential):  # a deep stem's last norm
        model.conv1.append(model.bn1)
        model.bn1 = nn.Identity()
    for parent in list(model.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))  # timm's has a ReLU
    return model


def _load_in_order(model: Any, arrays: Any) -> None:
    layers: dict[str, list[Any]] = {
        "conv": [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)],
        "norm": [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)],
    }
    for key, value in arrays.items():
        kind, place, leaf = key.split("/")
        theirs = getattr(layers[kind][int(place)], _LEAVES.get(leaf, leaf))
        theirs.copy_(torch.from_numpy(value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T))


def prepare(
    mode: str, workload: Workload, sizes: int, folder: Path, *, on_cpu: bool
) -> tuple[Callable[[np.ndarray], Forward], bool]:
    """What readies a call, for up to `sizes` batch sizes, and whether that is a CUDA graph."""
    device = start_torch(workload.config, on_cpu=on_cpu)
    compile_mode, graph = _MODES[mode]
    model = load_folded(workload, folder)
    predictor = Predictor(workload.config, CudnnResNet(model) if mode == "cudnn-graph" else model)
    predictor.to(device).cast()
    predict: Any = predictor
    if compile_mode:
        from torch._dynamo import config as dynamo
        from torch._inductor import config as inductor

        inductor.freezing = True  # the weights are constants, as ours are
        dynamo.recompile_limit = sizes + 8  # past it, a size would silently run eagerly
        predict = torch.compile(predictor, mode=compile_mode, dynamic=False)
    wait = torch.cpu.synchronize if on_cpu else torch.cuda.synchronize
    alive = []  # a graph holds only the address of its images

    def build(images: np.ndarray) -> Forward:
        plain = functools.partial(predict, torch.from_numpy(images).to(device))
        call = as_graph(plain) if graph else plain
        alive.append(plain)
        return Forward(call, wait, lambda: call().cpu().numpy())

    return build, graph


@contextlib.contextmanager
def trace(folder: Path) -> Iterator[Path]:
    with torch.profiler.profile() as profiler:
        yield (path := folder / "trace.json")
    profiler.export_chrome_trace(str(path))
