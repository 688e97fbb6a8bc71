"""Nsight Systems: its SQLite export, and the program that records and exports."""

import contextlib
import math
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from resnet_jax.errors import InputError
from resnet_jax.profiling.timeline import Timeline, TimelineBuilder, TraceError, range_name

_KIND = "CUPTI_ACTIVITY_KIND_"
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 10: "PtoP"}
_THREAD_BITS = 24  # a global thread id ends in its own number; the rest names the process


class _Stream(NamedTuple):
    """Processes that share a card number their streams alike."""

    number: int | None
    process: int | None

    def __str__(self) -> str:
        return f"stream {self.number}"


def program() -> str:
    if found := shutil.which("nsys"):
        return found
    raise InputError(
        "nsys, of Nsight Systems, is not on the PATH. On a cluster, try module spider nsight or "
        "module load cuda. Otherwise get it from developer.nvidia.com/nsight-systems."
    )


def recording(report: Path) -> list[str]:
    """The start of a command line that records what lies in `tracing.nsys_range`."""
    return [
        program(),
        "profile",
        "--trace=cuda,cudnn,cublas,nvtx",
        "--cuda-graph-trace=node",
        "--capture-range=cudaProfilerApi",
        "--capture-range-end=stop",
        "--sample=none",
        "--cpuctxsw=none",
        f"--output={str(report).replace('%', '%%')}",
    ]


@contextlib.contextmanager
def exported(report: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        export = Path(folder, "export.sqlite")
        command = [
            program(),
            "export",
            "--type=sqlite",
            f"--output={export}",
            str(report.absolute()),
        ]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode or not export.exists():
            said = " ".join((done.stderr or done.stdout).split())[-300:]
            raise TraceError(f"is damaged, or from a newer nsys than this one, which said: {said}")
        yield export


def read(path: Path) -> Timeline:
    try:
        address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            pages, size = (
                database.execute(f"PRAGMA page_{n}").fetchone()[0] for n in ("count", "size")
            )
            if path.stat().st_size < pages * size:
                raise ValueError("its last page is cut short")
            return _read(database)
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise TraceError(f"is truncated or damaged ({error}). Export it again") from None


def _read(database: sqlite3.Connection) -> Timeline:
    tables = {
        row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE type='table'")
    }
    if not tables & {f"{_KIND}KERNEL", f"{_KIND}GRAPH_TRACE"}:
        raise TraceError(
            f"has no kernel table ({_KIND}KERNEL). If it is from Nsight Systems, no kernel ran in "
            "the capture, or it was recorded without --trace=cuda"
        )

    def rows(table: str, *columns: str) -> Iterable[Any]:
        """A column that this version of the export lacks reads as None."""
        if table not in tables:
            return []
        present = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}
        wanted = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns)
        return database.execute(f"SELECT {wanted} FROM {table}")

    strings = {number: str(text) for number, text in rows("StringIds", "id", "value")}
    timeline = TimelineBuilder("Nsight Systems")
    timeline.cards = {int(n): str(name) for n, name in rows("TARGET_INFO_GPU", "id", "name")}
    for (began,) in rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"):
        timeline.clock_start = began
    place = ("start", "end", "deviceId", "streamId", "globalPid")
    for table, column, name_of in (
        ("KERNEL", "demangledName", lambda key: strings.get(key, "kernel")),
        ("GRAPH_TRACE", "graphId", lambda key: f"CUDA graph {key}"),
        ("MEMCPY", "copyKind", lambda key: f"Memcpy {_DIRECTIONS.get(key, '')}"),
        ("MEMSET", "memKind", lambda _: "Memset"),
    ):
        for start, end, device, stream, process, key in rows(_KIND + table, *place, column):
            name, lane = name_of(key), _Stream(stream, process)
            timeline.add(timeline.work(name), *_times(start, end), name, device, lane)
            if process:
                timeline.processes.setdefault(device, set()).add(process >> _THREAD_BITS)
    for table, group, key_column in (
        (f"{_KIND}RUNTIME", timeline.calls, "nameId"),
        ("NVTX_EVENTS", timeline.ranges, "textId"),
    ):
        for start, end, thread, key, text in rows(
            table, "start", "end", "globalTid", key_column, "text"
        ):
            if end is not None:
                process, number = divmod(thread or 0, 1 << _THREAD_BITS)
                name = range_name(str(text or strings.get(key, "")))
                timeline.add(group, *_times(start, end), name, process, f"thread {number}")
    return timeline.build()


def _times(start: Any, end: Any) -> tuple[float, float]:
    """The start and the duration. SQLite lets any column hold NULL or text."""
    try:
        return start, end - start
    except TypeError:
        return math.nan, math.nan
