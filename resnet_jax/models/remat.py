"""Keeping only a block's input for the backward pass, and computing the rest again.

This is `jax.checkpoint` with two more barriers. Without them XLA may put off a block's weight
gradients, or its copy to the host, until the step's end, and hold the activations meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax


@dataclass(frozen=True)
class Remat:
    blocks: int = 0
    """How many, from the first on: those hold the most bytes for their arithmetic."""
    offload: bool = False
    """Whether their inputs wait in the host's memory."""

    def run(self, index: int, block: nn.Module, x: Any) -> Any:
        """`block(x)`, for the network's block of that index. `x` and the result are any trees."""
        if index >= self.blocks or block.is_initializing():
            return block(x)
        alone = block.clone(parent=None, name=block.name)

        def apply(params: Any, x: Any, stats: Any) -> Any:
            return alone.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")

        params, stats = (block.variables.get(name, {}) for name in ("params", "batch_stats"))
        y, changed = _recomputed(_Block(apply, self.offload, index == 0), params, x, stats)
        for name, statistics in changed["batch_stats"].items():
            block.put_variable("batch_stats", name, statistics)
        return y


class _Block(NamedTuple):
    apply: Callable[..., Any]
    offload: bool
    reads_images: bool


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recomputed(block: _Block, params: Any, x: Any, stats: Any) -> Any:
    return block.apply(params, x, stats)


def _forward(block: _Block, params: Any, x: Any, stats: Any) -> tuple[Any, Any]:
    y, changed = block.apply(params, x, stats)
    if block.offload:
        y, x = _together((y, jax.device_put(x, jax.memory.Space.Host)))
    return (y, changed), (params, x, stats)


def _backward(block: _Block, saved: Any, grads: Any) -> tuple[Any, ...]:
    params, x, stats = saved
    params, x, dy = _together((params, x, grads[0]))
    if block.offload:
        x = jax.device_put(x, jax.memory.Space.Device)
    dparams, dx = jax.vjp(lambda p, x: block.apply(p, x, stats)[0], params, x)[1](dy)
    # The barrier would keep the images' gradient from being dropped as unused.
    return *_together((dparams, None if block.reads_images else dx)), None


_recomputed.defvjp(_forward, _backward)


def _together(tree: Any) -> Any:
    """Nothing may use any of these arrays until all exist. An integer's gradient is no array."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {n: leaf for n, leaf in enumerate(leaves) if leaf.dtype != jax.dtypes.float0}
    arrays = jax.lax.optimization_barrier(arrays)
    return jax.tree.unflatten(structure, [arrays.get(n, leaf) for n, leaf in enumerate(leaves)])
