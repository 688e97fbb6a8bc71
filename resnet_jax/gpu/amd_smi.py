"""An AMD card's sensors, through ROCm's `amdsmi` package. It only reads."""

import contextlib
import ctypes
import io
import os
from typing import Any

from resnet_jax.gpu import sensors

_THROTTLES = {
    "active_ppt_pwr": sensors.POWER_CAP,
    "active_socket_thrm": sensors.HEAT,
    "active_vr_thrm": sensors.HEAT,
    "active_hbm_thrm": sensors.HEAT,
    "active_prochot_thrm": sensors.OVERHEATING,
}
_PCIE_GENERATIONS = {2500: 1, 5000: 2, 8000: 3, 16_000: 4, 32_000: 5, 64_000: 6}  # by MT/s


def bus_id(ordinal: int) -> str:
    """The SMI ignores `HIP_VISIBLE_DEVICES`, and has its own order."""
    place = ctypes.create_string_buffer(32)
    try:
        hip = ctypes.CDLL("libamdhip64.so.7")
    except OSError:
        hip = ctypes.CDLL(f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/lib/libamdhip64.so")
    hip.hipDeviceGetPCIBusId(place, 32, ordinal)
    return place.value.decode()


def readers(place: str) -> sensors.Readers:
    """For a value that it lacks, the SMI gives "N/A"."""
    with contextlib.redirect_stdout(io.StringIO()):  # without its library, it prints advice there
        import amdsmi as smi
    smi.amdsmi_init()
    card = smi.amdsmi_get_processor_handle_from_bdf(place)

    def temperature(metric: Any) -> float:
        return smi.amdsmi_get_temp_metric(card, smi.AmdSmiTemperatureType.HOTSPOT, metric)

    def power() -> Any:
        watts = smi.amdsmi_get_power_info(card)  # an MI300 has the first, and an MI200 the second
        now = watts["current_socket_power"]
        return watts["average_socket_power"] if now == "N/A" else now

    def throttles() -> tuple[str, ...] | None:
        status = smi.amdsmi_get_violation_status(card)
        if all(status[key] == "N/A" for key in _THROTTLES):
            return None
        return tuple({name: 0 for key, name in _THROTTLES.items() if status[key] not in (0, "N/A")})

    def bad_pages() -> list[int]:
        return [page["status"] for page in smi.amdsmi_get_gpu_bad_page_info(card)]

    def link(part: str, key: str) -> Any:
        return smi.amdsmi_get_pcie_info(card)[f"pcie_{part}"][key]

    def partition() -> str | None:
        mode = smi.amdsmi_get_gpu_compute_partition(card)
        return mode if mode in ("DPX", "TPX", "QPX", "CPX") else None

    return {
        "driver": lambda: smi.amdsmi_get_gpu_driver_info(card)["driver_version"],
        "partition": partition,
        "memory_total_mib": lambda: smi.amdsmi_get_gpu_vram_usage(card)["vram_total"],
        "memory_used_mib": lambda: smi.amdsmi_get_gpu_vram_usage(card)["vram_used"],
        "util_percent": lambda: smi.amdsmi_get_gpu_activity(card)["gfx_activity"],
        "clock_mhz": lambda: smi.amdsmi_get_clock_info(card, smi.AmdSmiClkType.GFX)["clk"],
        "power_w": power,
        # The second die of an MI250X reports 0: the first holds the module's limit.
        "power_limit_w": lambda: smi.amdsmi_get_power_cap_info(card)["power_cap"] / 1e6 or None,
        "default_power_limit_w": lambda: (
            smi.amdsmi_get_power_cap_info(card)["default_power_cap"] / 1e6 or None
        ),
        "temperature_c": lambda: temperature(smi.AmdSmiTemperatureMetric.CURRENT),
        "slowdown_temperature_c": lambda: temperature(smi.AmdSmiTemperatureMetric.CRITICAL),
        "throttles": throttles,
        "ecc_corrected": lambda: smi.amdsmi_get_gpu_total_ecc_count(card)["correctable_count"],
        "ecc_uncorrected": lambda: smi.amdsmi_get_gpu_total_ecc_count(card)["uncorrectable_count"],
        "remapped": lambda: len(bad_pages()),
        "remap_pending": lambda: smi.AmdSmiMemoryPageStatus.PENDING in bad_pages(),
        "remap_failed": lambda: smi.AmdSmiMemoryPageStatus.UNRESERVABLE in bad_pages(),
        "pcie_generation": lambda: _PCIE_GENERATIONS.get(link("metric", "pcie_speed")),
        "pcie_max_generation": lambda: _PCIE_GENERATIONS.get(link("static", "max_pcie_speed")),
        "pcie_width": lambda: link("metric", "pcie_width"),
        "pcie_max_width": lambda: link("static", "max_pcie_width"),
        "processes": lambda: len({p["pid"] for p in smi.amdsmi_get_gpu_process_list(card)}),
    }
