"""The CUDA C kernels of the Hopper path against their references: emulated, and on a card."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from resnet_jax.gpu import ptx
from resnet_jax.gpu.devices import hopper_card
from resnet_jax.kernels import max_pool
from resnet_jax.kernels.conv import conv_reference
from resnet_jax.kernels.flat import Packing
from resnet_jax.kernels.hopper import check, convolutions, fusions
from resnet_jax.kernels.hopper.cuda import (
    conv,
    conv_tf32,
    fold,
    junction,
    pool,
    small_norm,
    split,
    stem,
    sums,
)
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.tiles import Shape
from resnet_jax.kernels.max_pool import Window
from resnet_jax.kernels.norm import batch_norm_reference, moments
from resnet_jax.kernels.pool import norm_relu_pool_reference
from resnet_jax.models.pieces import Average
from tests.compare import assert_same_function, assert_trees_close, value_and_gradients

BF16, FP16 = jnp.bfloat16, jnp.float16
REFERENCES = Runner(lambda shape: None, 1)


@pytest.fixture
def on_card(cuda_device):
    if cuda_device.platform == "gpu" and not hopper_card(cuda_device):
        pytest.skip("needs a Hopper card")
    return cuda_device.platform == "gpu"


def draw(seed, dtype, *shapes):
    """Eighths, so that no rounding tips a ReLU."""
    rng = np.random.default_rng(seed)
    return [(rng.integers(-16, 17, shape) / 8).astype(dtype) for shape in shapes]


def assert_same(kernel, reference, *arguments, tolerance=0.01):
    """In every element, as a share of its array's largest."""
    ours = jax.jit(kernel)(*arguments)
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(reference)(*arguments)
    for got, right in zip(*map(jax.tree.leaves, (ours, wanted)), strict=True):
        got, right = np.float32(got), np.float32(right)
        np.testing.assert_allclose(got, right, 0, tolerance * np.abs(right).max())
    return wanted


def check_conv(shape, dtype, multiprocessors):
    x, dy = draw(0, dtype, shape, shape)
    *norm, kernel = draw(1, np.float32, 64, 64, 64, (3, 3, 64, 64))
    assert_same(partial(conv.forward, multiprocessors), conv.forward_reference, x, norm, kernel)
    backward = partial(conv.backward, multiprocessors)
    assert_same(backward, conv.backward_reference, dy, x, norm, kernel)


def check_stem(shape, dtype, multiprocessors):
    rng = np.random.default_rng(0)
    images, kernel = rng.normal(size=shape).astype(dtype), rng.normal(size=(7, 7, 3, 64)) / 12
    winners, places, sums = jax.jit(partial(stem.forward, multiprocessors))(images, kernel)
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(stem.forward_reference)(images, kernel)
    np.testing.assert_allclose(np.float32(winners), np.float32(wanted[0]), 0.01, 1e-4)
    assert np.mean(places != wanted[1]) < 1e-4
    np.testing.assert_allclose(sums, wanted[2], 0, 1e-4 * wanted[2][1].max())
    (dy,), vectors = draw(1, dtype, winners.shape), draw(2, np.float32, *[64] * 5)
    vectors[3:] = [vector / 8 for vector in vectors[3:]]
    arguments = (images, kernel, dy, places, vectors)
    assert_same(partial(stem.backward, multiprocessors), stem.backward_reference, *arguments)


def check_junction(pixels, layers, width, dtype, multiprocessors):
    """A wider next layer has a strided shortcut."""
    rows, line = np.prod(pixels), pixels[-1] * (width > 64)
    factors = {"dtype": np.dtype(dtype).name, "rows": rows, "columns": 256}
    shape = Shape("widen", **factors, depths=(64,) * layers, addend=layers == 1, vectors=1)
    operands = check.sample(shape := dataclasses.replace(shape, next_columns=width))
    done = jax.jit(partial(junction.forward, multiprocessors))(operands)
    assert check.error(shape, operands, done) < check.TOLERANCE

    shape = Shape("narrow_back", **factors, depths=(width,), addend=True, masked=True, line=line)
    arguments = (check.sample(shape), operands.factors, draw(0, dtype, *[(256, 64)] * layers))
    backward = partial(junction.backward, multiprocessors)
    assert_same(backward, junction.backward_reference, *arguments, tolerance=0.02)


def check_conv_tf32(shape, outputs, multiprocessors):
    """Just short of eighths, which are exact if the operands are rounded and not truncated."""
    x, dy = draw(0, np.float32, shape, (*shape[:-1], outputs))

    def ours(x, dy):
        return conv_tf32.kernel_gradient(multiprocessors, *(v * (1 - 2.0**-14) for v in (x, dy)))

    assert_same(ours, conv_tf32.kernel_gradient_reference, x, dy, tolerance=1e-4)


def check_sums(fusion, shape, dtype, multiprocessors):
    x, other = draw(0, dtype, shape, shape)
    vectors = draw(1, np.float32, *[shape[1]] * 3 * (fusion == fusions.NORM_SUMS))
    operands = fusions.Operands(addend=x, vectors=tuple(vectors))
    operands = operands if fusion == fusions.MOMENTS else operands._replace(other=other)
    both = (partial(sums.run, multiprocessors, fusion), partial(fusions.reference, fusion))
    assert_same(*both, operands, tolerance=1e-4)


def test_the_kernels_gradient_in_tf32_with_runs_that_end_inside_an_image(on_card, monkeypatch):
    monkeypatch.setattr(conv_tf32, "_MOST_COLUMNS", 6)
    check_conv_tf32((8, 2, 11, 128), 64, 6)


@pytest.mark.parametrize(
    ("fusion", "shape", "dtype"),
    list(zip(sums.FUSIONS, [(2300, 24), (301, 260), (7, 8)], [BF16, "f4", FP16], strict=True)),
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_sums_of_any_width(on_card, fusion, shape, dtype):
    check_sums(fusion, shape, dtype, 5)


@pytest.mark.gpu
def test_the_sums_and_the_gradient_in_tf32_at_many_sizes():
    card = hopper_card(jax.devices()[0]) or pytest.skip("needs a Hopper card")
    for side, inputs, outputs in ((56, 64, 64), (35, 64, 192), (7, 512, 512), (1, 1024, 768)):
        check_conv_tf32((24, side, side, inputs), outputs, card.multiprocessors)
    for fusion in sums.FUSIONS:
        for shape, dtype in (((500_001, 32), BF16), ((8192, 1344), BF16), ((999, 448), "f4")):
            check_sums(fusion, shape, dtype, card.multiprocessors)


@pytest.mark.parametrize(("layers", "width"), [(2, 64), (1, 128)])
def test_the_junction_with_a_last_tile_that_sticks_out(on_card, layers, width):
    check_junction((5, 4, 10), layers, width, BF16, 2)


def test_the_convolution_with_tiles_that_stick_out(on_card):
    check_conv((2, 31, 11, 64), BF16, 2)


def test_the_stem_with_strips_and_rows_that_stick_out(on_card):
    check_stem((2, 44, 36, 3), FP16, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("side", [8, 104, 256])
def test_the_convolutions_at_many_sizes(dtype, side):
    card = hopper_card(jax.devices()[0]) or pytest.skip("needs a Hopper card")
    check_conv((40, side // 4, side // 4, 64), dtype, card.multiprocessors)
    check_stem((40, side, side, 3), dtype, card.multiprocessors)
    for layers, width in ((2, 64), (1, 64), (1, 128)):
        check_junction((41, side // 2, side // 2), layers, width, dtype, card.multiprocessors)


def test_the_kernels_that_no_short_network_has_compile_for_the_card(compile_cubin, monkeypatch):
    """g++ takes much that NVRTC does not, and sees nothing of the inline assembly."""
    names = []

    def call(kernel, outputs, *inputs):
        assert compile_cubin(kernel.source, dict(kernel.macros), "9.0a")
        names.append(kernel.name)
        return tuple(jnp.zeros(x.shape, x.dtype) for x in outputs)

    def launches(ahead, back, x):
        junction.forward(2, ahead)
        junction.backward(2, back, ahead.factors, [ahead.weights.T])
        pool.unpool(x, x.astype(np.int8), x.shape, Window(3, 1, (1, 1)), x, *[x[0, 0, 0]] * 4)
        pool.average_pool(x, False)
        split.split(x.ravel(), [(0, 3), (64, 5)])
        sums.run(2, fusions.RELU_BACK, fusions.Operands(addend=x[0, 0], other=x[0, 0]))
        conv_tf32.kernel_gradient(2, *[jnp.ones((8, 2, 2, 64))] * 2)

    monkeypatch.setattr(ptx, "call", call)
    shape = Shape("widen", "float16", 72, 256, (64,), addend=True, vectors=1, next_columns=64)
    back = dataclasses.replace(shape, fusion="narrow_back", masked=True)
    jax.eval_shape(launches, shape.operands(), back.operands(), np.ones((2, 4, 4, 8), np.float32))
    assert len(names) == 7


@pytest.mark.parametrize(("dtype", "depth"), [(BF16, 32), (np.float32, 96)])
def test_the_folds_kernels(on_card, dtype, depth):
    rng, rows = np.random.default_rng(0), 200
    a, dy = 0.5 + rng.normal(size=(rows, depth)), 0.1 + rng.normal(size=(rows, 24))
    weights, centre, affine = (rng.normal(size=shape) for shape in ((depth, 24), depth, (2, 24)))
    layer = fold.Layer(weights, a.T @ a @ weights, a.sum(axis=0))

    def compare(kernel, reference, *arguments):
        return assert_same(partial(kernel, rows), partial(reference, rows), layer, *arguments)

    forward = (partial(f, rows, dtype) for f in (fold.forward, fold.forward_reference))
    folded = assert_same(*forward, layer, centre, *affine)
    compare(fold.backward, fold.backward_reference, folded, a.T @ dy, dy.sum(axis=0))
    square = rng.normal(size=(depth, depth)) / 8
    compare(fold.input_backward, fold.input_backward_reference, folded, square, dy.sum(axis=0))


@pytest.mark.parametrize(
    ("rows", "relu", "shortcut"), [(1100, True, True), (70, True, False), (3, False, False)]
)
def test_the_small_batch_norm(on_card, rows, relu, shortcut):
    rng = np.random.default_rng(0)
    x, added = 3 + rng.standard_normal((2, rows, 16), np.float32)
    arguments = (x, *rng.standard_normal((2, 16), np.float32), added - 3 if shortcut else None)
    both = (small_norm.small_batch_norm, small_norm.small_batch_norm_reference)
    results = (value_and_gradients(partial(norm, relu=relu), *arguments) for norm in both)
    assert_trees_close(*results, 1e-4)


def test_the_small_batch_norm_in_half_precision(on_card):
    assert 0 < check.small_norm_error(BF16, rows=8192 if on_card else 128) < check.TOLERANCE


@pytest.mark.parametrize(
    ("window", "dtype", "normed"),
    [(Window(3, 2, (1, 1)), np.float32, True), (Window(2, 2, (0, 1)), BF16, False)],
)
def test_a_max_pools_gradient(on_card, window, dtype, normed):
    (x,), vectors = draw(0, dtype, (3, 9, 14, 24)), draw(1, np.float32, *[24] * 4)
    dy, places = jax.jit(max_pool.winners, static_argnums=1)(x, window)

    def by(unpool):
        return lambda dy, places, *norm: unpool(dy, places, x.shape, window, *norm)

    assert_same(by(pool.unpool), by(max_pool.unpool), dy, places, *([x, *vectors] * normed))


def test_the_smallest_numbers_of_fp16_are_kept(on_card):
    """The fold's gradient has many, and their sum must cancel."""
    x = (np.arange(-4, 4) * 2.0**-24).astype(FP16).reshape(1, 1, 1, 8)
    np.testing.assert_array_equal(jax.jit(partial(pool.average_pool, counts_padding=False))(x), x)


@pytest.mark.parametrize("counts_padding", [True, False])
def test_the_average_pool(on_card, counts_padding):
    (x,) = draw(0, np.float32, (3, 4, 5, 12))
    both = (partial(pool.average_pool, counts_padding=counts_padding), Average(counts_padding))
    assert_trees_close(*(value_and_gradients(lambda x, f=f: (f(x), None), x) for f in both), 1e-5)


def test_a_flat_buffer_is_split_into_its_vectors(on_card, monkeypatch):
    monkeypatch.setattr(split, "_MOST_VECTORS", 2)
    tree = [np.arange(size, dtype=np.float32) + size for size in (3, 2000, 64)]
    packing = Packing(tree)
    found = jax.jit(partial(packing.unpack, split=split.split))(packing.pack(tree))
    jax.tree.map(np.testing.assert_array_equal, found, tree)


def test_the_stems_algebra_is_exact():
    rng = np.random.default_rng(0)
    images, kernel = rng.normal(size=(2, 12, 16, 3)), rng.normal(size=(7, 7, 3, 5))

    def plainly(kernel, scale, bias):
        return norm_relu_pool_reference(conv_reference(images, kernel, 2), scale, bias)

    fused = partial(convolutions.stem_norm_relu_pool, REFERENCES, None, images)
    assert_same_function(fused, plainly, kernel, np.linspace(-1, 2, 5), rng.normal(size=5))


@pytest.mark.parametrize("normed", [True, False])
def test_the_convolutions_algebra_is_exact(normed):
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=shape) for shape in ((2, 5, 6, 4), 4, 4, (3, 3, 4, 4))]

    def fused(x, scale, bias, kernel):
        if not normed:
            return convolutions.bias_relu_conv(REFERENCES, None, x, bias, kernel)
        batch = moments(jax.lax.stop_gradient(x))
        return convolutions.norm_relu_conv(REFERENCES, None, x, batch, scale, bias, kernel)

    def plainly(x, scale, bias, kernel):
        x = batch_norm_reference(x, scale, bias)[0] if normed else x + bias
        y = conv_reference(jax.nn.relu(x), kernel)
        return y, batch_norm_reference(y, scale, bias)[1]

    assert_same_function(fused, plainly, *arguments)
