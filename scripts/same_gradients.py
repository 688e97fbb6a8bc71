"""Check at full size that a memory plan leaves the gradient as it is.

    python scripts/same_gradients.py --config imagenet --set memory.limit_gib=4.4

Three steps take the same weights and batch, each in its own process: the limited one, the plain
one, and stock Flax layers in float32. The plain step's distance from float32 shows what rounding
does. The status is 1 if the plan moves any tensor's gradient by more than twice that.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys

import jax
import numpy as np

from resnet_jax import cli
from resnet_jax.baselines.workload import Workload, classes_of
from resnet_jax.config import Config, override
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import allocator
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.models.initializers import without_residuals
from resnet_jax.networks import is_resnet
from resnet_jax.timing import Method
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.optimizer import Hyperparameters, build_optimizer

Gradient = dict[str, np.ndarray]

_ALLOWED = 2  # two independent roundings lie about 1.4 times as far apart as each is from the truth
_FLOAT32_ROUNDING = 1e-5
_PATCH = 8


def gradient(config: Config) -> tuple[Gradient, str]:
    """SGD's momentum after one step, less the weight decay; and how that step ran.

    First weights and images of pure noise amplify rounding until it would hide a fault. So a
    ResNet's blocks start at a tenth of their scale, and the images are made of patches.
    """
    mesh = allocator.limited_mesh(config)
    enable_compile_cache()
    step = TrainStep(config, classes_of(config), mesh)
    state = step.initial_state()
    if is_resnet(config.model.name):
        silent = without_residuals(state.params)
        quiet = jax.tree.map(lambda p, q: q + (p - q) / 10, state.params, silent)
        state = state._replace(params=quiet)
    images, *targets = Workload(config, step.num_classes, Method()).synthetic_batch()
    corners = np.arange(images.shape[1]) // _PATCH
    batch = step.repeated((images[:, corners][:, :, corners], *targets))

    sharded = step.shard(state)
    after = step.compile(sharded)(sharded, step.constant_rate(0), batch)
    momentum = jax.tree.leaves(jax.device_get(step.unshard(after).opt_state))
    no_gradient = jax.tree.map(np.zeros_like, state.params)
    optimizer = build_optimizer(config, Hyperparameters.of(config, 1))
    decay = jax.jit(optimizer.update)(no_gradient, state.opt_state, state.params)[1][1].trace
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): total - np.asarray(part)
        for (path, part), total in zip(jax.tree.leaves_with_path(decay), momentum, strict=True)
    }, f"{step.plan.name}, {config.precision}, {step.memory}"


def gradient_alone(name: str, config: Config) -> Gradient:
    """An allocator's limit is set once for a process."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found, how = pool.submit(gradient, config).result()
    print(f"{name}: {how}", flush=True)
    return found


def distance(found: Gradient, expected: Gradient, names: list[str]) -> float:
    """Relative, in the 2-norm over the tensors of those names."""
    apart = sum(np.square(found[n] - expected[n], dtype=np.float64).sum() for n in names)
    size = sum(np.square(expected[n], dtype=np.float64).sum() for n in names)
    return float(np.sqrt(apart / size)) if apart else 0.0


def judge(limited: Gradient, plain: Gradient, exact: Gradient) -> bool:
    names = list(exact)
    print(f"Limited from plain: {distance(limited, plain, names):.2%}")
    print(f"Limited from float32: {distance(limited, exact, names):.2%}")
    print(f"Plain from float32: {distance(plain, exact, names):.2%}")
    ratios = [
        distance(limited, plain, [name]) / max(distance(plain, exact, [name]), _FLOAT32_ROUNDING)
        for name in names
    ]
    worst = int(np.argmax(ratios))  # a NaN, if there is one
    print(
        f"Of {len(names)} tensors, {names[worst]} moves most: {ratios[worst]:.2f} of its rounding."
    )
    return ratios[worst] <= _ALLOWED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    cli.add_config_arguments(parser)
    try:
        config = override(cli.read_config(parser.parse_args()), {"optimizer.name": "sgd"})
        plain = override(config, {"memory.limit_gib": 0, "memory.plan": "plain"})
        if not config.memory.limit_gib and config.memory.plan in ("auto", "plain"):
            parser.error("there is no plan to check: set memory.limit_gib or memory.plan")
        exact = override(plain, {"precision": "fp32", "model.kernels": "reference"})
        steps = {"Limited": config, "Plain": plain, "Float32": exact}
        return int(not judge(*map(gradient_alone, steps, steps.values())))
    except (InputError, RunError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
