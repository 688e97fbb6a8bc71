"""`compare`: result files side by side, each against the first."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from resnet_jax.baselines.workload import OURS
from resnet_jax.benchmark.scores import Score, read_scores
from resnet_jax.benchmark.suite import SUITE_FILE
from resnet_jax.errors import InputError
from resnet_jax.hardware.record import Hardware
from resnet_jax.records import FORMAT_VERSION, Machine

MOST_FILES = 64


@dataclass(frozen=True)
class ResultFile:
    name: str
    date: str
    machine: Machine
    not_measured: list[str] = field(default_factory=list)
    """What an unfinished run lacks."""
    verdict: str | None = None
    """Of `hardware`, like `failed_checks`."""
    failed_checks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    source: str
    score: Score
    ratio: float | None = None
    """Of its speed to that of the first source that has one in this row. Above 1 is faster."""
    within_noise: bool = False
    """The difference is no larger than the greater of the two spreads."""

    @property
    def loss(self) -> float | None:
        """The share by which a rate fell, or a latency grew. None for a case that did not run."""
        if self.ratio is None:
            return None
        return 1 / self.ratio - 1 if self.score.lower_is_better else 1 - self.ratio


Row = list[Entry]


@dataclass(frozen=True)
class Comparison:
    sources: list[ResultFile]
    same_code: list[Row]
    """One task, setup and implementation, with the same kernels and effective precision."""
    best: list[Row]
    """One task, and each source's fastest way to do it."""
    unmatched: list[Entry]
    """The scores that are in no row of `same_code`."""
    threshold_percent: float | None
    checked: int
    """Our cases in the later files that the first file has too."""
    not_checked: int
    """Our cases in the first file that a later one lacks."""
    regressions: list[Entry]
    kind: str = "comparison"
    format_version: int = FORMAT_VERSION

    @property
    def passes(self) -> bool:
        """Under a threshold, a later machine that failed its checks does not, at any speed."""
        unsound = any(source.failed_checks for source in self.sources[1:])
        return self.threshold_percent is None or not (self.regressions or unsound)


def compare(paths: Sequence[Path], threshold_percent: float | None = None) -> Comparison:
    if len(paths) > MOST_FILES:
        raise InputError(f"There are {len(paths):,} files, and compare takes up to {MOST_FILES}.")
    sources, files = [], {}
    for name, path in zip(_names(paths), paths, strict=True):
        record, files[name] = read_scores(path)
        if isinstance(record, Hardware):
            failed = [str(check) for check in record.checks if check.status == "fail"]
            sources.append(
                ResultFile(name, record.date, record.machine, [], record.verdict, failed)
            )
        else:
            sources.append(ResultFile(name, record.date, record.system, record.not_measured))
    alike: dict[object, Row] = {}
    fastest: dict[str, dict[str, Entry]] = {}
    for name, scores in files.items():
        for score in scores:
            known = fastest.get(score.task, {}).get(name)
            if score.speed > (known.score.speed if known else 0):
                fastest.setdefault(score.task, {})[name] = Entry(name, score)
            key = (score.key, score.kernels, score.effective_precision, bool(score.rate))
            alike.setdefault(key, []).append(Entry(name, score))
    shared = {key: row for key, row in alike.items() if len(row) > 1 and row[0].score.rate}
    pairs, missing = _pairs(files)
    if threshold_percent is not None and not (pairs or any(f.failed_checks for f in sources[1:])):
        raise InputError(
            "--threshold needs a baseline, and then files that have one of its cases: the same "
            "task, precision, batch and devices. These have none in common."
        )
    return Comparison(
        sources=sources,
        same_code=[_with_ratios(row) for row in shared.values()],
        best=[_with_ratios(list(row.values())) for row in fastest.values()],
        unmatched=[entry for key, row in alike.items() if key not in shared for entry in row],
        threshold_percent=threshold_percent,
        checked=len(pairs),
        not_checked=missing,
        regressions=[
            e for e in pairs if threshold_percent is not None and _regressed(e, threshold_percent)
        ],
    )


def _against(base: Score, entry: Entry) -> Entry:
    if not (base.rate and entry.score.rate):
        return entry
    ratio = entry.score.speed / base.speed
    noise = max(base.spread or 0, entry.score.spread or 0)
    return dataclasses.replace(entry, ratio=ratio, within_noise=abs(ratio - 1) <= noise)


def _with_ratios(row: Row) -> Row:
    return [row[0], *(_against(row[0].score, entry) for entry in row[1:])]


def _pairs(files: dict[str, list[Score]]) -> tuple[list[Entry], int]:
    """Whatever kernels ran: a change of kernels that loses speed is a regression too."""
    (_, first), *later = files.items()
    base = {s.key: s for s in first if s.rate and s.implementation.startswith(OURS)}
    pairs = [
        _against(base[score.key], Entry(name, score))
        for name, scores in later
        for score in scores
        if score.key in base
    ]
    return pairs, len(base) * len(later) - len(pairs)


def _regressed(entry: Entry, percent: float) -> bool:
    """A loss of exactly `percent` passes, however the division rounds."""
    return entry.loss is None or (round(100 * entry.loss, 9) > percent and not entry.within_noise)


def _names(paths: Sequence[Path]) -> list[str]:
    """The file's name, or a suite's folder's. Those that would be the same get a number."""
    paths = [(path / SUITE_FILE if path.is_dir() else path).absolute() for path in paths]
    names = [path.parent.name if path.stem == "suite" else path.stem for path in paths]
    if max(Counter(names).values()) == 1:
        return names
    return [f"{number}: {name}" for number, name in enumerate(names, start=1)]
