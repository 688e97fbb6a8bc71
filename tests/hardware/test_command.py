import json
import signal

import jax
import msgspec
import pytest

from resnet_jax.gpu import cpu_fallback
from resnet_jax.hardware import load, nccl_search, pattern, survey
from resnet_jax.hardware.page import hardware_document
from resnet_jax.hardware.record import PARTS, Hardware
from tests.datasets import write
from tests.hardware.small import PLAN
from tests.hardware.test_nccl_search import TREE, trial

ONLY_THE_LOAD = ("hardware", "--json", "--skip", ",".join(PARTS))


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(survey, "plan_for", lambda device: PLAN)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")


def with_status(out, status):
    checks = json.loads(out)["checks"]
    return {(check["name"], check["device"]) for check in checks if check["status"] == status}


@pytest.mark.cpu
def test_a_sound_machine_passes_and_leaves_its_record(cli, small, tmp_path):
    status, out, err = cli("hardware", "--json", "--out", "a/r.json", "--html", "r.html")
    record = msgspec.json.decode(out, type=Hardware)
    assert (status, record.verdict) == (0, "pass")
    passes = "products (on 1 of 2), linpack (on 1 of 2), collectives, load: PASS."
    assert f"No GPU was checked. On the CPU, for {passes}" in " ".join(err.split())
    assert (tmp_path / "a/r.json").read_text() == out
    assert "Reduce-scatter" in (tmp_path / "r.html").read_text()
    found = record.measurements
    assert [p.computed_as for p in found.products] == ["fp64", "fp32", "fp32", "bf16", "fp16"]
    assert [len(x) for x in (found.memory, found.patterns, found.transfers)] == [4, 5, 4]
    assert sorted(record.ceilings.tflops) == ["bf16", "fp16", "fp32", "fp64"]
    passed = {name for name, _ in with_status(out, "pass")}
    assert passed == {"products", "linpack", "collectives", "load"}
    assert {"ECC errors", "memory pattern"} < {name for name, _ in with_status(out, "not checked")}

    found.nccl_search = [trial({}, 100), trial(TREE, 120)]
    tuned = Hardware(
        **vars(record) | {"nccl_settings": nccl_search.best_settings(found.nccl_search)}
    )
    assert hardware_document(tuned).points[-1].lines[0] == "export NCCL_ALGO=Tree NCCL_PROTO=Simple"


@pytest.mark.cpu
def test_a_burn_names_the_wrong_card_and_the_one_with_bad_memory(cli, small, monkeypatch):
    compile_for, write_pattern = load.compile_for, pattern.Pattern.write

    def miscalculate(device, function, *arguments):
        program = compile_for(device, function, *arguments)
        return lambda p, n: program(p._replace(a=p.a.at[3, 4].add(device.id)), n)

    def forget(self, turn):
        write_pattern(self, turn)
        if turn == 1 and self.chunks[0].device.id == 0:
            self.chunks[0] = self.chunks[0].at[9].add(1)

    monkeypatch.setattr(load, "compile_for", miscalculate)
    monkeypatch.setattr(pattern.Pattern, "write", forget)
    status, out, err = cli(*ONLY_THE_LOAD, "--burn", "1")
    first, second = (f"device {n} of process 0" for n in range(2))
    assert (status, with_status(out, "fail")) == (1, {("memory pattern", first), ("load", second)})
    assert err.count("Warning: Device") == 2  # said at once, and not only in the verdict
    assert {("memory pattern", second), ("load", first)} == with_status(out, "pass")
    assert "FAIL. Memory pattern, device 0 of process 0: 1 wrong" in err


@pytest.mark.cpu
@pytest.mark.parametrize(("fault", "expected"), [("", 75), ("Device 0 gave wrong words.", 1)])
def test_a_burn_that_meets_a_time_limit_says_what_it_saw(cli, small, monkeypatch, fault, expected):
    sample, signals = load._Worker.sample, [signal.SIGTERM]

    def ended(self):
        self.fault = fault
        if signals:
            signal.raise_signal(signals.pop())
        return sample(self)

    monkeypatch.setattr(load._Worker, "sample", ended)
    status, _, err = cli(*ONLY_THE_LOAD, "--burn", "600")
    assert (status, "Stopped by SIGTERM" in err) == (expected, True)
    assert (fault or "no fault yet") in err


@pytest.mark.cpu
def test_a_cards_error_fails_it_but_a_lack_of_memory_does_not(cli, small, monkeypatch):
    def raising(text):
        def call(*_):
            raise jax.errors.JaxRuntimeError(text)

        return call

    monkeypatch.setattr(load, "compile_for", raising("CUDA_ERROR_ECC_UNCORRECTABLE"))
    monkeypatch.setitem(
        survey._ON_ONE_DEVICE, "linpack", {"linpack": raising("RESOURCE_EXHAUSTED")}
    )
    monkeypatch.setitem(
        survey._ON_ONE_DEVICE, "launch", {"launch": raising("CUDA_ERROR_LAUNCH_FAILED")}
    )
    status, out, _ = cli("hardware", "--json", "--skip=products,memory,transfers,collectives")
    assert (status, {name for name, _ in with_status(out, "fail")}) == (1, {"load", "launch"})
    assert ("linpack", None) in with_status(out, "not checked")
    monkeypatch.setattr(load, "compile_for", raising("RESOURCE_EXHAUSTED"))
    status, out, _ = cli(*ONLY_THE_LOAD)
    assert (status, json.loads(out)["verdict"]) == (0, "warn")


@pytest.mark.cpu
def test_a_gpu_that_jax_cannot_use_fails(cli, small, monkeypatch, tmp_path):
    monkeypatch.setattr(cpu_fallback, "_DEVICES", write(tmp_path / "dev" / "nvidia0", "").parent)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    status, out, _ = cli(*ONLY_THE_LOAD)
    assert (status, with_status(out, "fail")) == (1, {("GPU", None)})


@pytest.mark.parametrize(
    "arguments",
    [("--burn", "0"), ("--burn", "9" * 9), ("--skip", "load"), ("--out", "."), ("--out", "a.txt")],
)
def test_bad_arguments_are_refused_before_any_work(cli, monkeypatch, tmp_path, arguments):
    monkeypatch.setattr(survey, "survey", None)
    write(tmp_path / "a.txt", "notes")
    status, _, err = cli("hardware", *arguments)
    assert (status, arguments[0] in err) == (2, True)


def record_with(**changes):
    card = {"name": "NVIDIA H200", "tflops": {"bf16": 500}, "memory_gb_per_second": 4000} | changes
    return {"kind": "hardware", "format_version": 1, "ceilings": card}


def test_the_roofline_takes_measured_ceilings_of_the_same_card(cli, h200_traces, tmp_path):
    def layers(**changes):
        (tmp_path / "r.json").write_text(json.dumps(record_with(**changes)), encoding="utf-16")
        _, out, err = cli("analyze", h200_traces / "unharmed", "--ceilings", "r.json", "--json")
        return json.loads(out)["layers"], err

    (measured, said), (other, warned) = layers(), layers(name="NVIDIA L40S")
    assert "The ceilings are measured: 500 TFLOP/s and 4,000 GB/s" in said
    assert ("--ceilings is not used" in warned, other["measured"]) == (True, False)
    assert measured["model_flops_utilisation"] == other["model_flops_utilisation"]
    for row in measured["rows"]:
        shares = (row["flops_per_second"] / 500e12, row["bytes_per_second"] / 4e12)
        assert row["share_of_ceiling"] == pytest.approx(max(shares))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"kind": "hardw', "is damaged"),
        ("[" * 10**5, "is damaged"),
        ('{"results": []}', "is not a record"),
        (json.dumps(record_with() | {"format_version": 2}), "newer format"),
        (json.dumps(record_with() | {"ceilings": None}), "lacks"),
        (json.dumps(record_with(memory_gb_per_second=0)), "is damaged"),
        (json.dumps(record_with(tflops={"bf16": "fast"})), "is damaged"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_refused_before_profiling(cli, tmp_path, text, cause):
    write(tmp_path / "r.json", text)
    status, _, err = cli("profile", "--config", "demo", "--ceilings", "r.json")
    assert (status, cause in err) == (2, True), err
