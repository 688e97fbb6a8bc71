"""The Hopper path as a whole: its mathematics, its choices, and its lowering."""

import dataclasses
import functools
import itertools
import json
import re
from collections import Counter
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from resnet_jax.config import Config, override
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import ptx, traced
from resnet_jax.gpu.devices import DATA_AXIS, HopperCard, data_mesh, hopper_card
from resnet_jax.kernels.hopper import parallel
from resnet_jax.kernels.hopper import table as tables
from resnet_jax.kernels.hopper.cuda import conv as cuda_conv
from resnet_jax.kernels.hopper.cuda import conv_tf32
from resnet_jax.kernels.hopper.cuda import stem as cuda_stem
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.fusions import FUSIONS
from resnet_jax.kernels.hopper.table import KernelTime, StepTime, TileTable
from resnet_jax.kernels.hopper.tiles import Shape, Tiles, candidates, fits
from resnet_jax.kernels.max_pool import Window
from resnet_jax.models import kernel_plan as kernels
from resnet_jax.models.classic import vgg_block
from resnet_jax.models.convnet import Block
from resnet_jax.models.fast_layers import FastLayers
from resnet_jax.models.fused_resnet import FusedResNet
from resnet_jax.models.hopper_layers import HopperLayers
from resnet_jax.models.hopper_plan import HopperPlan
from resnet_jax.models.initializers import init_variables
from resnet_jax.models.kernel_plan import plan_kernels, work_of
from resnet_jax.models.layers import MomentsNorm, ReferenceLayers
from resnet_jax.models.pieces import Average, branches, same
from resnet_jax.models.registry import PlainModel, variable_shapes
from resnet_jax.models.remat import Remat
from resnet_jax.models.resnet import ARCHITECTURES, BasicBlock, Bottleneck, ResNet
from resnet_jax.models.strip_layers import StripLayers
from resnet_jax.training.compile import TrainStep
from tests.compare import assert_trees_close, relative_error
from tests.training.small import ROOT, small_config

H200 = HopperCard("NVIDIA H200", 132)
LARGE = override(Config(), {"precision": "bf16"})
NARROW = Shape("narrow", "bfloat16", 100_000, 64, (256,))
TILES = Tiles(64, 64, 2, 2, 0)


def always(rows, channels):
    return True


def gradients(model, images, mesh):
    """With the statistics, under `shard_map`."""

    def step(variables, images):
        def loss(params):
            logits, new = model.apply(variables | {"params": params}, images, mutable="batch_stats")
            return (logits**2).mean(), new

        return jax.lax.pmean(jax.grad(loss, has_aux=True)(variables["params"]), DATA_AXIS)

    specs = {"in_specs": (PartitionSpec(), PartitionSpec(DATA_AXIS)), "out_specs": PartitionSpec()}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))


def plain(model):
    norm = functools.partial(MomentsNorm, axis_name=DATA_AXIS)
    module = ResNet(
        model.block, model.depths, model.num_classes, model.width, False, model.dtype, norm
    )
    return PlainModel(module, True, Remat())


def shapes_of(model):
    return variable_shapes(plain(model))


@pytest.mark.parametrize("recomputed", [0, 3])
def test_two_devices_with_sync_norm_compute_what_stock_layers_do(recomputed):
    """Through the passes' references, in float64. A projecting block, then a plain one."""
    rng, mesh = np.random.default_rng(0), data_mesh(2)
    ours = HopperLayers(always, DATA_AXIS, run=Runner(lambda shape: None, 1))
    images = rng.standard_normal((4, 21, 26, 3))
    with jax.enable_x64():
        fused = FusedResNet(ours, Bottleneck, (2,), 3, 4, dtype=np.float64, remat=Remat(recomputed))
        models = [fused, plain(fused)]
        variables = jax.tree.map(
            lambda v: v + 0.2 * rng.standard_normal(v.shape),
            init_variables(shapes_of(models[0]), 0, "resnet50"),
        )
        results = [gradients(model, images, mesh)(variables, images) for model in models]
    assert_trees_close(*results, 1e-7)


def test_basic_blocks_and_the_other_networks_compute_what_stock_layers_do(monkeypatch):
    """As they are in half precision or TF32, but through the references, in float64."""
    for module in (cuda_conv, cuda_stem):
        monkeypatch.setattr(module, "fits", lambda x, features: x.shape[-1] in (3, 4, 64))
    monkeypatch.setattr(conv_tf32, "fits", lambda x, features: True)
    rng, mesh = np.random.default_rng(0), data_mesh(2)
    ours = HopperLayers(always, DATA_AXIS, run=Runner(lambda shape: None, 1))
    both = (ours, ReferenceLayers(np.float64, train=True, axis=DATA_AXIS))
    images = rng.standard_normal((4, 16, 24, 3))
    fused = FusedResNet(ours, BasicBlock, (1, 1), 3, 4, dtype=np.float64)
    pair = [Block(layers, vgg_block(64, 2)) for layers in both]
    merged = branches(same(2, 1), same(3, 1)._replace(average=Average(False)), same(4, 1))
    chain = (same(4, 3, pool=Window(3, 2)), merged)
    mixed = [Block(layers, chain, epsilon=1e-3) for layers in both]
    with jax.enable_x64():
        for models, shapes in (
            ([fused, plain(fused)], shapes_of(fused)),
            (pair, variable_shapes(pair[1])),
            (mixed, variable_shapes(Block(FastLayers(always), chain, epsilon=1e-3))),
        ):
            variables = jax.tree.map(lambda v: 0.3 * rng.standard_normal(v.shape), shapes)
            results = [gradients(model, images, mesh)(variables, images) for model in models]
            assert_trees_close(*results, 1e-7)


def test_a_recomputed_block_keeps_no_centred_copy_of_its_input():
    layers = HopperLayers(always, run=Runner(lambda shape: None, 1))
    model = FusedResNet(layers, Bottleneck, (3,), 3, 4, remat=Remat(4))
    variables, images = shapes_of(model), np.zeros((2, 20, 28, 3), np.float32)

    def kept(variables):
        return jax.vjp(lambda v: model.apply(v, images, mutable="batch_stats")[0], variables)[1]

    shapes = [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(kept, variables))]
    assert (2, 5, 7, 16) in shapes  # the shortcut
    assert shapes.count((2 * 5 * 7, 4)) == 1  # of the last block, which the head closes


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (
            HopperPlan(TileTable(), 132, (NARROW,)).layers(always, None),
            "stem stem_back conv conv_back conv_kernel_back fold fold_back fold_input_back "
            "narrow activate activate_centre centre widen narrow_back widen_back "
            "shortcut_back norm_sums norm_back",
        ),
        (StripLayers(lambda *shape: False), "small_norm small_norm_back"),
    ],
    ids=["large", "small"],
)
def test_a_sharded_network_lowers_for_cuda_with_every_kernel(
    compile_cubin, monkeypatch, layers, expected
):
    """And `ptxas` takes the inline assembly, of which the emulator sees nothing."""
    monkeypatch.setattr(ptx, "assembly", asked := Mock(wraps=ptx.assembly))
    model, mesh = FusedResNet(layers, Bottleneck, (1,), 3, dtype="bfloat16"), data_mesh(2)
    images = jax.ShapeDtypeStruct((6, 32, 32, 3), np.float32)
    data = traced.serialised(gradients(model, images, mesh), (shapes_of(model), images), "cuda")
    text = jax.export.deserialize(bytearray(data)).mlir_module()
    found = re.findall(r"hopper_(?:wgmma_)?([a-z_]+?)(?:_mosaic|\()", text)
    assert set(found) == set(expected.split())
    sources = dict(call.args for call in asked.call_args_list)
    assert all(compile_cubin(source, dict(macros), "9.0a") for source, macros in sources.items())


def test_kernels_that_other_processes_traced_take_the_place_of_tracing(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cpus", lambda: 1)
    monkeypatch.setattr(parallel, "_FEWEST_PROCESSES", 1)
    shape = Shape("narrow", "bfloat16", 256, 64, (64,))
    layers = HopperPlan(TileTable(), 132, (shape,)).layers(always, None, in_parallel=True)
    monkeypatch.setattr("resnet_jax.kernels.hopper.kernel.MainLoop", None)
    call = jax.jit(lambda operands: layers.run(FUSIONS["narrow"], operands))
    lowered = call.trace(shape.operands()).lower(lowering_platforms=("cuda",))
    assert "hopper_wgmma_narrow_mosaic" in lowered.as_text()
    monkeypatch.setattr(traced, "SOURCE", "edited since")
    assert parallel.export_kernels({shape: TILES}, 132)(shape) is None


@pytest.mark.parametrize(
    ("changes", "card", "message"),
    [
        ({}, None, "compute capability 9.0"),
        ({"precision": "fp32"}, H200, "precision=fp32"),
        ({"model.name": "resnet50d"}, H200, "not for resnet50d"),
    ],
)
def test_asking_for_hopper_where_it_cannot_run(changes, card, message):
    config = override(LARGE, changes)
    assert plan_kernels(config, "gpu", 1, card).name == "xla"
    with pytest.raises(InputError, match=message):
        plan_kernels(override(config, {"model.kernels": "hopper"}), "gpu", 1, card)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Stores a table as the only one."""
    monkeypatch.setenv(tables.VARIABLE, str(path := tmp_path / "tiles.json"))
    return lambda table: tables.write_table(table, path)


@pytest.fixture
def chosen(stored, monkeypatch):
    monkeypatch.setattr(kernels, "list_passes", lambda config, batch: (NARROW,))
    stored(TileTable(H200.name))
    return lambda devices=1, **changes: (
        plan_kernels(override(LARGE, changes), "gpu", devices, H200).name
    )


def test_auto_takes_the_kernels_for_every_bottleneck_resnet_unmeasured(chosen, monkeypatch):
    steps = itertools.product((50, 101, 152), (32, 64, 100, 512), (64, 176, 224), (1, 8))
    for depth, batch, size, devices in steps:
        changes = {"model.name": f"resnet{depth}", "data.image_size": size}
        if batch * size**2 > 2e6 or (batch, size) in ((32, 64), (64, 64)):
            assert chosen(devices, batch_size=devices * batch, **changes) == "hopper"
    assert chosen(**{"model.width": 48}) == "xla"
    for name in ("resnet34", "vgg16", "inception3"):
        small = {"batch_size": 8, "data.image_size": 96}
        assert [chosen(**{"model.name": name}, **c) for c in ({}, small)] == ["hopper", "xla"]
    synced = {"batch_size": 32, "data.image_size": 64, "model.sync_norm": True}
    assert [chosen(devices, **synced) for devices in (1, 2)] == ["hopper", "xla"]
    monkeypatch.setenv(tables.VARIABLE, "none")
    assert [chosen(), chosen(**{"model.kernels": "hopper"})] == ["xla", "hopper"]


def test_a_measured_step_overrules_auto_for_similar_ones(chosen, stored):
    basic = override(LARGE, {"model.name": "resnet34"})
    lost, won = (work_of(config, "gpu", 1) for config in (LARGE, basic))
    stored(TileTable(H200.name, steps=(StepTime(lost, 27, 26), StepTime(won, 9, 10))))
    assert [chosen(), chosen(batch_size=384), chosen(8, batch_size=2048)] == ["xla"] * 3
    others = [chosen(precision="tf32"), chosen(batch_size=64), chosen(**{"model.name": "resnet34"})]
    assert others == ["hopper"] * 3


def test_the_shipped_verdicts_hold_only_under_their_own_jax(monkeypatch, tmp_path):
    monkeypatch.setenv("RESNET_JAX_CACHE", str(tmp_path))
    table, work = tables.load_table("NVIDIA H100 80GB HBM3"), work_of(LARGE, "gpu", 1)
    assert table.passes
    assert all(fits(measured.shape, measured.tiles) for measured in table.passes)
    for version, wins in ((f"{table.jax}1", True), ("0.9.0", False), ("1.11.2", False)):
        monkeypatch.setattr(jax, "__version__", version)
        assert bool(tables.load_table(H200.name).verdict(work)) == wins
        assert tables.load_table(H200.name).passes == table.passes


def test_a_table_of_format_1_opens():
    table = tables.read_table(ROOT / "tests" / "fixtures" / "tiles-1.json")
    assert table.choose(Shape("moments", "bfloat16", 3_211_264, 64, addend=True)) == Tiles(
        128, 64, 2, 0, 4
    )
    assert table.verdict(work_of(LARGE, "gpu", 1)).kernels_win


def test_vectorised_members_of_a_sweep_do_without_the_kernels(monkeypatch):
    monkeypatch.setattr("resnet_jax.training.mesh_step.hopper_card", lambda device: H200)
    monkeypatch.setitem(ARCHITECTURES, "resnet18", (Bottleneck, (1, 0, 0, 0)))
    config = small_config(model__kernels="hopper", model__width=64, precision="bf16")
    assert [TrainStep(config, 2, data_mesh(8, 1), members=n).plan.name for n in (0, 2)] == [
        "hopper",
        "xla",
    ]


def test_kernels_that_do_not_compile_say_how_to_do_without(monkeypatch):
    """A CPU cannot lower them."""
    monkeypatch.setattr("resnet_jax.training.mesh_step.hopper_card", lambda device: H200)
    monkeypatch.setitem(ARCHITECTURES, "resnet18", (Bottleneck, (1, 0, 0, 0)))
    config = small_config(model__kernels="hopper", model__width=64, precision="bf16")
    step = TrainStep(config, 2, Mesh(jax.devices("cpu")[:1], (DATA_AXIS,)))
    with pytest.raises(RunError, match=f"{tables.VARIABLE}=none"):
        step.compile(step.shard(step.initial_state()))
    monkeypatch.setenv(tables.VARIABLE, "none")
    assert tables.load_table(H200.name) == TileTable()


def test_the_plan_records_what_is_left_to_xla_and_why(stored):
    slower = KernelTime(Shape("moments", "bfloat16", 41 * 28 * 28, 128, addend=True), TILES, 2, 1)
    stored(TileTable(H200.name, (slower,)))
    config = override(LARGE, {"batch_size": 41, "model.kernels": "hopper"})
    plan = plan_kernels(config, "gpu", 1, H200)
    left = plan.hopper.left_to_xla()
    assert left.pop("moments 32,144 x 128") == "measured faster"
    # An odd batch leaves the rows of the last two stages, 14 x 14 and 7 x 7, no multiple of 8.
    assert {re.search(r"[\d,]+", name)[0] for name in left} == {"8,036", "2,009"}
    assert Counter(left.values()) == {
        "the rows are fewer than 64, or not a multiple of 8": len(left)
    }
    assert f"1 in XLA: measured faster, {len(left)} in XLA: the rows" in str(plan)
    assert str(plan.hopper)[-6:] != str(dataclasses.replace(plan.hopper, table=TileTable()))[-6:]


def test_tiles_come_from_the_nearest_measurement():
    other = Tiles(128, 64, 1, 3, 0)
    of = {n: dataclasses.replace(NARROW, rows=n) for n in (72, 160, 200, 5000, 200_000)}
    table = TileTable("", (KernelTime(NARROW, TILES, 1, 2), KernelTime(of[160], other, 1, 2)))
    assert [table.choose(of[n]) for n in (200_000, 200)] == [TILES, other]
    for rows in (5000, 72):  # near neither, and too few for the tiles that won
        assert table.choose(of[rows]) == candidates(of[rows])[0]


def test_a_damaged_table_in_the_cache_is_dropped(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("RESNET_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(tables, "_SHIPPED", tmp_path / "none")
    table, path = (
        TileTable(H200.name, (KernelTime(NARROW, TILES, 1.0, 2.0),)),
        tables.cached_path(H200.name),
    )
    tables.write_table(table, path)
    assert tables.load_table(H200.name) == table
    whole = path.read_text()
    newer = json.dumps(json.loads(whole) | {"format_version": 2})
    for text, message in ((whole[:90], "not a table"), ("{}", "not a table"), (newer, "Upgrade")):
        path.write_text(text)
        caplog.clear()
        assert tables.load_table(H200.name) == TileTable()
        assert (message in caplog.text, path.exists()) == (True, text == newer)


def test_tiles_that_no_kernel_can_have_are_not_used():
    for tiles in (Tiles(0, 64, 2, 2, 0), Tiles(64, 64, 2, 1, 0), Tiles(64, 64, 2, 2, 1)):
        assert (
            TileTable("", (KernelTime(NARROW, tiles, 1, 2),)).choose(NARROW)
            == candidates(NARROW)[0]
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "size"), [(48, 224), (32, 64)], ids=["large", "small"])
def test_the_bf16_gradient_is_no_further_from_fp32_than_stock_flaxs(batch, size):
    """Most of either distance is ReLUs that rounding tips, so one batch's ratio is luck."""
    if not hopper_card(jax.devices()[0]):
        pytest.skip("needs a Hopper card")
    rng = np.random.default_rng(0)
    coarse = rng.integers(0, 256, (12, batch, size // 8, size // 8, 3), np.uint8)
    images = coarse.repeat(8, 2).repeat(8, 3)
    batches = list(zip(images, rng.integers(0, 10, (12, batch), np.int32), strict=True))

    def gradients(path, precision):
        """The momentum after one step. Quiet blocks keep the network from amplifying rounding."""
        changes = {"model__name": "resnet50", "model__width": 64, "data__image_size": size}
        config = small_config(batch_size=batch, model__kernels=path, precision=precision, **changes)
        step = TrainStep(config, 10, data_mesh(batch, 1))
        state = step.initial_state()
        params = jax.tree.map_with_path(
            lambda path, p: p * 0.1 if path[-2].key == "norm3" else p, state.params
        )
        state = state._replace(params=params)
        compiled = step.compile(step.shard(state))
        for inputs in batches:
            after = compiled(step.shard(state), step.constant_rate(0), step.repeated(inputs))
            momentum = jax.tree.leaves(step.unshard(after).opt_state)
            yield np.concatenate([np.ravel(leaf) for leaf in momentum])

    exact = list(gradients("reference", "fp32"))
    ours, stock = (
        np.array(list(map(relative_error, gradients(path, "bf16"), exact)))
        for path in ("hopper", "reference")
    )
    noise = (ours - stock).std(ddof=1) / len(batches) ** 0.5
    print(f"From fp32: hopper {ours.mean():.4f}, stock Flax {stock.mean():.4f}, ± {noise:.4f}")
    assert ours.mean() <= stock.mean() + 2 * noise
