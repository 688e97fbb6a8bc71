import csv
import dataclasses
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np

from resnet_jax.config import Config, override, settings
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.training.checkpoint import Checkpoints
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.history import Epoch

ROOT = Path(__file__).parents[2]
TRAIN = [sys.executable, "-m", "resnet_jax", "train"]


def small_config(**changes):
    """A run that compiles in seconds. Write `model__name` for `model.name`."""
    base = {
        "batch_size": 8,
        "epochs": 3,
        "model.name": "resnet18",
        "model.width": 4,
        "data.image_size": 16,
        "optimizer.lr": 0.02,
    }
    return override(Config(), base | {key.replace("__", "."): v for key, v in changes.items()})


PAUSE = """
import os, sys, time
from resnet_jax.cluster.preemption import current
from resnet_jax.training.batches import TrainBatches

def is_due(self, number, is_due=TrainBatches.is_due):
    if number == 7 and {} and not current().reason():
        print("Paused", file=sys.stderr, flush=True)
        while not current().reason():
            time.sleep(0.01)
    return is_due(self, number)

TrainBatches.is_due = is_due
"""


def arguments_for(config, folder, pause_if=None):
    """The command line of `config`, with a recipe in `folder` that holds only defaults.

    Where the expression `pause_if` holds, the run waits before step 7 until it is asked to stop.
    """
    recipe = folder / "plain recipe.py"
    pause = PAUSE.format(pause_if) if pause_if else ""
    recipe.write_text(f"from resnet_jax.config import Config as get_config\n{pause}")
    defaults = settings(Config())
    changes = [f"--set={k}={v}" for k, v in settings(config).items() if v != defaults[k]]
    return ["--config", str(recipe), *changes]


def on_cpus(devices):
    """The environment of a process with this many CPU devices."""
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}


def weights_of(config, workdir):
    checkpoints, like = Checkpoints(workdir), TrainStep(config, 3, data_mesh(8)).initial_state()
    return checkpoints.restore(checkpoints.newest_first()[0], like)


def rows_of(workdir):
    with open(workdir / "training_log.csv") as file:
        return list(csv.DictReader(file))


def changes_of(workdir):
    return "\n".join(json.loads((workdir / "config.json").read_text())["resolved"]["changes"])


def assert_same_run(config, workdir, other):
    """Bit for bit: the state, and every column of the log that is not a time."""
    jax.tree.map(np.testing.assert_array_equal, *(weights_of(config, w) for w in (workdir, other)))
    clocks = dict.fromkeys(("epoch_time_s", "images_per_sec", "data_wait_percent"))
    assert [row | clocks for row in rows_of(workdir)] == [row | clocks for row in rows_of(other)]


def history_of(accuracies):
    blank = Epoch(*[0] * len(dataclasses.fields(Epoch)))
    return tuple(
        dataclasses.replace(blank, epoch=n, step=n, val_acc=accuracy)
        for n, accuracy in enumerate(accuracies, start=1)
    )
