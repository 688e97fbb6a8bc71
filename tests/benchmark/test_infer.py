import contextlib
import json

import jax
import numpy as np
import pytest

from resnet_jax.baselines.workload import LAYERS, Forward, Workload
from resnet_jax.benchmark import forward, infer, jax_infer
from resnet_jax.benchmark.forward import Inference, Latency
from resnet_jax.cluster import child
from resnet_jax.config import Config, override
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.fusions import WIDEN, plain_reference
from resnet_jax.models.folded_layers import FastFoldedLayers, FoldedLayers, ProductLayers
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import build_model
from resnet_jax.models.resnet import ARCHITECTURES, Bottleneck
from resnet_jax.timing import Method, Timing

ONCE = Method(1, 1)


def small(name, size):
    changes = {"model.name": name, "model.width": 4, "data.image_size": size, "precision": "fp32"}
    return Workload(override(Config(), changes), 5, ONCE)


def test_ours_and_pytorch_agree_with_stock_flax(cli, tmp_path, torch, in_this_process):
    arguments = "--config demo --set model.name=resnet18 --set model.width=4 --set precision=fp32"
    arguments += " --set model.stem=imagenet --set data.image_size=16 --batch-size 9 --steps 1"
    arguments += " --back-ends ours,hopper --against torch --json"
    status, out, _ = cli("bench", "infer", *arguments.split())
    record = json.loads(out)
    ours, peer = record["results"]
    assert (status, ours["implementation"], peer["implementation"]) == (
        0,
        "resnet-jax",
        "torch-eager",
    )
    assert 0 < max(ours["error"], peer["error"]) < 1e-5
    assert (ours["batch_size"], ours["latency_ms"]["calls"]) == (9, 5)
    (lead,) = record["leads"]
    assert lead["throughput_ratio"] == ours["images_per_second"] / peer["images_per_second"]
    assert lead["latency_ratio"] == peer["latency_ms"]["median"] / ours["latency_ms"]["median"]
    assert set(record["skipped"]) == {"resnet-jax-hopper", "torch-cuda-graph", "torch-cudnn-graph"}
    assert cli("compare", *tmp_path.rglob("infer-*.json"))[0] == 0


@pytest.mark.parametrize(("name", "size"), [("resnet50", 17), ("alexnet", 63)])
def test_every_back_end_computes_the_network(monkeypatch, name, size):
    monkeypatch.setitem(ARCHITECTURES, "resnet50", (Bottleneck, (2, 1)))
    workload, met = small(name, size), []

    def launch(runner, shape, tiles, operands):
        met.append(shape)
        return plain_reference(WIDEN, operands)

    monkeypatch.setattr(Runner, "_launch", launch)
    variables = jax_infer.draw_variables(workload)
    images = np.random.default_rng(0).standard_normal((2, size, size, 3), np.float32)
    kinds = [kind(np.float32, False) for kind in (ReferenceLayers, FoldedLayers, FastFoldedLayers)]
    if name == "resnet50":
        kinds += [
            ProductLayers(np.float32),
            FastFoldedLayers(np.float32, run=Runner(lambda shape: "tiles", 1)),
        ]
    models = [build_model(workload.config, 5, layers) for layers in kinds]
    with jax.default_matmul_precision("highest"):
        truth, *others = jax.jit(lambda x: [m.apply(variables, x) for m in models])(images)
    for logits in others:
        np.testing.assert_allclose(logits, truth, atol=1e-5 * np.abs(truth).max())
    expected = {((4, 4), False), ((4,), True), ((8, 16), False)} if name == "resnet50" else set()
    assert {(shape.depths, shape.addend) for shape in met} == expected


def test_the_cudnn_peer_is_the_same_network(torch, tmp_path, monkeypatch):
    from resnet_jax.baselines import torch_infer

    def conv_add_relu(x, weight, skip, alpha, bias, stride, padding, dilation, groups):
        return (
            torch.conv2d(x, weight, bias, stride, padding, dilation, groups) + alpha * skip
        ).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", conv_add_relu)
    monkeypatch.setattr(
        torch, "cudnn_convolution_relu", lambda x, w, *r: conv_add_relu(x, w, 0, 0, *r)
    )
    np.savez(tmp_path / LAYERS)
    model, x = torch_infer.load_folded(small("resnet50", 16), tmp_path), torch.randn(2, 3, 16, 16)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
    torch.testing.assert_close(torch_infer.CudnnResNet(model)(x), model(x))


@pytest.fixture
def measure(tmp_path):
    """Of one back end for each function from images to logits. The truth is the image itself."""
    images = np.arange(1.0, 7.0).reshape(3, 2)
    np.savez(tmp_path / forward.SAMPLE, images=images, logits=images)

    def run(*functions, trace=None):
        def build(function):
            return lambda images: Forward(tuple, tuple, lambda: function(images))

        cases = [(Inference("x", 8, False), build(function)) for function in functions]
        return forward.measure_all(cases, small("resnet18", 8), tmp_path, trace)

    return run


def test_a_wrong_answer_gets_no_rate_and_the_rest_go_on(measure):
    def too_large(_):
        raise MemoryError

    def last_row_wrong(x):
        return np.concatenate([x[:-1], 1.01 * x[-1:]])

    results = measure(last_row_wrong, lambda x: x * np.nan, too_large, lambda x: x)
    assert [result.status for result in results] == ["failed", "failed", "out of memory", "ok"]
    assert [bool(result.images_per_second) for result in results] == [False, False, False, True]
    assert results[0].error == pytest.approx(0.01)


def test_latency_is_split_by_a_trace(measure, monkeypatch):
    @contextlib.contextmanager
    def trace(folder):
        yield (path := folder / "trace.json")
        spans = [
            ("kernel", 0, 300),
            ("kernel", 100, 100),
            ("kernel", 250, 150),
            ("memset", 900, 100),
        ]
        events = [
            {"ph": "X", "cat": kind, "ts": 5000 * call + start, "dur": duration}
            for call in range(10)
            for kind, start, duration in spans
        ]
        path.write_text(json.dumps(events))

    monkeypatch.setattr(forward, "time_rounds", lambda call, wait, calls: Timing(1, [2.0] * calls))
    (result,) = measure(lambda x: x, trace=trace)
    assert (result.kernel_ms, result.gap_ms, result.kernels_per_call) == (0.5, 1.5, 3)


def test_times_outlive_a_crash_in_the_profiler(measure, tmp_path, monkeypatch):
    def crash(folder):
        raise SystemExit(139)

    def call(*_):
        with pytest.raises(SystemExit):
            measure(lambda x: x, trace=crash)
        raise child.ChildDied(-11)

    monkeypatch.setattr(child, "call", call)
    workload = small("resnet18", 8)
    (result,) = infer.measure("x", workload, [8], tmp_path, on_cpu=False)
    assert (result.status, result.latency_ms.calls, result.kernel_ms) == ("ok", 1, None)


def test_latency_statistics():
    times = np.random.default_rng(0).lognormal(size=250)
    expected = [250, times.mean(), np.median(times), times.min(), times.max(), times.std()]
    expected.append(np.percentile(times, 99, method="inverted_cdf"))
    assert list(vars(Latency.of(times.tolist())).values()) == pytest.approx(expected)


def test_a_detector_is_refused(cli):
    status, _, err = cli("bench", "infer", "--config", "demo", "--set", "model.name=ssd300")
    assert (status, "for classifiers" in err) == (2, True)


@pytest.mark.gpu
def test_graphs_and_kernel_time_on_a_gpu(tmp_path):
    workload = Workload(override(Config(), {"precision": "bf16", "data.image_size": 64}), 10, ONCE)
    jax_infer.prepare(workload, tmp_path)
    results = jax_infer.measure("resnet-jax", workload, [8], tmp_path)
    assert [(r.status, r.cuda_graph) for r in results] == [("ok", True), ("ok", False)]
    assert all(result.kernel_ms > 0 and result.kernels_per_call > 53 for result in results)
