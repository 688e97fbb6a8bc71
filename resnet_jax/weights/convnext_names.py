"""A ConvNeXt's variables under timm's names, and torchvision's under the same."""

import re
from collections.abc import Mapping

import numpy as np

from resnet_jax.models.convnet import TRUE_WIDTH
from resnet_jax.models.convnext import ARCHITECTURES
from resnet_jax.networks import NETWORKS
from resnet_jax.weights.pretrained import Architecture

_OUTER = {"stem.conv": "stem.0", "stem.norm": "stem.1", "norm": "head.norm", "head": "head.fc"}
_DOWNSAMPLE = {"norm": "0", "conv": "1"}
_BLOCK = {"conv": "conv_dw", "norm": "norm", "dense1": "mlp.fc1", "dense2": "mlp.fc2"}
_TORCHVISION = {
    r"^features\.0\.": "stem.",
    r"^classifier\.0\.": "head.norm.",
    r"^classifier\.2\.": "head.fc.",
    **{rf"^features\.{2 * n + 1}\.": f"stages.{n}.blocks." for n in range(4)},
    **{rf"^features\.{2 * n}\.": f"stages.{n}.downsample." for n in range(1, 4)},
    **{rf"\.block\.{n}\.": f".{name}." for n, name in zip("0235", _BLOCK.values(), strict=True)},
    r"\.layer_scale$": ".gamma",
}
_MLP = re.compile(r"\.mlp\.fc\d\.weight$")
_WITH_CONV_MLP = ("convnext_atto", "convnext_femto", "convnext_pico", "convnext_nano")


def timm_name(scopes: list[str], leaf: str) -> tuple[str, str]:
    """The layer, and the variable in it."""
    if outer := _OUTER.get(".".join(scopes)):
        return outer, leaf
    stage = f"stages.{int(scopes[0][5:]) - 1}"
    if scopes[1] == "downsample":
        return f"{stage}.downsample.{_DOWNSAMPLE[scopes[2]]}", leaf
    block = f"{stage}.blocks.{int(scopes[1][5:]) - 1}"
    return (block, "gamma") if leaf == "layer_scale" else (f"{block}.{_BLOCK[scopes[2]]}", leaf)


def in_timms_shapes(tensors: dict[str, np.ndarray], network: str) -> dict[str, np.ndarray]:
    """Its smallest ConvNeXts hold their dense layers as 1x1 convolutions."""
    if network not in _WITH_CONV_MLP:
        return tensors
    return {name: t[..., None, None] if _MLP.search(name) else t for name, t in tensors.items()}


def as_timm(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With matrices for dense layers, and vectors for layer scales. Other networks stay."""
    is_torchvisions, renamed = "features.1.0.layer_scale" in tensors, {}
    for name, tensor in tensors.items():
        for pattern, timms in _TORCHVISION.items() if is_torchvisions else ():
            name = re.sub(pattern, timms, name)
        has_spare_axes = (_MLP.search(name) or name.endswith(".gamma")) and tensor.ndim > 2
        renamed[name] = (
            tensor[..., 0, 0] if has_spare_axes and tensor.shape[-2:] == (1, 1) else tensor
        )
    return renamed


def is_convnext(tensors: Mapping[str, np.ndarray]) -> bool:
    return any(".conv_dw." in name and name.startswith("stages.") for name in tensors)


def nearest(tensors: Mapping[str, np.ndarray], features: int) -> Architecture:
    """Several differ only in their width: the one at its published width wins."""
    found = {m[0] for name in tensors if (m := re.match(r"stages\.\d\.blocks\.\d+", name))}

    def ranked(name: str) -> tuple[tuple[int, ...], Architecture]:
        (own, depths), step = ARCHITECTURES[name], NETWORKS[name].width_step
        width = step * max(round(TRUE_WIDTH * features / own / step), 1)
        blocks = {f"stages.{s}.blocks.{n}" for s, depth in enumerate(depths) for n in range(depth)}
        is_off = own * width // TRUE_WIDTH != features
        distance = (len(blocks ^ found), is_off, abs(width - TRUE_WIDTH))
        return distance, Architecture(name, width=width)

    return min(map(ranked, ARCHITECTURES), key=lambda pair: pair[0])[1]
