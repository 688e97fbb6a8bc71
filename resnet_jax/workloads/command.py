"""`resnet-jax bench reconstruct` and `resnet-jax bench align`."""

import argparse
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resnet_jax import cli
from resnet_jax.baselines.workload import OURS
from resnet_jax.bench_record import RecordFile, whole_machine
from resnet_jax.cluster import child
from resnet_jax.cluster.preemption import signals_interrupt
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.records import Machine
from resnet_jax.report.document import Document
from resnet_jax.storage import outputs, paths
from resnet_jax.workloads.align import benchmark as align
from resnet_jax.workloads.align.sequences import Files, totals
from resnet_jax.workloads.reconstruct import benchmark as reconstruct
from resnet_jax.workloads.reconstruct.scan import ARCS, BINNINGS
from resnet_jax.workloads.record import KERNELS, WorkloadBenchmark, require_installed

WORKLOADS = ("reconstruct", "align")

_STOPPED = "Nothing was saved."
_is_sites = outputs.starts_with(",".join(align.COLUMNS).encode() + b"\n")

log = logging.getLogger(__name__)


def add_parsers(kinds: Any) -> None:
    count: dict[str, Any] = {"type": cli.positive, "metavar": "N"}
    summary = "Time cone-beam CT reconstruction (FDK) of an exact phantom."
    parser = cli.add_command(kinds, "reconstruct", run_reconstruct, summary)
    parser.add_argument("--views", help="projections (default: 496, and on a CPU 124)", **count)
    parser.add_argument("--size", help="voxels a side (default: 512, and on a CPU 64)", **count)
    parser.add_argument(
        "--binning",
        type=int,
        choices=BINNINGS,
        help="of the detector's 1,248 x 960 pixels (default: 1, and on a CPU 8)",
    )
    parser.add_argument(
        "--scan", choices=ARCS, default="short", help="over 200° or 360° (default: short)"
    )
    parser.add_argument(
        "--stream",
        type=_above_zero,
        metavar="VIEWS_PER_SECOND",
        help="also reconstruct while the views arrive at this rate",
    )
    parser.add_argument(
        "--limit-gib",
        type=_above_zero,
        default=0,
        metavar="N",
        help="cut the volume into slabs that need no more of each device (default: its memory)",
    )
    _add_shared_arguments(parser, "reconstruct", reconstruct.ASTRA, "5")

    summary = "Time miRanda's scan of every microRNA against every UTR."
    parser = cli.add_command(kinds, "align", run_align, summary)
    fasta: dict[str, Any] = {"type": cli.user_path, "metavar": "FASTA"}
    parser.add_argument("--queries", help="microRNAs (default: random ones)", **fasta)
    parser.add_argument("--targets", help="UTRs (default: random, with planted sites)", **fasta)
    parser.add_argument("--out", type=cli.user_path, metavar="SITES.csv", help="write the sites")
    _add_shared_arguments(parser, "align", align.PARASAIL, "5, and for files on a CPU 1")


def _add_shared_arguments(
    parser: argparse.ArgumentParser, name: str, baseline: str, rounds: str
) -> None:
    parser.add_argument("--against", choices=[baseline], help="also time this, in its own process")
    parser.add_argument(
        "--kernels",
        choices=KERNELS,
        default="auto",
        help="our CUDA kernel, or the JAX version (default: the first on an NVIDIA GPU)",
    )
    parser.add_argument(
        "--rounds", type=cli.positive, metavar="N", help=f"timed rounds (default: {rounds})"
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help=f"for the record (default: checkpoints/{name}-bench)"
    )
    cli.add_document_arguments(parser)


def _above_zero(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def run_reconstruct(args: argparse.Namespace) -> int:
    file = _prepare(args, "reconstruct")
    options = reconstruct.Options(
        views=args.views,
        size=args.size,
        binning=args.binning,
        arc=args.scan,
        frame_rate=args.stream,
        limit_gib=args.limit_gib,
        kernels=args.kernels,
        against_astra=bool(args.against),
        rounds=args.rounds or 5,
    )
    with signals_interrupt(_STOPPED):
        record, slices = reconstruct.bench_reconstruct(options, child.call(whole_machine))
    return _finish(record, file, reconstruct.document(record, slices), args)


def run_align(args: argparse.Namespace) -> int:
    if bool(args.queries) != bool(args.targets):
        raise InputError("Give both --queries and --targets, or neither for random sequences.")
    inputs = [args.queries, args.targets] if args.queries else []
    file = _prepare(args, "align", inputs)
    if args.out:
        args.guard.check(args.out, "--out", _is_sites)
    with signals_interrupt(_STOPPED):
        files = (Files(*inputs), totals(Files(*inputs))) if inputs else None
        options = align.Options(files, args.out, args.kernels, bool(args.against), args.rounds)
        record = align.bench_align(options, child.call(whole_machine))
    if args.out and record.result(OURS, align.WHOLE):
        log.info(f"The sites are in {args.out}")
    return _finish(record, file, align.document(record), args)


def bench_usual(name: str, machine: Machine, rounds: int) -> WorkloadBenchmark:
    """One of `WORKLOADS`, as its command does it with no other flag."""
    if name == "align":
        return align.bench_align(align.Options(rounds=rounds), machine)
    return reconstruct.bench_reconstruct(reconstruct.Options(rounds=rounds), machine)[0]


def _prepare(args: argparse.Namespace, name: str, inputs: Sequence[Path] = ()) -> RecordFile:
    cli.check_documents(args, inputs, tables=[name])
    folder = paths.work_folder(Config(name=f"{name}-bench", workdir=args.workdir))
    args.guard.check_folder(folder, "--workdir")
    if args.against:
        require_installed(args.against)
    return RecordFile(folder)


def _finish(
    record: WorkloadBenchmark, file: RecordFile, document: Document, args: argparse.Namespace
) -> int:
    saved = file.save(record)
    cli.publish(document, args, whole=True)
    if saved:
        log.info(f"Saved as {file.path}")
    if args.json:
        print(cli.to_json(record))
    return int(any(result.status != "ok" for result in record.results))
