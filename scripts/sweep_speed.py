"""Time a sweep, its baselines, its growth with the members, and the strategies for images.

python scripts/sweep_speed.py --config mlp --set data.bootstrap=true --export DIR
"""

import argparse
import sys

from resnet_jax import cli, console
from resnet_jax.baselines.workload import require_torch
from resnet_jax.errors import Error, InputError
from resnet_jax.gpu import cpu_fallback
from resnet_jax.networks import takes_tables
from resnet_jax.recipes import load_recipe
from resnet_jax.tabular.benchmark import bench_sweep
from resnet_jax.tabular.benchmark_page import benchmark_document

TORCH_MODES = ("eager", "graph", "compile-graph", "functional-graph", "autotune-graph")


def sizes(text: str) -> list[int]:
    return [cli.positive(size) for size in text.split(",")]


def run(args: argparse.Namespace) -> int:
    config = cli.read_config(args)
    if not takes_tables(config.model.name):
        raise InputError("--config must train on a table, as mlp does. --images takes the other.")
    if "torch" not in args.skip:
        require_torch(config)
        if config.precision not in ("tf32", "fp32") or config.optimizer.name != "adamw":
            raise InputError("The PyTorch baseline runs adamw in tf32 or fp32. Add --skip torch.")
    cli.check_documents(args)
    images = load_recipe(args.images)
    record = bench_sweep(config, args.members, args.sizes, args.torch_modes, images, args.skip)
    cli.publish(benchmark_document(record), args)
    if args.json:
        print(cli.to_json(record))
    return 1 if record.problems else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    cli.add_config_arguments(parser, tables=True)
    parser.add_argument("--members", type=cli.positive, default=256)
    parser.add_argument("--sizes", type=sizes, default=[4, 16, 64, 1024, 4096], metavar="N,N")
    parser.add_argument(
        "--torch-modes",
        type=cli.list_of(TORCH_MODES),
        default=TORCH_MODES[1:4],
        help=f"some of {', '.join(TORCH_MODES)} (default: the middle three)",
    )
    parser.add_argument("--images", default="tiny", help="the recipe for the strategies")
    parser.add_argument(
        "--skip",
        type=cli.list_of(("whole", "torch", "images")),
        default=[],
        metavar="whole,torch,images",
    )
    parser.add_argument("--json", action="store_true")
    cli.add_document_arguments(parser)
    args = parser.parse_args()
    console.show_log_messages()
    cpu_fallback.hide_missing_driver()
    try:
        return run(args)
    except Error as error:
        return cli.fail(str(error), error.exit_status, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
