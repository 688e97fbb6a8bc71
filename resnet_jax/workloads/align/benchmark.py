"""What `bench align` measures, and its page."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from resnet_jax.baselines.workload import OURS
from resnet_jax.records import Machine, now
from resnet_jax.report.document import Document
from resnet_jax.storage import outputs
from resnet_jax.text import counted, significant
from resnet_jax.workloads import page
from resnet_jax.workloads.align.rules import Site
from resnet_jax.workloads.align.sequences import Files, Generated, Sequences, Totals, totals
from resnet_jax.workloads.record import Timed, WorkloadBenchmark, measure

PARASAIL = "parasail"
SCAN, WHOLE = "scan", "whole search"
COLUMNS = ("query", "target", *Site._fields)

_ON_A_CPU = Generated(query_count=32, target_count=256)


@dataclass(frozen=True)
class Options:
    files: tuple[Files, Totals] | None = None
    out: Path | None = None
    kernels: str = "auto"
    against_parasail: bool = False
    rounds: int | None = None
    """By default 5. A CPU takes minutes for a user's files, and so does one."""


class _Unchecked(Exception):
    """Sites that are not to be kept."""


def bench_align(options: Options, machine: Machine) -> WorkloadBenchmark:
    """`out` is replaced from here, and last: a subprocess that is stopped cannot tidy up."""
    if not options.out:
        return _measure(options, machine)
    with contextlib.suppress(_Unchecked), outputs.writing(options.out) as file:
        record = _measure(dataclasses.replace(options, out=Path(file.name)), machine)
        if not record.result(OURS, WHOLE):
            raise _Unchecked
    return record


def _measure(options: Options, machine: Machine) -> WorkloadBenchmark:
    generated = _ON_A_CPU if machine.is_cpu else Generated()
    sequences, size = options.files or (generated, totals(generated))
    rounds = options.rounds or (1 if machine.is_cpu and options.files else 5)
    ours = functools.partial(_time_ours, sequences, options, rounds)
    results, _ = measure(OURS, {SCAN: "GCUPS", WHOLE: "GCUPS"}, ours)
    if options.against_parasail:
        theirs = functools.partial(_time_parasail, sequences, options.rounds or 5)
        results += measure(PARASAIL, {SCAN: "GCUPS"}, theirs)[0]
    settings = size._asdict() | {"cells": size.cells, "generated": not options.files}
    return WorkloadBenchmark(
        date=now(),
        machine=machine,
        benchmark="align",
        work=str(size),
        settings=settings,
        results=results,
    )


def _time_ours(sequences: Sequences, options: Options, rounds: int) -> Timed:
    from resnet_jax.workloads.align.timed import time_ours

    return time_ours(sequences, options, rounds)


def _time_parasail(sequences: Sequences, rounds: int) -> Timed:
    from resnet_jax.workloads.align.parasail_scan import time_parasail

    return time_parasail(sequences, rounds)


def document(record: WorkloadBenchmark) -> Document:
    verdicts = []
    generated = record.settings["generated"]
    facts = ["The sequences are random, with planted sites."] if generated else []
    scan, whole = record.result(OURS, SCAN), record.result(OURS, WHOLE)
    if scan and whole:
        details, seconds = whole.details, significant((whole.median_ms or 0) / 1000)
        verdicts.append(
            f"The scan runs at {page.figure(scan)}. The whole search finds "
            f"{counted(details['sites'], 'site')} in {seconds} s."
        )
        facts.append(f"Kernels: {details['kernels']}, on {counted(details['devices'], 'device')}")
        if theirs := record.result(PARASAIL, SCAN):
            verdicts.append(
                f"The scan has {page.lead(scan, theirs):,.2f}x the rate of parasail on one core, "
                f"and the whole search {page.lead(whole, theirs):,.2f}x."
            )
            facts.append(
                f"parasail: {theirs.details['routine']}, on the first of the sequences, with no "
                "weights and no sites"
            )
    note = (
        "GCUPS is 10⁹ cells a second, a cell being a base of a microRNA against one of a UTR. The "
        "sites have not been through miRanda's free-energy filter."
    )
    return page.document("MicroRNA target sites", record, verdicts, facts, note)
