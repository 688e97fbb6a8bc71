import os
from pathlib import Path

import pytest
from PIL import Image

from resnet_jax.errors import InputError
from resnet_jax.storage import own_reports
from resnet_jax.storage.outputs import Guard, starts_with
from tests.datasets import snapshot, write
from tests.profiling.traces import steps, write_trace

RESULTS = Path(__file__).parents[2] / "docs" / "results"
IS_REPORT = starts_with(b"our report")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "table.csv",
        "trace/a.json",
        "notes",
        "data/train/cat/a.png",
        "raw/b.png",
        "c.png",
    ):
        write(tmp_path / name, "precious")
    for name in ("report", "kept-report", "trace/report"):
        write(tmp_path / name, "our report")
    Path("kept-report").chmod(0o444)
    Path("empty").touch()
    os.mkfifo("pipe")
    os.link("table.csv", "hard-table")
    os.link("data/train/cat/a.png", "hard-image")
    links = {"soft-table": "table.csv", "soft-data": "data", "dangling": "gone"}
    for link, target in (
        links | {"data/train/dog": "raw", "data/train/cat/c.png": "c.png"}
    ).items():
        Path(link).symlink_to(tmp_path / target)
    return tmp_path


@pytest.mark.parametrize(
    ("names", "unasked", "asked"),
    [
        ("new new/new empty report trace/new trace/report", True, True),
        ("notes kept-report dangling", False, True),
        ("table.csv soft-table hard-table trace/../table.csv trace/a.json", False, False),
        ("data/new data/new/new soft-data/new raw/new hard-image c.png", False, False),
        ("pipe trace notes/new", False, False),
    ],
)
def test_what_may_be_written(files, names, unasked, asked):
    before = set(files.rglob("*"))
    for overwrite, allowed in ((False, unasked), (True, asked)):
        guard = Guard(overwrite, [Path("table.csv"), Path("trace")], [Path("data")])
        for name in names.split():
            if allowed:
                guard.check(Path(name), "--out", IS_REPORT)
            else:
                with pytest.raises(InputError, match="--out"):
                    guard.check(Path(name), "--out", IS_REPORT)
    assert set(files.rglob("*")) == before


@pytest.mark.parametrize("figure_format", ["svg", "pdf"])
def test_our_reports_are_updated_even_if_their_headings_change(cli, tmp_path, figure_format):
    outputs = ("--html", "a.html", "--markdown", "a.md", "--export", "paper")
    for records in (["h200-tiny.json"], ["h200-tiny.json", "h200-infer-xla.json"]):
        results = [RESULTS / name for name in records]
        assert cli("compare", *results, *outputs, "--figure-format", figure_format)[0] == 0
    for name in ("a.html", "a.md", "paper/machines.csv"):
        assert "h200-infer-xla" in (tmp_path / name).read_text()
    figures = list(tmp_path.glob(f"paper/*.{figure_format}"))
    assert {own_reports.is_figure(path) for path in figures} == {True}


@pytest.mark.parametrize("name", ["page.html", "paper/kernels.csv", "paper/timeline.svg"])
def test_a_foreign_file_stops_every_output_until_overwrite(cli, tmp_path, name):
    trace = write_trace(tmp_path / "a.json", steps(2))
    write(tmp_path / name, "kernel,price\r\n")
    command = ("analyze", trace, "--html", "page.html", "--export", "paper")
    status, _, said = cli(*command)
    assert (status, name in said, "--overwrite" in said) == (2, True, True)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {trace, tmp_path / name}
    assert (tmp_path / name).read_bytes() == b"kernel,price\r\n"
    assert cli(*command, "--overwrite")[0] == 0
    assert "kernel,price" not in (tmp_path / name).read_text()


def test_a_sweep_refuses_to_export_over_its_table_before_it_trains(cli, tmp_path):
    write(tmp_path / "members.csv", "a,y\n" + "1,2\n" * 100)
    table = ("--config", "mlp", "--data", "members.csv", "--target", "y")
    status, _, said = cli("sweep", *table, "--export", ".", "--overwrite")
    assert (status, "members.csv is an input" in said) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["members.csv"]


@pytest.mark.parametrize(
    "command",
    ["profile --html set/a.html", "sweep --export set/paper", "bench input --workdir set/a"],
)
def test_nothing_is_written_into_the_data(cli, tmp_path, command):
    (tmp_path / "set").mkdir()
    status, _, said = cli(*command.split(), "--config", "demo", "--data", "set")
    assert (status, "inside the data set" in said, snapshot(tmp_path / "set")) == (2, True, {})


def test_weights_need_overwrite_and_a_run_is_never_written_over(cli, copy, tmp_path):
    before = snapshot(tmp_path / "run" / "checkpoints")
    assert cli("export", "run", "run/model.safetensors")[0] == 0
    assert "--overwrite" in cli("export", "run", "run/model.safetensors")[2]
    assert cli("export", "run", "run/model.safetensors", "--overwrite")[0] == 0
    assert cli("export", "run", "run/checkpoints/15/a.safetensors", "--overwrite")[0] == 2
    assert "is an input" in cli("report", "run", "--html", "run/config.json", "--overwrite")[2]
    assert snapshot(tmp_path / "run" / "checkpoints") == before


def test_a_sheet_replaces_a_sheet_but_no_photograph(cli, small_set, tmp_path):
    command = ("data", "check", small_set, "--set", "data.image_size=8", "--sheet", "a.jpg")
    Image.new("RGB", (1352, 792), "red").save("a.jpg")
    assert cli(*command)[0] == 2
    assert Image.open("a.jpg").getpixel((0, 0))[1] == 0
    assert (cli(*command, "--overwrite")[0], cli(*command)[0]) == (0, 0)
    assert Image.open("a.jpg").getpixel((0, 0))[1] > 240
