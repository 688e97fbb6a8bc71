"""An NVIDIA card's sensors, through NVML. It only reads."""

import ctypes
from typing import Any

import pynvml

from resnet_jax.gpu import sensors

_THROTTLES = {  # nvmlClocksEventReason*; the others mean idle, or a display
    0x02: sensors.CLOCK_SETTING,
    0x04: sensors.POWER_CAP,
    0x08: sensors.HARDWARE_SLOWDOWN,
    0x20: sensors.HEAT,
    0x40: sensors.OVERHEATING,
    0x80: sensors.POWER_BRAKE,
}


def bus_id(ordinal: int) -> str:
    """NVML ignores `CUDA_VISIBLE_DEVICES`, and has its own order."""
    place = ctypes.create_string_buffer(32)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetPCIBusId(place, 32, ordinal)
    return place.value.decode()


def readers(place: str) -> sensors.Readers:
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByPciBusId(place)

    def ecc(kind: int) -> int:
        return pynvml.nvmlDeviceGetTotalEccErrors(card, kind, pynvml.NVML_VOLATILE_ECC)

    def throttles() -> tuple[str, ...]:
        mask = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
        return tuple(name for bit, name in _THROTTLES.items() if mask & bit)

    return {
        "driver": pynvml.nvmlSystemGetDriverVersion,
        "memory_total_mib": lambda: pynvml.nvmlDeviceGetMemoryInfo(card).total / 2**20,
        "memory_used_mib": lambda: pynvml.nvmlDeviceGetMemoryInfo(card).used / 2**20,
        "util_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
        "clock_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM),
        "power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1000,
        "power_limit_w": lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000,
        "default_power_limit_w": lambda: (
            pynvml.nvmlDeviceGetPowerManagementDefaultLimit(card) / 1000
        ),
        "temperature_c": lambda: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
        "slowdown_temperature_c": lambda: pynvml.nvmlDeviceGetTemperatureThreshold(
            card, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
        ),
        "throttles": throttles,
        "ecc_corrected": lambda: ecc(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "ecc_uncorrected": lambda: ecc(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        "remapped": lambda: _remapping(card)[0],
        "remap_pending": lambda: _remapping(card)[1],
        "remap_failed": lambda: _remapping(card)[2],
        "pcie_generation": lambda: pynvml.nvmlDeviceGetCurrPcieLinkGeneration(card),
        "pcie_max_generation": lambda: pynvml.nvmlDeviceGetMaxPcieLinkGeneration(card),
        "pcie_width": lambda: pynvml.nvmlDeviceGetCurrPcieLinkWidth(card),
        "pcie_max_width": lambda: pynvml.nvmlDeviceGetMaxPcieLinkWidth(card),
        "processes": lambda: len(
            {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
        ),
    }


def _remapping(card: Any) -> tuple[int, bool, bool]:
    try:
        corrected, uncorrected, pending, failed = pynvml.nvmlDeviceGetRemappedRows(card)
    except pynvml.NVMLError:  # before Ampere, cards retire pages
        causes = (
            pynvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS,
            pynvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR,
        )
        pages = sum(len(pynvml.nvmlDeviceGetRetiredPages(card, cause)) for cause in causes)
        # The table holds 64 pages, and NVIDIA replaces a card at 60.
        return pages, bool(pynvml.nvmlDeviceGetRetiredPagesPendingStatus(card)), pages >= 60
    return corrected + uncorrected, bool(pending), bool(failed)
