"""Kinds, copies, faulty events and ranks, in each profiler's format."""

import contextlib
import json
import os
import random
import shutil
import sqlite3

import pytest
from jax.profiler import ProfileData

from resnet_jax.errors import InputError
from resnet_jax.profiling import kinds
from resnet_jax.profiling.analysis import analyze
from resnet_jax.profiling.timeline import IMPOSSIBLE_TIME, UNREADABLE
from tests.profiling.traces import GEMM, event, steps, write_export, write_trace

START_US = 1e9
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def as_kineto(folder, work):
    events = [event("kernel", name, start - START_US, length, 7) for name, start, length in work]
    return write_trace(folder / "a.json", events)


def as_nsys(folder, work):
    with contextlib.closing(sqlite3.connect(path := folder / "a.sqlite")) as database, database:
        table = "CUPTI_ACTIVITY_KIND_KERNEL"
        database.execute("CREATE TABLE StringIds (id, value)")
        database.execute(f"CREATE TABLE {table} (start, end, deviceId, streamId, demangledName)")
        for key, (name, start, length) in enumerate(work):
            database.execute("INSERT INTO StringIds VALUES (?, ?)", (key, name))
            row = (1000 * start, 1000 * (start + length), key)
            database.execute(f"INSERT INTO {table} VALUES (?, ?, 0, 7, ?)", row)
    return path


def as_xplane(folder, work):
    events = names = ""
    for key, (name, start, length) in enumerate(work, start=1):
        times = f"offset_ps: {int(1e6 * start)} duration_ps: {int(1e6 * length)}"
        events += f"events {{ metadata_id: {key} {times} }}"
        names += f'event_metadata {{ key: {key} value {{ id: {key} name: "{name}" }} }}'
    text = f'planes {{ name: "/device:GPU:0" lines {{ name: "Stream #7" {events} }} {names} }}'
    data = ProfileData.text_proto_to_serialized_xspace(text + 'planes { name: "/host:CPU" }')
    (path := folder / "a.xplane.pb").write_bytes(data)
    return path


FORMATS = pytest.mark.parametrize("write", [as_kineto, as_nsys, as_xplane])


def back_to_back(count=20):
    return [(GEMM, START_US + 1000 * number, 1000) for number in range(count)]


@pytest.mark.parametrize(
    ("name", "kind", "tensor_cores"),
    [
        (
            "void cutlass::Kernel<cutlass::gemm::kernel::Gemm<MmaTensorOp<16>, NoPermute> >(P)",
            *(kinds.MATMUL, True),
        ),
        (
            "void cutlass::Kernel2<cutlass::gemm::kernel::Gemm<cutlass::half_t, MmaSimt<8>>>(P)",
            *(kinds.MATMUL, False),
        ),
        (
            "_ZN7cutlass6KernelINS_4conv6kernel23ImplicitGemmConvolutionI11MmaTensorOp9NoPermuteEEE",
            *(kinds.CONVOLUTION, True),
        ),
        ("_ZN2at6native13reduce_kernelILi512E9TransposeEEvT_", kinds.ELEMENTWISE, False),
        (
            "std::enable_if<!(false), void>::type internal::gemvx::kernel<int>()",
            kinds.MATMUL,
            False,
        ),
        ("void at::(anonymous namespace)::max_pool<ConvParams>(nccl*)", kinds.ELEMENTWISE, False),
        ("void <unnamed>::softmax_warp_forward<(int)6, Copy>(T2 *)", kinds.ELEMENTWISE, False),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<float>(float*)", kinds.LAYOUT, False),
        ("void cudnn::engines_precompiled::convertTensor_kernel<float>(T*)", kinds.LAYOUT, False),
        ("void cudnn::engines_precompiled::scalePackedTensor_kernel<half>()", kinds.OTHER, False),
        ("__amd_rocclr_fillBufferAligned", kinds.COPY, False),
        ("void fbgemm_gpu::offsets_range<long>(long)", kinds.OTHER, False),
        ("triton_tem_fused_mm_permute_2", kinds.MATMUL, True),
        ("triton_poi_fused_all_reduce_0", kinds.ELEMENTWISE, False),
        ("igemm_wrw_gtcx3_nhwc_fp16_bx0_ex1", kinds.CONVOLUTION, True),
        ("hopper_wgmma_conv_kernel_back", kinds.CONVOLUTION, True),
        ("hopper_wgmma_stem", kinds.CONVOLUTION, True),
        ("hopper_wgmma_junction", kinds.MATMUL, True),
        (NCCL, kinds.COLLECTIVE, False),
    ],
)
def test_a_kind_comes_from_the_kernels_own_name(name, kind, tensor_cores):
    assert (kinds.kind_of(name), kinds.uses_tensor_cores(name)) == (kind, tensor_cores)


def test_no_argument_changes_a_kind():
    rng = random.Random(0)
    words = ["nccl", "Conv", "gemm", "Permute", "copy", "norm", "(int)2", "{lambda()#1}"]

    def types(depth):
        nested = (f"<{types(depth - 1)}>" if depth and rng.random() < 0.5 else "" for _ in "ab")
        return ", ".join(rng.choice(words) + inner for inner in nested)

    own = {"sort": kinds.OTHER, "sgemm": kinds.MATMUL, "transpose": kinds.LAYOUT}
    for name, kind in list(own.items()) * 50:
        assert kinds.kind_of(f"void lib::{name}<{types(3)}>({types(3)})") == kind


def test_a_long_name_has_one_kind_in_every_table(cli, tmp_path):
    trace = write_trace(tmp_path / "a.json", steps(1, kernel="long_" * 100 + "gemm"))
    (device,) = json.loads(cli("analyze", trace, "--json")[1])["devices"]
    assert (device["kinds_ms"][kinds.MATMUL], device["top_kernels"][0]["kind"]) == (
        10,
        kinds.MATMUL,
    )


@FORMATS
def test_copies_are_never_kernels(tmp_path, write):
    copies = ["__amd_rocclr_copyBuffer.kd", "__amd_rocclr_fillBufferAligned", "CopyHostToDevice"]
    copies += ["FillBuffer", "MEMORY_COPY_DEVICE_TO_HOST", "MemcpyH2D", "memcpy32_post"]
    work = [
        (name, START_US + 1000 * n, 1000) for n, name in enumerate([GEMM, *copies, "copy_rows"])
    ]
    (device,) = analyze(write(tmp_path, work))[0].devices
    assert (device.kernels, device.memcpy_ms, device.idle_ms["copies"]) == (2, 7, 7)


@FORMATS
@pytest.mark.parametrize(
    ("place", "start", "length"),
    [
        (0, 0, 0),
        (5, 0, START_US),
        (5, 5, 1000),
        (5, 8 * START_US, 1000),
        (5, START_US + 4500, -1000),
        (5, START_US + 4500, 2e6),
        (20, START_US + 20_000, 2**32),
    ],
)
def test_an_impossible_time_costs_that_event_alone(tmp_path, write, place, start, length):
    (work := back_to_back()).insert(place, ("elementwise", start, length))
    analysis, _ = analyze(write(tmp_path, work))
    (device,) = analysis.devices
    assert (device.kernels, device.kernel_sum_ms, device.kernel_span_ms) == (20, 20, 20)
    assert analysis.left_out == {IMPOSSIBLE_TIME: 1}


@pytest.mark.parametrize(
    "more",
    [
        [(GEMM, START_US - 90e6, 1000)],  # before a long compilation
        [(NCCL, START_US + 20_000, 1800e6)],  # it hangs until its time limit
        [(name, start + 7200e6, length) for name, start, length in back_to_back()],
        [(GEMM, START_US + 19_960, 10), (GEMM, START_US + 19_970, 10)],  # launched early
    ],
)
def test_an_odd_but_possible_time_is_kept(tmp_path, more):
    analysis, _ = analyze(as_kineto(tmp_path, back_to_back() + more))
    assert (analysis.devices[0].kernels, analysis.left_out) == (20 + len(more), {})


def test_a_missing_time_in_an_export_is_counted(cli, tmp_path):
    with contextlib.closing(sqlite3.connect(write_export(tmp_path / "a"))) as database, database:
        database.execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (5, NULL, 0, 2)")
    assert "1 event is left out, for an impossible time." in cli("analyze", "a")[1]


@pytest.mark.parametrize("seed", range(20))
def test_an_unescaped_name_costs_that_event_alone(tmp_path, seed):
    rng = random.Random(seed)
    events = [e | {"args": {"inputs": [{"id": 1}, {"id": 2}]}} for e in steps(1)]
    for _ in range(count := rng.randint(1, 4)):
        events.insert(rng.choice([0, 9, len(events)]), event("kernel", "NAME", 0, 1))
    fields = [("traceEvents", events), ("deviceProperties", [{"name": "A"}, {"id": 1}])]
    whole = events if seed % 4 == 0 else dict(rng.sample(fields, 2))
    data = json.dumps(whole, indent=rng.choice([None, 2])).encode()
    names = [b"\xff", rb"lib\models", b"a\nb", b'a"b', b"ends in\\", b'[{"a": "b"}, {"c": 1}]']
    for _ in range(count):
        data = data.replace(b"NAME", rng.choice(names), 1)
    (path := tmp_path / "a.json").write_bytes(data)
    analysis, _ = analyze(path)
    (device,) = analysis.devices
    assert (device.kernels, device.kernel_sum_ms, analysis.left_out) == (
        10,
        10,
        {UNREADABLE: count},
    )
    assert device.name == ("" if whole is events else "A")
    path.write_bytes(data[: rng.randrange(len(data) // 2, len(data) - 100)])
    with pytest.raises(InputError, match="truncated"):
        analyze(path)


def test_a_name_that_is_not_utf8_loses_nothing_of_jaxs_trace(tmp_path):
    path = as_xplane(tmp_path, [*back_to_back(), ("a_NAME", START_US + 20_000, 1000)])
    path.write_bytes(path.read_bytes().replace(b"NAME", b"\xff\xc3\xa9\xfe"))
    top = analyze(path)[0].devices[0].top_kernels
    assert [(kernel.name, kernel.count) for kernel in top] == [(GEMM, 20), ("a_?é?", 1)]


def write_rank(path, compute_us, waiting_us, *, rank=None, at=0):
    """Five steps of 10 ms, each of which ends in a collective."""
    events = []
    for start in range(at, at + 50_000, 10_000):
        events.append(event("kernel", GEMM, start, compute_us))
        events.append(event("kernel", NCCL, start + 10_000 - waiting_us, waiting_us))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events}))


@pytest.mark.parametrize(
    ("pattern", "stated", "slowest"),
    [
        ("rank{}.pt.trace.json", False, "rank 1"),
        ("rank_{}/trace.json", False, "rank 1"),
        ("{}.json", True, "rank 1"),
        ("node{0}/rank{0}.json", False, "rank 1"),
        ("worker_{}/t.pt.trace.json", True, "rank 1"),
        ("node_{}.1700000000000.pt.trace.json", False, "node_1"),
    ],
)
@pytest.mark.parametrize("straggler", [(9000, 1000), (4000, 1000), (6300, 3700)])
def test_the_rank_that_the_others_wait_for_is_named(tmp_path, pattern, stated, slowest, straggler):
    for rank, times in enumerate([(6000, 4000), straggler, (6000, 4000)]):
        write_rank(tmp_path / pattern.format(rank), *times, rank=rank if stated else None)
    analysis, timeline = analyze(tmp_path)
    assert analysis.verdict.startswith(f"The slowest of 3 ranks is {slowest}.")
    assert [rank.own_ms for rank in analysis.ranks] == [30, 50 - straggler[1] / 200, 30]
    assert timeline.kernels.duration[0] == 1000 * straggler[0]


@pytest.mark.parametrize("pattern", ["gpu{}/trace.json", "{}/trace.json", "node{}/rank0.json"])
def test_folders_are_ranks_if_they_ran_at_once(tmp_path, pattern):
    paths = [tmp_path / pattern.format(number) for number in range(3)]
    for path, at in zip(paths, (0, 10**7, 10**7), strict=True):
        write_rank(path, 6000, 4000, at=at)
        os.utime(path, (at, at))
    analysis, _ = analyze(tmp_path)
    assert [rank.trace for rank in analysis.ranks] == list(map(str, paths[1:]))
    assert analysis.other_traces == [str(paths[0])]


def test_an_earlier_runs_ranks_are_left_out(tmp_path):
    for run, ranks in enumerate((3, 2)):
        for rank in range(ranks):
            write_rank(path := tmp_path / f"run{run}/rank{rank}.json", 6000, 4000, at=run * 10**7)
            os.utime(path, (run, run))
    analysis, _ = analyze(tmp_path)
    assert (len(analysis.ranks), len(analysis.other_traces)) == (2, 3)


def test_of_ranks_that_take_equally_long_the_starved_one_is_named(tmp_path):
    write_rank(tmp_path / "rank0.json", 1000, 20)
    write_rank(tmp_path / "rank1.json", 9990, 10)
    assert analyze(tmp_path)[0].trace == str(tmp_path / "rank0.json")


def test_older_and_unreadable_traces_are_named_and_left_out(cli, tmp_path):
    for name, at in (("run1.json", 0), ("run2.json", 10**6), ("args.json", 0)):
        write_rank(tmp_path / "runs" / name, 6000, 4000, at=at)
        os.utime(tmp_path / "runs" / name, (at, at))
    (tmp_path / "runs/args.json").write_text("{}")
    record = json.loads(cli("analyze", "runs", "--json")[1])
    assert (record["trace"], record["other_traces"]) == ("runs/run2.json", ["runs/run1.json"])
    for rank in range(2):
        write_rank(tmp_path / f"ranks/rank{rank}.json", 6000, 4000)
    (tmp_path / "ranks/rank2.json").write_text('{"traceEvents": [')
    _, printed, said = cli("analyze", "ranks")
    assert ("slowest of 2 ranks" in printed, "rank2.json is truncated" in said) == (True, True)
    assert "1 other trace is left out" in printed


def test_jaxs_hosts_are_ranks(tmp_path):
    for second, (host, count) in enumerate([("alpha", 30), ("beta", 20)]):
        (folder := tmp_path / f"plugins/profile/12_00_0{second}").mkdir(parents=True)
        shutil.move(as_xplane(folder, back_to_back(count)), folder / f"{host}.xplane.pb")
    assert analyze(tmp_path)[0].verdict.startswith("The slowest of 2 ranks is alpha.xplane.pb.")
