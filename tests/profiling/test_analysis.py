import dataclasses
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from resnet_jax.gpu import nvrtc, ptx
from resnet_jax.gpu.custom_calls import custom_calls
from resnet_jax.gpu.profile_metadata import read_metadata
from resnet_jax.gpu.sensors import Usage
from resnet_jax.gpu.traced import PTX_TARGET
from resnet_jax.models.cost import train_flops_per_image
from resnet_jax.profiling import hlo, idle, remedies
from resnet_jax.profiling.analysis import analyze
from resnet_jax.profiling.comparison import compare
from resnet_jax.profiling.intervals import union
from resnet_jax.profiling.timeline import TimelineBuilder
from resnet_jax.profiling.traces import xplane
from resnet_jax.recipes import load_recipe
from tests.profiling.traces import event, steps, write_trace

LOADER = ("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__")


@pytest.fixture
def analysis_of(tmp_path):
    return lambda events: analyze(write_trace(tmp_path / "trace.json", events))[0]


@pytest.mark.parametrize(
    ("name", "devices", "words"),
    [
        ("a100-alexnet", [(79, 10.692, 10.630, 12840.244)], ("Start-up", "15 cudaFree", "6,553.8")),
        ("a100-distributed", [(8568, 446.813, 369.257, 463.441)], ("collectives overlap",)),
        ("mi250-toy", [(14, 0.111, 0.111, 8.594)], ("launch-bound",)),
        ("cpu-only", [], ("no device activity",)),
        (
            "h100-two-gpus",
            [(1721, 22.385, 22.385, 960.485), (1721, 22.444, 22.444, 960.308)],
            ("tiny kernels", "long gaps"),
        ),
    ],
)
def test_others_traces_give_their_known_answers(shared_data, name, devices, words):
    analysis, _ = analyze(next(shared_data.glob(f"traces/{name}.*")))
    for device, expected in zip(analysis.devices, devices, strict=True):
        assert dataclasses.astuple(device)[2:6] == pytest.approx(expected, abs=5e-4)
        assert device.compute_ms + sum(device.idle_ms.values()) == pytest.approx(expected[3], 1e-3)
    assert all(word in analysis.verdict for word in words)


@pytest.mark.parametrize(
    ("name", "top", "remedy"),
    [
        ("slow-loader", idle.INPUT, "--set data.workers=0"),
        ("tiny-batch", idle.LAUNCH, "--batch-size 64"),
        ("host-sync", idle.SYNCHRONISATION, "float()"),
        ("recompile", idle.COMPILATION, "JAX_LOG_COMPILES"),
        ("true-fp32", "precision", "--set precision=tf32"),
    ],
)
def test_a_fault_planted_on_an_h200_comes_first(h200_traces, tmp_path, name, top, remedy):
    finding = analyze(h200_traces / name)[0].findings[0]
    assert (finding.key, remedy in finding.remedy) == (top, True)
    alone = shutil.copy(h200_traces / name / "trace.xplane.pb", tmp_path)
    assert analyze(tmp_path)[0].findings[0].key == top, alone


def test_a_healthy_run_has_no_finding_and_its_time_is_in_named_layers(h200_traces):
    analysis, _ = analyze(h200_traces / "unharmed")
    assert (analysis.findings, analysis.layers.attributed_share > 0.95) == ([], True)
    row = {(r.layer, r.phase): r for r in analysis.layers.rows}["stage4/block2/conv2", "forward"]
    assert (row.flops, row.bound_by) == (2 * 256 * 7 * 7 * 512 * 512 * 9, "compute")
    expected = 24.3e9 * 256 / (analysis.run.step_ms / 1000) / 989.4e12
    assert analysis.layers.model_flops_utilisation == pytest.approx(expected, rel=0.01)


def test_the_stages_add_up_to_the_step(h200_traces):
    analysis, _ = analyze(h200_traces / "unharmed")
    stages = analysis.layers.by_stage()
    assert list(stages)[:5] == ["stage1", "stage2", "stage3", "stage4", "stem"]
    assert sum(ms for ms, _ in stages.values()) == pytest.approx(analysis.run.step_ms, rel=0.03)


def test_one_of_our_kernels_counts_to_the_block_that_it_ends():
    scope = "transpose(jvp(ResNet))/stage2/block1/stage1/block3/junction/jit(launch)/flops_96/x"
    text = f"""ENTRY %main (x: bf16[8,4]) -> f32[2] {{
  %x = bf16[8,4]{{1,0}} parameter(0)
  %k = (bf16[8,4], f32[2]) custom-call(%x), custom_call_target="mosaic_gpu_v2", op_name="{scope}"
}}"""
    found = dataclasses.astuple(hlo.operations(text)["k"])
    assert found == ("stage1/block3/junction", "backward", 96, 64 + 64 + 8)


def test_a_cuda_c_kernel_is_read_past_the_ptx_that_it_holds(monkeypatch):
    code = '.version 9.0\n.entry k(\n\t.param .u64 p\n)\n{\n\t.pragma "x"; mov %r1, {%r2};\n}\n'
    monkeypatch.setattr(nvrtc, "compile_ptx", lambda *_: code)
    kernel, x = ptx.Kernel(Path("k.cu"), "k", {}, 1, 32, flops=96), np.ones((8, 4), np.float32)
    call = jax.named_call(lambda x: ptx.call(kernel, (x, x[0]), x), name="stem/conv")
    lowered = jax.jit(call).trace(x).lower(lowering_platforms=("cuda",))
    found = hlo.operations(lowered.compiler_ir("hlo").as_hlo_module().to_string())
    assert [*map(dataclasses.astuple, found.values())] == [("stem/conv", "forward", 96, 272)]
    (attributes,) = custom_calls(lowered)[PTX_TARGET]
    assert ptx.code_of(attributes) == code.replace("9.0", "8.0")


@pytest.mark.parametrize(
    ("scope", "place"),
    [
        ("jvp(Net)/trunk/Block_0/Conv_0/conv_general_dilated", ("trunk/Block_0/Conv_0", "forward")),
        ("jvp(Net)/trunk.encode/jit(relu)/Block_0/Dropout_0/mul", ("trunk/Block_0", "forward")),
        (
            "transpose(jvp(Net))/trunk/jvp(Net)/trunk/checkpoint/trunk.<lambda>/trunk/Block_0/mul",
            ("trunk/Block_0", "backward"),
        ),
        ("jvp(Net)/stem/add", ("model", "forward")),  # a primitive, named as a module is
        ("transpose(jvp(loss))/jit(log_softmax)/sub", ("loss", "backward")),
        ("optimizer/mul;jit(_step)/trunk/mul", ("optimizer", "optimizer")),
    ],
)
def test_a_users_layers_are_named_as_their_parameters_are(scope, place):
    params = {"trunk": {"Block_0": {"Conv_0": {"kernel": 0}}}, "add": {"bias": 0}}
    text = f'ENTRY %main () -> f32[2] {{\n  %k = f32[2] iota(), op_name="jit(_step)/{scope}"\n}}'
    assert dataclasses.astuple(hlo.operations(text, params)["k"])[:2] == place


def test_an_unknown_card_gets_no_peak(h200_traces, tmp_path):
    folder = shutil.copytree(h200_traces / "unharmed", tmp_path / "copy")
    facts = read_metadata(folder / "profile.json")
    dataclasses.replace(facts, machine={"device": "NVIDIA H200 MIG 1g.18gb"}).save(folder)
    layers = analyze(folder)[0].layers
    assert (layers.ceilings, layers.model_flops_utilisation, layers.rows[0].bound_by) == (None,) * 3


def test_resnet50s_arithmetic_is_torchvisions():
    stem = 2 * 112 * 112 * 64 * 7 * 7 * 3
    expected = 3 * 2 * 4.089e9 - stem  # it publishes 4.089 billion multiply-adds
    assert train_flops_per_image(load_recipe("imagenet"), 1000) == pytest.approx(expected, rel=1e-3)


def test_a_fusion_belongs_to_its_latest_phase_and_reads_only_its_slice():
    text = """%body (p: bf16[8,100]) -> f32[8,4] {
  %p = bf16[8,100]{1,0} parameter(0)
  %s = bf16[8,10]{1,0} slice(%p), metadata={op_name="jvp(ResNet)/stem/norm/slice"}
  %w = bf16[10,4]{1,0} parameter(1)
  ROOT %d = f32[8,4] dot(%s, %w), lhs_contracting_dims={1}, metadata={op_name="transpose(head)"}
}
ENTRY %main (x: bf16[8,100]) -> f32[8,4] {
  %f = f32[8,4]{1,0} fusion(%x, %y), kind=kLoop, calls=%body
}"""
    (operation,) = hlo.operations(text).values()
    assert dataclasses.astuple(operation) == ("head", "backward", 640, 160 + 80 + 128)


@pytest.mark.parametrize(
    ("stall", "cause"),
    [
        (LOADER, idle.INPUT),
        (("cuda_runtime", "cudaFree"), idle.ALLOCATION),
        (("cuda_runtime", "hipStreamCreate"), idle.STREAMS),
        (("cpu_op", "aten::item"), idle.SYNCHRONISATION),
        (("user_annotation", "entire_frame_compile"), idle.COMPILATION),
        (("user_annotation", "my own code"), idle.UNEXPLAINED),
    ],
)
def test_equal_kernels_and_a_stall_in_each_step_are_told_apart(analysis_of, stall, cause):
    pinning = [event("cuda_runtime", "cudaHostAlloc", 0, 90_000, thread=2)]
    slow, healthy = analysis_of(steps(3, stall, 150_000) + pinning), analysis_of(steps(7))
    assert ([finding.key for finding in slow.findings], healthy.findings) == ([cause], [])
    comparison = compare(slow, healthy)
    assert (comparison.a_ms, comparison.b_ms) == pytest.approx((160, 10))
    assert (comparison.parts[0].name, comparison.parts[0].difference_ms) == (cause, 150)


def test_nested_and_empty_marks_are_no_steps(analysis_of):
    marks = [event("user_annotation", "train_step", start, 900) for start in (0, 10_000, 99_000)]
    assert analysis_of(steps(2) + marks).steps == 2


def test_the_starved_gpu_is_the_one_that_is_diagnosed(analysis_of):
    busy = [e for e in steps(20, device=1) if e["cat"] == "kernel"]
    assert "GPU 0, the least used" in analysis_of(steps(4, LOADER, 40_000) + busy).verdict


@pytest.mark.parametrize(
    ("kernel", "findings"),
    [("ampere_sgemm_128x64", ["precision"]), ("gemv2T_kernel<__nv_bfloat16>", []), ("x", [])],
)
def test_fp32_is_named_only_on_evidence(analysis_of, kernel, findings):
    assert [finding.key for finding in analysis_of(steps(2, kernel=kernel)).findings] == findings


def test_a_gpu_that_mostly_decodes_is_told_so(analysis_of):
    (finding,) = analysis_of(steps(2, kernel="jpeg_huffman")).findings
    assert finding.key == remedies.DECODING
    assert "data pack" in remedies.remedy(finding.key, {}, Usage())


def test_the_decoders_wait_for_its_files_is_not_the_trainers(analysis_of):
    decoder = [
        event("user_annotation", "jpeg decoding", 0, 400_000, thread=2),
        event("cuda_runtime", "cudaEventSynchronize", 0, 390_000, thread=2),
        event("cuda_runtime", "cudaLaunchKernel", 390_000, 5, thread=2),
    ]
    findings = analysis_of(steps(3, ("user_annotation", "mine"), 150_000) + decoder).findings
    assert [finding.key for finding in findings] == [idle.UNEXPLAINED]


def test_the_decoders_kernels_count_to_no_layer():
    kernels = [
        SimpleNamespace(name=name, stats=[("hlo_op", "call.1")], start_ns=1e9, duration_ns=1000)
        for name in ("jpeg_dct", "hopper_x")
    ]
    plane = SimpleNamespace(stats=[], lines=[SimpleNamespace(name="Stream #1", events=kernels)])
    xplane._read_device(builder := TimelineBuilder(""), plane, 0, by_operation=True)
    assert builder.build().names == ["jpeg_dct", "call.1"]


def test_busy_cores_get_every_remedy_and_all_that_keeps_the_gpu_from_helping():
    settings = {"data.decoder": "cpu", "deterministic": True}
    advice = remedies.feeding(settings, Usage(cpu_cores=4, cpu_cores_used=4))
    assert "--cpus-per-gpu" in advice
    assert advice.endswith("--set data.decoder=auto --set deterministic=false.")


def test_intervals_agree_with_sets_of_integers():
    rng = random.Random(0)

    def draw():
        starts = np.array([rng.randrange(60) for _ in range(rng.randrange(9))], float)
        ends = starts + [rng.randrange(12) for _ in starts]
        pairs = zip(starts.astype(int), ends.astype(int), strict=True)
        return union((starts, ends)), {n for pair in pairs for n in range(*pair)}

    for _ in range(300):
        (a, in_a), (b, in_b) = draw(), draw()
        assert (a.length, a.overlap(b)) == (len(in_a), len(in_a & in_b))
        assert b.overlap(a.gaps(0, 80)) == len(in_b - in_a)
        assert set(np.flatnonzero(a.contains(np.arange(80)))) == in_a
