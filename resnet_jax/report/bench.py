"""A benchmark's record on the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from resnet_jax.benchmarks.train import TrainBenchmark


def print_train_benchmark(record: TrainBenchmark, console: Console) -> None:
    ours = record.results[0]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column("implementation", no_wrap=True)
    for heading in ("images/s", "step ms", "spread", "compile s", "peak GiB", "lead"):
        table.add_column(f" {heading}", justify="right")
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
    for line in _verdict(record) + _conditions(record):
        console.print(line, soft_wrap=True)


def _verdict(record: TrainBenchmark) -> list[str]:
    lines = [f"{name} was skipped: {reason}." for name, reason in record.skipped.items()]
    lines += [f"{name} FAILED: {reason}" for name, reason in record.failed.items()]
    if record.fastest_peer:
        which = "the fastest peer that ran" if record.failed else "the fastest peer"
        ratio = f"{record.ratio_to_fastest_peer:.2f}x"
        lines.append(f"resnet-jax trains at {ratio} the rate of {which}, {record.fastest_peer}.")
    return [*lines, ""] if lines else []


def _conditions(record: TrainBenchmark) -> list[str]:
    machine, settings, ours = record.machine, record.settings, record.results[0]
    precision, effective = settings["precision"], ours.details["effective_precision"]
    versions = dict(machine["versions"])
    for result in record.results:
        if "torch" in result.details:
            versions["torch"] = result.details["torch"]
    hardware = [f"{machine['devices']} x {machine['device']}"]
    if machine["driver"]:
        hardware.append(f"driver {machine['driver']}")
    if machine["power_limit_w"]:
        hardware.append(f"{machine['power_limit_w']:.0f} W limit")
    return [
        f"Workload  {settings['model.name']}, {settings['model.stem']} stem, "
        f"{record.num_classes} classes, {settings['data.image_size']} px, batch "
        f"{settings['batch_size']}, {precision}"
        + (f" (computed as {effective})" if effective != precision else "")
        + f", {settings['optimizer.name']}, synthetic data",
        f"Kernels   {ours.details['kernels']}",
        f"Machine   {', '.join(hardware)}; {machine['cores']} cores of {machine['cpu']}",
        "Versions  " + ", ".join(f"{name} {version}" for name, version in versions.items()),
        f"Method    median of {len(ours.round_step_ms)} rounds; "
        "spread is the slowest less the fastest",
    ]
