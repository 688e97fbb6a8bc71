"""Every kernel against its plain reference: interpreted, lowered, and run on a Hopper card."""

import contextlib
import dataclasses
import hashlib
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from resnet_jax.gpu import mosaic
from resnet_jax.gpu.custom_calls import custom_calls
from resnet_jax.gpu.devices import hopper_card
from resnet_jax.kernels.hopper import block_boundary, check, folding, fusions, norm
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.kernel import launch
from resnet_jax.kernels.hopper.main_loop import MainLoop
from resnet_jax.kernels.hopper.tiles import Shape, Tiles, candidates, fits
from tests.compare import (
    assert_same_function,
    assert_trees_close,
    relative_error,
    value_and_gradients,
)
from tests.kernels.mosaic import interpreted

BF16, TF32 = "bfloat16", "float32"
ADDED = {"addend": True}
GATED = {"addend": True, "other": True}

# Between them: every feature, both element sizes, queues that wrap, and rows that fill no tile.
# Each has two warpgroups, since JAX 0.10 sees no race within one.
CASES = [
    (Shape("activate_centre", BF16, 320, 64, vectors=4, left=64, **ADDED), Tiles(64, 64, 2, 0, 2)),
    (
        Shape("widen", BF16, 136, 128, (64,), vectors=1, next_columns=64, **ADDED),
        Tiles(64, 128, 2, 2, 1),
    ),
    (
        Shape("narrow_back", BF16, 192, 128, (128,), masked=True, left=64, **ADDED),
        Tiles(64, 64, 2, 3, 1),
    ),
    (
        Shape("narrow_back", BF16, 352, 64, (64,), masked=True, line=22, **ADDED),
        Tiles(64, 64, 2, 2, 2),
    ),
    (
        Shape("widen_back", TF32, 136, 64, (64, 64), other=True, vectors=4),
        Tiles(64, 64, 2, 3, 1, resident=False),
    ),
    (Shape("narrow", BF16, 136, 64, (64,)), Tiles(128, 64, 2, 2, 0)),
]
ON_THE_CARD = [
    shape
    for dtype in (BF16, TF32, "float16")
    for shape in (
        *(Shape(**vars(shape) | {"dtype": dtype}) for shape, _ in CASES if not shape.line),
        Shape("moments", dtype, 64, 128, **ADDED),
        Shape("norm_back", dtype, 64, 128, vectors=5, **GATED),
        Shape("widen", dtype, 64, 512, (128, 256), vectors=1),
    )
] + [Shape("narrow_back", BF16, 64, 256, (128,), masked=True, line=28, **ADDED)]


@pytest.fixture
def card():
    return hopper_card(jax.devices()[0]) or pytest.skip("needs a Hopper card")


@pytest.fixture(params=["interpreted", pytest.param("card", marks=pytest.mark.gpu)])
def place(request):
    """Gives the context in which kernels run there."""
    if request.param == "interpreted":
        return interpreted
    request.getfixturevalue("card")
    return lambda **_: contextlib.nullcontext()


def interpret(shape, tiles, operands):
    with interpreted(rewrites=shape.rows % tiles.rows > 0):
        return jax.block_until_ready(launch(shape, tiles, 1, operands))


@pytest.mark.parametrize(("shape", "tiles"), CASES, ids=[str(shape) for shape, _ in CASES])
def test_a_fused_kernel_in_the_interpreter(shape, tiles):
    assert fits(shape, tiles)
    operands = check.sample(shape)
    assert check.error(shape, operands, interpret(shape, tiles, operands)) < check.TOLERANCE


@pytest.mark.parametrize("rows", [64, 128])
def test_every_tile_finds_its_part_of_a_quarter_addend_in_one_fetch(rows):
    for line in range(2, 300, 2):
        shape = Shape("narrow_back", BF16, 256 * line, 64, (64,), masked=True, line=line, **ADDED)
        if fits(shape, Tiles(rows, 64, 1, 2, 1)):
            pixels = np.arange(shape.rows)
            before = np.r_[0, np.cumsum((pixels // line % 2 == 0) & (pixels % 2 == 0))]
            assert (before[rows::8] - before[:-rows:8] // 8 * 8).max() <= 64
        else:
            assert (rows, line > 112) == (128, True)


def test_a_race_shows_even_where_tiles_overlap(monkeypatch):
    real = MainLoop._tile

    def with_the_first_warpgroups_buffer(loop, *arguments):
        loop.shared["value"][0, :64] = jnp.zeros((64, 64), BF16)
        return real(loop, *arguments)

    monkeypatch.setattr(MainLoop, "_tile", with_the_first_warpgroups_buffer)
    shape, tiles = CASES[-1]
    with pytest.raises(AssertionError, match="RACE DETECTED"):
        interpret(shape, tiles, check.sample(shape))


@pytest.mark.parametrize(("shape", "tiles"), CASES, ids=[str(shape) for shape, _ in CASES])
def test_a_fused_kernel_lowers_for_cuda(shape, tiles):
    traced = launch.trace(shape, tiles, 132, shape.operands())
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_programs_kernels_are_found_once_each():
    shape, tiles = CASES[0]

    def thrice(operands):
        return [launch(shape, tiles, blocks, operands) for blocks in (1, 2, 1)]

    lowered = jax.jit(thrice).trace(shape.operands()).lower(lowering_platforms=("cuda",))
    kernels = mosaic.distinct_kernels(custom_calls(lowered)[mosaic.TARGET])
    assert len(kernels) == 2
    assert all(hashlib.sha256(k["module"]).digest() == k["kernel_hash"] for k in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ON_THE_CARD, ids=lambda shape: f"{shape.dtype} {shape}")
@pytest.mark.parametrize("rows", [6 * 28 * 28, 64 * 28 * 28])
def test_a_fused_kernel_on_the_card_is_right_and_repeats_its_bits(card, shape, rows):
    shape = dataclasses.replace(shape, rows=rows)
    shape = shape if candidates(shape) else shape.plain
    operands = check.sample(shape)
    first, second = (
        launch(shape, candidates(shape)[0], card.multiprocessors, operands) for _ in "12"
    )
    assert check.error(shape, operands, first) < check.TOLERANCE
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_the_check_notices_one_wrong_element_bit_or_sum():
    shape = CASES[1][0]
    operands = check.sample(shape)
    right = jax.jit(partial(fusions.reference, fusions.WIDEN))(operands)
    assert check.error(shape, operands, right) < check.TOLERANCE
    for wrong in (
        right._replace(next_value=right.next_value.at[135, 3].add(0.5)),
        right._replace(next_value=right.next_value.at[0, 0].set(jnp.nan)),
        right._replace(mask=right.mask.at[2, 7].set(right.mask[2, 7] ^ 1)),
        right._replace(next_sums=(right.next_sums[0], 1.05 * right.next_sums[1])),
    ):
        assert check.error(shape, operands, wrong) > check.TOLERANCE


@pytest.mark.parametrize("columns", [1, 33, 128])
def test_masks_are_numpys_packed_bits(columns):
    value = np.random.default_rng(columns).standard_normal((5, columns), np.float32)
    words = np.ascontiguousarray(jax.jit(fusions.pack_mask)(value).T)
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    np.testing.assert_array_equal(bits[:, :columns], value > 0)
    np.testing.assert_array_equal(fusions.unpack_mask(words.T, columns), value > 0)


def test_the_fullest_tiles_fit_the_shared_memory_that_mosaic_counts():
    """Lowering refuses an overflow, so this checks the estimate against Mosaic's own sum."""
    from resnet_jax.kernels.hopper.tiles import _shared_bytes

    rng = random.Random(0)
    for shape in rng.sample(ON_THE_CARD, 3):
        shape = dataclasses.replace(shape.plain, rows=8 * rng.randrange(16, 10_000))
        fullest = max(candidates(shape), key=partial(_shared_bytes, shape))
        assert _shared_bytes(shape, fullest) > 190_000
        launch.trace(shape, fullest, 132, shape.operands()).lower(lowering_platforms=("cuda",))


def boundary_arguments(pixels, width, projected, dtype=np.float64):
    rng = np.random.default_rng(0)

    def vector(size, mean):
        return mean + 0.3 * rng.standard_normal(size)

    def layer(depth):
        weights = rng.standard_normal((depth, 4 * width)) / depth**0.5
        return weights, vector(4 * width, 1), vector(4 * width, 0)

    shortcut = rng.standard_normal((*pixels, (2 if projected else 4) * width)).clip(0)
    block = block_boundary.Block(
        (2 + rng.standard_normal((*pixels, width))).astype(dtype),
        vector(width, 1),
        vector(width, 0),
        shortcut.astype(dtype),
        (layer(width), layer(2 * width)) if projected else (layer(width),),
    )
    return block, rng.standard_normal((4 * width, width)) / (4 * width) ** 0.5


def through(run, block, next_weights, stride=1):
    pending, _ = block_boundary.prepare(run, None, block, norm.moments(run, block.narrow, None))
    wide, narrow, _ = block_boundary.finish(run, None, pending, next_weights, stride)
    return jnp.concatenate([wide.ravel(), narrow.ravel()]), None


def plainly(block, next_weights, stride=1):
    wide, narrow = block_boundary.boundary_reference(block, next_weights)
    return jnp.concatenate([wide[:, ::stride, ::stride].ravel(), narrow.ravel()]), None


@pytest.mark.parametrize(("projected", "stride"), [(False, 1), (True, 1), (False, 2)])
def test_block_boundary_algebra_is_exact(projected, stride):
    arguments = boundary_arguments((3, 5, 8), 6, projected)
    fused = partial(through, Runner(lambda shape: None, 1), stride=stride)
    assert_same_function(fused, partial(plainly, stride=stride), *arguments)


@pytest.mark.parametrize("projected", [False, True])
def test_the_algebra_of_a_first_stages_junction_is_exact(monkeypatch, projected):
    monkeypatch.setattr(block_boundary.junction, "fits", lambda *_: True)
    fused = partial(through, Runner(lambda shape: None, 1))
    assert_same_function(fused, plainly, *boundary_arguments((3, 5, 8), 6, projected))


def test_a_large_projection_in_halves_keeps_sixteen_bits():
    a, weights = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    found = jax.jit(partial(folding._project, dtype=BF16))(products := a.T @ a, weights)
    assert 1e-6 < relative_error(found, np.float64(products) @ weights) < 2**-16


def test_a_strided_shortcuts_gradient_reaches_the_kernel_without_its_zeros():
    arguments, met = boundary_arguments((8, 6, 10), 6, False, jnp.bfloat16), {}
    fused = partial(through, Runner(met.setdefault, 1), stride=2)
    results = value_and_gradients(fused, *arguments)
    assert {shape.line for shape in met if shape.fusion == "narrow_back"} == {10}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_boundary, "takes_a_quarter", lambda *_: False)
        assert_trees_close(results, value_and_gradients(partial(fused), *arguments), 0.01)


def test_block_boundary_values_and_gradients_through_the_kernels(place):
    """In TF32's kernels, which the interpreter computes in float32. Three images of 4 x 6."""
    arguments, met = boundary_arguments((3, 4, 6), 64, False, np.float32), set()

    def choose(shape):
        met.add(shape.fusion)
        widest = sorted(candidates(shape), key=lambda t: (t.warpgroups, -t.columns, t.stages))
        return widest[0] if shape == shape.plain else None

    with place(rewrites=True):
        results = value_and_gradients(partial(through, Runner(choose, 1)), *arguments)
    with jax.default_matmul_precision("highest"):
        expected = value_and_gradients(plainly, *arguments)
    assert_trees_close(results[0], expected[0], 2e-3)
    assert_trees_close(results, expected, 0.05)  # rounding tips a few ReLUs
    assert len(met) == 7
