"""One form for every profiler's trace: columns of events, with times in nanoseconds."""

import array
import functools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields

import numpy as np

from resnet_jax.profiling import stamps

STEP = "step"
"""The name of every range that marks a step, whatever the trace called it."""

IMPOSSIBLE_TIME, UNREADABLE = "an impossible time", "text that cannot be read"
"""Why an event is left out."""

# A driver carries out some copies with kernels of its own, and profilers list those as kernels.
_COPY = re.compile(
    r"Mem(cpy|set)|mem(cpy|set)\d+(_\w+)?$|MEMORY_COPY_|__amd_(rocclr_)?(copy|fill)"
    r"|Copy(Host|Device)To(Host|Device)|(Copy|Fill)Buffer(Rect)?$"
)
_STEP = re.compile(r"(ProfilerStep|(train(ing)?[_ ]?)?step|iter(ation)?|batch)([ _#:-]*\d+)?", re.I)
_INSTANCE = re.compile(r", (op_id|seq) = .*|:#.*#$| \(CudaGraph:\d+\)$|_v\d{4,}$")


class TraceError(Exception):
    """The rest of a sentence that begins with the file's name."""


@functools.lru_cache(2**14)
def range_name(name: str) -> str:
    name = _INSTANCE.sub("", name[:1000])
    return STEP if _STEP.fullmatch(name) else name


@dataclass(frozen=True)
class Events:
    start: np.ndarray
    end: np.ndarray
    name: np.ndarray
    """A position in `Timeline.names`."""
    owner: np.ndarray
    """The device's number, or the host process's."""
    lane: np.ndarray
    """A position in `Timeline.lanes`: the stream or the thread."""

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: np.ndarray) -> "Events":
        return Events(*(getattr(self, column.name)[chosen] for column in fields(self)))

    @property
    def duration(self) -> np.ndarray:
        return self.end - self.start


@dataclass(frozen=True)
class Timeline:
    format: str
    names: list[str]
    lanes: list[str]
    kernels: Events
    copies: Events
    """And memsets."""
    calls: Events
    """To the CUDA or HIP API."""
    ranges: Events
    """Everything else on the host: annotations and a framework's operators."""
    cards: dict[int, str]
    processes: dict[int, set[int]]
    """Those that drive each device, where the trace holds several."""
    left_out: dict[str, int]
    """Counts of events, by reason."""
    rank: int | None
    """Of the process that was traced, if the trace says."""
    period: tuple[float, float] | None
    """Its start and end by the wall clock, if the trace says."""

    def classify(self, events: Events, rule: Callable[[str], int]) -> np.ndarray:
        """`rule` of each event's name, asked once a name."""
        table = np.zeros(len(self.names), np.int64)
        for name in np.unique(events.name).tolist():
            table[name] = rule(self.names[name])
        return table[events.name]

    @functools.cached_property
    def step_marks(self) -> Events:
        """In order, from the thread that has most: several processes may mark the same steps.

        A mark inside another is no step of its own, and nor is one that launches nothing.
        """
        marks = self.ranges[self.classify(self.ranges, STEP.__eq__) == 1]
        marks = marks[marks.lane == np.bincount(marks.lane, minlength=1).argmax()]
        marks = marks[np.lexsort((-marks.end, marks.start))]
        reached = np.append(-np.inf, np.maximum.accumulate(marks.end)[:-1])[: len(marks)]
        marks = marks[marks.end > reached]
        launches = np.sort(self.calls.start[self.classify(self.calls, _launches) == 1])
        busy = np.searchsorted(launches, marks.end, "right") > np.searchsorted(
            launches, marks.start
        )
        return marks[busy] if busy.any() else marks

    @property
    def steps(self) -> int:
        return len(self.step_marks)


def _launches(call: str) -> bool:
    return "Launch" in call


@dataclass
class TimelineBuilder:
    format: str
    cards: dict[int, str] = field(default_factory=dict)
    processes: dict[int, set[int]] = field(default_factory=dict)
    unreadable: int = 0
    rank: int | None = None
    clock_start: float | None = None
    """The wall clock's reading at the time 0 of `add`."""
    zero: float = 0
    """The time that stands for a stamp of 0 in the file."""

    def __post_init__(self) -> None:
        self.kernels, self.copies, self.calls, self.ranges = (array.array("d") for _ in range(4))
        self._names: dict[str, int] = {}
        self._lanes: dict[tuple[int, Hashable], int] = {}

    def work(self, name: str) -> "array.array[float]":
        """Where an event on a device belongs, whatever the profiler took it for."""
        return self.copies if _COPY.match(name) else self.kernels

    def add(
        self,
        to: "array.array[float]",
        start: float,
        duration: float,
        name: str,
        owner: int,
        lane: Hashable,
    ) -> None:
        names, lanes = self._names, self._lanes
        to.extend(
            (
                start,
                duration,
                names.setdefault(name, len(names)),
                owner,
                lanes.setdefault((owner, lane), len(lanes)),
            )
        )

    def build(self) -> Timeline:
        """With the first event at time 0, and without those whose times cannot be true."""
        groups = (self.kernels, self.copies, self.calls, self.ranges)
        rows = np.concatenate([np.array(group).reshape(-1, 5) for group in groups])
        group = np.repeat(range(len(groups)), [len(group) // 5 for group in groups])
        stream = np.where(group < 2, rows[:, 4], -1)
        sound = stamps.possible(rows[:, 0], rows[:, 1], stream, self.zero)
        tables = [rows[sound & (group == number)] for number in range(len(groups))]
        left_out = {IMPOSSIBLE_TIME: int((~sound).sum()), UNREADABLE: self.unreadable}
        origin = min((rows[:, 0].min() for rows in tables if len(rows)), default=0)
        kernels, copies, calls, ranges = (
            Events(t[:, 0] - origin, t[:, 0] - origin + t[:, 1], *t[:, 2:].T.astype(np.int64))
            for t in tables
        )
        names, lanes = list(self._names), [str(lane) for _, lane in self._lanes]
        period = None
        if self.clock_start is not None:
            length = max(e.end.max(initial=0) for e in (kernels, copies, calls, ranges))
            period = (self.clock_start + origin, self.clock_start + origin + length)
        return Timeline(
            *(self.format, names, lanes, kernels, copies, calls, ranges),
            *(self.cards, self.processes),
            {reason: count for reason, count in left_out.items() if count},
            self.rank,
            period,
        )
