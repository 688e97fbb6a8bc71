"""A CPU's forms of a convolution against XLA's own, in values and gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from resnet_jax.kernels.conv import conv_reference
from resnet_jax.kernels.cpu import conv
from resnet_jax.models.cpu_layers import plain_conv
from tests.compare import assert_same_function, relative_error
from tests.kernels.test_ops import normal


@pytest.mark.parametrize(
    ("form", "size", "stride", "height", "width"),
    [
        (conv.by_patches, 7, 2, 9, 12),
        (conv.by_patches, 3, 1, 1, 4),
        (conv.by_taps, 3, 1, 2, 5),
        (conv.by_taps, 3, 1, 1, 1),
        (conv.by_taps, 3, 2, 3, 4),
        (conv.by_taps, 3, 2, 2, 1),
        (conv.by_shifts, 3, 1, 4, 7),
        (conv.by_winograd, 3, 1, 4, 7),
        (conv.by_winograd, 3, 1, 3, 6),
    ],
)
def test_each_form(form, size, stride, height, width):
    fast = form if form in (conv.by_winograd, conv.by_shifts) else partial(form, stride=stride)
    assert_same_function(
        lambda x, k: (fast(x, k), None),
        lambda x, k: (conv_reference(x, k, stride), None),
        normal(2, height, width, 3),
        normal(size, size, 3, 5),
    )


@pytest.mark.parametrize(
    ("side", "channels", "size", "stride", "matmuls"),
    [(64, 3, 7, 2, 1), (16, 64, 3, 1, 0), (8, 128, 3, 1, 4), (8, 256, 3, 2, 0), (2, 512, 3, 1, 9)],
)
def test_the_shapes_of_tiny_get_their_forms(side, channels, size, stride, matmuls):
    x = jax.ShapeDtypeStruct((32, side, side, channels), np.float32)
    kernel = jax.ShapeDtypeStruct((size, size, channels, max(channels, 64)), np.float32)
    program = jax.jit(partial(conv.conv, stride=stride)).lower(x, kernel).as_text()
    assert program.count("stablehlo.dot_general") == matmuls
    assert ("stablehlo.convolution" in program) == (not matmuls)


@pytest.mark.parametrize(
    ("size", "padding", "dilation"), [(2, (1, 1), 1), (3, (1, 0), 1), (3, (1, 1), 2)]
)
def test_a_convolution_that_no_form_computes_is_left_to_xla(size, padding, dilation):
    given = (normal(1, 4, 3, 2), normal(size, size, 2, 64))
    options = {"padding": [(pad, pad) for pad in padding], "rhs_dilation": (dilation,) * 2}
    options["dimension_numbers"] = ("NHWC", "HWIO", "NHWC")
    ours = jax.make_jaxpr(partial(plain_conv, strides=(4, 4), train=True, **options))(*given)
    assert [equation.primitive.name for equation in ours.eqns] == ["conv_general_dilated"]


@pytest.mark.parametrize("side", [2, 4], ids=["taps", "winograd"])
def test_half_precision_rounds_only_the_operands_and_the_result(side):
    x, kernel = (
        jnp.asarray(normal(*s), jnp.bfloat16) for s in [(16, side, side, 8), (3, 3, 8, 64)]
    )
    with jax.default_matmul_precision("highest"):
        y = jax.jit(conv.conv)(x, kernel)
        exact = conv_reference(x.astype(np.float32), kernel)
    assert y.dtype == jnp.bfloat16
    assert relative_error(y, exact.astype(y.dtype)) < 5e-4
