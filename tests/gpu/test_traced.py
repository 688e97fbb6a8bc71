import jax
import numpy as np
import pytest

from resnet_jax.gpu import traced
from resnet_jax.gpu.traced import _versions


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RESNET_JAX_CACHE", str(tmp_path))
    return tmp_path / "traced"


def is_traced(*parts, length=3):
    """Whether asking for a program traces it. Either way it must compute rightly."""
    built, x = [], np.arange(length, dtype=np.float32)

    def build():
        built.append(True)
        return lambda pair: {"sum": pair[0] + 2 * pair[1]}

    program = traced.program(build, ((x, x),), jax.devices()[0], *parts)
    np.testing.assert_array_equal(jax.jit(program)((x, x)), [3 * x])
    return bool(built)


def test_a_program_is_traced_again_when_anything_in_its_key_changes(folder, monkeypatch):
    assert [is_traced("a"), is_traced("a"), is_traced("b")] == [True, False, True]
    assert is_traced("a", length=4)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        assert is_traced("a")
    for change in (
        lambda: monkeypatch.setenv("FLAX_FILTER_FRAMES", "0"),
        lambda: monkeypatch.setattr(traced, "_versions", lambda: ["a newer JAX"]),
    ):
        change()
        assert [is_traced("a"), is_traced("a")] == [True, False]


def test_nvrtcs_version_is_in_the_key(monkeypatch):
    monkeypatch.setattr(traced.wheels, "nvidia_versions", lambda: {"nvidia-cuda-nvrtc": "99.0"})
    assert "99.0" in _versions.__wrapped__()  # conftest replaces the module's


def test_an_edit_of_the_source_counts_and_one_during_a_run_is_never_kept(folder, monkeypatch):
    (module := folder.parent / "model.py").write_text("WIDTH = 1")
    monkeypatch.setattr(traced, "_PACKAGE", folder.parent)
    monkeypatch.setattr(traced, "SOURCE", traced.source_digest())
    assert [is_traced(), is_traced()] == [True, False]
    module.write_text("WIDTH = 2")
    assert [is_traced("new"), is_traced("new")] == [True, True]
    monkeypatch.setattr(traced, "SOURCE", traced.source_digest())  # the next start
    assert [is_traced(), is_traced()] == [True, False]


def test_a_damaged_entry_is_made_again(folder):
    is_traced()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
        entry.write_bytes(damaged)
        assert [is_traced(), is_traced()] == [True, False]


def test_the_cache_is_bounded_and_not_needed(folder, monkeypatch):
    monkeypatch.setattr(traced, "CACHE_BYTES", 100)
    for number in range(20):
        assert traced.value(int, lambda number=number: number, number) == number
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 100
    monkeypatch.setenv("RESNET_JAX_CACHE", str(next(folder.iterdir())))  # a file
    assert [is_traced(), is_traced()] == [True, True]
