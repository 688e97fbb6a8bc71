from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from resnet_jax.training.muon import muon
from resnet_jax.training.optimizer import Hyperparameters, build_optimizer
from resnet_jax.training.sharding import Replicated
from resnet_jax.training.state import TrainState, state_initializer
from tests.training.small import small_config

# Two alike, their transpose, a square one, and one of another rank with their matrix's shape.
HIDDEN = [(1, 1, 8, 36), (1, 1, 8, 36), (3, 3, 4, 8), (8, 8), (3, 12, 8)]


def tree(seed):
    rng = np.random.default_rng(seed)
    shapes = {"stem": (3, 3, 3, 4), "head": (8, 3), "scale": (8,)} | dict(
        zip("abcde", HIDDEN, strict=True)
    )
    # Of very different sizes, which a norm over the whole stack would not even out.
    return {k: np.float32(rng.normal(0, 10.0 ** rng.integers(-3, 2), s)) for k, s in shapes.items()}


def three_steps(optimizer):
    state, update = optimizer.init(tree(0)), jax.jit(optimizer.update)
    with jax.default_matmul_precision("highest"):
        for seed in (1, 2, 3):
            updates, state = update(tree(seed), state, tree(0))
    return updates, state


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.05)])
def test_stacked_it_has_the_updates_and_the_state_of_optaxs(dtype, tolerance):
    def axes(params):
        return {
            name: optax.contrib.MuonDimensionNumbers(range(p.ndim - 1), -1)
            if len(name) == 1 and hasattr(p, "ndim")
            else None
            for name, p in params.items()
        }

    plain = optax.contrib.muon(
        0.1, beta=0.9, weight_decay=0.01, muon_weight_dimension_numbers=axes, consistent_rms=0.2
    )
    (ours, state), (theirs, their_state) = map(three_steps, (muon(0.1, 0.9, 0.01, 0, dtype), plain))
    for name, update in theirs.items():
        assert np.linalg.norm(ours[name] - update) < tolerance * np.linalg.norm(update), name
    assert jax.tree.structure(state) == jax.tree.structure(their_state)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), state, their_state)


def test_in_a_gpus_flat_buffers_it_gives_the_same_weights_and_state():
    optimizer, params = muon(0.1, 0.9, 0.01, 0.02, jnp.float32), tree(0)
    first = TrainState(params, {}, jax.device_get(optimizer.init(params)))

    def stepped(layout):
        state = layout.shard(first)
        grads = layout.params.pack(tree(1))
        updates, slots = optimizer.update(grads, state.opt_state, state.params)
        after = state._replace(params=optax.apply_updates(state.params, updates), opt_state=slots)
        return layout.unshard(after)

    with jax.default_matmul_precision("highest"):
        layouts = (Replicated(first.variables, flat=flat) for flat in (True, False))
        flat, plain = (jax.jit(partial(stepped, layout))() for layout in layouts)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), flat, plain)


def test_its_matmuls_are_by_shape_and_in_no_loop():
    optimizer = muon(0.1, 0.9, 0.01, 0, jnp.bfloat16)
    text = jax.jit(optimizer.update).lower(tree(1), optimizer.init(tree(0)), tree(0)).as_text()
    assert (text.count("dot_general"), "while" in text) == (2 * 5 * 3, False)


@pytest.mark.parametrize("name", ["sgd", "adamw", "lars", "lamb", "lion", "muon"])
def test_a_state_that_is_not_computed_is_the_optimizers_own_first(name):
    config = small_config(optimizer__name=name)
    wanted = build_optimizer(config, Hyperparameters.of(config, 1)).init(tree(0))
    found = state_initializer(config)({"params": tree(0), "batch_stats": {}}).opt_state
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), found, wanted)
