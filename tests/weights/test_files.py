"""Weights out and in, against torchvision and safetensors' own readers."""

import argparse
import json
import resource
import shlex
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from input_pipeline.class_names import imagenet_classes
from resnet_jax.errors import InputError
from resnet_jax.training.trained import load_pretrained
from resnet_jax.weights import names
from resnet_jax.weights.file import read_weights, write_weights
from resnet_jax.weights.pretrained import Architecture, Preprocessing
from tests.compare import assert_trees_close
from tests.datasets import snapshot, write
from tests.training.small import weights_of
from tests.weights.random_weights import random_weights


def assert_same_variables(trained, other):
    jax.tree.map(np.testing.assert_array_equal, trained.variables, other.variables)


def test_torchvision_loads_an_export_strictly_and_gives_the_same_logits(torch, tmp_path):
    import safetensors.torch
    import torchvision

    trained = random_weights(Architecture("resnet50"), tuple(imagenet_classes()))
    write_weights(trained, path := tmp_path / "out.safetensors")
    theirs = torchvision.models.resnet50().eval()
    tensors = safetensors.torch.load_file(path)
    assert tensors.keys() == theirs.state_dict().keys()
    theirs.load_state_dict(tensors, strict=True)
    images = np.random.default_rng(0).standard_normal((2, 40, 33, 3), np.float32)
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(trained.architecture.model(1000).apply)(trained.variables, images)
    assert_trees_close(
        logits, theirs(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy(), 1e-4
    )


@pytest.mark.parametrize(
    "architecture", [Architecture("resnet34", "small", 2), Architecture("vgg16", width=4)], ids=str
)
def test_a_file_reads_back_as_it_was_written(tmp_path, architecture):
    trained = random_weights(architecture, ("é", "=1", "\udcff"), size=32, short_side=32)
    write_weights(trained, path := tmp_path / "out.safetensors")
    again = read_weights(path)
    assert_same_variables(again, trained)
    assert vars(again) | {"variables": 0} == vars(trained) | {"variables": 0}


def test_export_takes_the_best_checkpoint_or_the_latest(cli, finished, tmp_path):
    config, result, _ = finished
    before = snapshot(workdir := tmp_path.joinpath(result.workdir))
    status, printed, said = cli("export", workdir, "new/best.safetensors", "--json")
    assert (status, json.loads(printed)["file"]) == (0, "new/best.safetensors")
    assert f"Using epoch {result.best.epoch}," in said
    assert cli("export", workdir, "latest.safetensors", "--latest")[0] == 0
    head = weights_of(config, workdir).params["head"]["kernel"]
    np.testing.assert_array_equal(load_file("latest.safetensors")["fc.weight"], head.T)
    with safetensors.safe_open("new/best.safetensors", "np") as file:
        metadata = file.metadata()
    assert (metadata["format_version"], len(json.loads(metadata["classes"]))) == ("2", 3)
    assert json.loads(metadata["preprocessing"])["size"] == config.data.image_size
    assert snapshot(workdir) == before


def test_an_export_that_fails_leaves_the_old_file(cli, narrow, tmp_path):
    write_weights(narrow, tmp_path / "in.safetensors")
    write(tmp_path / "out.safetensors", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status, _, said = cli("export", "in.safetensors", "out.safetensors", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "File too large" in said) == (1, True)
    assert (tmp_path / "out.safetensors").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
    for out in ("in.safetensors", "notes.txt"):
        assert cli("export", "in.safetensors", out)[0] == 2


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet101"])
def test_a_network_is_recognised_from_its_tensors(name):
    trained = random_weights(Architecture(name, width=1), ("a", "b"))
    assert names.recognise(names.to_torch(trained.variables)) == (trained.architecture, 2)


def test_every_tensor_that_does_not_fit_is_listed(narrow, tmp_path):
    tensors = names.to_torch(narrow.variables)
    del tensors["layer2.1.bn1.running_var"], tensors["bn1.num_batches_tracked"]
    tensors["layer1.0.se.fc1.weight"] = np.zeros(3, np.float32)
    tensors["conv1.weight"] = np.zeros((5, 3, 7, 7), np.float32)
    tensors["fc.bias"] = np.array([0, np.nan, 0], np.float32)
    tensors |= {"step": np.array(7), "fc.weight": tensors["fc.weight"].astype(np.int8)}
    save_file(tensors, path := tmp_path / "odd.safetensors")
    with pytest.raises(InputError) as raised:
        read_weights(path)
    missing, extra, *others = str(raised.value).splitlines()[1:-1]
    assert missing == "  Missing: layer2.1.bn1.running_var"
    assert set(extra.removeprefix("  Extra: ").split("; ")) == {"layer1.0.se.fc1.weight", "step"}
    assert others == [
        "  Misshapen: conv1.weight is [5, 3, 7, 7], not [4, 3, 7, 7]",
        "  Quantised, or not floating point: fc.weight",
        "  Not finite: fc.bias",
    ]


def test_a_pickle_is_refused_with_a_line_that_converts_it(torch, narrow, tmp_path):
    """As timm's `train.py` saves a compiled model in bf16, under a name that a shell splits."""
    tensors = names.to_torch(narrow.variables)
    state = {f"module._orig_mod.{name}": torch.tensor(t).bfloat16() for name, t in tensors.items()}
    checkpoint = {
        "args": argparse.Namespace(model="resnet18"),
        "state_dict": {name: 2 * tensor for name, tensor in state.items()},
        "state_dict_ema": state,
    }
    torch.save(checkpoint, path := tmp_path / "it's a $model.pth.tar")
    with pytest.raises(InputError, match="is a pickle") as raised:
        load_pretrained(str(path))
    program, *arguments = shlex.split(str(raised.value).splitlines()[-1])
    assert program == "python"
    subprocess.run([sys.executable, *arguments], check=True)
    converted = load_pretrained(arguments[-1])
    assert_trees_close(converted.variables, narrow.variables, 2**-8)
    assert converted.classes == ("0", "1", "2")
    assert converted.preprocessing == Preprocessing(library="torchvision")


def test_a_damaged_or_newer_file_is_named(narrow, tmp_path):
    write_weights(narrow, path := tmp_path / "weights.safetensors")
    whole = path.read_bytes()
    for content, message in (
        (b"", "not a whole"),
        (whole[:-1], "not a whole"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"\x80\x04\x95 a pickle of the older kind", "is a pickle"),
        (whole.replace(b'"format_version":"2"', b'"format_version":"3"'), "Upgrade"),
        (whole.replace(b'size\\": 16', b'size\\": -1'), "no valid preprocessing"),
        (whole.replace(b"resnet18", b"resnet19"), "no classifier"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"weights.safetensors.*{message}"):
            read_weights(path)


TIMM = {
    "input_size": [3, 160, 160],
    "crop_pct": 0.95,
    "interpolation": "bicubic",
    "mean": [0.5] * 3,
}


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({}, None),
        ({"label_names": {"2": "z", "0": "n01443537", "1": "y"}}, None),
        ({"architecture": "resnetblur18"}, "is a resnetblur18"),
        ({"label_names": ["x"]}, "3 outputs, but its config names 1"),
        ({"pretrained_cfg": TIMM | {"crop_mode": "border"}}, "square crop"),
        ({"pretrained_cfg": TIMM | {"crop_pct": -1}}, "cannot be used"),
        ({"pretrained_cfg": TIMM | {"interpolation": "random"}}, "random"),
        ({"architecture": "tv_resnet50", "model_args": {"drop_rate": 0.1, "aa_layer": None}}, None),
        (
            {"model_args": {"num_classes": 3, "output_stride": 8}},
            "resnet18 with output_stride=8\\.",
        ),
        ({"model_args": {"aa_layer": "avg"}}, "aa_layer=avg"),
        ({"global_pool": "max"}, "global_pool=max"),
    ],
)
def test_a_downloaded_folder_is_read_as_its_config_says(cli, narrow, tmp_path, changes, refusal):
    save_file(names.to_torch(narrow.variables), tmp_path / "model.safetensors")
    labels = ["n01443537", "y", "z"]
    config = {"architecture": "resnet18", "label_names": labels, "pretrained_cfg": TIMM} | changes
    write(tmp_path / "config.json", json.dumps(config))
    if refusal:
        with pytest.raises(InputError, match=refusal):
            load_pretrained(str(tmp_path))
        return
    trained = load_pretrained(str(tmp_path))
    assert trained.preprocessing == Preprocessing(
        160, 168, "bicubic", (0.5, 0.5, 0.5), library="torchvision"
    )
    assert trained.class_names == ("goldfish", "y", "z")
    assert cli("export", tmp_path, "model.safetensors")[0] == 2
    assert cli("export", tmp_path, "out.safetensors")[0] == 0
    with safetensors.safe_open("out.safetensors", "np") as file:
        assert json.loads(file.metadata()["preprocessing"])["std"] == [0.229, 0.224, 0.225]


def test_imagenets_classes_are_torchvisions(torch):
    import torchvision

    theirs = torchvision.models.ResNet50_Weights.DEFAULT.meta["categories"]
    ours = imagenet_classes()
    differing = [(a, b) for a, b in zip(ours.values(), theirs, strict=True) if a != b]
    assert differing == [("crane", "crane bird"), ("maillot", "maillot tank suit")]
    assert (list(ours) == sorted(ours), list(ours).index("n01751748")) == (True, 65)
