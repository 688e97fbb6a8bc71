"""Check on real data that a kernel path trains as stock Flax does.

    python scripts/same_training.py --config tiny --data DIR --set model.kernels=hopper

Each path trains once for each seed. The status is 1 unless the path's mean final training loss is
within two standard deviations of the reference's.
"""

import argparse
import statistics
import sys
import tempfile

import resnet_jax
from resnet_jax import cli
from resnet_jax.config import Config, override


def final_loss(config: Config, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        result = resnet_jax.train(override(config, {"seed": seed, "workdir": folder}))
    return result.history[-1].train_loss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    cli.add_config_arguments(parser)
    parser.add_argument("--seeds", type=cli.positive, default=3)
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("a deviation needs two seeds")
    config, summary = override(cli.read_config(args), {"early_stopping.patience": 0}), []
    for path in (config.model.kernels, "reference"):
        losses = [
            final_loss(override(config, {"model.kernels": path}), s) for s in range(args.seeds)
        ]
        summary.append((statistics.mean(losses), statistics.stdev(losses)))
        print(f"{path}: {summary[-1][0]:.4f} ± {summary[-1][1]:.4f}, from {losses}")
    (ours, _), (stock, deviation) = summary
    print(f"They differ by {abs(ours - stock) / deviation:.2f} of the reference's deviations.")
    return int(not abs(ours - stock) <= 2 * deviation)


if __name__ == "__main__":
    sys.exit(main())
