"""Time the train step over all tasks of this `srun`, with the batch given to each device.

It adds a record to a file of JSON lines, and compares it with the file's first.
`slurm/scaling.sbatch` runs it on 1, 2, 4... nodes.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import jax

from resnet_jax import cli
from resnet_jax.baselines.workload import OURS, Workload
from resnet_jax.bench_record import conditions
from resnet_jax.benchmark import jax_step
from resnet_jax.benchmark.train import TrainBenchmark
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import override
from resnet_jax.errors import Error
from resnet_jax.timing import Method


def run(args: argparse.Namespace) -> None:
    config = cli.read_config(args)
    with Cluster(PreemptionHandler(), config.cluster.timeout_seconds) as cluster:
        devices = jax.device_count()
        config = override(config, {"batch_size": config.batch_size * devices})
        # A fixed count of steps: every process must do the same number.
        workload = Workload(config, config.data.synthetic_classes, Method(steps=args.steps))
        result, machine = jax_step.measure(OURS, workload)
    if not cluster.leads:
        return
    step = TrainBenchmark(
        **conditions(config, machine), num_classes=workload.num_classes, results=[result]
    )
    record = dataclasses.asdict(step) | {"processes": cluster.size}
    with args.results.open("a") as file:
        print(json.dumps(record), file=file)
    first = json.loads(args.results.read_text().splitlines()[0])
    print(
        f"{devices:>5} devices {result.images_per_second:>12,.0f} images/s"
        f" {result.step_ms:>8.2f} ms  spread {result.spread:.1%}"
        f"  efficiency {first['results'][0]['step_ms'] / result.step_ms:.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cli.add_config_arguments(parser)
    parser.add_argument("--results", type=Path, required=True, metavar="FILE")
    parser.add_argument("--steps", type=cli.positive, default=40, help="in each round")
    try:
        run(parser.parse_args())
    except Error as error:
        sys.exit(cli.fail(str(error), error.exit_status, as_json=False))
