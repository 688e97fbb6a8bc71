import dataclasses

import jax
import numpy as np
import optax
import pytest

from resnet_jax.config import override, settings
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.training import head_start
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.kept import OUTSIDE_THE_PROGRAM, kept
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
