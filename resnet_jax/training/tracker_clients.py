"""Weights & Biases and MLflow, through their own clients. This runs in the tracker's process.

Their own variables say where the data goes, such as `WANDB_PROJECT` and `MLFLOW_TRACKING_URI`.
"""

import os
import uuid
from typing import Any, Literal

from resnet_jax.training.events import Scalars

Ending = Literal["finished", "stopped", "failed"]

_PROJECT = "resnet-jax"
_MOST_AT_ONCE = 1000  # MLflow's limit on a request


class _Wandb:
    def __init__(self, run: str | None, name: str, folder: str, settings: dict[str, Any]) -> None:
        import wandb

        self.run = run or uuid.uuid4().hex[:12]
        self._client = wandb.init(
            id=self.run,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", name),
            dir=os.environ.get("WANDB_DIR", folder),
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(quiet=True, console="off"),
        )
        # Its own step may never repeat, and an epoch ends at a step that is logged too.
        self._client.define_metric("*", step_metric="global_step")

    def send(self, rows: list[Scalars]) -> None:
        for row in rows:
            self._client.log(row.values | {"global_step": row.step})

    def end(self, how: Ending) -> None:
        if how == "stopped":
            self._client.mark_preempting()
        self._client.finish(exit_code=int(how != "finished"))


class _Mlflow:
    def __init__(self, run: str | None, name: str, folder: str, settings: dict[str, Any]) -> None:
        import mlflow
        from mlflow.entities import Param

        self._client = client = mlflow.MlflowClient()
        if run:
            client.update_run(run, status="RUNNING")
        else:
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            known = client.get_experiment_by_name(title)
            experiment = known.experiment_id if known else client.create_experiment(title)
            run = client.create_run(experiment, run_name=name).info.run_id
            client.log_batch(run, params=[Param(k, str(value)) for k, value in settings.items()])
        self.run = run

    def send(self, rows: list[Scalars]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(tag, value, round(1000 * row.when), row.step)
            for row in rows
            for tag, value in row.values.items()
        ]
        for start in range(0, len(metrics), _MOST_AT_ONCE):
            self._client.log_batch(self.run, metrics[start : start + _MOST_AT_ONCE])

    def end(self, how: Ending) -> None:
        self._client.set_terminated(self.run, "KILLED" if how == "stopped" else how.upper())


_connected: list[_Wandb | _Mlflow] = []


def connect(to: str, run: str | None, name: str, folder: str, settings: dict[str, Any]) -> str:
    """Continue the tracker's `run`, or begin one. Returns its id."""
    _connected.append((_Wandb if to == "wandb" else _Mlflow)(run, name, folder, settings))
    return _connected[-1].run


def send(rows: list[Scalars]) -> None:
    _connected[-1].send(rows)


def end(how: Ending) -> None:
    _connected[-1].end(how)
