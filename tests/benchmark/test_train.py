import pytest

from resnet_jax.baselines.workload import TORCH_MODES, Workload
from resnet_jax.benchmark import train
from resnet_jax.cluster import child
from resnet_jax.config import Config
from resnet_jax.errors import RunError
from resnet_jax.records import Machine
from resnet_jax.timing import Measurement, Method, Timing


@pytest.mark.parametrize(
    ("device", "fastest", "ratio", "skipped"),
    [("NVIDIA H100", "torch-cuda-graph", 1.2, 0), ("cpu", "flax", 1.5, 3)],
)
def test_the_ratio_is_to_the_fastest_sound_peer(monkeypatch, device, fastest, ratio, skipped):
    step_ms = {"resnet-jax": 10, "torch-eager": 30, "torch-reduce-overhead": 1, "flax": 15}
    step_ms["torch-cuda-graph"] = 12

    def call(function, name, workload, on_cpu):
        assert workload.max_devices == 1
        if name not in step_ms:
            raise RunError("no compiler")
        loss = float("nan") if name == "torch-reduce-overhead" else 1.0
        rest = {"compile_seconds": 0, "peak_memory_bytes": 0, "parameters": 1, "final_loss": loss}
        rounds = Timing(1, [step_ms[name], step_ms[name], 99])
        return Measurement.of(name, rounds, 8, **rest), Machine(device, 1, "", 1, {})

    monkeypatch.setattr(child, "call", call)
    names = [*(f"torch-{mode}" for mode in TORCH_MODES), "flax"]
    *_, record = train.bench_train(Workload(Config(), 10, Method()), names)
    assert (record.fastest_peer, len(record.skipped)) == (fastest, skipped)
    assert record.ratio_to_fastest_peer == pytest.approx(ratio)
    assert record.failed["torch-compile"] == "no compiler"


def test_the_peers_momentum_survives_a_skipped_first_step(torch):
    from resnet_jax.baselines.torch_model import build_optimizer
    from tests.training.small import small_config

    model, scaler = torch.nn.Linear(64, 64), torch.GradScaler("cpu")
    optimizer = build_optimizer(small_config(optimizer__weight_decay=0), model, 0.1)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(factor * sum(p.sum() for p in model.parameters())).backward()
        [torch.full((64, 64), 9.0) for _ in range(9)]  # what fresh memory then holds
        scaler.step(optimizer)
        scaler.update()
    assert (optimizer.state[model.weight]["momentum_buffer"] == 1).all()
