"""`bench input`: the loader alone, beside PyTorch's on the same cores."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from input_pipeline.index import Dataset
from resnet_jax.baselines.workload import require_torch
from resnet_jax.benchmark import conditions
from resnet_jax.benchmark.input_rate import InputRate
from resnet_jax.benchmark.isolated import measure_input_alone
from resnet_jax.config import Config, override, public_settings
from resnet_jax.errors import InputError
from resnet_jax.gpu.machine import describe_machine
from resnet_jax.timing import Method
from resnet_jax.training.data import find_dataset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputBenchmark:
    date: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    layout: str
    images: int
    results: list[InputRate]
    """Ours first."""
    ratio_to_fastest_peer: float | None
    benchmark: str = "input"
    format_version: int = conditions.FORMAT_VERSION


def bench_input(
    config: Config, method: Method, *, against_torch: bool, originals: str | None = None
) -> InputBenchmark:
    """PyTorch reads `originals` if given, or else the config's data, which must be files."""
    dataset, folder = find_dataset(config), None
    if against_torch:
        require_torch()
        theirs = find_dataset(override(config, {"data.path": originals})) if originals else dataset
        if (theirs.classes, len(theirs.train)) != (dataset.classes, len(dataset.train)):
            raise InputError(f"--originals {originals} is not the same set as {dataset.root}.")
        folder = _class_folders(theirs)

    log.info("Timing resnet-jax...")
    results, ratio = [measure_input_alone(config, method, None)], None
    if folder:
        log.info("Timing PyTorch's DataLoader at each worker count...")
        results.append(measure_input_alone(config, method, str(folder)))
        ratio = results[0].images_per_second / results[1].images_per_second
    return InputBenchmark(
        date=conditions.now(),
        machine=dataclasses.asdict(describe_machine(None)),
        settings=public_settings(config),
        layout=dataset.layout,
        images=len(dataset.train),
        results=results,
        ratio_to_fastest_peer=ratio,
    )


def _class_folders(dataset: Dataset) -> Path:
    """The folder that holds the training split's class folders."""
    if dataset.layout in ("packed", "parquet", "webdataset"):
        raise InputError(
            f"PyTorch's ImageFolder cannot read the {dataset.layout} set {dataset.root}. "
            "Give it the image files with --originals DIR."
        )
    first = dataset.train.records.names[0].partition("/")[0]
    return (
        dataset.root if first == dataset.classes[dataset.train.labels[0]] else dataset.root / first
    )
