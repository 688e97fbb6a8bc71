"""A network's first weights."""

import math
from typing import Any

import jax
import numpy as np

from resnet_jax.models.convnext import FIRST_LAYER_SCALE, WEIGHT_STD
from resnet_jax.models.ssd import FIRST_GAIN
from resnet_jax.networks import is_convnext, is_resnet

Variables = dict[str, Any]

_CONSTANTS = {"scale": 1, "var": 1, "gain": FIRST_GAIN, "layer_scale": FIRST_LAYER_SCALE}


def init_variables(shapes: Variables, seed: int, network: str = "resnet50") -> Variables:
    """Draw weights from the distributions that torchvision or timm gives that network.

    They are drawn with NumPy, so nothing compiles and every device and JAX version starts from the
    same weights.
    """
    rng = np.random.default_rng(seed)

    def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        *scopes, name = (part.key for part in path)
        layer = shapes
        for scope in scopes:
            layer = layer[scope]
        if "kernel" not in layer:
            return np.full(leaf.shape, _CONSTANTS.get(name, 0), np.float32)
        std, bound = _spread(network, scopes[1:], layer["kernel"].shape, name)
        if bound:
            return rng.uniform(-bound, bound, leaf.shape).astype(np.float32)
        return (
            std * rng.standard_normal(leaf.shape, np.float32)
            if std
            else np.zeros(leaf.shape, np.float32)
        )

    return jax.tree.map_with_path(draw, shapes)


def _spread(
    network: str, scopes: list[str], kernel: tuple[int, ...], name: str
) -> tuple[float, float]:
    """A normal distribution's deviation, or a uniform one's bound. With neither, zeros."""
    fan_in, fan_out = math.prod(kernel[:-1]), math.prod(kernel[:-2]) * kernel[-1]
    dense = len(kernel) == 2
    if (
        network in ("alexnet", "inception4")
        or (is_resnet(network) and dense)
        or (network == "inception3" and name == "bias")
    ):
        return 0, 1 / math.sqrt(fan_in)  # PyTorch's default
    if name == "bias":
        return 0, 0
    if is_convnext(network):  # timm truncates it at 100 deviations
        return WEIGHT_STD, 0
    if network == "inception3":
        return 0.1, 0
    if network == "ssd300" and not _is_from_vgg(*scopes):
        return 0, math.sqrt(6 / (fan_in + fan_out))  # Glorot and Bengio 2010
    return 0.01 if dense else math.sqrt(2 / fan_out), 0  # He et al. 2015, by fan-out


def _is_from_vgg(block: str, conv: str) -> bool:
    return block <= "block5" and conv <= "conv3"


def without_residuals(params: Variables) -> Variables:
    """A ResNet's, with a scale of zero in each block's last norm."""

    def quiet(block: Variables) -> Variables:
        last = "norm3" if "norm3" in block else "norm2"
        return block | {last: block[last] | {"scale": np.zeros_like(block[last]["scale"])}}

    stages = (name for name in params if name.startswith("stage"))
    return params | {s: {name: quiet(block) for name, block in params[s].items()} for s in stages}
