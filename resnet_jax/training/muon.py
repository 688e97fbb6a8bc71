"""Muon (Jordan et al., 2024), with the arithmetic and the state of `optax.contrib.muon`.

That one orthogonalises each kernel in a loop of its own: 780 small matmuls for ResNet-50. Here the
kernels of one shape are stacked and the loop is unrolled, so the step stays one CUDA graph.
"""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""Of the Newton-Schulz polynomial. optax keeps them in the state."""

_NEWTON_SCHULZ_STEPS = 5
_RMS = 0.2  # that of Adam's updates, so that one learning rate serves both (Liu et al. 2025)
_EPSILON = 1e-8


def muon(
    rate: Array, momentum: Any, decay: Any, adam_decay: Any, dtype: Any
) -> optax.GradientTransformation:
    """Adam takes the stem, the head and the vectors. The matmuls are in `dtype`."""

    def label(path: Any, leaf: Any) -> str:
        layer = next((key.key for key in path if isinstance(key, jax.tree_util.DictKey)), None)
        return "adam" if jnp.ndim(leaf) < 2 or layer in ("stem", "head") else "muon"

    hidden = optax.chain(
        _orthogonal_momentum(momentum, dtype),
        optax.stateless_with_tree_map(lambda x, _: _RMS * math.sqrt(max(_matrix(x).shape)) * x),
        optax.add_decayed_weights(decay),
        optax.scale_by_learning_rate(rate),
    )
    adam = optax.adamw(rate, weight_decay=adam_decay, nesterov=True)
    return optax.partition(
        {"muon": hidden, "adam": adam}, lambda p: jax.tree.map_with_path(label, p)
    )


def _orthogonal_momentum(beta: Any, dtype: Any) -> optax.GradientTransformation:
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu, count = optax.tree.update_moment(grads, state.mu, beta, 1), state.count + 1
        nesterov = jax.tree.map(
            lambda m, g: beta * m + (1 - beta) * g,
            optax.tree.bias_correction(mu, beta, count + 1),
            optax.tree.bias_correction(grads, beta, count),
        )
        return _orthogonalised(nesterov, state.ns_coeffs, dtype), state._replace(count=count, mu=mu)

    return optax.GradientTransformation(optax.contrib.scale_by_muon(COEFFICIENTS).init, update)


def _matrix(kernel: Array) -> Array:
    """All of its inputs by its outputs or, from flat buffers, the transpose."""
    return kernel.reshape(-1, kernel.shape[-1])


def _orthogonalised(tree: Any, coefficients: Array, dtype: Any) -> Any:
    kernels, structure = jax.tree.flatten(tree)
    is_tall = [len(_matrix(kernel)) > kernel.shape[-1] for kernel in kernels]
    alike: dict[tuple[int, ...], dict[int, Array]] = collections.defaultdict(dict)
    for index, kernel in enumerate(kernels):
        wide = _matrix(kernel).T if is_tall[index] else _matrix(kernel)
        alike[wide.shape][index] = wide
    for group in alike.values():
        stack = _newton_schulz(jnp.stack(list(group.values())), coefficients, dtype)
        for index, wide in zip(group, stack, strict=True):
            kernels[index] = (wide.T if is_tall[index] else wide).reshape(kernels[index].shape)
    return jax.tree.unflatten(structure, kernels)


def _newton_schulz(stack: Array, coefficients: Array, dtype: Any) -> Array:
    """Brings the singular values of each `[rows, columns]` near 1, where rows <= columns."""
    a, b, c = coefficients
    x = (stack / (jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + _EPSILON)).astype(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        # With `a` on its diagonal, the large `x` is only ever touched by a matmul.
        x = (a * jnp.eye(len(x[0])) + b * gram + c * (gram @ gram)).astype(dtype) @ x
    return x.astype(stack.dtype)
