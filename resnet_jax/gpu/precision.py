"""What each value of `precision` means."""

from typing import Any, NamedTuple

import jax.numpy as jnp


class Precision(NamedTuple):
    """Parameters, statistics and the optimizer are float32 under all of them."""

    dtype: Any
    """The type of the activations."""
    products: str
    """How float32 operands are multiplied: a value for `jax.default_matmul_precision`."""
    scales_loss: bool = False


PRECISIONS = {
    "fp32": Precision(jnp.float32, "highest"),
    "tf32": Precision(jnp.float32, "default"),  # TF32 on the cards that have it
    "bf16": Precision(jnp.bfloat16, "default"),
    "fp16": Precision(jnp.float16, "default", scales_loss=True),
}
