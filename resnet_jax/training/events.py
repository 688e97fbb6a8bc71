"""TensorBoard's event files. Not through tensorboardX, which imports PyTorch where it finds it."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

_HEAD, _CHECKSUM = struct.Struct("<QI"), 4


class Scalars(NamedTuple):
    when: float
    step: int
    values: dict[str, float]


def header(when: float) -> bytes:
    return _record(wall_time=when, file_version="brain.Event:2")


def encode(scalars: Scalars) -> bytes:
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars.values.items()]
    return _record(wall_time=scalars.when, step=scalars.step, summary={"value": values})


def read(path: Path) -> Iterator[tuple[Scalars, bytes]]:
    """Each with its record, up to the first that a kill or a full disk cut short."""
    data, start = path.read_bytes(), 0
    while (body := start + _HEAD.size) < len(data):
        length, _ = _HEAD.unpack_from(data, start)
        if not length or (end := body + length + _CHECKSUM) > len(data):
            return
        try:
            event = Event.FromString(data[body : body + length])
        except DecodeError:
            return
        if values := {value.tag: value.simple_value for value in event.summary.value}:
            yield Scalars(event.wall_time, event.step, values), data[start:end]
        start = end


def _record(**fields: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(Event(**fields).SerializeToString())
    return record.getvalue()
