import dataclasses
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from resnet_jax.config import override, settings
from resnet_jax.errors import RunError
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.gpu.patches import as_loaded
from resnet_jax.models.classic import VGG16
from resnet_jax.models.resnet import ARCHITECTURES, Bottleneck
from resnet_jax.training import head_start, step, tasks
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.kept import OUTSIDE_THE_PROGRAM, kept
from resnet_jax.training.objective import Objective
from resnet_jax.training.train import train
from tests.training.small import small_config


def is_built(config):
    built, x = [], np.zeros(2, np.float32)

    def build():
        built.append(True)
        return lambda x: x + 1

    function = kept("add", config, data_mesh(8), build, (x,), x)
    np.testing.assert_array_equal(function(x), x + 1)
    return bool(built)


def test_the_key_has_the_settings_and_the_recipe_and_own_parts_have_none(tmp_path, monkeypatch):
    (recipe := tmp_path / "recipe.py").write_text("one")
    config = dataclasses.replace(small_config(), recipe=str(recipe))
    assert [is_built(config), is_built(override(config, {"epochs": 77}))] == [True, False]
    assert is_built(override(config, {"label_smoothing": 0.3}))
    recipe.write_text("two")
    assert is_built(config)
    own = dataclasses.replace(config, loss=optax.softmax_cross_entropy)
    assert [is_built(own), is_built(own)] == [True, True]


def test_a_changed_constant_is_in_the_key_and_a_replaced_function_has_none(monkeypatch):
    keys = [as_loaded(TrainStep.shard)]
    for change in (
        partial(monkeypatch.setattr, step, "NORM_MOMENTUM", 0.5),
        partial(monkeypatch.setattr, VGG16, "blocks", VGG16.blocks[:1]),
        partial(monkeypatch.setitem, ARCHITECTURES, "resnet18", (Bottleneck, (1, 0, 0, 0))),
        partial(monkeypatch.setattr, tasks, "augment", partial(tasks.augment, seed=1)),
    ):
        change()
        keys.append(as_loaded(TrainStep.shard))
    assert len(set(keys) - {None}) == 5
    for owner, name in ((tasks, "resize"), (Objective, "losses")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: 0)
            assert as_loaded(TrainStep.shard) is None


def test_the_settings_outside_the_key_do_not_reach_the_step(monkeypatch):
    monkeypatch.setattr("resnet_jax.training.mesh_step.kept", lambda *given: given[3]())
    config = small_config()
    given = {key: settings(config)[key] for key in OUTSIDE_THE_PROGRAM}
    other = {
        key: old + 1 if isinstance(old, int | float) else "mlflow" for key, old in given.items()
    }
    steps = [TrainStep(c, 3, data_mesh(8)) for c in (config, override(config, other))]
    state = steps[0].shard(steps[0].initial_state())
    assert len({step.lower(state).as_text() for step in steps}) == 1


@pytest.fixture
def traces(monkeypatch):
    """The class count of each step that is traced."""
    counts, on_mesh = [], TrainStep._on_mesh

    def counted(step, *arguments):
        counts.append(step.num_classes)
        return on_mesh(step, *arguments)

    monkeypatch.setattr(TrainStep, "_on_mesh", counted)
    return counts


def test_a_step_that_was_traced_during_the_indexing_trains_to_the_same_bits(
    finished, traces, tmp_path, monkeypatch, caplog
):
    config, result, _ = finished
    monkeypatch.setattr(head_start, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(head_start, "_is_new", lambda *_: True)
    monkeypatch.setattr(head_start, "card_bytes", lambda: 2**36)
    with caplog.at_level("INFO"):
        again = train(override(config, {"workdir": str(tmp_path / "run")}))
    assert "Compiling while" in caplog.text
    assert traces == [3]
    if jax.default_backend() == "cpu":
        assert [row.val_loss for row in again.history] == [row.val_loss for row in result.history]


def test_a_head_start_has_the_runs_task_and_no_process_leaves_it_alone(
    small_set, tmp_path, monkeypatch
):
    def fail(config, classes, mesh, objective):
        raise RunError(f"{classes} {objective.task}")

    monkeypatch.setattr(head_start, "TrainStep", fail)
    monkeypatch.setattr(head_start, "card_bytes", lambda: 2**36)
    monkeypatch.setattr(head_start, "enable_compile_cache", lambda: None)
    monkeypatch.setenv("RESNET_JAX_CACHE", str(tmp_path))
    two = SimpleNamespace(size=2, leads=True, share=lambda value: value)
    begun = SimpleNamespace(task="regression", classes=["age"])
    config = small_config(data__path=str(small_set))
    with pytest.raises(RunError, match="1 regression"):
        head_start.compile_while_indexing(config, two, begun)
    (tmp_path / "file").touch()
    monkeypatch.setenv("RESNET_JAX_CACHE", str(tmp_path / "file"))  # which could keep nothing
    head_start.compile_while_indexing(config, two, begun)


def test_the_outputs_of_a_folder_with_a_label_table_are_not_guessed(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train.csv").touch()
    assert head_start._likely_classes(small_config(), tmp_path) is None
    (tmp_path / "ILSVRC").mkdir()
    assert head_start._likely_classes(small_config(), tmp_path) == 1000
