"""The perceptron's kernel against plain layers: interpreted, lowered, and run on a Hopper card."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from resnet_jax.config import override
from resnet_jax.gpu.devices import DATA_AXIS, HopperCard, hopper_card
from resnet_jax.recipes import load_recipe
from resnet_jax.tabular import epoch as table_epoch
from resnet_jax.tabular import kernel as perceptron
from resnet_jax.tabular.data import find_rows
from resnet_jax.tabular.mlp import init_mlp, squared_error_in_one_kernel, takes_our_kernel
from resnet_jax.training.state import stack
from tests.compare import assert_trees_close
from tests.kernels.mosaic import interpreted

H200 = HopperCard("NVIDIA H200", 132)
# Inputs, width, depth and rows.
SHAPES = [(3, 100, 3, 128), (70, 66, 2, 70), (2, 128, 2, 128)]
MORE_ON_THE_CARD = [(12, 100, 4, 64), (128, 64, 3, 100)]


def problem(inputs, width, depth, rows, members):
    """Each unit is well on or well off, but for a few rows, so that rounding tips no ReLU."""
    rng, each = np.random.default_rng(0), []
    for seed in range(members):
        params = init_mlp(inputs, width, depth, seed)
        for layer in list(params.values())[:-1]:
            layer["bias"] += rng.choice(np.float32([-8, 8, 8]), width)
            layer["kernel"] /= 4
        each.append(params)
    return stack(each), rng.standard_normal((members, rows, inputs + 1), np.float32)


def by_hand(params, rows):
    """In float64."""
    layers = [params[f"layer{number + 1}"] for number in range(len(params))]
    values, grads = [rows[:, :-1].astype(np.float64)], {}
    for layer in layers:
        values.append(np.maximum(z := values[-1] @ layer["kernel"] + layer["bias"], 0))
    error = z - rows[:, -1:]
    dz = 2 * error / len(rows)
    for number in reversed(range(len(layers))):
        grads[f"layer{number + 1}"] = {"kernel": values[number].T @ dz, "bias": dz.sum(axis=0)}
        dz = dz @ layers[number]["kernel"].T * (values[number] > 0)
    return np.square(error).mean(), grads


def assert_right(found, params, rows, tolerance):
    for member, own_rows in enumerate(rows):
        own, own_params = jax.tree.map(lambda x, at=member: np.asarray(x)[at], (found, params))
        assert_trees_close(own, by_hand(own_params, own_rows), tolerance)


def run(params, rows):
    both = jax.vmap(jax.value_and_grad(squared_error_in_one_kernel))
    return jax.block_until_ready(jax.jit(both)(params, rows))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_in_the_interpreter_without_rounding(shape, monkeypatch):
    monkeypatch.setattr(perceptron, "_rounded", lambda x, **_: x)
    params = stack([init_mlp(*shape[:3], seed) for seed in range(2)])
    _, rows = problem(*shape, 2)
    with interpreted(rewrites=shape[1] < 128):  # both halves write the units that they share
        assert_right(run(params, rows), params, rows, 1e-5)


def test_halves_that_do_not_meet_race_even_where_they_share_units(monkeypatch):
    monkeypatch.setattr(perceptron._Half, "_meet", lambda half: None)
    with pytest.raises(AssertionError, match="RACE DETECTED"), interpreted(rewrites=True):
        run(*problem(3, 64, 2, 64, 1))


def test_every_product_reads_rounded_numbers_and_a_nan_reaches_the_loss(monkeypatch):
    """`wgmma` would cut off the low bits, and the interpreter does not."""
    rounded, product = perceptron._rounded, perceptron._Half._product

    def bits(x):
        return jax.lax.bitcast_convert_type(x, np.int32)

    def cut(x, **named):
        return jax.lax.bitcast_convert_type(bits(rounded(x, **named)) >> 13 << 13, np.float32)

    def infinite_unless_rounded(half, right):
        low = (bits(half.left[half.own]) << 19).any() | (bits(right[...]) << 19).any()
        return product(half, right) + jax.numpy.where(low, np.inf, 0)

    monkeypatch.setattr(perceptron, "_rounded", cut)
    monkeypatch.setattr(perceptron._Half, "_product", infinite_unless_rounded)
    params, rows = problem(70, 66, 2, 70, 3)
    rows[1, 5, 0] = params["layer2"]["kernel"][2, 3, 4] = np.int32(2**31 - 1).view(np.float32)
    with interpreted(rewrites=True):
        found = run(params, rows)
    assert_right(found, params, rows[:1], 1e-2)
    assert np.isnan(found[0]).tolist() == [False, True, True]


def test_networks_may_share_their_rows_or_come_alone(monkeypatch):
    monkeypatch.setattr(perceptron, "_rounded", lambda x, **_: x)
    params, rows = problem(3, 64, 2, 64, 3)
    one, both = (
        jax.tree.map(lambda x: x[0], params),
        jax.value_and_grad(squared_error_in_one_kernel),
    )
    with interpreted(rewrites=True):
        shared = jax.jit(jax.vmap(both, (0, None)))(params, rows[0])
        assert_right(shared, params, [rows[0]] * 3, 1e-5)
        assert_trees_close(jax.jit(both)(one, rows[0]), by_hand(one, rows[0]), 1e-5)


def test_the_halves_meet_between_writing_a_buffer_and_multiplying_it(monkeypatch):
    """The interpreter's race detector does not see what `wgmma` reads."""
    written, read, products = set(), set(), []

    def put(half, buffer, x):
        assert id(buffer.ref) not in read
        written.add(id(buffer.ref))

    def product(half, right):
        products.append(both := {id(half.left.ref), id(right.ref)})
        assert not written & both
        read.update(both)

    def meet(half):
        written.clear()
        read.clear()

    def watch(name, check):
        real = getattr(perceptron._Half, name)
        monkeypatch.setattr(perceptron._Half, name, lambda *given: check(*given) or real(*given))

    watch("_put_transposed", put)
    watch("_product", product)
    watch("_meet", meet)
    perceptron.launch.clear_cache()
    jax.eval_shape(squared_error_in_one_kernel, init_mlp(3, 100, 3, 0), np.zeros((128, 4), "f"))
    assert len(products) == 6


def test_rounding_is_to_the_nearest_tf32_and_keeps_a_nan():
    quiet_nan = np.int32(2**31 - 1).view(np.float32)
    x = np.float32([1 + 2**-12, 1 + 3 * 2**-12, -3 - 2**-9 + 2**-20, np.inf, quiet_nan])
    for keep_nan, last in ((True, np.nan), (False, 0)):
        bits = np.asarray(perceptron._rounded(x, keep_nan=keep_nan)).view(np.int32)
        read = (bits >> 13 << 13).view(np.float32)
        np.testing.assert_array_equal(read, [1, 1 + 2**-10, -3 - 2**-9, np.inf, last])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES + MORE_ON_THE_CARD, ids=str)
def test_on_the_card_it_is_right_and_repeats_its_bits(shape):
    if not hopper_card(jax.devices()[0]):
        pytest.skip("needs a Hopper card")
    params, rows = problem(*shape, 140)
    assert_right(found := run(params, rows), params, rows, 1e-2)
    jax.tree.map(np.testing.assert_array_equal, found, run(params, rows))
    rows[1, 5, 0] = np.nan
    assert np.flatnonzero(np.isnan(run(params, rows)[0])).tolist() == [1]


def test_an_epoch_on_two_devices_lowers_for_cuda_with_it(monkeypatch):
    monkeypatch.setattr(table_epoch, "hopper_card", lambda device: H200)
    runs = find_rows([override(load_recipe("mlp"), {"model.kernels": "hopper"})]) * 4
    epoch = table_epoch.TableEpoch(runs, Mesh(np.array(jax.devices("cpu")), (DATA_AXIS,)))
    arguments = epoch.load(runs, [epoch.first_progress(one) for one in runs])
    text = epoch.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert (epoch.kernels(4), text.count("@mosaic_gpu")) == ("hopper", 1)


def test_the_epoch_around_it_ends_as_the_plain_one_does(monkeypatch):
    """Plain layers stand in for the kernel. The runs' 15 and 7 steps fill no whole graph."""
    base = override(load_recipe("mlp"), {"model.width": 8, "model.depth": 2, "batch_size": 1300})
    runs = find_rows([base, override(base, {"seed": 1, "data.fraction": 0.5})])
    plain = table_epoch.Regression(np.float32)

    def after_an_epoch(one_kernel):
        monkeypatch.setattr(table_epoch, "takes_our_kernel", lambda *_: one_kernel)
        epoch = table_epoch.TableEpoch(runs, Mesh(np.array(jax.devices("cpu")[:1]), (DATA_AXIS,)))
        arguments = epoch.load(runs, [epoch.first_progress(one) for one in runs])
        return epoch.lower(*arguments).compile()(*arguments)[0]

    expected = after_an_epoch(False)
    monkeypatch.setattr(
        table_epoch, "squared_error_in_one_kernel", lambda *given: plain.errors(*given).mean()
    )
    found = after_an_epoch(True)
    assert found.state.step.tolist() == [15, 7]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-7), found, expected)


@pytest.mark.parametrize(
    ("changes", "inputs", "members", "by_itself", "if_asked"),
    [
        ({}, 3, 256, True, True),
        ({"batch_size": 256, "optimizer.accumulate": 2}, 8, 4096, True, True),
        ({}, 3, 1, False, True),
        ({}, 3, 133, False, True),
        ({}, 128, 256, False, True),
        ({"model.depth": 4}, 3, 256, False, True),
        ({"batch_size": 64}, 3, 256, False, True),
        ({}, 129, 256, False, False),
        ({"batch_size": 129}, 3, 256, False, False),
        ({"model.width": 101}, 3, 256, False, False),
        ({"model.width": 62}, 3, 256, False, False),
        ({"model.depth": 1}, 3, 256, False, False),
        ({"precision": "fp32"}, 3, 256, False, False),
    ],
)
def test_which_sweeps_take_it(changes, inputs, members, by_itself, if_asked, monkeypatch):
    def taken(choice, card=H200):
        config = override(load_recipe("mlp"), changes | {"model.kernels": choice})
        return takes_our_kernel(config, inputs, members, card)

    monkeypatch.delenv("RESNET_JAX_TILES", raising=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert (taken("auto"), taken("hopper")) == (False, if_asked)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert (taken("auto"), taken("hopper")) == (by_itself, if_asked)
    assert not taken("xla")
    assert not taken("hopper", None)
    monkeypatch.setenv("RESNET_JAX_TILES", "none")
    assert not taken("auto")
