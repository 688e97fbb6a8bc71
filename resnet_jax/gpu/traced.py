"""Keeping traced programs between runs, as `jax.export` serialises them.

JAX's compile cache is keyed by the traced program, so on its own it saves none of the tracing,
which is most of a second start. The key here is made of what the tracing depends on.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import msgspec

from resnet_jax.gpu import wheels
from resnet_jax.gpu.patches import as_loaded
from resnet_jax.storage import paths

CACHE_BYTES = 2**28
PTX_TARGET = "__gpu$xla.gpu.ptx"

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "ml-dtypes")
_VARIABLE = re.compile("FLAX_|MOSAIC_GPU_(?!.*(PATH|ROOT))")
# Named now, since importing Pallas adds options of its own. Those left out say where things are.
_OPTIONS = sorted(n for n in jax.config.values if not re.search("cache|visible|dump|export", n))

T = TypeVar("T")


def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(p for kind in ("py", "cu", "cuh") for p in _PACKAGE.rglob(f"*.{kind}")):
        with contextlib.suppress(OSError):  # an editor's lock file is a link to nowhere
            digest.update(bytes(path.relative_to(_PACKAGE)) + path.read_bytes())
    return digest.hexdigest()


SOURCE = source_digest()
"""Of the code that this process runs. An editable install may change under it."""


def program(build: Callable[[], Any], arguments: Any, device: Any, *parts: Any) -> Any:
    """The function that `build` gives, for `jax.jit` with such `arguments`. It returns leaves.

    `parts` are all else that it depends on, and their `repr` must tell any two apart.
    """
    leaves, structure = jax.tree.flatten(arguments)
    placed = [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves]
    key = (*parts, str(structure), placed, device.device_kind, device.client.platform_version)

    def trace() -> bytes:
        function = build()
        flat = jax.jit(lambda *x: jax.tree.leaves(function(*jax.tree.unflatten(structure, x))))
        return serialised(flat, leaves, _platform(device))

    # Read back even when it is new, so that the compile cache sees the same program at each start.
    exported = jax.export.deserialize(bytearray(_kept(key, build, trace)))
    return lambda *arguments: exported.call(*jax.tree.leaves(arguments))


def value(kind: type[T], compute: Callable[[], T], *parts: Any) -> T:
    """What `compute` gave under the same code, libraries and `parts`. It is kept as JSON."""
    data = _kept(parts, compute, lambda: msgspec.json.encode(compute()))
    return msgspec.json.decode(data, type=kind)


def serialised(jitted: Any, arguments: Any, platform: str) -> bytes:
    # Only this very JAX reads it, so it gets the lowering that `jit` would use, and no older one.
    jax.config.update("jax_export_ignore_forward_compatibility", True)
    ours = [jax.export.DisabledSafetyCheck.custom_call(PTX_TARGET)]
    export = jax.export.export(jitted, platforms=[platform], disabled_checks=ours)
    return bytes(export(*arguments).serialize())


def _platform(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def _kept(parts: Any, code: Callable[[], Any], make: Callable[[], bytes]) -> bytes:
    """A damaged entry fails zlib's checksum, and is made again. So is one that cannot be read."""
    if (loaded := as_loaded(code)) is None:
        return make()
    path = paths.cache_root() / "traced" / f"{_key((parts, loaded))}.z"
    with contextlib.suppress(OSError, zlib.error):
        data = zlib.decompress(path.read_bytes())
        with contextlib.suppress(OSError):
            os.utime(path)
        return data
    data = make()
    if source_digest() == SOURCE:
        with contextlib.suppress(OSError):  # the compile cache warns of such a folder
            path.parent.mkdir(parents=True, exist_ok=True)
            paths.write_bytes(path, zlib.compress(data, 1))
            _prune(path.parent)
    return data


def _key(parts: Any) -> str:
    options = [jax.config.values[name] for name in _OPTIONS]
    variables = sorted(item for item in os.environ.items() if _VARIABLE.match(item[0]))
    return hashlib.sha256(
        repr((SOURCE, _versions(), options, variables, parts)).encode()
    ).hexdigest()


@functools.cache
def _versions() -> list[str]:
    """NVRTC's too, since a program holds the PTX that it made."""
    nvrtc = [version for name, version in wheels.nvidia_versions().items() if "nvrtc" in name]
    return [sys.version, *map(importlib.metadata.version, _LIBRARIES), *nvrtc]


def _prune(folder: Path) -> None:
    """Those that have gone unused for longest."""
    total = 0
    for path in sorted(folder.glob("*.z"), key=os.path.getmtime, reverse=True):
        if (total := total + path.stat().st_size) > CACHE_BYTES:
            path.unlink()
