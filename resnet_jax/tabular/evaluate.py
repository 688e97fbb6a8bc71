"""`resnet-jax evaluate`, for models of tables."""

import argparse
import contextlib
import os
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from resnet_jax import cli
from resnet_jax.config import DEMO_TABLE
from resnet_jax.errors import InputError
from resnet_jax.inference.command import publish_evaluation
from resnet_jax.inference.evaluation import Evaluation, largest_errors
from resnet_jax.inference.intervals import intervals
from resnet_jax.storage import paths
from resnet_jax.sweep import records
from resnet_jax.tabular.models import BLOCK_ROWS, TableModel, load_models
from resnet_jax.tabular.tables import NumericTable, generated_table, read_table
from resnet_jax.training.metrics import score_regression


def run_evaluate(args: argparse.Namespace) -> int:
    given, weights = cli.changes(args), cli.user_path(args.weights)
    target = given.pop("data.target", None)
    if others := [*given, *(["--by-number"] if args.by_number else [])]:
        raise InputError(f"{others[0]} is for images, but {args.weights} is a model of tables.")
    read = [cli.user_path(args.data), *paths.files_of_weights(weights)]
    cli.check_documents(args, read, read_only=paths.saves_in(weights))
    models = load_models(weights, args.member, latest=args.latest)
    table, is_own = _read(args.data, models, target)
    if is_own:
        scored, what = _own_rows(models, len(table.values), args.split)
    else:
        _require_all_rows_apply(args, weights, models)
        scored, what = np.ones((len(models), len(table.values)), bool), "all the table's rows"
    sums = np.zeros(len(table.values))
    for model, own in zip(models, scored, strict=True):
        for rows in np.array_split(np.flatnonzero(own), len(own) // BLOCK_ROWS + 1):
            sums[rows] += model.predict(table.values[rows, :-1])
    rows = np.flatnonzero(counts := scored.sum(axis=0))
    true, values, names = (
        table.values[rows, -1:],
        (sums[rows] / counts[rows])[:, None],
        table.columns[-1:],
    )
    numbers = (np.array(table.rows)[rows] if table.rows else rows + 1).tolist()
    if len(models) > 1:
        what += f", by the mean of {len(models):,} members"
        what += "" if scored[:, rows].all() else ", each on its own fold"
    if table.totals:
        what += f"; rows left out as totals: {len(table.totals):,}"
    found = score_regression(true, values)
    record = Evaluation(
        "regression",
        names,
        names,
        true,
        found,
        intervals("regression", true, values, found, None),
        largest_errors(true, values, names, numbers),
        what,
        unit="row",
        conditions={"members": [model.member for model in models]},
    )
    return publish_evaluation(record, args)


def _read(data: str, models: list[TableModel], target: str | None) -> tuple[NumericTable, bool]:
    """And whether it is the one that they all trained on."""
    *inputs, own_target = models[0].columns
    trained_on = {model.training and model.training.fingerprint for model in models}
    if data == DEMO_TABLE:
        if (table := generated_table()).columns != models[0].columns:
            raise InputError(f"The model was not made for {data}. Give your own table as --data.")
        return table, trained_on == {table.fingerprint()}
    try:
        table = read_table(path := cli.user_path(data), target or own_target, inputs)
    except DataError as error:
        raise InputError(str(error)) from None
    if table.totals and trained_on != {table.fingerprint()}:  # a run may have begun with them
        with contextlib.suppress(DataError):
            whole = read_table(path, target or own_target, inputs, whole=True)
            table = whole if trained_on == {whole.fingerprint()} else table
    return table, trained_on == {table.fingerprint()}


def _own_rows(models: list[TableModel], count: int, split: str | None) -> tuple[np.ndarray, str]:
    """`[models, rows]`. Each member answers only for its own, which with folds are out of fold."""
    if split == "test":
        raise InputError(
            "This is the model's own table, which has no test split. Give another table."
        )
    held_out = np.zeros((len(models), count), bool)
    for own, model in zip(held_out, models, strict=True):
        assert model.training
        own[model.training.held_out(count)] = True
    if split == "train":
        return ~held_out, "the training rows"
    return held_out, "the rows that were held out of training"


def _require_all_rows_apply(
    args: argparse.Namespace, weights: Path, models: list[TableModel]
) -> None:
    if args.split == "train":
        return
    if args.split:
        raise InputError(
            f"{args.data} has no {args.split} split. Leave --split out to score all its rows."
        )
    if records.is_sweep(weights):
        trained_on = cli.user_path(
            records.read_plan(weights).settings(models[0].member)["data.path"]
        )
        if os.path.realpath(trained_on) == os.path.realpath(cli.user_path(args.data)):
            raise InputError(
                f"{args.data} has changed since the model trained on it, so its held-out rows are "
                "not known. Give a table of new rows, or score all these with --split train."
            )
