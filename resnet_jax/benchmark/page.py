"""A benchmark's record on the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from resnet_jax.benchmark.system import unfinished
from resnet_jax.benchmark.train import TrainBenchmark

if TYPE_CHECKING:
    from resnet_jax.benchmark.input import InputBenchmark


def print_train_benchmark(record: TrainBenchmark, console: Console) -> None:
    ours = record.results[0]
    table = _table("images/s", "step ms", "spread", "compile s", "peak GiB", "lead")
    for result in record.results:
        memory = result.peak_memory_bytes
        table.add_row(
            result.implementation,
            f"{result.images_per_second:,.0f}",
            f"{result.step_ms:.2f}",
            f"{result.spread:.1%}",
            f"{result.compile_seconds:.1f}",
            "-" if memory is None else f"{memory / 2**30:.2f}",
            "" if result is ours else f"{ours.images_per_second / result.images_per_second:.2f}x",
        )
    console.print(table)
    conditions = _conditions(record.machine, record.results, len(ours.round_step_ms))
    for line in _verdict(record) + _workload(record) + conditions:
        console.print(line, soft_wrap=True)


def _verdict(record: TrainBenchmark) -> list[str]:
    lines = [f"{name} was skipped: {reason}." for name, reason in record.skipped.items()]
    lines += [f"{name} FAILED: {reason}" for name, reason in record.failed.items()]
    if record.not_measured:
        lines.append(f"{unfinished(record.not_measured)} So no peer is called the fastest.")
    if record.fastest_peer:
        which = "the fastest peer that ran" if record.failed else "the fastest peer"
        ratio = f"{record.ratio_to_fastest_peer:.2f}x"
        lines.append(f"resnet-jax trains at {ratio} the rate of {which}, {record.fastest_peer}.")
    return [*lines, ""] if lines else []


def _workload(record: TrainBenchmark) -> list[str]:
    settings, ours = record.settings, record.results[0]
    size = settings.get("resizing.end") or settings["data.image_size"]
    precision, effective = settings["precision"], ours.details["effective_precision"]
    return [
        f"Workload  {settings['model.name']}, {settings['model.stem']} stem, "
        f"{record.num_classes} classes, {size} px, batch "
        f"{settings['batch_size']}, {precision}"
        + (f" (computed as {effective})" if effective != precision else "")
        + f", {settings['optimizer.name']}, synthetic data",
        f"Kernels   {ours.details['kernels']}",
    ]


def print_input_benchmark(record: "InputBenchmark", console: Console) -> None:
    table, settings, ours = (
        _table("images/s", "spread", "workers"),
        record.settings,
        record.results[0],
    )
    for result in record.results:
        rate, spread = f"{result.images_per_second:,.0f}", f"{result.spread:.1%}"
        table.add_row(result.implementation, rate, spread, str(result.workers))
    lines = []
    if ratio := record.ratio_to_fastest_peer:
        lines.append(f"resnet-jax loads at {ratio:.2f}x the rate of PyTorch's best worker count.")
    if first := ours.details.get("first_epoch_images_per_second"):
        lines.append(
            f"Ours is from memory, as from the second epoch on; the first ran at {first:,.0f} "
            "images/s. --set data.cache=off times decoding."
        )
    lines.append(
        f"\nWorkload  {record.images:,} images ({record.layout}) to {settings['data.image_size']} "
        f"px, crop {settings['data.crop']}, batch {settings['batch_size']}"
    )
    console.print(table)
    for line in lines + _conditions(record.machine, record.results, len(ours.round_batch_ms)):
        console.print(line, soft_wrap=True)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column("implementation", no_wrap=True)
    for heading in headings:
        table.add_column(f" {heading}", justify="right")
    return table


def _conditions(machine: dict[str, Any], results: Sequence[Any], rounds: int) -> list[str]:
    versions = dict(machine["versions"])
    for result in results:
        if "torch" in result.details:
            versions["torch"] = result.details["torch"]
    hardware = [f"{machine['cores']} cores of {machine['cpu']}"]
    if machine["device"] != "cpu":
        hardware.append(f"{machine['devices']} x {machine['device']}")
    if machine["driver"]:
        hardware.append(f"driver {machine['driver']}")
    if machine["power_limit_w"]:
        hardware.append(f"{machine['power_limit_w']:.0f} W limit")
    return [
        f"Machine   {', '.join(hardware)}",
        "Versions  " + ", ".join(f"{name} {version}" for name, version in versions.items()),
        f"Method    the median round of {rounds}; spread is the slowest less the fastest",
    ]
