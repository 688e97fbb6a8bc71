"""What `resnet-jax tune` measured on a card, and the choices that follow from it."""

import contextlib
import dataclasses
import logging
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import jax
import msgspec

from resnet_jax.errors import InputError, refuse_newer
from resnet_jax.kernels.hopper.tiles import Shape, Tiles, candidates, fits
from resnet_jax.storage import paths

FORMAT_VERSION = 1
VARIABLE = "RESNET_JAX_TILES"
"""Names the one table to use, in place of the package's and the cache's. `none` is no table, and
leaves the kernels to `model.kernels=hopper`."""

_SHIPPED = Path(__file__).with_name("tables")
_NEAR = math.log(2.5)  # a measurement speaks for sizes within this factor of its own
# Timed alone, a Mosaic kernel pays this much more for its launch than XLA's. A step hides it.
_HIDDEN_MS = 0.005
_LARGEST_FILE = 2**24

log = logging.getLogger(__name__)


class DamagedTableError(InputError):
    pass


@dataclass(frozen=True)
class KernelTime:
    shape: Shape
    tiles: Tiles | None
    """The fastest of those that gave the right answer."""
    kernel_ms: float | None
    other_ms: float
    """Through XLA or, for a shape with follow-on matmuls, taken apart."""

    @property
    def winner(self) -> Tiles | None:
        hidden = _HIDDEN_MS if self.shape == self.shape.plain else 0
        return self.tiles if self.kernel_ms and self.kernel_ms - hidden < self.other_ms else None

    @property
    def best_ms(self) -> float:
        return min(self.kernel_ms or self.other_ms, self.other_ms)


@dataclass(frozen=True)
class Attempt:
    shape: Shape
    tiles: Tiles


@dataclass(frozen=True)
class Work:
    """What decides whether a whole step gains from the kernels."""

    network: str
    precision: str
    small: bool
    """Bound by its launches."""
    elements: int
    """In the first stage, on one device."""


@dataclass(frozen=True)
class StepTime:
    work: Work
    hopper_ms: float
    xla_ms: float

    @property
    def kernels_win(self) -> bool:
        return self.hopper_ms < self.xla_ms


@dataclass(frozen=True)
class TileTable:
    card: str = ""
    """Empty if nothing has been measured."""
    passes: tuple[KernelTime, ...] = ()
    """One for each fused kernel."""
    steps: tuple[StepTime, ...] = ()
    crashed: tuple[Attempt, ...] = ()
    date: str = ""
    jax: str = ""
    format_version: int = FORMAT_VERSION

    def measured(self, shape: Shape, within: float = _NEAR) -> KernelTime | None:
        same = (p for p in self.passes if p.shape.fusion == shape.fusion)  # a quick first sieve
        alike = [p for p in same if _kind(p.shape) == _kind(shape)]
        nearest = _nearest([p.shape.rows for p in alike], shape.rows, within)
        return None if nearest is None else alike[nearest]

    def choose(self, shape: Shape) -> Tiles | None:
        """The measured winner; or, with nothing measured near, the likeliest tiles.

        The best tiles depend on the rows. Whether a follow-on matmul pays does not.
        """
        nearest = self.measured(shape, _NEAR if shape == shape.plain else math.inf)
        if nearest and not nearest.winner:
            return None
        if (near := self.measured(shape)) and near.winner and fits(shape, near.winner):
            return near.winner
        likeliest = next(iter(candidates(shape)), None)
        alone = likeliest and likeliest.warpgroups == 1  # it has nothing to overlap its waits with
        return None if alone and shape != shape.plain else likeliest

    def verdict(self, work: Work) -> StepTime | None:
        alike = [
            s for s in self.steps if dataclasses.replace(s.work, elements=work.elements) == work
        ]
        nearest = _nearest([s.work.elements for s in alike], work.elements)
        return None if nearest is None else alike[nearest]

    def updated(self, newer: "TileTable") -> "TileTable":
        passes = {p.shape: p for p in (*self.passes, *newer.passes)}
        steps = {s.work: s for s in (*self.steps, *newer.steps)}
        return dataclasses.replace(
            newer, passes=tuple(passes.values()), steps=tuple(steps.values())
        )


def cached_path(card: str) -> Path:
    return paths.cache_root() / "tiles" / _file_name(card)


def turned_off() -> bool:
    return os.environ.get(VARIABLE) == "none"


def load_table(card: str) -> TileTable:
    """The package's measurements of this card, or of another Hopper, under the user's own."""
    if chosen := os.environ.get(VARIABLE):
        return TileTable() if turned_off() else read_table(Path(chosen))
    shipped = sorted(
        _SHIPPED.glob("*.json"), key=lambda path: (path.name != _file_name(card), path)
    )
    table = _for_this_jax(read_table(shipped[0])) if shipped else TileTable()
    if (own := cached_path(card)).exists():
        try:
            return table.updated(_for_this_jax(read_table(own)))
        except DamagedTableError as error:
            with contextlib.suppress(OSError):
                own.unlink()
            log.warning(f"{error} It is dropped from the cache: resnet-jax tune measures again.")
        except InputError as error:
            log.warning(f"{error} Going on without it.")
    return table


def read_table(path: Path) -> TileTable:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is larger than a table of tiles can be (16 MiB).")
        version = msgspec.json.decode(data := path.read_bytes(), type=_Header).format_version
        refuse_newer(path, version, FORMAT_VERSION)
        return msgspec.json.decode(data, type=TileTable)
    except OSError as error:
        raise InputError(f"Cannot read the tiles in {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DamagedTableError(f"{path} is not a table of tiles ({error}).") from None


def write_table(table: TileTable, path: Path) -> None:
    """A measurement to a line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = msgspec.json.encode(table).decode()
    paths.write_text(path, re.sub(r'(?=\{"(shape|work)")', "\n", text) + "\n")


@dataclass(frozen=True)
class _Header:
    card: str
    passes: list[msgspec.Raw]
    format_version: int


def _for_this_jax(table: TileTable) -> TileTable:
    """Which of two steps is faster depends on XLA's version, and the best tiles hardly do."""
    same = table.jax.split(".")[:2] == jax.__version__.split(".")[:2]
    return table if same else dataclasses.replace(table, steps=())


def _kind(shape: Shape) -> Shape:
    """Without its size."""
    return dataclasses.replace(shape, rows=0, line=bool(shape.line))


def _file_name(card: str) -> str:
    return f"{re.sub(r'[^a-z0-9]+', '-', card.lower()).strip('-')}.json"


def _nearest(sizes: Iterable[int], size: int, within: float = _NEAR) -> int | None:
    distances = [abs(math.log(max(other, 1) / size)) for other in sizes]
    return distances.index(min(distances)) if distances and min(distances) <= within else None
