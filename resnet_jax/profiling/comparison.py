"""`analyze A --against B`: the difference in time, split into parts that add up to it."""

from dataclasses import dataclass

from resnet_jax.profiling import idle, kinds
from resnet_jax.profiling.analysis import Analysis

KERNELS, GAPS = "kernels", "gaps"
_NOISE = 0.02


@dataclass(frozen=True)
class Part:
    where: str
    """`kernels` or `gaps`."""
    name: str
    a_ms: float
    b_ms: float
    difference_ms: float
    """A less B."""


@dataclass(frozen=True)
class TraceComparison:
    verdict: str
    per_step: bool
    """False unless both traces mark their steps."""
    a_ms: float | None
    b_ms: float | None
    parts: list[Part]
    """The largest difference first."""
    against: Analysis


def compare(a: Analysis, b: Analysis) -> TraceComparison:
    per_step = bool(a.over_steps and b.over_steps)
    name_a, name_b = names(a, b)
    if missing := [name for name, one in ((name_a, a), (name_b, b)) if not one.devices]:
        verdict = f"There is no device activity in {' or '.join(missing)} to compare."
        return TraceComparison(verdict, per_step, None, None, [], b)

    ours, theirs = _parts(a, per_step), _parts(b, per_step)
    parts = [Part(*key, ms, theirs[key], ms - theirs[key]) for key, ms in ours.items()]
    parts = sorted((p for p in parts if p.a_ms or p.b_ms), key=lambda p: -abs(p.difference_ms))
    a_ms, b_ms = sum(ours.values()), sum(theirs.values())
    unit = "a step" if per_step else "in all (steps are not marked in both)"
    verdict = f"{name_a} takes {a_ms:,.2f} ms {unit} and {name_b} {b_ms:,.2f}"
    if abs(a_ms - b_ms) <= _NOISE * max(a_ms, b_ms):
        verdict += f", which is the same to within {_NOISE:.0%}."
    else:
        sign = 1 if a_ms > b_ms else -1
        verdict += (
            f": of the {abs(a_ms - b_ms):,.2f} ms that {name_a if sign > 0 else name_b} loses, "
        )
        verdict += f"{_share(parts, KERNELS, sign)}, and {_share(parts, GAPS, sign)}."
    return TraceComparison(verdict, per_step, a_ms, b_ms, parts, b)


def names(a: Analysis, b: Analysis) -> tuple[str, str]:
    if a.run and b.run and a.run.implementation != b.run.implementation:
        return a.run.implementation, b.run.implementation
    return "A", "B"


def _parts(analysis: Analysis, per_step: bool) -> dict[tuple[str, str], float]:
    """Collectives count only where nothing overlaps them, and the profiler's overhead never."""
    device = analysis.over_steps if per_step else analysis.main_device
    assert device
    work = {kind: ms for kind, ms in device.kinds_ms.items() if kind != kinds.COLLECTIVE}
    work["less those running at once"] = round(device.compute_ms - sum(work.values()), 6)
    parts = {(KERNELS, kind): ms for kind, ms in work.items()}
    parts |= {(GAPS, cause): ms for cause, ms in device.idle_ms.items() if cause != idle.PROFILER}
    return {key: ms / (analysis.steps if per_step else 1) for key, ms in parts.items()}


def _share(parts: list[Part], where: str, sign: int) -> str:
    lost = {part.name: sign * part.difference_ms for part in parts if part.where == where}
    total = sum(lost.values())
    if total < 0:
        return f"none lie in the {where}, where it gains {-total:,.2f}"
    most = f" (most in {max(lost, key=lost.__getitem__)})" if total >= 0.005 else ""
    return f"{total:,.2f} lie in the {where}{most}"
