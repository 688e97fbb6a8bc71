"""Inference in JAX: the weights and the true answer that all back ends share, and ours of them."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.sharding import Mesh

from resnet_jax.baselines.workload import FLAX, LAYERS, Forward, Workload
from resnet_jax.benchmark.forward import BACK_ENDS, SAMPLE, Inference, measure_all
from resnet_jax.gpu import allocator, devices, tracing
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import PRECISIONS
from resnet_jax.gpu.machine import describe_machine
from resnet_jax.gpu.waiting import waiter
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.table import load_table
from resnet_jax.models.custom import CustomModel
from resnet_jax.models.folded_layers import FastFoldedLayers, FoldedLayers, ProductLayers
from resnet_jax.models.initializers import Variables
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import (
    build_model,
    inference_model,
    initial_variables,
    variable_shapes,
)
from resnet_jax.models.resnet import ARCHITECTURES, Bottleneck, layout
from resnet_jax.networks import FROM_TIMM, NETWORKS, is_resnet
from resnet_jax.records import Machine
from resnet_jax.training.objective import normalize_images
from resnet_jax.weights.names import to_tensors
from resnet_jax.weights.pretrained import Architecture

_IMAGES = 7  # a batch repeats them, out of step with any tile
_RANGES = {"scale": (0.8, 1.2), "var": (0.7, 1.3), "mean": (-0.2, 0.2), "bias": (-0.2, 0.2)}
_RANGES["layer_scale"] = (0.1, 0.3)
_BRANCH_GAIN = 0.25
# XLA pads a matmul's rows to a multiple of 8, which cuBLAS needs only of the channels. At batch 1
# that would add 25 kernels to ResNet-50's 58.
_UNPADDED = {"xla_disable_hlo_passes": "cublas-pad-for-gemms"}
_OPTIONS: dict[str, dict[str, Any]] = {
    BACK_ENDS["ours"]: _UNPADDED,
    BACK_ENDS["hopper"]: _UNPADDED,
    BACK_ENDS["xla"]: {"xla_gpu_cublas_fallback": False},
}


def prepare(workload: Workload, folder: Path) -> tuple[Machine, str, str | None]:
    """Write `SAMPLE` and `LAYERS`. Returns also the effective precision, and why not `hopper`.

    The true logits are those of stock Flax layers, with their norms, in true float32.
    """
    config, mesh = workload.config, devices.data_mesh(1, 1)
    variables, size = draw_variables(workload), config.data.image_size
    rng = np.random.default_rng(config.seed)
    brightest = rng.integers(32, 256, (_IMAGES, 1, 1, 3))  # plain noise all gives the same logits
    images = rng.integers(0, brightest, (_IMAGES, size, size, 3)).astype(np.uint8)
    exact = dataclasses.replace(config, precision="fp32")
    model = inference_model(exact, workload.num_classes)
    options = {"xla_gpu_autotune_level": 0}
    with jax.default_matmul_precision("highest"):
        run = jax.jit(lambda v, x: model.apply(v, normalize_images(x)), compiler_options=options)
        np.savez(folder / SAMPLE, images=images, logits=np.asarray(run(variables, images)))
    if config.model.name in FROM_TIMM:
        named: dict[str, Any] = to_tensors(variables, Architecture(config.model.name))
        np.savez(folder / LAYERS, **named)
    elif not config.model.build:
        np.savez(folder / LAYERS, **in_order(variables))
    effective = devices.effective_precision(config.precision, mesh)
    return describe_machine(mesh), effective, _why_not_hopper(workload, mesh)


def draw_variables(workload: Workload) -> Variables:
    """Like trained ones: every norm has statistics to fold, and the signal keeps its size."""
    config, rng = workload.config, np.random.default_rng(workload.config.seed)
    model = inference_model(config, workload.num_classes)
    if isinstance(model, CustomModel):
        model.check(workload.num_classes, {config.data.image_size})
        own = initial_variables(config, workload.num_classes, variable_shapes(model))
        # A layer that starts at zero would hide those before it from the check of the logits.
        return own | {
            "params": jax.tree.map(lambda x: x if x.any() else _noise(rng, x), own["params"])
        }
    block = layout(config.model.name)[0] if is_resnet(config.model.name) else None
    ends_branch = ("norm3" if block is Bottleneck else "norm2", "scale") if block else None
    leaves = {}
    for path, leaf in flatten_dict(variable_shapes(model)).items():
        if path[-1] == "kernel":
            value = rng.standard_normal(leaf.shape, np.float32)
            leaves[path] = value * math.sqrt(2 / math.prod(leaf.shape[:-1]))
        else:
            gain = _BRANCH_GAIN if path[-2:] == ends_branch else 1
            leaves[path] = (gain * rng.uniform(*_RANGES[path[-1]], leaf.shape)).astype(np.float32)
    return unflatten_dict(leaves)


def _noise(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    return rng.normal(0, 0.02, like.shape).astype(like.dtype)


def in_order(variables: Variables) -> dict[str, Any]:
    """The contents of `LAYERS`. PyTorch's networks list their layers in the order of our names."""

    def place(scopes: tuple[str, ...]) -> list[Any]:
        parts = (re.split(r"(\d+)", scope) for scope in scopes)
        numbered = ([int(part) if part.isdigit() else part for part in scope] for scope in parts)
        return [scopes[0] != "stem", scopes[0] == "head", *numbered]

    leaves = flatten_dict(variables)
    named: dict[str, Any] = {}
    for kind in ("conv", "norm"):
        layers = {p[1:-1] for p in leaves if p[-2].startswith("norm") == (kind == "norm")}
        places = {layer: index for index, layer in enumerate(sorted(layers, key=place))}
        named |= {
            f"{kind}/{places[p[1:-1]]}/{p[-1]}": v for p, v in leaves.items() if p[1:-1] in places
        }
    return named


def measure(
    name: str, workload: Workload, batch_sizes: Sequence[int], folder: Path
) -> list[Inference]:
    mesh = allocator.limited_mesh(workload.config, 1)
    device, variables = mesh.devices.flat[0], draw_variables(workload)
    wait, weights = waiter(device), [variables] if name == FLAX else []

    @functools.lru_cache(maxsize=1)  # with and without a graph
    def lower(batch: int) -> jax.stages.Lowered:
        return lower_forward(name, workload, variables, batch, mesh)

    def build(graph: bool, images: np.ndarray) -> Forward:
        program = compile_program(
            lower(len(images)),
            mesh,
            library_matmuls=name not in (FLAX, BACK_ENDS["xla"]),
            one_graph=graph,
            graphs=graph,
        )
        empty = np.zeros((len(images), workload.num_classes), np.float32)
        logits, *inputs = jax.device_put([empty, images, *weights], device)

        def call() -> None:
            nonlocal logits
            logits = program(logits, *inputs)

        return Forward(call, lambda: wait(logits), lambda: np.array(logits))

    cases = [
        (Inference(name, batch, graph), functools.partial(build, graph))
        for batch in batch_sizes
        for graph in ((True, False) if devices.is_cuda(device) else (False,))
    ]
    return measure_all(cases, workload, folder, None if device.platform == "cpu" else _trace)


def lower_forward(
    name: str, workload: Workload, variables: Variables, batch: int, mesh: Mesh
) -> jax.stages.Lowered:
    """Takes the last call's logits, the images and, for stock Flax alone, the variables.

    The logits are donated, so that the result has a fixed address as a CUDA graph needs.
    """
    config, device = workload.config, mesh.devices.flat[0]
    precision, size = PRECISIONS[config.precision], config.data.image_size
    layers = _layers(name if NETWORKS[config.model.name].fused else FLAX, precision.dtype, device)
    model = build_model(config, workload.num_classes, layers)

    def forward(_: Array, images: Array, weights: Variables = variables) -> Any:
        return model.apply(weights, normalize_images(images))

    shaped = functools.partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(device)
    )
    shapes = [
        shaped((batch, workload.num_classes), np.float32),
        shaped((batch, size, size, 3), np.uint8),
    ]
    if name == FLAX:
        shapes.append(jax.tree.map(lambda x: shaped(x.shape, x.dtype), variables))
    options = None if config.model.build else _OPTIONS.get(name)
    jitted = jax.jit(forward, donate_argnums=0, keep_unused=True, compiler_options=options)
    with jax.default_matmul_precision(precision.matmul):
        return jitted.lower(*shapes)


def _layers(name: str, dtype: Any, device: Any) -> ReferenceLayers:
    if name == BACK_ENDS["hopper"]:
        card = devices.hopper_card(device)
        assert card
        return FastFoldedLayers(
            dtype, run=Runner(load_table(card.name).choose, card.multiprocessors)
        )
    kinds = {
        FLAX: ReferenceLayers,
        BACK_ENDS["ours"]: FastFoldedLayers,
        BACK_ENDS["cudnn"]: FoldedLayers,
        BACK_ENDS["xla"]: ProductLayers,
    }
    return kinds[name](dtype, train=False)


def _why_not_hopper(workload: Workload, mesh: Mesh) -> str | None:
    config = workload.config
    if not devices.hopper_card(mesh.devices.flat[0]):
        return "it needs an H100 or an H200"
    if ARCHITECTURES.get(config.model.name, (None,))[0] is not Bottleneck:
        return "it is for the plain ResNet-50 and the deeper ones"
    return "the tensor cores have no fp32" if config.precision == "fp32" else None


@contextlib.contextmanager
def _trace(folder: Path) -> Iterator[Path]:
    """XLA launches a graph's kernels one by one while it is traced. They are the same kernels."""
    with tracing.jax_trace(folder):
        yield (path := folder / "trace.xplane.pb")
    tracing.newest_trace(folder).rename(path)
