"""Calls whose code is made elsewhere while the program around them is traced."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def deferred(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, which runs only when the program is lowered. It has no gradient.

    `like` is a tree of its results' shapes and types.
    """
    (inputs, given), (outputs, returned) = jax.tree.flatten(arguments), jax.tree.flatten(like)
    results = _CALL.bind(
        *inputs,
        flat=lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(given, leaves))),
        results=tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in outputs),
    )
    return jax.tree.unflatten(returned, results)


def _run(*inputs: Any, flat: Callable[..., Any], results: Any) -> Any:
    return flat(*inputs)


_CALL = Primitive("deferred")
_CALL.multiple_results = True
_CALL.def_impl(_run)
_CALL.def_abstract_eval(lambda *inputs, flat, results: results)
mlir.register_lowering(_CALL, mlir.lower_fun(_run))
