"""How large each measurement is."""

from dataclasses import dataclass
from typing import Any

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class ProbePlan:
    matmul_size: int
    linpack_sizes: tuple[int, ...]
    array_bytes: tuple[int, ...]
    """The last is the one that no cache can hold."""
    transfer_bytes: tuple[int, ...]
    message_bytes: tuple[int, ...]
    load_seconds: float
    """Without `--burn`."""
    pattern_bytes: int
    """At most."""
    round_seconds: float = 0.04
    repeats: int = 200
    """The most times that one program repeats its operation."""


def plan_for(device: Any) -> ProbePlan:
    if device.platform == "cpu":
        return ProbePlan(
            matmul_size=512,
            linpack_sizes=(512, 1024),
            array_bytes=(MIB, 64 * MIB),
            transfer_bytes=(MIB, 16 * MIB),
            message_bytes=(4 * KIB, MIB),
            load_seconds=0.5,
            pattern_bytes=64 * MIB,
            repeats=20,
        )
    memory = (device.memory_stats() or {}).get("bytes_limit") or 4 * GIB
    # Three arrays of 2 GiB are 100 times an H200's L2, and 24 times an MI300X's last cache.
    largest = min(2 * GIB, 2 ** (memory // 5).bit_length() // 2)
    return ProbePlan(
        matmul_size=8192,
        # The matrix, its factors, and as much again to spare.
        linpack_sizes=tuple(n for n in (4096, 8192, 16_384, 32_768) if 4 * 8 * n * n <= memory),
        array_bytes=(*(size * MIB for size in (1, 8, 64, 256) if size * MIB < largest), largest),
        transfer_bytes=(64 * KIB, 4 * MIB, 256 * MIB),
        message_bytes=(4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB),
        load_seconds=4,
        pattern_bytes=int(0.97 * memory) - GIB,  # the load's matrices need the rest
    )
