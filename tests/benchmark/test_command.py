import json

import pytest

SMALL = ["--config", "demo", "--batch-size", "4", "--set", "data.image_size=8", "--steps", "2"]


def test_bench_times_each_peer_on_the_same_model(cli, tmp_path, torch):
    status, out, err = cli(
        "bench", "train", *SMALL, "--against", "torch,flax", "--torch-modes", "eager", "--json"
    )
    record = json.loads(out)
    ours, *peers = record["results"]
    assert status == 0
    assert [r["implementation"] for r in record["results"]] == ["resnet-jax", "torch-eager", "flax"]
    assert {peer["parameters"] for peer in peers} == {ours["parameters"]}
    assert peers[1]["details"]["kernels"].startswith("reference")
    assert ours["images_per_second"] == pytest.approx(4000 / sorted(ours["round_step_ms"])[2])
    assert record["machine"]["versions"]["jax"]
    assert "the fastest baseline" in err
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["demo-bench"]
    assert json.loads(next(tmp_path.rglob("train-*.json")).read_text()) == record


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--against tensorflow", "not one of torch, flax"),
        ("--rounds 0", "above 0"),
        ("--data nowhere", "does not exist"),
    ],
)
def test_bad_input(cli, tmp_path, arguments, message):
    status, _, err = cli("bench", "train", *SMALL, *arguments.split())
    assert status == 2
    assert message in err
    assert not list(tmp_path.iterdir())
