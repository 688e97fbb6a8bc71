"""Reading a trace of any profiler, recognised by its content."""

import gzip
import re
import zlib
from pathlib import Path

from resnet_jax.errors import InputError
from resnet_jax.gpu import profile_metadata
from resnet_jax.gpu.profile_metadata import ProfileMetadata
from resnet_jax.profiling.timeline import Timeline, TraceError
from resnet_jax.profiling.traces import kineto, nsys

MAX_BYTES = 2**31
"""After decompression or export."""

_SUFFIXES = (".xplane.pb", ".xplane.pb.gz", ".nsys-rep", ".sqlite", ".pt.trace.json", ".json.gz")
_METADATA_ABOVE = 4  # plugins/profile/<date>/<trace>


def locate(path: Path) -> tuple[Path, ProfileMetadata | None, Path]:
    """The trace that `path` is or holds and, if we made it, its metadata and the folder of that."""
    try:
        if path.is_dir():
            path = _newest_in(path)
        if path.name == profile_metadata.FILE and _is_ours(path):
            path = path.parent / profile_metadata.read_metadata(path).trace
            if path.with_suffix(".sqlite").exists():  # its export, which needs no nsys
                path = path.with_suffix(".sqlite")
        for folder in path.resolve().parents[:_METADATA_ABOVE]:
            if _is_ours(folder / profile_metadata.FILE):
                metadata = profile_metadata.read_metadata(folder / profile_metadata.FILE)
                if (folder / metadata.trace).resolve().with_suffix(
                    ""
                ) == path.resolve().with_suffix(""):
                    return path, metadata, folder
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return path, None, path.parent


def read_trace(path: Path, *, by_operation: bool = False) -> Timeline:
    """`by_operation` names the work in JAX's trace after its HLO instructions."""
    try:
        if not path.is_file():
            raise TraceError("is not a file" if path.exists() else "does not exist")
        _require_small(path.stat().st_size)
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"SQLite format 3"):
            return nsys.read(path)
        if path.suffix == ".nsys-rep" and start:
            with nsys.exported(path) as export:
                _require_small(export.stat().st_size)
                return nsys.read(export)
        data = _inflate(path) if start.startswith(b"\x1f\x8b") else path.read_bytes()
        if not data or data.isspace():
            raise TraceError("is empty. The profiler may have been killed before it wrote")
        is_json = data[:4096].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")
        if ".pb" in path.suffixes or (data[:1] == b"\n" and not is_json):
            from resnet_jax.profiling.traces import xplane

            return xplane.read(data, by_operation=by_operation)
        if is_json:
            return kineto.read(data)
        raise TraceError(
            "is not a trace. Give JAX's .xplane.pb, a PyTorch profiler's JSON, or an .nsys-rep or "
            ".sqlite of Nsight Systems"
        )
    except TraceError as error:
        raise InputError(f"{path} {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _is_ours(path: Path) -> bool:
    """Other programs name a file `profile.json` too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"implementation"' in file.read(64)


def _has_events(path: Path) -> bool:
    """A run's other JSON files often lie beside its traces."""
    with path.open("rb") as file:
        return bool(re.search(rb'"(traceEvents|ph)"\s*:', file.read(2**16)))


def _newest_in(folder: Path) -> Path:
    """Of our own profiles, the outermost: a baseline's lies inside."""
    for pattern in (profile_metadata.FILE, *(f"*{suffix}" for suffix in _SUFFIXES), "*.json"):
        found = [path for path in folder.rglob(pattern) if path.is_file()]
        if pattern == profile_metadata.FILE:
            found = list(filter(_is_ours, found))
        if pattern == "*.json":
            found = [path for path in found if path.name != "config.json"]
            found = list(filter(_has_events, found)) or found
        if found:
            return max(found, key=lambda path: (-len(path.parts), path.stat().st_mtime, path))
    raise InputError(f"{folder} holds no trace. Make one with resnet-jax profile.")


def _require_small(size: int) -> None:
    if size > MAX_BYTES:
        raise TraceError(
            f"is over the limit of {MAX_BYTES / 2**30:g} GiB unpacked. Trace fewer steps"
        )


def _inflate(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            size = 0
            while block := file.read(2**22):  # count first, and hold nothing
                _require_small(size := size + len(block))
            file.seek(0)
            return file.read(size)
    except EOFError:
        raise TraceError("is truncated: its gzip stream ends early. Copy it again") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(f"is a damaged gzip file ({error}). Copy it again") from None
