"""The PyTorch profiler's JSON, from NVIDIA and AMD cards."""

import contextlib
import json
import math
import re
import statistics
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeGuard

import msgspec

from resnet_jax.profiling.timeline import Timeline, TimelineBuilder, TraceError, range_name

_Id = int | str | None
_FAULTS = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)
_START = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(rb'\}\s*(,)\s*(?=\{\s*"(?:ph|name|cat|ts|dur|pid|tid|id|args)"\s*:)')
_END = re.compile(rb'\}\s*\]\s*(,\s*"|\}?\s*\Z)')
_PHASE = re.compile(rb'"ph"\s*:')


class _Arguments(msgspec.Struct, gc=False):
    device: Any = None


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: Any = ""
    name: Any = ""
    ts: float | None = None
    dur: float | None = None
    pid: _Id = None
    tid: _Id = None
    args: _Arguments | list[Any] | None = None


class _Card(msgspec.Struct):
    id: int = 0
    name: str = ""


class _Process(msgspec.Struct):
    rank: int | None = None


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]
    device_properties: list[_Card] = []
    distributed_info: _Process | None = None
    base_time_nanoseconds: float = 0


def read(data: bytes) -> Timeline:
    timeline = TimelineBuilder("PyTorch profiler")
    trace, timeline.unreadable = _decode(data.removeprefix(b"\xef\xbb\xbf"))
    timeline.cards = {card.id: card.name for card in trace.device_properties}
    timeline.rank = trace.distributed_info.rank if trace.distributed_info else None
    # The capitalised categories are those before PyTorch 1.12.
    on_device = {"kernel": timeline.kernels}
    on_device |= dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), timeline.copies)
    on_host = dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), timeline.calls)
    on_host |= dict.fromkeys(("cpu_op", "user_annotation", "operator"), timeline.ranges)

    events = [event for event in trace.trace_events if event.ph == "X"]
    # Nanoseconds since 1970 are too many for a float.
    some = [e.ts for e in events[:: len(events) // 100 + 1] if e.ts and math.isfinite(e.ts)]
    origin, known = statistics.median_low(some or [0]), 0
    timeline.zero = -1000 * origin
    timeline.clock_start = trace.base_time_nanoseconds + 1000 * origin
    for event in events:
        category, arguments = str(event.cat).lower(), event.args
        start = math.nan if event.ts is None else 1000 * (event.ts - origin)
        duration = math.nan if event.dur is None else 1000 * event.dur
        if (group := on_device.get(category)) is not None:
            device = next(
                (n for n in (getattr(arguments, "device", None), event.pid) if _is_number(n)), 0
            )
            name = str(event.name)
            group = timeline.work(name) if category == "kernel" else group
            timeline.add(group, start, duration, name, device, f"stream {event.tid}")
        elif (group := on_host.get(category)) is not None:
            timeline.add(
                group, start, duration, range_name(str(event.name)), 0, f"thread {event.tid}"
            )
        known += group is not None
    if not known:
        raise TraceError(
            "holds no event of the PyTorch profiler. If it is JAX's, give the .xplane.pb beside it"
        )
    return timeline.build()


def _is_number(value: Any) -> TypeGuard[int]:
    return isinstance(value, int) and abs(value) < 2**31


def _decode(data: bytes) -> tuple[_Trace, int]:
    """Also the number of events that could not be read."""
    try:
        if data[:4096].lstrip().startswith(b"["):
            return _Trace(msgspec.json.decode(data, type=list[_Event], strict=False)), 0
        return msgspec.json.decode(data, type=_Trace, strict=False), 0
    except RecursionError:
        raise TraceError("is nested over 1,000 levels deep, which no trace is") from None
    except _FAULTS as error:
        if "truncated" in str(error):
            raise _truncated() from None
        trace, unreadable = _decode_each_event(data)
        if trace.trace_events:
            return trace, unreadable
        if isinstance(error, msgspec.ValidationError):
            raise TraceError(f"is JSON, but not a PyTorch profiler's trace: {error}") from None
        raise TraceError(f"is damaged, or not a trace: {error}") from None


def _decode_each_event(data: bytes) -> tuple[_Trace, int]:
    """The profiler writes names as it finds them, with any quotes, backslashes and bytes."""
    trace, unreadable = _Trace([]), 0
    # Zeros are a lost block of the file, with any number of events.
    if not (start := _START.search(data)) or bytes(16) in data:
        return trace, unreadable
    decoder = msgspec.json.Decoder(_Event, strict=False)

    def add(text: bytes) -> bool:
        with contextlib.suppress(*_FAULTS):
            trace.trace_events.append(decoder.decode(text))
            return True
        return False

    texts = _event_texts(data, start.end())
    last = next(texts)
    for text in texts:
        unreadable += not add(last)
        last = text
    ends = list(islice(_END.finditer(last), 100))  # the fields after the events are in it too
    if not (ends and last.rstrip().endswith((b"}", b"]"))):
        raise _truncated()
    unreadable += not any(add(last[: end.start() + 1]) for end in ends)

    around = (data[: start.start()] + last).decode(errors="replace")
    for field in msgspec.structs.fields(_Trace)[1:]:
        if key := re.search(rf'"{field.encode_name}"\s*:\s*', around):
            with contextlib.suppress(ValueError, *_FAULTS):
                value = json.JSONDecoder().raw_decode(around, key.end())[0]
                setattr(trace, field.name, msgspec.convert(value, field.type))
    return trace, unreadable


def _event_texts(data: bytes, start: int) -> Iterator[bytes]:
    """Cut before each object that has a phase, as every event does."""
    commas = [match.start(1) for match in _BETWEEN.finditer(data, start)]
    for comma, following in zip(commas, [*commas[1:], len(data)], strict=False):
        if _PHASE.search(data, comma, following):
            yield data[start:comma]
            start = comma + 1
    yield data[start:]


def _truncated() -> TraceError:
    return TraceError("is truncated: its JSON ends early. Export or copy it again")
