"""Each fault that a card's sensors or its speed can show, planted."""

import dataclasses
import sys
from pathlib import Path

import msgspec
import pynvml
import pytest

from resnet_jax.gpu.cards import data_sheet
from resnet_jax.gpu.monitor import open_sensors
from resnet_jax.gpu.sensors import Reading
from resnet_jax.hardware.load import worst
from resnet_jax.hardware.page import hardware_document
from resnet_jax.hardware.record import (
    Bandwidth,
    Collective,
    Hardware,
    Load,
    Matmul,
    Measurements,
    Solve,
)
from resnet_jax.hardware.verdict import judge, overall
from tests.gpu.cards import SOUND_H200, gpu, plant_amdsmi, plant_nvml

H200, MI300X = gpu(), gpu("AMD Instinct MI300X", "rocm 70002")
SENSED = ("ECC errors", "remapped rows", "throttling", "temperature", "power", "PCIe link")


def load_of(device, /, **changes):
    sensors = open_sensors(device)
    load = Load(0, 0, device.device_kind, sensors.bus_id, 700, 4300, 100, reading=sensors.read())
    return dataclasses.replace(load, sensor_problem=sensors.problem, **changes)


def statuses(*loads, **found):
    checks = judge(Measurements(devices=list(loads), **found), data_sheet("NVIDIA H200"))
    faults = {c.name: c.status for c in checks if c.status in ("warn", "fail")}
    assert overall(checks) == min(faults.values(), default="pass")
    return faults, {c.name: c.status for c in checks}


def reasons(*names):
    bits = (getattr(pynvml, f"nvmlClocksEventReason{name}") for name in names)
    return {"GetCurrentClocksThrottleReasons": sum(bits)}


RETIRING = {"GetRemappedRows": None, "GetRetiredPagesPendingStatus": 0}


@pytest.mark.parametrize(
    ("fault", "name", "status"),
    [
        ({"GetTotalEccErrors": {"corrected": 0, "uncorrected": 1}}, "ECC errors", "fail"),
        ({"GetTotalEccErrors": {"corrected": 9, "uncorrected": 0}}, "ECC errors", "warn"),
        ({"GetRemappedRows": (1, 0, 0, 0)}, "remapped rows", "warn"),
        ({"GetRemappedRows": (0, 1, 1, 0)}, "remapped rows", "fail"),
        ({"GetRemappedRows": (0, 0, 0, 1)}, "remapped rows", "fail"),
        (RETIRING | {"GetRetiredPages": [0]}, "remapped rows", "warn"),
        (RETIRING | {"GetRetiredPages": [0] * 30}, "remapped rows", "fail"),
        (reasons("SwThermalSlowdown", "SwPowerCap"), "throttling", "warn"),
        (reasons("ApplicationsClocksSetting"), "throttling", "warn"),
        (reasons("HwSlowdown"), "throttling", "fail"),
        (reasons("HwThermalSlowdown"), "throttling", "fail"),
        (reasons("HwPowerBrakeSlowdown"), "throttling", "fail"),
        ({"GetTemperature": 88}, "temperature", "warn"),
        ({"GetTemperature": 92}, "temperature", "fail"),
        ({"GetEnforcedPowerLimit": 400_000}, "power", "warn"),
        ({"GetCurrPcieLinkWidth": 8}, "PCIe link", "warn"),
        ({"GetCurrPcieLinkGeneration": 3}, "PCIe link", "warn"),
        ({"GetComputeRunningProcesses_v3": [1, 2]}, "other processes", "warn"),
    ],
)
def test_a_fault_in_an_nvidia_card(monkeypatch, fault, name, status):
    plant_nvml(monkeypatch, **fault)
    assert statuses(load_of(H200))[0] == {name: status}


HOT = {f"active_{k}": k == "hbm_thrm" for k in ("ppt_pwr", "socket_thrm", "vr_thrm", "hbm_thrm")}
SLOW_LINK = {
    "pcie_static": {"max_pcie_width": 16, "max_pcie_speed": 32_000},
    "pcie_metric": {"pcie_width": "N/A", "pcie_speed": 8000},
}


@pytest.mark.parametrize(
    ("call", "answer", "faults"),
    [
        ("gpu_total_ecc_count", {"uncorrectable_count": 2}, {"ECC errors": "fail"}),
        ("gpu_bad_page_info", [{"status": 0}], {"remapped rows": "warn"}),
        ("gpu_bad_page_info", [{"status": 2}], {"remapped rows": "fail"}),
        ("violation_status", HOT | {"active_prochot_thrm": "N/A"}, {"throttling": "warn"}),
        ("power_cap_info", {"power_cap": 5e8, "default_power_cap": 7.5e8}, {"power": "warn"}),
        ("pcie_info", SLOW_LINK, {"PCIe link": "warn"}),
        ("gpu_process_list", [{"pid": 1}, {"pid": 2}], {"other processes": "warn"}),
    ],
)
def test_a_fault_in_an_amd_card(monkeypatch, call, answer, faults):
    plant_amdsmi(monkeypatch, **{call: answer})
    assert statuses(load_of(MI300X))[0] == faults


@pytest.mark.parametrize(("plant", "device"), [(plant_nvml, H200), (plant_amdsmi, MI300X)])
def test_a_sound_card_passes_each_check(monkeypatch, plant, device):
    plant(monkeypatch)
    faults, found = statuses(load_of(device))
    assert (faults, {found[name] for name in (*SENSED, "other processes")}) == ({}, {"pass"})
    assert found["memory pattern"] == found["bandwidth against peers"] == "not checked"


@pytest.mark.parametrize(
    ("gap", "name"),
    [
        ({"GetTotalEccErrors": None}, "ECC errors"),
        ({"GetRemappedRows": None}, "remapped rows"),
        ({"GetCurrentClocksThrottleReasons": None}, "throttling"),
        ({"GetTemperatureThreshold": None}, "temperature"),
        ({"GetPowerManagementDefaultLimit": None}, "power"),
        ({"GetCurrPcieLinkWidth": None}, "PCIe link"),
        ({"GetComputeRunningProcesses_v3": []}, "other processes"),
    ],
)
def test_what_cannot_be_read_is_not_checked(monkeypatch, gap, name):
    plant_nvml(monkeypatch, **gap)
    assert statuses(load_of(H200))[1][name] == "not checked"


def test_a_card_without_sensors_does_not_pass(monkeypatch):
    plant_nvml(monkeypatch, **dict.fromkeys(SOUND_H200))
    mute = load_of(H200)
    plant_amdsmi(monkeypatch)
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    for load in (mute, load_of(MI300X)):
        faults, found = statuses(load)
        assert (faults, {found[name] for name in SENSED}) == ({"sensors": "warn"}, {"not checked"})


def test_a_card_that_held_no_load_passes_nothing_that_needs_one(monkeypatch):
    plant_nvml(monkeypatch)
    found = statuses(load_of(H200, products=0))[1]
    assert {found[name] for name in ("load", "throttling", "temperature")} == {"not checked"}
    assert found["ECC errors"] == "pass"


def test_a_sensor_that_cannot_be_judged_is_as_none(monkeypatch):
    plant_nvml(monkeypatch)
    assert statuses(load_of(H200, reading=Reading(temperature_c=40)))[0] == {"sensors": "warn"}


def test_a_pass_names_what_it_is_of_and_what_was_left():
    path = Path(__file__).parents[2] / "docs/results/h200-hardware.json"
    record = msgspec.json.decode(path.read_bytes(), type=Hardware)
    passed, _, left = hardware_document(record).verdicts[0].partition(": PASS. Not checked: ")
    assert {check.status for check in record.checks} == {"pass", "not checked"}
    for check in record.checks:
        assert check.name in (passed if check.status == "pass" else left)
    assert "memory pattern" not in passed


def test_a_passing_fault_is_kept_and_an_idle_link_is_not_one():
    idle = Reading(pcie_generation=1, throttles=(), temperature_c=30, clock_mhz=1980)
    busy = Reading(pcie_generation=5, throttles=("heat",), temperature_c=85, clock_mhz=900)
    assert worst([idle, busy, Reading(), idle]) == busy


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({"tflops": 660}, {}),
        ({"tflops": 600}, {"product rate against peers": "warn"}),
        ({"tflops": 500}, {"product rate against peers": "fail"}),
        ({"gb_per_second": 3700}, {"bandwidth against peers": "warn"}),
        ({"name": "Another card", "tflops": 100}, {}),
    ],
)
def test_a_slow_card_is_found_among_its_peers(monkeypatch, change, faults):
    plant_nvml(monkeypatch)
    loads = [load_of(H200, device=n) for n in range(3)] + [load_of(H200, process=1, **change)]
    assert statuses(*loads)[0] == faults
    named = {
        c.device
        for c in judge(Measurements(devices=loads), None)
        if c.name in faults and c.status != "pass"
    }
    assert named == ({"device 0 of process 1 (0000:1b:00.0)"} if faults else set())


def test_a_lone_card_is_held_to_its_data_sheet(monkeypatch):
    plant_nvml(monkeypatch)
    assert statuses(load_of(H200, tflops=300, gb_per_second=1500))[0] == {
        "product rate against data sheet": "warn",
        "bandwidth against data sheet": "fail",
    }


@pytest.mark.parametrize(
    ("found", "faults"),
    [
        ({"products": [Matmul("bf16", 8, 990, 0, 2e-3, "bf16", 989.4)]}, {"data sheet": "warn"}),
        ({"memory": [Bandwidth("copy", 8, 4801, 0, 4800)]}, {"data sheet": "warn"}),
        ({"memory": [Bandwidth("copy", 8, 4799, 0, 4800)]}, {}),
        ({"products": [Matmul("fp32", 8, 50, 0, 3e-4, "fp32")]}, {"products": "fail"}),
        ({"products": [Matmul("fp16", 8, 50, 0, None, "fp16")]}, {"products": "fail"}),
        ({"linpack": [Solve(8, 1, 1, 0, 0.01), Solve(9, 1, 1, 0, 16)]}, {"linpack": "fail"}),
        ({"linpack": [Solve(8, 1, 1, 0, None)]}, {"linpack": "fail"}),
        ({"collectives": [Collective("all-gather", 8, 1, 1, 1, 0, 1)]}, {"collectives": "fail"}),
    ],
)
def test_a_wrong_or_impossible_result(monkeypatch, found, faults):
    plant_nvml(monkeypatch)
    assert statuses(load_of(H200), **found)[0] == faults
