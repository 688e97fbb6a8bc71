"""A network's first weights."""

import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

Variables = dict[str, Any]


def variable_shapes(model: nn.Module) -> Variables:
    """The shapes of `params` and `batch_stats`, which no image size or kernel choice affects."""
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32)
    return dict(jax.eval_shape(lambda x: model.init(jax.random.key(0), x), images))


def init_variables(shapes: Variables, seed: int) -> Variables:
    """Draw weights from torchvision's distributions.

    They are drawn with NumPy, so nothing compiles and every device and JAX version starts from the
    same weights.
    """
    rng = np.random.default_rng(seed)
    head_bound = 1 / math.sqrt(shapes["params"]["head"]["kernel"].shape[0])

    def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        layer, name = path[-2].key, path[-1].key
        if layer == "head":
            return rng.uniform(-head_bound, head_bound, leaf.shape).astype(np.float32)
        if name == "kernel":  # He et al. 2015, by fan-out
            height, width, _, features = leaf.shape
            std = math.sqrt(2 / (height * width * features))
            return std * rng.standard_normal(leaf.shape, np.float32)
        return np.full(leaf.shape, name in ("scale", "var"), np.float32)

    return jax.tree.map_with_path(draw, shapes)
