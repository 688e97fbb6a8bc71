"""`resnet-jax predict` and `export`, for models of tables."""

import argparse
import csv
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resnet_jax import cli
from resnet_jax.errors import InputError
from resnet_jax.inference.command import export_path
from resnet_jax.storage import outputs, paths
from resnet_jax.tabular.models import Predictions, export_member, predict_table
from resnet_jax.tabular.tables import is_identifier_name
from resnet_jax.text import counted, csv_text, printable

log = logging.getLogger(__name__)


def run_export(args: argparse.Namespace) -> int:
    workdir, out = cli.user_path(args.weights), export_path(args)
    model = export_member(workdir, out, args.member, latest=args.latest)
    log.info(f"Member {model.member}, as it was after epoch {model.epoch}, is in {args.out}")
    if args.json:
        *inputs, target = model.columns
        facts = {"file": str(args.out), "member": model.member, "epoch": model.epoch}
        print(cli.to_json(facts | {"inputs": inputs, "target": target}))
    return 0


def run_predict(args: argparse.Namespace) -> int:
    if args.latest:
        raise InputError("A table is predicted with the best weights. Export with --latest.")
    if args.embeddings or args.heatmaps:
        raise InputError(
            "--embeddings and --heatmaps are for images, but this is a model of tables."
        )
    if len(args.inputs) > 1:
        raise InputError(f"A model of tables takes one table, not {len(args.inputs)} files.")
    table, out = Path(args.inputs[0]).expanduser(), args.out and Path(args.out).expanduser()
    weights = Path(args.weights).expanduser()
    if out:
        read = [table, *paths.files_of_weights(weights)]
        guard = outputs.Guard(args.overwrite, read, paths.saves_in(weights))
        guard.check(out, "--out", _is_predictions)
    columns = _columns(found := predict_table(weights, table, args.member))
    rows = list(zip(*columns.values(), strict=True))
    who = f"the mean of {len(found.members):,} members"
    who = who if len(found.members) > 1 else f"member {found.members[0]}"
    count = counted(len(rows), "row")
    if empty := columns["prediction"].count(None):
        log.warning(f"Empty rows keep their place, and have no prediction: {empty:,}.")
    log.info(f"{printable(found.target)} for {count}, by {who}" + ("." if out else ":"))
    if out:
        cli.write_file(out, csv_text([columns, *rows]), "The table of predictions")
    if args.json:
        each = [dict(zip(columns, row, strict=True)) for row in rows]
        print(cli.to_json({"target": found.target, "members": found.members, "predictions": each}))
    elif not out:
        cli.print_lines(csv_text([columns, *rows]).splitlines())
    return 0


def _is_predictions(path: Path) -> bool:
    """One to which somebody has added a column is theirs."""
    with path.open(encoding="utf-8", errors="replace") as file:
        names = next(csv.reader([file.readline(2**16)]), [])
    added = [name for name in names[2:] if name != "deviation" and not is_identifier_name(name)]
    return names[:2] == ["row", "prediction"] and not added


def _columns(found: Predictions) -> dict[str, Sequence[Any]]:
    """An empty row keeps its place, and has no prediction."""
    columns: dict[str, Sequence[Any]] = {"row": range(1, len(found.values) + 1)}
    for name, values in (("prediction", found.values), ("deviation", found.deviations)):
        if values is not None:
            columns[name] = [None if math.isnan(value) else value for value in values.tolist()]
    for given, cells in found.identifiers:
        name = given or "id"
        while name in columns:
            name = f"{name}_id"
        columns[name] = cells
    return columns
