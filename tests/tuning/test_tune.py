"""The tuner, with stand-ins for the kernels and for the card's clock."""

import contextlib
from functools import partial

import jax
import pytest

from resnet_jax.kernels.hopper import fusions
from resnet_jax.kernels.hopper.table import Attempt, KernelTime, TileTable, read_table
from resnet_jax.kernels.hopper.tiles import Shape, Tiles
from resnet_jax.models.hopper_plan import HopperPlan
from resnet_jax.records import Machine
from resnet_jax.timing import Measurement, Timing
from resnet_jax.tuning import autotune
from resnet_jax.tuning.command import tuning_document
from resnet_jax.tuning.pool import in_pool
from resnet_jax.tuning.tune import Tuning, tune_all

PLAIN = Shape("centre", "bfloat16", 256, 64, addend=True, vectors=1)
COMPOUND = Shape("centre", "bfloat16", 256, 64, addend=True, vectors=1, left=64)


def test_a_wrong_kernel_is_never_timed_however_fast(monkeypatch):
    wrong, broken, slow, fast = autotune.shortlist(PLAIN, 4)
    right = jax.jit(partial(fusions.plain_reference, fusions.CENTRE))

    def compile_kernel(shape, tiles, multiprocessors):
        if tiles == broken:
            raise ValueError("too many\n registers")

        def program(operands):
            results = right(operands)
            return results._replace(value=results.value.at[77, 5].add(tiles == wrong))

        program.ms = {wrong: 0.1, slow: 3.0, fast: 2.0}[tiles]
        return program

    monkeypatch.setattr(autotune, "compile_kernel", compile_kernel)
    monkeypatch.setattr(autotune, "device_ms", lambda program, _: getattr(program, "ms", 2.5))
    race = autotune.tune_kernel(PLAIN, TileTable(), 132, 4, contextlib.nullcontext)
    assert race.result == KernelTime(PLAIN, fast, 2.0, 2.5)
    assert dict(race.rejected)[broken] == "does not compile: too many registers"
    assert dict(race.rejected)[wrong].startswith("is wrong by")


def test_parts_come_first_and_an_interruption_loses_none_of_them(tmp_path):
    path, asked = tmp_path / "tiles.json", []

    def run(shapes, known):
        for shape in shapes:
            asked.append((shape, len(known.passes)))
            if len(asked) == 2:
                raise KeyboardInterrupt
            yield autotune.TunedKernel(KernelTime(shape, Tiles(64, 64, 2, 0, 2), 1.0, 2.0), [], [])

    with pytest.raises(KeyboardInterrupt):
        tune_all([COMPOUND, PLAIN], TileTable("card"), path, run)
    table, _ = tune_all([COMPOUND, PLAIN], read_table(path), path, run)
    assert asked == [(PLAIN, 0), (COMPOUND, 1), (COMPOUND, 1)]
    assert read_table(path) == table


def die_in_a_turn(attempt, turn):
    with turn(attempt):
        raise jax.errors.JaxRuntimeError("an illegal instruction")


def test_a_kernel_that_ends_its_process_is_noted_and_left_out(tmp_path, caplog):
    attempt = Attempt(PLAIN, Tiles(64, 64, 2, 0, 2))

    def run(shapes, known):
        if attempt not in known.crashed:
            yield from in_pool([partial(die_in_a_turn, attempt)], 1)
        yield autotune.TunedKernel(KernelTime(PLAIN, None, None, 2.0), [], [])

    table, _ = tune_all([PLAIN], TileTable("card"), tmp_path / "tiles.json", run)
    assert (table.crashed, "an illegal instruction" in caplog.text) == ((attempt,), True)
    assert HopperPlan(table, 1, (PLAIN,)).left_to_xla() == {str(PLAIN): "no kernel was right"}
    assert len(tune_all([PLAIN], table, tmp_path / "tiles.json", run)[1]) == 1  # it is not done


def test_a_compound_pass_must_beat_its_parts_at_their_best(monkeypatch):
    right = jax.jit(partial(fusions.reference, fusions.CENTRE))
    monkeypatch.setattr(autotune, "compile_kernel", lambda *_: right)
    monkeypatch.setattr(autotune, "device_ms", lambda program, _: 4 if program is right else 3)
    known = TileTable("", (KernelTime(PLAIN, Tiles(64, 64, 2, 0, 2), 2.0, 9.0),))
    result = autotune.tune_kernel(COMPOUND, known, 132, 1, contextlib.nullcontext).result
    assert (result.kernel_ms, result.other_ms) == (4, 2 + 3)


def test_the_report_names_the_faster_path():
    rest = {"compile_seconds": 1, "peak_memory_bytes": 1, "parameters": 1, "final_loss": 1}
    hopper, xla = (Measurement.of("", Timing(1, [ms]), 8, **rest) for ms in (30.0, 20.0))
    passes = [KernelTime(PLAIN, None, None, 2 * 256 * 64 * 2 / 4.8e9 * 4)]
    record = Tuning(
        date="",
        machine=Machine("NVIDIA H200", 1, "", 1, {}),
        settings={},
        table="",
        passes=passes,
        races=[],
        hopper=hopper,
        xla=xla,
    )
    document = tuning_document(record)
    assert document.verdicts[0].endswith("picks xla for it.")
    assert document.tables[0].cells(document.tables[0].rows[0])[-1] == "25%"


@pytest.mark.cpu
def test_tune_without_a_hopper_card_says_so(cli):
    status, _, errors = cli("tune", "--config", "imagenet", "--jobs", 1)
    assert status == 2
    assert "compute capability 9.0" in errors
