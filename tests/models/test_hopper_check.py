import dataclasses
import signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from resnet_jax.cluster.child import ChildDied
from resnet_jax.errors import RunError
from resnet_jax.gpu import ptx
from resnet_jax.gpu.devices import HopperCard, data_mesh, hopper_card
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.fusions import reference
from resnet_jax.kernels.hopper.table import TileTable
from resnet_jax.kernels.hopper.tiles import Shape
from resnet_jax.models import hopper_check
from resnet_jax.models.hopper_layers import HopperLayers
from resnet_jax.models.hopper_plan import HopperPlan
from resnet_jax.training.compile import TrainStep
from tests.training.small import small_config

LARGE = HopperPlan(TileTable(), 132, (Shape("moments", "bfloat16", 64, 64, addend=True),))


def card(name="NVIDIA GH200", cuda="cuda 13000"):
    client = SimpleNamespace(platform_version=f"PJRT C API\n{cuda}")
    return SimpleNamespace(device_kind=name, client=client, local_hardware_id=0)


@pytest.fixture
def outcomes(tmp_path, monkeypatch):
    """What the comparisons to come will give or raise. Each takes one."""
    queue = []

    def result(self, timeout_seconds=None):
        if isinstance(outcome := queue.pop(0), Exception):
            raise outcome
        return outcome

    methods = {"__init__": lambda *_: None, "__enter__": lambda self: self, "result": result}
    methods |= dict.fromkeys(("__exit__", "call", "submit"), lambda *_: None)
    methods["__module__"] = ChildDied.__module__  # nothing is kept under code that is not ours
    monkeypatch.setattr(hopper_check, "Child", type("Child", (), methods))
    monkeypatch.setenv("RESNET_JAX_CACHE", str(tmp_path))
    return queue


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ("", ""),
        ("it differs", "it differs"),
        (ChildDied(-signal.SIGABRT), "failed: A subprocess ended with status -6"),
        (TimeoutError(), "did not end"),
    ],
)
def test_a_verdict_is_reached_once_for_each_card_and_stack(outcomes, caplog, outcome, message):
    outcomes += [outcome, "", ""]
    for _ in range(2):
        caplog.clear()
        assert hopper_check.kernels_are_sound(LARGE, "bf16", card()) == (not message)
        assert message in caplog.text
        assert len(outcomes) == 2
    assert hopper_check.kernels_are_sound(LARGE, "bf16", card(cuda="cuda 12090"))
    assert hopper_check.kernels_are_sound(LARGE, "tf32", card())
    assert not outcomes


def test_a_stop_or_a_lack_of_memory_is_no_verdict_and_a_checked_stack_needs_none(
    outcomes, monkeypatch
):
    ended = (-signal.SIGKILL, -signal.SIGUSR1, -signal.SIGHUP, 0)  # Ctrl-C gives the last
    outcomes += [RunError("RESOURCE_EXHAUSTED: Out of memory"), *map(ChildDied, ended), ""]
    verdicts = [hopper_check.kernels_are_sound(LARGE, "bf16", card()) for _ in range(6)]
    assert verdicts == [False] * 5 + [True]
    monkeypatch.setattr(jax, "__version__", "0.11.2")
    assert hopper_check.kernels_are_sound(LARGE, "bf16", card("NVIDIA H200"))


@pytest.mark.parametrize(("sound", "name"), [(True, "hopper"), (False, "xla")])
def test_auto_follows_the_verdict(monkeypatch, sound, name):
    monkeypatch.setattr(
        "resnet_jax.training.mesh_step.hopper_card", lambda _: HopperCard("GH", 132)
    )
    monkeypatch.setattr("resnet_jax.training.mesh_step.kernels_are_sound", lambda *_: sound)
    monkeypatch.setattr(TrainStep, "platform", "gpu")
    config = small_config(model__name="resnet50", batch_size=64, model__width=16)
    assert TrainStep(config, 3, data_mesh(8, 1)).plan.name == name


def test_the_comparison_passes_rounding_and_finds_one_wrong_kernel(monkeypatch):
    """The references stand in for the kernels."""
    monkeypatch.setattr(hopper_check, "_DEPTHS", (1,))
    monkeypatch.setattr(hopper_check, "_BATCH", 2)
    monkeypatch.setattr(hopper_check, "_distances_beside", lambda *_: {})

    def fault_with(stand_in):
        def layers(self, folds, axis):
            return HopperLayers(folds, axis, run=Runner(lambda shape: None, 1))

        monkeypatch.setattr(HopperPlan, "layers", layers)
        monkeypatch.setattr(Runner, "__call__", staticmethod(stand_in))
        return hopper_check.compare(LARGE, "tf32")

    def half_of_the_rows(fusion, operands):
        results = reference(fusion, operands)
        if fusion.name != "norm_back":
            return results
        return results._replace(value=results.value.at[::2].set(0))

    assert fault_with(reference) == ""
    assert "differs from XLA's, by" in fault_with(half_of_the_rows)


def test_the_comparison_runs_the_pools_and_split(cuda_device, monkeypatch):
    if cuda_device.platform == "gpu" and not hopper_card(cuda_device):
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr(hopper_check, "distances", lambda *_: {})
    assert hopper_check.compare(LARGE, "bf16", cuda_device) == ""
    monkeypatch.setattr(ptx, "call", lambda _, outputs, *inputs: [*map(jnp.ones_like, outputs)])
    assert min(hopper_check._distances_beside("bf16", cuda_device).values()) > 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("small", [False, True], ids=["large", "small"])
def test_this_card_passes_in_a_subprocess(small, monkeypatch, caplog):
    if not hopper_card(device := jax.devices()[0]):
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr(hopper_check, "CHECKED", set())
    monkeypatch.setattr(hopper_check, "_compare_here", lambda *_: "no subprocess")
    plan = dataclasses.replace(LARGE, small=small)
    assert hopper_check.kernels_are_sound(plan, "bf16", device), caplog.text
