"""The per-device step on a task that has nothing to do with images."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from resnet_jax.config import Config, OptimizerConfig, override
from resnet_jax.gpu.devices import DATA_AXIS, data_mesh
from resnet_jax.kernels import norm, pool
from resnet_jax.kernels.max_pool import Window, max_pool_reference
from resnet_jax.training.optimizer import Hyperparameters
from resnet_jax.training.sharding import ParameterServer, Replicated
from resnet_jax.training.state import state_initializer
from resnet_jax.training.step import DeviceStep, LossOutput
from tests.compare import assert_trees_close

RNG = np.random.default_rng(0)
PARAMS = {"kernel": RNG.standard_normal((4, 1), np.float32), "bias": np.ones(1, np.float32)}
SHAPES = {"params": PARAMS, "batch_stats": {}}
X, Y = RNG.standard_normal((8, 4), np.float32), RNG.standard_normal((8, 1), np.float32)
CONFIG = Config(optimizer=OptimizerConfig(weight_decay=0))
STATE = state_initializer(CONFIG)(SHAPES)


def at_rate(rate):
    return Hyperparameters.of(CONFIG, 1).at_constant_rate(rate)


class Regression:
    def examples(self, seed, step, x, y):
        return x, y

    def loss(self, variables, examples):
        (x, y), params = examples, variables["params"]
        error = (x * params["kernel"].T).sum(axis=1, keepdims=True) + params["bias"] - y
        return LossOutput(jnp.square(error).mean(), jnp.abs(error).mean(), {})


def test_it_can_be_vectorised_over_rates():
    step, rates = DeviceStep(CONFIG, Regression(), Replicated(SHAPES), 2), np.float32([0.1, 0.3])
    schedules = jax.tree.map(lambda *values: np.stack(values), *map(at_rate, rates))
    after = jax.jit(jax.vmap(step, (None, 0, None, None)))(STATE, schedules, X, Y)
    gradient = 2 * X.T @ (X @ PARAMS["kernel"] + 1 - Y) / len(X)
    expected = PARAMS["kernel"] - rates[:, None, None] * gradient
    np.testing.assert_allclose(after.params["kernel"], expected, rtol=1e-5)


@pytest.mark.cpu
def test_an_overflow_in_one_shard_skips_the_step_on_every_device():
    server = ParameterServer(SHAPES, DATA_AXIS, 2)
    state = STATE._replace(params=PARAMS | {"kernel": np.float32([[1], [1], [1], [0]])})
    held, rows, x = server.shard(state), PartitionSpec(DATA_AXIS), X.copy()
    x[0, 3] = 1e38  # only the last weight's gradient overflows
    step = jax.shard_map(
        DeviceStep(override(CONFIG, {"precision": "fp16"}), Regression(), server),
        mesh=data_mesh(8, 2),
        in_specs=(server.specs(held), PartitionSpec(), rows, rows),
        out_specs=server.specs(held),
        check_vma=False,
    )
    after = server.unshard(jax.device_get(jax.jit(step)(held, at_rate(0.1), x, Y)))
    jax.tree.map(np.testing.assert_array_equal, after[:3], state[:3])
    assert after.loss_scale.scale == 2**15


def test_a_pooled_norm_over_two_devices_has_the_gradient_of_the_whole_batch():
    x, window = RNG.standard_normal((2, 3, 5, 5, 2), np.float32), Window(3, 2)
    scale, bias = np.float32([1.5, -1]), np.float32([0.2, 0.1])

    def shared(x):
        y, _ = pool.norm_relu_pool(x, scale, bias, window=window, epsilon=1e-5, axis="devices")
        return jnp.square(y).sum()

    def whole(x):
        y, _ = norm.batch_norm_reference(jnp.concatenate(x), scale, bias)
        return jnp.square(max_pool_reference(jax.nn.relu(y), window)).sum()

    found = jax.jit(jax.vmap(jax.grad(shared), axis_name="devices"))(x)
    assert_trees_close(found, jax.jit(jax.grad(whole))(x), 1e-4)
