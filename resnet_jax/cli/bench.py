"""`resnet-jax bench ...`."""

import argparse
import logging
from pathlib import Path
from typing import Any

from resnet_jax.benchmarks.train import bench_train
from resnet_jax.cli import arguments, output
from resnet_jax.config import Config
from resnet_jax.measure.timing import Method
from resnet_jax.measure.workload import DEFAULT_TORCH_MODES, TORCH_MODES, Workload
from resnet_jax.report.bench import print_input_benchmark, print_train_benchmark
from resnet_jax.runtime import paths

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    kinds = arguments.add_group(commands, "bench", "Measure speed, beside PyTorch and stock Flax.")

    summary = "Time the trainer's own step, on synthetic data of the recipe's shapes."
    parser = arguments.add_command(kinds, "train", run_train, summary)
    _add_shared_arguments(parser, ("torch", "flax"), "20, or enough for half a second")
    parser.add_argument(
        "--torch-modes",
        type=arguments.list_of(TORCH_MODES),
        default=DEFAULT_TORCH_MODES,
        metavar="MODES",
        help=f"some of {', '.join(TORCH_MODES)} (default: all but the last)",
    )

    parser = arguments.add_command(kinds, "input", run_input, "Time the loader alone.")
    _add_shared_arguments(parser, ("torch",), "enough for two seconds")
    parser.add_argument(
        "--originals", metavar="DIR", help="the image files for PyTorch, when --data is packed"
    )


def _add_shared_arguments(
    parser: argparse.ArgumentParser, peers: tuple[str, ...], default_steps: str
) -> None:
    arguments.add_config_arguments(parser)
    parser.add_argument(
        "--against",
        type=arguments.list_of(("torch", "flax")),
        default=[],
        metavar=",".join(peers),
        help="also time these peers, each in its own process",
    )
    count: dict[str, Any] = {"type": arguments.positive, "metavar": "N"}
    parser.add_argument("--rounds", default=5, help="timed rounds (default: 5)", **count)
    parser.add_argument("--steps", help=f"batches a round (default: {default_steps})", **count)


def run_input(args: argparse.Namespace) -> int:
    config = arguments.read_config(args)
    folder = _results_folder(config)
    if "flax" in args.against:
        log.info("Flax has no loader of its own to time.")
    from resnet_jax.benchmarks.input import bench_input

    method, torch = Method(args.rounds, args.steps), "torch" in args.against
    record = bench_input(config, method, against_torch=torch, originals=args.originals)
    print_input_benchmark(record, output.console(stderr=args.json))
    _publish(record, folder, as_json=args.json)
    return 0


def run_train(args: argparse.Namespace) -> int:
    config = arguments.read_config(args)
    folder = _results_folder(config)
    num_classes = config.model.num_classes or config.data.synthetic_classes
    if "data.path" in arguments.changes(args):
        from resnet_jax.training.data import find_dataset

        num_classes = len(find_dataset(config).classes)
    workload = Workload(config, num_classes, Method(args.rounds, args.steps))
    record = bench_train(workload, args.against, args.torch_modes)

    print_train_benchmark(record, output.console(stderr=args.json))
    _publish(record, folder, as_json=args.json)
    return 1 if record.failed else 0


def _results_folder(config: Config) -> Path:
    """Beside the run's work folder, which a benchmark never touches."""
    folder = Path(f"{paths.work_folder(config)}-bench")
    paths.require_writable(folder, "--workdir")
    return folder


def _publish(record: Any, folder: Path, *, as_json: bool) -> None:
    text = output.to_json(record)
    if as_json:
        print(text)
    stamp = record.date[:19].replace(":", "")
    path = folder / f"{record.benchmark}-{stamp}.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        paths.write_text(path, text + "\n")
    except OSError as error:
        log.warning(f"Cannot save the record as {path}: {error.strerror}.")
    else:
        log.info(f"Saved as {path}")
