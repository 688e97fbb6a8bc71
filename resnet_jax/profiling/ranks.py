"""Which of a folder's traces are one run's processes, and the one that the others wait for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from resnet_jax.profiling import idle
from resnet_jax.profiling.devices import Device
from resnet_jax.profiling.timeline import Timeline

_ALIKE = 0.9
_STARVED = 0.8
_XPLANE = (".xplane.pb", ".xplane.pb.gz")
_FORMATS = (_XPLANE, (".nsys-rep",), (".sqlite",), (".json", ".json.gz"))
_RANK = re.compile(r"(?<![a-z])rank[ _.=-]?(\d{1,9})", re.I)
_OF_A_WORKER = re.compile(
    r"(\.\d{10,})?\.pt\.trace\.json(\.gz)?$"
)  # PyTorch's handler adds the time
_SAME_SESSION_SECONDS = 60
_CLOCK_SKEW_SECONDS = 2


@dataclass(frozen=True)
class Rank:
    name: str
    trace: str
    steps: int
    device: Device | None
    """Its least busy one."""

    @property
    def own_ms(self) -> float:
        """The span, less the collectives that nothing overlaps: in those it waits for others."""
        device = self.device
        return device.kernel_span_ms - device.idle_ms[idle.COMMUNICATION] if device else 0


def slowest(ranks: Sequence[Rank]) -> Rank:
    """The one that takes longest on its own. Of those that take about as long, a starved one."""
    per_step = all(rank.steps for rank in ranks)

    def own_ms(rank: Rank) -> float:
        return rank.own_ms / (rank.steps if per_step else 1)

    def computing(rank: Rank) -> float:
        return rank.device.compute_ms / max(rank.own_ms, 1e-9) if rank.device else 1

    longest = max(ranks, key=own_ms)
    idlest = min((r for r in ranks if own_ms(r) >= _ALIKE * own_ms(longest)), key=computing)
    return idlest if computing(idlest) < _STARVED * computing(longest) else longest


@dataclass(frozen=True)
class Origin:
    """Where and when a trace was taken."""

    path: Path
    rank: int | None
    period: tuple[float, float] | None

    @classmethod
    def of(cls, path: Path, timeline: Timeline) -> "Origin":
        rank = rank_in_name(path) if timeline.rank is None else timeline.rank
        return cls(path, rank, timeline.period)

    @property
    def worker(self) -> str:
        return _OF_A_WORKER.sub("", self.path.name)

    @property
    def name(self) -> str:
        return self.worker if self.rank is None else f"rank {self.rank}"

    def is_of_the_run_of(self, other: "Origin") -> bool:
        if self.path.name.endswith(_XPLANE):
            return True
        if None in (self.rank, other.rank):
            return named_alike(self.path, other.path) and self._overlaps(other)
        # Other folders may be other nodes', whose clocks differ a little, or other runs'.
        return _in_one_folder(self.path, other.path) or self._overlaps(other, _CLOCK_SKEW_SECONDS)

    def is_of_the_process_of(self, other: "Origin") -> bool:
        """Two that ran at once under one name are on two nodes, which count from 0 each."""
        together = self.path.parent == other.path.parent or self.path.name.endswith(_XPLANE)
        same_file_name = together and self.worker == other.worker
        return self.name == other.name and (same_file_name or not self._overlaps(other))

    def _overlaps(self, other: "Origin", slack_seconds: float = 0) -> bool:
        if not (self.period and other.period):
            return False
        starts, ends = zip(self.period, other.period, strict=True)
        return max(starts) < min(ends) + 1e9 * slack_seconds


def beside(trace: Path, folder: Path) -> list[Path]:
    """The files in `folder` that may be traces of the same run, the newest first."""
    endings = next((e for e in _FORMATS if trace.name.endswith(e)), ())
    pattern = "/".join("*" for _ in trace.relative_to(folder).parts)

    def is_near(path: Path) -> bool:
        if _in_one_folder(path, trace):
            return True
        alike = len({re.sub(r"\d+", "", str(one.parent)) for one in (path, trace)}) == 1
        if not trace.name.endswith(_XPLANE):
            return alike or None not in (rank_in_name(path), rank_in_name(trace))
        # Each of JAX's hosts names a folder after the second in which it stopped tracing.
        apart = abs(path.stat().st_mtime - trace.stat().st_mtime)
        return alike and apart < _SAME_SESSION_SECONDS

    found = [p for p in folder.glob(pattern) if p.name.endswith(endings) and p.is_file()]
    found = [path for path in found if path != trace and is_near(path)]
    return sorted(found, key=lambda path: (path.stat().st_mtime, path), reverse=True)


def _in_one_folder(path: Path, other: Path) -> bool:
    """Or in folders that only their ranks tell apart."""
    return _RANK.sub("", str(path.parent)) == _RANK.sub("", str(other.parent))


def rank_in_name(path: Path) -> int | None:
    found = _RANK.search(path.name) or _RANK.fullmatch(path.parent.name)
    return int(found[1]) if found else None


def named_alike(path: Path, other: Path) -> bool:
    """But for their numbers, or both after their hosts."""
    names = (path.name, other.name)
    if all(_OF_A_WORKER.search(name) or name.endswith(_XPLANE) for name in names):
        return True
    return len({re.sub(r"\d+|\.gz$", "", name) for name in names}) == 1
