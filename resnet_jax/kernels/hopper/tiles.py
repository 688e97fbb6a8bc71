"""The shape of a fused kernel, and the ways to cut it into tiles that fit a multiprocessor."""

import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from resnet_jax.kernels.hopper.fusions import FUSIONS, WORD_BITS, Fusion, Operands

FEW_INPUTS = 8
"""So few would leave a tile empty, and a perceptron's first layer takes them as a sum."""
PIECE = 64
"""The side of the squares in which a tile's formula is computed: one `wgmma`'s rows."""
SWIZZLE_BYTES = 128
"""The stretch of a factor's row that one step of a matmul takes."""

_SHARED_BYTES = 232_448 - 6 * 1024  # less the barriers, the alignment and the sums' scratch
_REGISTERS_A_MULTIPROCESSOR = 512  # for each thread of one warpgroup
_MOST_REGISTERS = 255
_WORKING_REGISTERS = 56  # addresses and a piece's temporaries, as ptxas reports them
_REGISTERS_A_VECTOR = 6
_BYTES_IN_FLIGHT = 96 * 1024  # three times what an H200's bandwidth and latency ask of each


@dataclass(frozen=True)
class Shape:
    """All that a kernel is compiled for."""

    fusion: str
    dtype: str
    rows: int
    columns: int
    depths: tuple[int, ...] = ()
    addend: bool = False
    other: bool = False
    vectors: int = 0
    masked: bool = False
    left: int = 0
    """The width of `Operands.left`, if the kernel computes one."""
    next_columns: int = 0
    line: int = 0
    """The images' width, if the addend has only a quarter of their pixels."""

    @classmethod
    def of(cls, fusion: Fusion, operands: Operands) -> "Shape":
        first = (*operands.factors, operands.addend)[0]
        columns = (operands.weights if operands.factors else first).shape[1]
        left = 0 if operands.left is None else operands.left.shape[1]
        return cls(
            fusion.name,
            first.dtype.name,
            len(first),
            columns,
            tuple(factor.shape[1] for factor in operands.factors),
            operands.addend is not None,
            operands.other is not None,
            len(operands.vectors),
            operands.mask is not None,
            columns if fusion.gram else left,
            0 if operands.next_weights is None else operands.next_weights.shape[1],
            2 * operands.addend.shape[1] if np.ndim(operands.addend) == 3 else 0,
        )

    def operands(self) -> Operands:
        """As `ShapeDtypeStruct`s."""

        def matrix(columns: int, rows: int = self.rows) -> jax.ShapeDtypeStruct | None:
            return jax.ShapeDtypeStruct((rows, columns), self.dtype) if rows and columns else None

        words = (math.ceil(self.columns / WORD_BITS), self.rows)
        addend = matrix(self.columns * self.addend)
        if self.line:
            quarter = (self.rows // self.line // 2, self.line // 2, self.columns)
            addend = jax.ShapeDtypeStruct(quarter, self.dtype)
        return Operands(
            tuple(matrix(depth) for depth in self.depths),
            matrix(self.columns, sum(self.depths)),
            addend,
            matrix(self.columns * self.other),
            (jax.ShapeDtypeStruct((self.columns,), jnp.float32),) * self.vectors,
            jax.ShapeDtypeStruct(words, jnp.int32) if self.masked else None,
            matrix(self.left_read),
            matrix(self.next_columns, self.columns),
        )

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    @property
    def left_read(self) -> int:
        return 0 if FUSIONS[self.fusion].gram else self.left

    @property
    def plain(self) -> "Shape":
        """Without the matmuls that start from the value."""
        return dataclasses.replace(self, left=0, next_columns=0)

    @property
    def bytes(self) -> int:
        """The least that the kernel moves: each tall matrix once."""
        fusion = FUSIONS[self.fusion]
        matrices = self.addend / (4 if self.line else 1) + self.other + fusion.stores
        width = sum(self.depths) + matrices * self.columns + self.left_read + self.next_columns
        bits = self.columns // 8 * (self.masked + fusion.makes_mask)
        return int(self.rows * (width * self.itemsize + bits))

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * (sum(self.depths) + self.left + self.next_columns)

    def __str__(self) -> str:
        text = f"{self.fusion} {self.rows:,} x "
        if self.depths:
            text += f"{'+'.join(map(str, self.depths))} to "
        extras = {
            "a quarter added" if self.line else "added": self.addend and self.depths,
            f"outer {self.left}": self.left,
            f"then {self.next_columns}": self.next_columns,
        }
        return ", ".join([f"{text}{self.columns}", *(extra for extra in extras if extras[extra])])


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    warpgroups: int
    """Of one multiprocessor. Each has its own tiles, so one computes while another waits."""
    stages: int
    """Buffers for the steps of a matmul."""
    side_stages: int
    """Buffers for the tiles that the formula reads."""
    resident: bool = True
    """The weights are loaded once, and not with every tile."""


def takes_a_quarter(addend: Any, pixels: tuple[int, ...]) -> bool:
    """Whether a kernel adds it as it is. A matmul spreads it, which in TF32 would round it."""
    even, rows = all(side % 2 == 0 for side in pixels[1:]), math.prod(pixels)
    return even and addend.dtype.itemsize == 2 and rows >= 4 * PIECE and rows % 32 == 0


def fits_perceptron(inputs: int, width: int, depth: int, rows: int) -> bool:
    """That kernel does a whole tile's work for any size. Deeper, it runs out of registers."""
    sides = all(PIECE <= side <= 2 * PIECE for side in (width, rows))
    return sides and width % 2 == 0 and inputs <= 2 * PIECE and 2 <= depth <= 4


def refusal(shape: Shape) -> str | None:
    """Why no tiles take this shape."""
    if shape.dtype not in ("bfloat16", "float16", "float32"):
        return f"the tensor cores have no {shape.dtype}"
    if any(width % PIECE for width in (shape.columns, *shape.depths, shape.left)):
        return f"the channels are not a multiple of {PIECE}"
    if shape.rows < PIECE or shape.rows % 8:
        return f"the rows are fewer than {PIECE}, or not a multiple of 8"
    return None


def fits(shape: Shape, tiles: Tiles) -> bool:
    pairs = zip(vars(tiles).values(), _choices(shape), strict=True)
    if refusal(shape) or any(value not in values for value, values in pairs):
        return False
    if shape.rows < tiles.rows or shape.columns % tiles.columns:
        return False
    if min(shape.line, tiles.rows) // 2 > PIECE - 8:  # a tile's part of a quarter addend
        return False
    if shape.line and shape.left:  # measured slower than apart
        return False
    whole_rows = tiles.columns == shape.columns
    # A last tile that overlaps the one before would count twice, and TF32 cannot be transposed.
    if shape.left and (shape.rows % tiles.rows or shape.itemsize > 2):
        return False
    if shape.left and FUSIONS[shape.fusion].gram and not whole_rows:
        return False
    if shape.next_columns and (shape.next_columns % PIECE or not whole_rows):
        return False
    allowed = min(_MOST_REGISTERS, _REGISTERS_A_MULTIPROCESSOR // tiles.warpgroups // 8 * 8)
    return _registers(shape, tiles) <= allowed and _shared_bytes(shape, tiles) <= _SHARED_BYTES


@functools.cache
def candidates(shape: Shape) -> list[Tiles]:
    """The tiles that fit, each at its deepest useful buffering. The likeliest comes first."""
    best: dict[tuple[int, int, int, bool], Tiles] = {}
    for choice in itertools.product(*_choices(shape)):
        if fits(shape, tiles := Tiles(*choice)):
            key = (tiles.rows, tiles.columns, tiles.warpgroups, tiles.resident)
            best[key] = max(best.get(key, tiles), tiles, key=lambda t: _lookahead(shape, t))
    return sorted(best.values(), key=lambda tiles: _cost(shape, tiles))


def _choices(shape: Shape) -> tuple[tuple[Any, ...], ...]:
    """For each field of `Tiles`."""
    sides = shape.addend or shape.other or shape.masked or shape.left_read
    return (
        (64, 128),
        (64, 128, 256),
        (1, 2, 3, 4),
        (2, 3, 4, 6, 8) if shape.depths else (0,),
        (1, 2, 3, 4) if sides else (0,),
        (True, False) if shape.depths else (True,),
    )


def _registers(shape: Shape, tiles: Tiles) -> int:
    """A thread's. An accumulator or a running sum spreads over the warpgroup's 128 threads."""
    accumulator = tiles.rows * max(tiles.columns * bool(shape.depths), shape.next_columns)
    sums = PIECE * (tiles.columns * len(FUSIONS[shape.fusion].terms) + 2 * shape.next_columns)
    held = (accumulator + sums + shape.left * tiles.columns) // 128
    held += tiles.rows * 3 // 4 * bool(shape.line)  # the matrix that spreads a quarter addend
    return held + _REGISTERS_A_VECTOR * shape.vectors + _WORKING_REGISTERS


def _step_bytes(tiles: Tiles) -> int:
    return SWIZZLE_BYTES * (tiles.rows + tiles.columns * (not tiles.resident))


def _side_bytes(shape: Shape, tiles: Tiles) -> int:
    width = (shape.addend + shape.other) * tiles.columns + shape.left_read
    return tiles.rows * (width * shape.itemsize + tiles.columns // 8 * shape.masked)


def _shared_bytes(shape: Shape, tiles: Tiles) -> int:
    weights = tiles.columns * (sum(shape.depths) * tiles.resident + shape.next_columns)
    outputs = tiles.rows * (tiles.columns * FUSIONS[shape.fusion].stores + shape.next_columns)
    own = tiles.stages * _step_bytes(tiles) + tiles.side_stages * _side_bytes(shape, tiles)
    shared = weights * shape.itemsize + 4 * shape.vectors * tiles.columns
    return shared + tiles.warpgroups * (own + outputs * shape.itemsize)


def _lookahead(shape: Shape, tiles: Tiles) -> tuple[float, int]:
    """The bytes in flight, as far as the shallower of the two queues allows; then the fewest."""
    steps = sum(shape.depths) * shape.itemsize // SWIZZLE_BYTES
    side = _side_bytes(shape, tiles)
    ahead = [tiles.stages / steps] if steps else []
    ahead += [tiles.side_stages] if side else []
    flight = min(ahead) * (steps * SWIZZLE_BYTES * tiles.rows + side) * tiles.warpgroups
    return min(flight, 2 * _BYTES_IN_FLIGHT), -_shared_bytes(shape, tiles)


def _cost(shape: Shape, tiles: Tiles) -> float:
    """A guess at the microseconds, which only orders the candidates. Fitted to an H200's times."""
    starved = max(1, _BYTES_IN_FLIGHT / _lookahead(shape, tiles)[0]) ** 0.1
    limits = [starved * shape.bytes / 4e6]
    if steps := sum(shape.depths) * shape.itemsize // SWIZZLE_BYTES:
        # Shared memory feeds a narrow tile's tensor cores too slowly, more so while weights arrive.
        feeding = 22 / tiles.columns + 19 / tiles.rows * (not tiles.resident)
        limits.append(shape.flops * shape.itemsize / 16e8 * (1 + feeding))
        limits.append(shape.rows * shape.columns / tiles.columns / 1e4 * bool(shape.line))
        pieces = tiles.rows * tiles.columns / PIECE**2
        one_tile = steps * (0.05 + 0.73 / (tiles.stages - 1)) + 0.4 * pieces
        count = shape.rows * shape.columns / (tiles.rows * tiles.columns)
        limits.append(one_tile * count / (132 * tiles.warpgroups))
    last_sums = 0.009 * len(FUSIONS[shape.fusion].terms) * tiles.columns * tiles.warpgroups
    return sum(limit**3 for limit in limits) ** (1 / 3) + last_sums
