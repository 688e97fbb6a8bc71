"""Which of a network's passes run as our kernels on a Hopper card, and why the others do not."""

import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from resnet_jax.config import Config
from resnet_jax.errors import RunError, card_seems_taken, lacks_memory
from resnet_jax.gpu import traced
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.parallel import export_kernels
from resnet_jax.kernels.hopper.table import VARIABLE, TileTable
from resnet_jax.kernels.hopper.tiles import Shape, Tiles, refusal
from resnet_jax.models.fast_layers import FastLayers
from resnet_jax.models.hopper_layers import HopperLayers
from resnet_jax.models.registry import build_model, variable_shapes
from resnet_jax.models.strip_layers import StripLayers


@dataclass(frozen=True)
class HopperPlan:
    table: TileTable
    multiprocessors: int
    passes: tuple[Shape, ...]
    """Each distinct one of the fused kernel's."""
    small: bool = False
    """Bound by its launches. It has no passes, and its norms are strips."""

    @functools.cached_property
    def choices(self) -> dict[Shape, Tiles | None]:
        return {shape: self.table.choose(shape) for shape in self.passes}

    def layers(self, folds: Any, axis: str | None, *, in_parallel: bool = False) -> FastLayers:
        """`in_parallel` starts tracing the kernels of `passes`, on all cores."""
        if self.small:
            return StripLayers(folds, axis)
        kernels = {shape: tiles for shape, tiles in self.choices.items() if tiles and in_parallel}
        exported = export_kernels(kernels, self.multiprocessors)
        run = Runner(self.table.choose, self.multiprocessors, exported, cuda=True)
        return HopperLayers(folds, axis, run=run)

    def left_to_xla(self) -> dict[str, str]:
        """Each such pass, and the reason."""
        plain = (shape for shape in self.passes if shape == shape.plain)
        return {str(s): self._reason(s) for s in plain if self.choices[s] is None}

    def _reason(self, shape: Shape) -> str:
        if measured := self.table.measured(shape):
            return refusal(shape) or (
                "measured faster" if measured.tiles else "no kernel was right"
            )
        return refusal(shape) or "no tiles fit"

    def __str__(self) -> str:
        """Other tiles add in another order, so a resumed run must be able to tell them apart."""
        if self.small:
            return "small norms in one kernel"
        if not self.passes:
            return "pools and sums in our kernels"
        plain = [shape for shape in self.passes if shape == shape.plain]
        reasons = Counter(self.left_to_xla().values())
        tuned = sum(self.table.measured(shape) is not None for shape in plain)
        choices = repr([self.multiprocessors, *self.choices.values()])
        parts = [f"{len(plain) - reasons.total()} of {len(plain)} passes in our kernels"]
        parts += [f"{count} in XLA: {reason}" for reason, count in reasons.items()]
        parts.append("the other 1x1 gradients in cuBLAS")
        parts.append(f"{tuned} tuned on {self.table.card}" if tuned else "untuned")
        return ", ".join([*parts, f"tiles {hashlib.sha256(choices.encode()).hexdigest()[:6]}"])


@contextlib.contextmanager
def kernel_advice() -> Iterator[None]:
    """For compiling a step with the kernels. Faults of memory have advice of their own."""
    try:
        yield
    except Exception as error:
        message = " ".join(str(error).split())
        if lacks_memory(message) or card_seems_taken(message):
            raise
        raise RunError(
            f"The step does not compile with our Hopper kernels ({message[:300]}). To train "
            f"without them, set {VARIABLE}=none and leave model.kernels at auto."
        ) from error


def list_passes(config: Config, batch: int) -> tuple[Shape, ...]:
    """Those of a step over `batch` images, each also without its follow-on products."""
    parts = (config.model, config.precision, config.train_size, batch)
    return traced.value(tuple[Shape, ...], lambda: _trace_passes(config, batch), "passes", *parts)


def _trace_passes(config: Config, batch: int) -> tuple[Shape, ...]:
    met: dict[Shape, None] = {}
    layers = HopperLayers(lambda rows, channels: True, run=Runner(met.setdefault, 1))
    model: Any = build_model(config, 2, layers)
    # A stage's later blocks meet nothing that its first three have not.
    model = model.clone(depths=tuple(min(depth, 3) for depth in model.depths))
    variables = variable_shapes(model.clone(layers=FastLayers(lambda rows, channels: False)))

    def total(params: Any, stats: Any, images: Any) -> Any:
        logits, _ = model.apply({"params": params, "batch_stats": stats}, images, mutable=True)
        return logits.sum()

    size = config.train_size
    images = jax.ShapeDtypeStruct((batch, size, size, 3), np.float32)
    jax.eval_shape(jax.grad(total), variables["params"], variables["batch_stats"], images)
    return tuple(met)
