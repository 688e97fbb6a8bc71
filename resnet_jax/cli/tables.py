"""`resnet-jax export` and `resnet-jax predict`, for models of tables."""

import argparse
import logging
import sys
from pathlib import Path

from resnet_jax.cli import documents, output
from resnet_jax.errors import InputError
from resnet_jax.runtime import paths
from resnet_jax.sweep.results import csv_text
from resnet_jax.sweep.table_models import export_member, predict_table

log = logging.getLogger(__name__)


def run_export(args: argparse.Namespace) -> int:
    """Takes `weights`, `out`, `latest`, `member` and `json`."""
    workdir, out = (Path(path).expanduser() for path in (args.weights, args.out))
    model = export_member(workdir, out, args.member, latest=args.latest)
    log.info(f"Member {model.member}, as it was after epoch {model.epoch}, is in {args.out}")
    if args.json:
        *inputs, target = model.columns
        facts = {"file": str(args.out), "member": model.member, "epoch": model.epoch}
        print(output.to_json(facts | {"inputs": inputs, "target": target}))
    return 0


def run_predict(args: argparse.Namespace) -> int:
    """Takes `weights`, `inputs`, `member`, `out` and `json`."""
    if len(args.inputs) > 1:
        raise InputError(f"A model of tables takes one table, not {len(args.inputs)} files.")
    table, out = Path(args.inputs[0]).expanduser(), args.out and Path(args.out).expanduser()
    if out:
        _require_ours(out, table)
    found = predict_table(Path(args.weights).expanduser(), table, args.member)
    columns = {"row": range(1, len(found.values) + 1), "prediction": found.values.tolist()}
    if found.deviations is not None:
        columns["deviation"] = found.deviations.tolist()
    rows = list(zip(*columns.values(), strict=True))
    who = f"the mean of {len(found.members):,} members"
    who = who if len(found.members) > 1 else f"member {found.members[0]}"
    count = f"{len(rows):,} row" + "s" * (len(rows) != 1)
    log.info(f"{found.target} for {count}, by {who}" + ("." if out else ":"))
    if out:
        documents.write_file(out, csv_text([columns, *rows]), "The table of predictions")
    if args.json:
        each = [dict(zip(columns, row, strict=True)) for row in rows]
        print(
            output.to_json({"target": found.target, "members": found.members, "predictions": each})
        )
    elif not out:
        sys.stdout.write(csv_text([columns, *rows]))
    return 0


def _require_ours(out: Path, table: Path) -> None:
    """Only earlier predictions are replaced, never somebody's data."""
    paths.require_writable(out.absolute().parent, "--out")
    if not out.exists():
        return
    if out.is_file() and out.resolve() != table.resolve():
        with out.open("rb") as file:
            if file.readline(64) in (b"row,prediction\n", b"row,prediction,deviation\n"):
                return
    raise InputError(f"{out} holds no predictions, so it is not replaced. Give another --out.")
