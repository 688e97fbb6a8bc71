"""Time a sweep, its baselines, its growth with the members, and the strategies for images.

python scripts/sweep_speed.py --config mlp --set data.bootstrap=true --export DIR
"""

import argparse
import sys

from resnet_jax.cli import arguments, documents, output
from resnet_jax.errors import Error, InputError
from resnet_jax.measure.workload import require_torch
from resnet_jax.networks import takes_tables
from resnet_jax.recipes import load_recipe
from resnet_jax.report.sweep_benchmark import benchmark_document
from resnet_jax.runtime import console, gpu_check
from resnet_jax.sweep.benchmark import bench_sweep

TORCH_MODES = ("eager", "graph", "compile-graph", "functional-graph", "autotune-graph")


def sizes(text: str) -> list[int]:
    return [arguments.positive(size) for size in text.split(",")]


def run(args: argparse.Namespace) -> int:
    config = arguments.read_config(args, tables=True)
    if not takes_tables(config.model.name):
        raise InputError("--config must train on a table, as mlp does. --images takes the other.")
    if "torch" not in args.skip:
        require_torch(config)
        if config.precision not in ("tf32", "fp32") or config.optimizer.name != "adamw":
            raise InputError("The PyTorch peer runs adamw in tf32 or fp32. Add --skip torch.")
    documents.check(args)
    images = load_recipe(args.images)
    record = bench_sweep(config, args.members, args.sizes, args.torch_modes, images, args.skip)
    documents.publish(benchmark_document(record), args)
    if args.json:
        print(output.to_json(record))
    return 1 if record.problems else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments.add_config_arguments(parser, tables=True)
    parser.add_argument("--members", type=arguments.positive, default=256)
    parser.add_argument("--sizes", type=sizes, default=[4, 16, 64, 1024, 4096], metavar="N,N")
    parser.add_argument(
        "--torch-modes",
        type=arguments.list_of(TORCH_MODES),
        default=TORCH_MODES[1:4],
        help=f"some of {', '.join(TORCH_MODES)} (default: the middle three)",
    )
    parser.add_argument("--images", default="tiny", help="the recipe for the strategies")
    parser.add_argument(
        "--skip",
        type=arguments.list_of(("whole", "torch", "images")),
        default=[],
        metavar="whole,torch,images",
    )
    parser.add_argument("--json", action="store_true")
    documents.add_arguments(parser)
    args = parser.parse_args()
    console.show_log_messages()
    gpu_check.hide_missing_driver()
    try:
        return run(args)
    except Error as error:
        return output.fail(str(error), error.exit_status, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
