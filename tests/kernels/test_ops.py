"""Each fast operation against its plain reference, in values and gradients."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from resnet_jax.kernels import conv, max_pool, norm, pool
from resnet_jax.kernels.cpu import max_pool as cpu_max_pool
from resnet_jax.kernels.cpu import norm as cpu_norm
from resnet_jax.kernels.flat import Packing
from resnet_jax.kernels.shards import Sharder
from tests.compare import assert_same_function


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 4, 6), (1, 2, 2, 6), (1, 1, 1, 6)])
@pytest.mark.parametrize("form", [norm, cpu_norm], ids=["gpu", "cpu"])
def test_batch_norm(form, shape, relu):
    def reference(*arguments):
        y, moments = norm.batch_norm_reference(*arguments)
        return jax.nn.relu(y) if relu else y, moments

    x = normal(*shape) + 2
    x[..., 0] = 0  # a dead channel
    fast = partial(form.batch_norm, relu=relu)
    assert_same_function(fast, reference, x, normal(6, seed=1), normal(6, seed=2))


@pytest.mark.parametrize(
    ("fast", "reference"),
    [
        (partial(norm.batch_norm, relu=False), norm.batch_norm_reference),
        (partial(cpu_norm.batch_norm, relu=False), norm.batch_norm_reference),
        (pool.norm_relu_pool, pool.norm_relu_pool_reference),
    ],
    ids=["gpu", "cpu", "pool"],
)
def test_a_norm_over_two_devices_is_that_of_the_whole_batch(fast, reference):
    split, whole = PartitionSpec("rows"), PartitionSpec()
    sharded = jax.shard_map(
        partial(fast, axis="rows"),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",)),
        in_specs=(split, whole, whole),
        out_specs=(split, whole),
        check_vma=False,
    )
    assert_same_function(sharded, reference, normal(4, 3, 3, 6), normal(6), normal(6, seed=1))


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 2)])
def test_conv(size, stride):
    assert_same_function(
        lambda x, k: (conv.conv(x, k, stride), None),
        lambda x, k: (conv.conv_reference(x, k, stride), None),
        normal(2, 7, 6, 4),
        normal(size, size, 4, 5),
    )


def test_a_tall_float32_product_takes_the_transposed_form():
    x, weights, bias = (normal(*s).astype(np.float32) for s in [(10_000, 3), (3, 5), (5,)])
    assert "optimization_barrier" in str(jax.make_jaxpr(conv.affine)(x, weights, bias))
    np.testing.assert_allclose(conv.affine(x, weights, bias), x @ weights + bias, atol=2e-2)


@pytest.mark.parametrize(("height", "width"), [(16, 16), (9, 14), (11, 7), (2, 1)])
def test_the_stem(height, width):
    assert_same_function(
        lambda x, k: (conv.windowed_stem(x, k), None),
        lambda x, k: (conv.conv_reference(x, k, 2), None),
        normal(2, height, width, 3),
        normal(7, 7, 3, 4),
    )


def test_a_convolution_in_pairs():
    assert_same_function(
        lambda x, k: (conv.paired_conv(x, k), None),
        lambda x, k: (conv.conv_reference(x, k), None),
        normal(2, 5, 6, 4),
        normal(3, 3, 4, 5),
    )


@pytest.mark.parametrize("shape", [(2, 8, 8, 4), (1, 7, 10, 4), (3, 5, 1, 4)])
@pytest.mark.parametrize("ties", [False, True])
def test_pool(shape, ties):
    x = normal(*shape).round() if ties else normal(*shape)
    scale, bias = np.array([1.5, -0.7, 0.3, -2.0]), np.array([0.1, 0.4, -0.2, 3.0])
    assert_same_function(pool.norm_relu_pool, pool.norm_relu_pool_reference, x, scale, bias)


@pytest.mark.parametrize("window", [(2, 2), (2, 2, (0, 1)), (3, 2), (3, 2, (1, 1)), (3, 1, (1, 1))])
@pytest.mark.parametrize("form", [max_pool, cpu_max_pool], ids=["gpu", "cpu"])
def test_max_pool_with_ties_and_left_over_pixels(form, window):
    window = max_pool.Window(*window)
    assert_same_function(
        lambda x: (form.max_pool(x, window), None),
        lambda x: (max_pool.max_pool_reference(x, window), None),
        normal(2, 7, 8, 5).round(),
    )


@pytest.mark.parametrize(
    ("channels", "geometry"),
    [
        (3, ((3, 3), 1, (1, 1))),
        (3, ((3, 3), 2)),
        (3, ((11, 11), 4, (2, 2))),
        (4, ((1, 7), 1, (0, 3))),
        (4, ((3, 3), 1, (6, 6), 6)),
    ],
)
def test_convolve(channels, geometry):
    geometry = conv.Geometry(*geometry)
    assert_same_function(
        lambda x, k, b: (conv.add_bias(conv.convolve(x, k, geometry), b), None),
        lambda x, k, b: (conv.convolve_reference(x, k, geometry) + b, None),
        normal(2, 14, 15, channels),
        normal(*geometry.size, channels, 5),
        normal(5),
    )


@pytest.mark.parametrize("width", [1, 11, 12, 16])
def test_windowed_conv(width):
    arguments = normal(2, 5, width, 3), normal(3, 3, 3, 4)
    forms = (conv.windowed_conv, conv.conv_reference)
    assert_same_function(*(lambda x, k, f=f: (f(x, k), None) for f in forms), *arguments)


def test_pool_has_no_scatter():
    def loss(x):
        return pool.norm_relu_pool(x, np.ones(4), np.zeros(4))[0].sum()

    assert "scatter" not in jax.jit(jax.grad(loss)).lower(normal(2, 8, 8, 4)).as_text()


@pytest.mark.parametrize("seed", range(20))
def test_packing_gives_back_any_tree(seed):
    rng = np.random.default_rng(seed)
    shapes = [(3,)] + [rng.integers(1, 4, rng.choice([1, 2, 4])) for _ in range(8)]
    tree = {f"layer{i}": {"w": rng.standard_normal(shape)} for i, shape in enumerate(shapes)}
    packing = Packing(tree, on_cpu=seed % 2)
    flat = packing.pack(tree)
    ranks = [kernel.ndim for kernel in jax.tree.leaves(flat.kernels)]
    assert (len(ranks), min(ranks)) == (sum(len(shape) > 1 for shape in shapes), 2)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), packing.unpack(flat), tree)


def test_each_packed_vector_starts_at_a_multiple_of_256_bytes():
    tree = [np.full(size, 1 + n, np.float32) for n, size in enumerate((200, 64, 16, 1000, 128))]
    buffer = Packing(tree).pack(tree).vectors
    assert [4 * np.argmax(buffer == 1 + n) % 256 for n in range(5)] == [0] * 5


@pytest.mark.parametrize("seed", range(20))
def test_shards_divide_among_the_devices_and_give_back_any_tree(seed):
    rng = np.random.default_rng(seed)
    shapes = [rng.integers(1, 6, rng.choice([1, 2, 4])) for _ in range(rng.integers(1, 6))]
    tree, devices = [rng.standard_normal(shape) for shape in shapes], rng.integers(2, 9)
    shards = (cutting := Sharder(tree, devices)).cut(tree)
    assert all(len(buffer) % devices == 0 for buffer in jax.tree.leaves(shards))
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), cutting.join(shards), tree)
