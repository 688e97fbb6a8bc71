"""What `model.kernels` means on a given device, for a given shape."""

import math
from dataclasses import dataclass
from typing import Any

from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.gpu.devices import HopperCard
from resnet_jax.kernels.hopper.cuda import small_norm
from resnet_jax.kernels.hopper.table import Work, load_table, turned_off
from resnet_jax.kernels.hopper.tiles import Shape, refusal
from resnet_jax.models.cpu_layers import CpuLayers
from resnet_jax.models.fast_layers import FastLayers, Layers
from resnet_jax.models.hopper_plan import HopperPlan, list_passes
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.resnet import ARCHITECTURES, Bottleneck, Variant, layout
from resnet_jax.networks import NETWORKS, is_resnet

# The fold saves about seven passes over the wide tensor and adds a dozen small kernels. On an H200
# it costs 30% at 0.5 million narrow elements and pays at 13 million; the line between is estimated.
_FOLD_FROM_ELEMENTS = 3_000_000
# Its extra products grow with the square of the channels. At 24 rows a channel it loses 0.7%.
_FOLD_FROM_ROWS_PER_CHANNEL = 32
# Below this many elements in the first stage, a GPU runs kernels faster than a host launches them.
_LAUNCH_BOUND_BELOW = 8_000_000
# Up to here, half of a step in our kernels is launches of a few microseconds.
_HOPPER_LAUNCH_BOUND_BELOW = 30_000_000
# Fetching and sending a batch, however small, can cost the host as much as such a step takes.
_WINDOW_STEPS = 32
_WINDOW_BYTES = 2**24
# Queued work keeps a GPU busy while the host pauses, but must run before the run can stop. This
# much in the first stage is 0.1 s of an H200, and a few seconds of a card that is ten years old.
_QUEUED_ELEMENTS = 250_000_000
_QUEUED_WINDOWS = 4


@dataclass(frozen=True)
class KernelPlan:
    name: str
    """`reference`, `xla` or `hopper`."""
    folded_shapes: frozenset[tuple[int, int]]
    """The `(rows, channels)` at which a bottleneck's last norm is folded."""
    folded_blocks: int
    blocks: int
    """Of a ResNet; 0 for any other network."""
    launch_bound: bool
    """The step is then one CUDA graph."""
    window: int
    """How many steps' batches go to the device at once."""
    steps_in_flight: int
    """How many windows the host may run ahead of the device."""
    flat: bool
    """Whether the state is in flat buffers, which an optimizer with norms by layer would notice."""
    hopper: HopperPlan | None = None
    on_cpu: bool = False

    def layers(self, dtype: Any, axis: str | None = None) -> Layers:
        if self.name == "reference":
            return ReferenceLayers(dtype, train=True, axis=axis)

        def folds(rows: int, channels: int) -> bool:
            return (rows, channels) in self.folded_shapes

        if self.hopper:
            return self.hopper.layers(folds, axis, in_parallel=True)
        return (CpuLayers if self.on_cpu else FastLayers)(folds, axis)

    def __str__(self) -> str:
        """As runs and records keep it."""
        if self.name == "reference":
            details = ["stock Flax layers"]
        elif self.blocks:
            details = [f"fold in {self.folded_blocks} of {self.blocks} blocks"]
        else:
            details = ["merged convolutions and pools"]
        extras = {
            "flat buffers": self.flat,
            str(self.hopper): self.hopper,
            "one CUDA graph": self.launch_bound,
        }
        return f"{self.name} ({', '.join(details + [text for text in extras if extras[text]])})"

    def in_words(self) -> str:
        """For someone who has read no docs."""
        text = {
            "reference": "stock Flax layers, compiled by XLA",
            "xla": "fused layers, compiled by XLA",
            "hopper": "fused layers, with our own kernels for this card",
        }[self.name]
        return f"{text}; each step is one CUDA graph" if self.launch_bound else text


def plan_kernels(
    config: Config, platform: str, devices: int, card: HopperCard | None = None
) -> KernelPlan:
    """`xla` folds every bottleneck; `auto` only those where it pays.

    On a Hopper `card`, `auto` takes our kernels, in a small step only for a bottleneck ResNet. If
    `tune` has measured a similar step, that decides.
    """
    name = config.model.name
    block, depths, _ = layout(name) if is_resnet(name) else (None, (0, 0, 0, 0), None)
    batch = config.batch_size // (devices * config.optimizer.accumulate)
    shapes, work = _stage_shapes(config, batch), work_of(config, platform, devices)
    choice, hopper = config.model.kernels, None
    if not NETWORKS[name].fused and choice in ("auto", "xla"):
        choice = "reference"
    if config.model.freeze_backbone:  # the fast paths are all for norms that train
        choice = "reference"
    if choice == "hopper" and (reason := _why_not_hopper(config, card)):
        raise InputError(f"model.kernels=hopper {reason}. Use --set model.kernels=auto.")
    if card and choice in ("auto", "hopper") and not _why_not_hopper(config, card):
        hopper = _plan_hopper(config, work, batch, devices, card)

    def folds(rows: int, channels: int) -> bool:
        if block is not Bottleneck or choice == "reference":
            return False
        if hopper:
            return not work.small
        large = platform == "cpu" or rows * channels >= _FOLD_FROM_ELEMENTS
        return choice == "xla" or (large and rows >= _FOLD_FROM_ROWS_PER_CHANNEL * channels)

    launch_bound = work.small or bool(hopper and work.elements < _HOPPER_LAUNCH_BOUND_BELOW)
    batch_bytes, optimizer = 3 * config.batch_size * config.data.image_size**2, config.optimizer
    return KernelPlan(
        name="hopper" if hopper else "reference" if choice == "reference" else "xla",
        folded_shapes=frozenset(shape for shape in shapes if folds(*shape)),
        folded_blocks=sum(n for n, shape in zip(depths, shapes, strict=True) if folds(*shape)),
        blocks=sum(depths),
        launch_bound=launch_bound,
        window=max(1, min(_WINDOW_STEPS, _WINDOW_BYTES // batch_bytes)) if launch_bound else 1,
        steps_in_flight=0
        if platform == "cpu"
        else min(_QUEUED_WINDOWS, 1 + _QUEUED_ELEMENTS // work.elements),
        flat=choice != "reference" and (optimizer.is_elementwise or optimizer.name == "muon"),
        hopper=hopper,
        on_cpu=platform == "cpu",
    )


def _plan_hopper(
    config: Config, work: Work, batch: int, devices: int, card: HopperCard
) -> HopperPlan | None:
    table = load_table(card.name)
    name = config.model.name
    if config.model.kernels == "auto":
        verdict = table.verdict(work)
        can_gain = not is_resnet(name) or _kernels_can_gain(config, work, batch, devices)
        by_default = not work.small or (is_resnet(name) and layout(name)[0] is Bottleneck)
        if turned_off() or not (can_gain and (verdict.kernels_win if verdict else by_default)):
            return None
    if not is_resnet(name):
        return HopperPlan(table, card.multiprocessors, ())
    passes = () if work.small else list_passes(config, batch)
    return HopperPlan(table, card.multiprocessors, passes, work.small)


def _kernels_can_gain(config: Config, work: Work, batch: int, devices: int) -> bool:
    """Whether they take the stage that gains most: a large step's first, a small one's last."""
    first, *_, last = _stage_shapes(config, batch)
    if work.small:  # such a kernel holds all the rows of its norm, so they are one device's
        return small_norm.fits(*last) and not (config.model.sync_norm and devices > 1)
    return not refusal(Shape("moments", "bfloat16", *first))


def work_of(config: Config, platform: str, devices: int) -> Work:
    elements = math.prod(_stage_shapes(config, config.batch_size // devices)[0])
    small = platform == "gpu" and elements < _LAUNCH_BOUND_BELOW
    network, parts = f"{config.model.name}, width {config.model.width}", config.optimizer.accumulate
    if parts > 1:
        network += f", in {parts} parts"
    return Work(network, config.precision, small, elements)


def _why_not_hopper(config: Config, card: HopperCard | None) -> str | None:
    if not card:
        return "needs an NVIDIA card of compute capability 9.0, such as an H100 or an H200"
    name = config.model.name
    if not NETWORKS[name].fused or (is_resnet(name) and name not in ARCHITECTURES):
        return f"is for the plain ResNets and the suite's other networks, and not for {name}"
    if config.precision == "fp32":
        return "runs on the tensor cores, which round precision=fp32 to TF32"
    return None


def _stage_shapes(config: Config, batch: int) -> list[tuple[int, int]]:
    """The rows and channels after each stage's 3x3 convolutions, on one device."""
    name, width = config.model.name, config.model.width
    is_small = is_resnet(name) and config.model.stem == "small"
    stem_stride = 1 if is_small else NETWORKS[name].first_stride
    width = (layout(name)[2] if is_resnet(name) else Variant()).inner_width(width)
    sides = [math.ceil(config.train_size / (stem_stride << stage)) for stage in range(4)]
    return [(batch * side**2, width << stage) for stage, side in enumerate(sides)]
