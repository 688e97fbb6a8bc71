"""The suite and the batch-size scan as tables."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from resnet_jax.baselines.workload import OURS
from resnet_jax.bench_record import unfinished
from resnet_jax.benchmark.cases import Result
from resnet_jax.benchmark.page import own_parts
from resnet_jax.benchmark.scan import NEAR_THE_BEST, Scan
from resnet_jax.benchmark.suite import Suite
from resnet_jax.report.document import Document, Point, Table
from resnet_jax.workloads import page as workload_page
from resnet_jax.workloads.record import WorkloadBenchmark

_METHOD = (
    "A whole train step on synthetic data, each case in a process of its own. The rate is that of "
    "the median round; spread is the slowest round less the fastest, over the median."
)
_NOTHING_FITS = (
    "Every case ran out of memory. Give a smaller --batch-size or, if another program held the "
    "card, measure again with --again."
)
_FIGURES = {
    "Images/s": ",.1f",
    "Spread": ".1%",
    "Peak GiB": ".2f",
    "Watts": ",.0f",
    "Images/J": ",.2f",
}


def suite_document(suite: Suite) -> Document:
    groups: dict[tuple[str, int, str], list[Result]] = {}
    for result in suite.results:
        groups.setdefault((result.precision, result.devices, result.variables), []).append(result)
    verdicts = unfinished(suite.not_measured)
    if {result.status for result in suite.results} == {"out of memory"}:
        verdicts.append(_NOTHING_FITS)
    if changed := ", ".join(f"{key}={value}" for key, value in suite.settings.items()):
        verdicts.append(f"These settings are not the suite's own: {changed}.")
    system = [fact for fact in suite.system.facts().items() if fact[1]]
    return Document(
        f"Training speed of {suite.machine.name}",
        verdicts + [line for results in groups.values() for line in _verdict(results)],
        [_METHOD, f"Measured on {suite.date[:10]} with resnet-jax bench suite."],
        points=_problems(suite.results, suite.workloads),
        tables=[
            Table("system", "System", {"Part": "", "Value": ""}, system),
            _models(suite),
            *map(_throughput, groups.values()),
            *map(workload_page.summary_table, suite.workloads),
        ],
    )


def results_table(suite: Suite) -> Table:
    """Every result under its JSON names, for a spreadsheet."""
    names = [
        f.name for f in dataclasses.fields(Result) if f.name not in ("round_step_ms", "details")
    ]
    details = ["effective_precision", "kernels"]
    rows = [
        [suite.machine.device, *(getattr(r, n) for n in names), *map(r.details.get, details)]
        for r in suite.results
    ]
    return Table("suite", "Results", dict.fromkeys(["device", *names, *details], ""), rows)


def scan_document(scan: Scan) -> Document:
    verdicts = []
    for name, batch in scan.smallest_good_batch.items():
        own = [result for result in scan.results if result.implementation == name]
        rate, best = max((result.images_per_second or 0, result.batch_size) for result in own)
        last = own[-1]
        ending = "Memory runs out at" if last.status == "out of memory" else "The scan ended at"
        cut = any(missing.startswith(f"{name} ") for missing in scan.not_measured)
        verdicts.append(
            f"{name}: batch {batch:,} is the smallest within {NEAR_THE_BEST:.0%} of the best "
            f"rate{' so far' if cut else ''}, {rate:,.1f} images/s at batch {best:,}. "
            f"{ending} {last.batch_size:,}."
        )
    verdicts = unfinished(scan.not_measured) + (verdicts or ["No batch size ran."])
    columns = {"Implementation": "", "Batch": ",d", **_FIGURES, "Step ms": ",.2f", "Status": ""}
    rows = [
        [r.implementation, r.batch_size, *_figures(r), r.step_ms, _status(r)] for r in scan.results
    ]
    first = scan.results[0]
    title = f"{first.model}, {first.image_size} px, {_configuration(scan.results)}"
    return Document(
        "Batch sizes",
        verdicts,
        [f"Machine: {scan.system}", *own_parts(scan), _METHOD],
        points=_problems(scan.results),
        tables=[Table("scan", title, columns, rows).without_empty_columns()],
    )


def _models(suite: Suite) -> Table:
    columns = {"Model": "", "Input, px": "d", "Parameters, MB": ",.1f", "Features, MB": ",.1f"}
    rows = [
        (
            name,
            model.image_size,
            model.parameter_bytes / 1e6,
            model.feature_bytes / 1e6,
            model.forward_flops / 1e9,
            model.train_flops / 1e9,
        )
        for name, model in suite.models.items()
    ]
    note = (
        "Memory is in float32. Features are one image's outputs of every convolution, pool and "
        "dense layer. GFLOP are for one image, and a multiply-add counts as two."
    )
    columns |= {"Forward GFLOP": ",.2f", "Training GFLOP": ",.2f"}
    return Table("models", "Models", columns, rows, note)


def _throughput(results: Sequence[Result]) -> Table:
    columns = {"Model": "", "Implementation": "", "Batch": ",d", **_FIGURES}
    columns |= {"Scaling": ".0%", "Our lead": ".2f", "Status": ""}
    order = list(dict.fromkeys(result.model for result in results))
    rows = [
        [
            *(r.model, r.implementation, r.batch_size, *_figures(r)),
            *(r.scaling_efficiency, _lead(r, results), _status(r)),
        ]
        for r in sorted(results, key=lambda r: (order.index(r.model), r.batch_size))
    ]
    return Table("throughput", _configuration(results), columns, rows).without_empty_columns()


def _configuration(results: Sequence[Result]) -> str:
    first = results[0]
    others = {r.details.get("effective_precision") for r in results} - {None, first.precision}
    precision = first.precision + "".join(f" (computed as {other})" for other in others)
    several = f"{first.devices} devices, {first.variables}"
    return f"{precision}, {several if first.devices > 1 else 'one device'}"


def _figures(result: Result) -> list[Any]:
    peak = result.peak_memory_bytes and result.peak_memory_bytes / 2**30
    return [result.images_per_second, result.spread, peak, result.watts, result.images_per_joule]


def _status(result: Result) -> str | None:
    return None if result.status == "ok" else result.status


def _lead(baseline: Result, results: Sequence[Result]) -> float | None:
    case = dataclasses.replace(baseline.case, implementation=OURS)
    ours = next(
        (r.images_per_second for r in results if r.case == case and r is not baseline), None
    )
    return ours / baseline.images_per_second if ours and baseline.images_per_second else None


def _verdict(results: Sequence[Result]) -> list[str]:
    leads: dict[str, float] = {}
    for result in results:
        if lead := _lead(result, results):
            leads[result.model] = min(lead, leads.get(result.model, lead))
    if not leads:
        return []
    least = min(leads, key=leads.__getitem__)
    detail = (
        f": the geometric mean over {len(leads)} models, of which the least is {leads[least]:.2f}x"
        if len(leads) > 1
        else ""
    )
    return [
        f"In {results[0].precision}, resnet-jax trains at "
        f"{statistics.geometric_mean(leads.values()):.2f}x the rate of the fastest baseline "
        f"that ran{detail} ({least})."
    ]


def _problems(
    results: Sequence[Result], workloads: Sequence[WorkloadBenchmark] = ()
) -> list[Point]:
    lines = [f"{result.case}: {result.message}" for result in results if result.status == "failed"]
    lines += [
        f"{one.benchmark}, {line}" for one in workloads for line in workload_page.failures(one)
    ]
    return [Point("Failed", lines)] if lines else []
