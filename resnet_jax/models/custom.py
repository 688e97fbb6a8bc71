"""A user's own Linen module, behind the calls that the trainer makes of our networks."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import unfreeze
from flax.traverse_util import flatten_dict
from jax import Array

from input_pipeline.targets import TargetScale
from resnet_jax.errors import InputError, blaming
from resnet_jax.gpu.devices import DATA_AXIS
from resnet_jax.kernels.norm import widen

_OTHER_COLLECTION = "@"
"""Marks, among `batch_stats`, each further collection that a module changes as it trains."""
_MATMULS = ("conv_general_dilated", "dot_general")
_in_a_block = contextvars.ContextVar("in_a_block", default=False)


@dataclass(frozen=True)
class CustomModel:
    """In training, `batch_stats` receives the running averages that the module has updated."""

    module: nn.Module
    image_size: int
    dtype: Any
    train: bool
    remat: bool = False
    target_scale: TargetScale | None = None
    """Of a trained regression, whose outputs it brings to the targets' units."""

    @classmethod
    def build(
        cls, build: Callable[..., Any], classes: int, dtype: Any, **rest: Any
    ) -> "CustomModel":
        with blaming("model.build", build):
            module = build(classes, dtype)
        if not isinstance(module, nn.Module):
            raise InputError(
                f"model.build gave a {type(module).__name__}, but must give a flax.linen.Module. "
                "For an NNX module, give flax.nnx.bridge.to_linen(TheClass, *its_arguments)."
            )
        return cls(module, dtype=dtype, **rest)

    def init(self, key: Array) -> dict[str, Any]:
        """With the module's own initializers. Some layers exist only in training."""
        images = jnp.zeros((2, self.image_size, self.image_size, 3), self.dtype)
        found = _on_one_device(lambda: self.module.init(_streams(key), images, train=True))
        found = unfreeze(nn.unbox(found))
        found = {name: tree for name, tree in found.items() if not _is_sown(name, tree)}
        params, stats = found.pop("params", {}), found.pop("batch_stats", {})
        others = {_OTHER_COLLECTION + name: tree for name, tree in found.items()}
        return {"params": params, "batch_stats": stats | others}

    def apply(
        self, variables: Any, images: Array, keys: Array | None = None, mutable: Any = False
    ) -> Any:
        """`keys` has one for each image. The first is the seed of the module's random streams."""
        stats = dict(variables["batch_stats"])
        others = [name for name in stats if name.startswith(_OTHER_COLLECTION)]
        state = {name[1:]: stats.pop(name) for name in others} | {"batch_stats": stats}
        rngs = _streams(jax.random.key(0) if keys is None else keys[0])

        def run(params: Any, images: Array) -> Any:
            given = {"params": params, **state}
            changing = list(state) if self.train else []
            return self.module.apply(given, images, train=self.train, rngs=rngs, mutable=changing)

        run = _rematerialised(run) if self.remat else run
        logits, changed = run(variables["params"], images.astype(self.dtype))
        logits = widen(logits) if isinstance(logits, Array) else logits
        if self.target_scale:
            logits = self.target_scale.in_units(logits)
        if not mutable:
            return logits
        state |= unfreeze(nn.unbox(changed))
        stats = state["batch_stats"] | {name: state[name[1:]] for name in others}
        return logits, {"batch_stats": stats}

    def check(self, classes: int, sizes: set[int]) -> None:
        """From shapes alone, so that a fault is named before anything compiles."""
        part, rows = "The model of model.build", 7
        with blaming(part, type(self.module)):
            shapes = jax.eval_shape(self.init, jax.random.key(0))
        if not jax.tree.leaves(shapes["params"]):
            raise InputError(f"{part} has no parameters to train.")
        for size in sizes:
            images = jax.ShapeDtypeStruct((rows, size, size, 3), np.float32)
            with blaming(f"{part}, at {size} px,", type(self.module)):
                logits, _ = jax.eval_shape(
                    lambda variables, x: _on_one_device(
                        lambda: self.apply(variables, x, mutable=True)
                    ),
                    shapes,
                    images,
                )
            if getattr(logits, "shape", None) != (rows, classes):
                found = list(logits.shape) if hasattr(logits, "shape") else type(logits).__name__
                raise InputError(
                    f"{part} gives {found} for images {list(images.shape)}, but must give logits "
                    f"of the shape [batch, classes]: {[rows, classes]}."
                )


def _is_sown(collection: str, tree: Any) -> bool:
    """Such values are no state: `sow` adds to a tuple in each call."""
    if collection in ("params", "batch_stats"):
        return False
    grows = any(isinstance(leaf, tuple) for leaf in flatten_dict(tree).values())
    return grows or collection in ("intermediates", "perturbations")


def _streams(key: Array) -> dict[str, Array]:
    """Linen takes any other stream from `params`, and NNX from `default`."""
    return dict(zip(("params", "dropout", "default"), jax.random.split(key, 3), strict=True))


def _on_one_device(function: Callable[[], Any]) -> Any:
    """For a module whose norms name the devices' axis."""
    results = jax.vmap(function, axis_size=1, axis_name=DATA_AXIS)()
    return jax.tree.map(lambda leaf: leaf[0], results)


def _rematerialised(run: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps only the inputs of the module's blocks, which are its own submodules with layers in
    them. One that has none, as NNX has none that Linen sees, keeps only its matmuls' outputs."""

    def by_blocks(params: Any, images: Array) -> Any:
        is_nested = {name for name, tree in params.items() if _depth(tree) > 1}
        met = []

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            path = context.module.path
            if context.method_name != "__call__" or len(path) != 1 or _in_a_block.get():
                return call(*args, **kwargs)
            met.append(path)
            return (_remat_block if path[0] in is_nested else _call)(context.module, args, kwargs)

        with nn.intercept_methods(intercept):
            results = run(params, images)
        if any(name in is_nested for (name,) in met):
            return results
        return jax.checkpoint(run, policy=lambda op, *_, **__: op.name in _MATMULS)(params, images)

    return by_blocks


def _remat_block(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """Arguments that are no arrays, such as `train`, stay as they are."""
    return nn.remat(lambda module: _call(module, args, kwargs))(block)


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    token = _in_a_block.set(True)
    try:
        return module(*args, **kwargs)
    finally:
        _in_a_block.reset(token)


def _depth(tree: Any) -> int:
    return 1 + max(map(_depth, tree.values()), default=0) if isinstance(tree, dict) else 0
