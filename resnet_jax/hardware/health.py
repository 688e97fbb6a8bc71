"""Judging a card by its sensors. What could not be read is not checked."""

from collections.abc import Callable

from resnet_jax.gpu import sensors
from resnet_jax.gpu.sensors import Reading
from resnet_jax.hardware.record import Verdict

Judgement = tuple[Verdict, str] | None

_NEAR_SLOWDOWN_C = 5
_GRAVE = {sensors.HARDWARE_SLOWDOWN, sensors.OVERHEATING, sensors.POWER_BRAKE}


def _ecc(card: Reading) -> Judgement:
    if card.ecc_uncorrected:
        return "fail", f"{card.ecc_uncorrected:,} uncorrected since the driver was loaded"
    if card.ecc_corrected:
        return "warn", f"{card.ecc_corrected:,} corrected since the driver was loaded"
    return None if None in (card.ecc_corrected, card.ecc_uncorrected) else ("pass", "none")


def _remapping(card: Reading) -> Judgement:
    if card.remap_failed:
        return "fail", "bad memory could not be replaced; the card needs service"
    if card.remap_pending:
        return "fail", "bad memory is waiting to be replaced; reset the card"
    if card.remapped:
        return "warn", f"{card.remapped:,} replaced by spares or retired"
    return None if card.remapped is None else ("pass", "none")


def _throttling(card: Reading) -> Judgement:
    if card.throttles is None:
        return None
    causes = [cause for cause in card.throttles if cause != sensors.POWER_CAP]
    if causes:
        status: Verdict = "fail" if _GRAVE.intersection(causes) else "warn"
        return status, f"the clocks were held down by: {', '.join(causes)}"
    return "pass", "only the power cap, as is usual under load" if card.throttles else "none"


def _temperature(card: Reading) -> Judgement:
    if card.temperature_c is None:
        return None
    now, limit = card.temperature_c, card.slowdown_temperature_c
    if not limit:
        return "not checked", f"{now:.0f} C, but the card gives no limit"
    status: Verdict = (
        "pass" if now < limit - _NEAR_SLOWDOWN_C else "warn" if now < limit else "fail"
    )
    return status, f"{now:.0f} C, and the card slows down at {limit:.0f} C"


def _power(card: Reading) -> Judgement:
    limit, default = card.power_limit_w, card.default_power_limit_w
    if not (limit and default):
        return None
    if limit < 0.99 * default:
        return "warn", f"the limit is {limit:.0f} W, below the card's {default:.0f} W"
    return "pass", f"the limit is {limit:.0f} W, and the card's is {default:.0f} W"


def _link(card: Reading) -> Judgement:
    pairs = {
        "generation": (card.pcie_generation, card.pcie_max_generation),
        "width": (card.pcie_width, card.pcie_max_width),
    }
    known = {name: (now, most) for name, (now, most) in pairs.items() if now and most}
    text = ", ".join(f"{name} {now} of {most}" for name, (now, most) in known.items())
    if any(now < most for now, most in known.values()):
        return "warn", f"{text} under load; check the slot and the riser"
    return ("pass", text) if len(known) == len(pairs) else None


def _processes(card: Reading) -> Judgement:
    if card.processes is None:
        return None
    if card.processes == 0:
        return "not checked", "not even this process is listed, as happens in a container"
    if card.processes > 1:
        return "warn", f"{card.processes - 1} besides this one, so the figures may be low"
    return "pass", "none"


CHECKS: dict[str, Callable[[Reading], Judgement]] = {
    "ECC errors": _ecc,
    "remapped rows": _remapping,
    "throttling": _throttling,
    "temperature": _temperature,
    "power": _power,
    "PCIe link": _link,
    "other processes": _processes,
}
