"""What a card says of itself at one moment, whoever made it."""

from dataclasses import dataclass

POWER_CAP = "power cap"
CLOCK_SETTING = "clock setting"
HEAT = "heat"
HARDWARE_SLOWDOWN = "hardware slowdown"
OVERHEATING = "overheating"
POWER_BRAKE = "power brake"


@dataclass(frozen=True)
class Reading:
    """None is what could not be read."""

    driver: str | None = None
    partition: str | None = None
    """AMD's mode, if it divides the card."""
    memory_total_mib: float | None = None
    memory_used_mib: float | None = None
    util_percent: float | None = None
    clock_mhz: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    temperature_c: float | None = None
    slowdown_temperature_c: float | None = None
    throttles: tuple[str, ...] | None = None
    """What holds the clocks down, by the names above."""
    ecc_corrected: int | None = None
    """Since the driver was loaded, like `ecc_uncorrected`."""
    ecc_uncorrected: int | None = None
    remapped: int | None = None
    """Rows of memory replaced by spares; on older cards and AMD's, pages retired."""
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    pcie_generation: int | None = None
    pcie_max_generation: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    processes: int | None = None
    """With this one. A count, since a container's process ids are not the driver's."""
