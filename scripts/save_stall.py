"""Measure what one save costs a run, by saving early in every second epoch and never otherwise.

    python scripts/save_stall.py --config imagenet --data DIR --epochs 9

An epoch must last longer than a save takes in the background. The first one is not counted.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from resnet_jax import cli
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import Config
from resnet_jax.training import resume
from resnet_jax.training.data import find_dataset
from resnet_jax.training.display import Display
from resnet_jax.training.loop import fit
from resnet_jax.training.record import RunRecord
from resnet_jax.training.run import Run
from resnet_jax.training.state import TrainState
from resnet_jax.training.train import prepare
from resnet_jax.training.workfolder import WorkFolder


class EverySecondEpoch(WorkFolder):
    due = False
    write_seconds: tuple[float, ...] = ()

    def save_is_due(self) -> bool:
        due, self.due = self.due, False
        return due

    def save(self, trees: TrainState, record: RunRecord) -> None:
        if record.train_seconds:
            super().save(trees, record)
        else:  # an epoch has ended
            self.wait()
            self.due = len(record.history) % 2 == 1

    def _write(self, trees: TrainState, record: RunRecord) -> None:
        start = time.perf_counter()
        super()._write(trees, record)
        self.write_seconds += (time.perf_counter() - start,)


def measure(config: Config, workdir: Path) -> None:
    stop, dataset = PreemptionHandler(), find_dataset(config)
    alone = Cluster(stop, config.cluster.timeout_seconds)
    step, loader = prepare(config, dataset, alone)
    record = resume.new_record(config, step, dataset, alone.size)
    with loader, EverySecondEpoch(workdir, config, stop) as folder:
        folder.begin(record, 0)
        run = Run(config, loader, step.initial_state(), record, alone, folder, Display())
        fit(step, run, stop)
    seconds = [
        loader.steps_per_epoch * config.batch_size / r.images_per_sec for r in run.record.history
    ]
    saving, plain = seconds[1::2], seconds[2::2]
    for name, values in (("with a save", saving), ("without", plain)):
        print(f"Epochs {name}:", *(f"{value:.2f}" for value in values), "s")
    print(f"A save takes {statistics.median(folder.write_seconds):.2f} s in the background,")
    print(f"and costs training {statistics.median(saving) - statistics.median(plain):.2f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_config_arguments(parser)
    config = cli.read_config(parser.parse_args())
    if config.epochs < 3:
        parser.error("it needs three epochs or more")
    with tempfile.TemporaryDirectory(dir=config.workdir) as scratch:
        measure(config, Path(scratch))
