"""Measurements in; pass, warn or fail out, with reasons."""

import statistics
from collections.abc import Iterator, Sequence

from resnet_jax.gpu import cards
from resnet_jax.gpu.cards import HPL_THRESHOLD
from resnet_jax.hardware import health
from resnet_jax.hardware.record import Check, Load, Measurements, Verdict
from resnet_jax.text import format_bytes

# Each rate of a `Load`, with the shares of its data sheet's below which it warns and fails.
# Products on real data are held far below the data sheet by the power limit.
_RATES = {
    "tflops": ("product rate", "TFLOP/s", 0.35, 0.2),
    "gb_per_second": ("bandwidth", "GB/s", 0.65, 0.4),
}
_OF_PEERS = (0.9, 0.75)
_UNDER_LOAD = ("throttling", "temperature")


def overall(checks: Sequence[Check]) -> Verdict:
    statuses = {check.status for check in checks}
    order: tuple[Verdict, ...] = ("fail", "warn", "pass")
    return next((status for status in order if status in statuses), "not checked")


def judge(found: Measurements, sheet: cards.Card | None) -> list[Check]:
    checks = [*_results(found), _within_data_sheet(found, sheet)]
    checks += [Check(part, "not checked", why) for part, why in found.not_run.items()]
    checks += [Check(part, "fail", error) for part, error in found.errors.items()]
    for load in found.devices:
        for name, status, reason in (*_load(load), *_speed(load, found.devices), *_sensors(load)):
            checks.append(Check(name, status, reason, load.label))
    return checks


def _results(found: Measurements) -> Iterator[Check]:
    first = found.devices[0].label if len(found.devices) > 1 else None  # it alone does these two
    if found.products:
        wrong = ", ".join(p.precision for p in found.products if not p.is_right)
        reason = f"wrong in {wrong}" if wrong else "they agree with float64 on the host"
        yield Check("products", "fail" if wrong else "pass", reason, first)
    if found.linpack:
        worst = max(float("inf") if s.residual is None else s.residual for s in found.linpack)
        reason = f"the scaled residual is {worst:.2g}, and must be under {HPL_THRESHOLD}"
        yield Check(
            "linpack", "pass" if all(s.is_right for s in found.linpack) else "fail", reason, first
        )
    if found.collectives:
        wrong = ", ".join({c.operation: 0 for c in found.collectives if c.wrong_values})
        reason = f"wrong values from {wrong}" if wrong else "the values are right"
        yield Check("collectives", "fail" if wrong else "pass", reason)


def _within_data_sheet(found: Measurements, sheet: cards.Card | None) -> Check:
    """A figure above the maker's is not to be believed."""
    if not sheet:
        return Check("data sheet", "not checked", "this device has none")
    rates = [(f"{p.precision} products", p.tflops, p.data_sheet_tflops) for p in found.products]
    rates += [("Linpack", solve.tflops, solve.data_sheet_tflops) for solve in found.linpack]
    shares = [(name, rate / peak / sheet.headroom) for name, rate, peak in rates if peak]
    shares += [
        (one.operation, one.gb_per_second / one.data_sheet_gb_per_second)
        for one in (*found.memory, *found.patterns, *found.transfers)
        if one.data_sheet_gb_per_second
    ]
    if above := ", ".join({name: 0 for name, share in shares if share > 1}):
        reason = f"exceeded by {above}: the card is overclocked, or not what its name says"
        return Check("data sheet", "warn", reason)
    if not shares:
        return Check("data sheet", "not checked", "nothing was measured to set beside it")
    return Check("data sheet", "pass", "no figure exceeds what the card can do")


def _load(load: Load) -> Iterator[tuple[str, Verdict, str]]:
    if load.out_of_memory:
        yield "load", "warn", "the card has too little free memory to be tested"
    elif load.error:
        yield "load", "fail", load.error
    elif load.wrong_products:
        yield "load", "fail", f"{load.wrong_products:,} of {load.products:,} products were wrong"
    elif not load.products:
        yield "load", "not checked", "no product was finished"
    else:
        yield "load", "pass", f"all {load.products:,} products were right"
    size = format_bytes(load.pattern_bytes)
    if load.wrong_words:
        yield "memory pattern", "fail", f"{load.wrong_words:,} wrong words in {size}"
    elif load.pattern_bytes:
        yield "memory pattern", "pass", f"{size} held it"
    else:
        yield "memory pattern", "not checked", "it needs --burn, and free memory"


def _speed(load: Load, everyone: Sequence[Load]) -> Iterator[tuple[str, Verdict, str]]:
    sheet = None if load.reading.partition else cards.data_sheet(load.name)
    peaks = (
        {"tflops": sheet.tflops["fp16"], "gb_per_second": sheet.memory_gb_per_second}
        if sheet
        else {}
    )
    for field, (what, unit, *of_sheet) in _RATES.items():
        rate = getattr(load, field)
        peers = [getattr(o, field) for o in everyone if o is not load and o.name == load.name]
        peers = [] if load.name == "cpu" else list(filter(None, peers))  # those share their cores
        for against, usual, (warn, fail), lack in (
            ("data sheet", peaks.get(field), of_sheet, "this device has none"),
            ("peers", peers and statistics.median(peers), _OF_PEERS, "no other GPU of its kind"),
        ):
            name = f"{what} against {against}"
            if not (rate and usual):
                yield name, "not checked", lack if rate else "it was not measured"
                continue
            share = rate / usual
            status: Verdict = "fail" if share < fail else "warn" if share < warn else "pass"
            yield name, status, f"{rate:,.0f} {unit} is {share:.0%} of {usual:,.0f}"


def _sensors(load: Load) -> Iterator[tuple[str, Verdict, str]]:
    outcomes = {name: check(load.reading) for name, check in health.CHECKS.items()}
    is_read = any(outcome and outcome[0] != "not checked" for outcome in outcomes.values())
    if load.name != "cpu" and not is_read:  # such a card has not passed
        yield "sensors", "warn", load.sensor_problem or "none could be read"
    why = "this is not a GPU" if load.name == "cpu" else "the card does not report it"
    why = "the sensors could not be reached" if load.sensor_problem else why
    for name, outcome in outcomes.items():
        status, reason = outcome or ("not checked", why)
        if status == "pass" and name in _UNDER_LOAD and not load.products:
            status, reason = "not checked", "the card held no load"
        yield name, status, reason
