"""One safetensors file: writing ours, and reading ours or another library's."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from input_pipeline.depth import SIXTEEN_BITS
from input_pipeline.fingerprint import Seen
from input_pipeline.targets import TargetScale
from resnet_jax.errors import InputError, refuse_newer
from resnet_jax.networks import NETWORKS
from resnet_jax.storage import paths
from resnet_jax.weights import binary, model_config, names
from resnet_jax.weights.pretrained import (
    Architecture,
    Build,
    Holdout,
    Preprocessing,
    PretrainedModel,
    Task,
)

FORMAT_VERSION = 2
PRODUCER = "resnet-jax"
LARGEST_FILE = 2**32

_PICKLE_STARTS = (b"PK\x03\x04", b"\x80")
# timm's checkpoints hold their arguments as a Namespace, and timm too prefers averaged weights.
_CONVERT = (
    "import argparse, sys, torch, safetensors.torch as s; "
    "torch.serialization.add_safe_globals([argparse.Namespace]); "
    "d = torch.load(sys.argv[1], 'cpu', weights_only=True); "
    "keys = 'state_dict_ema', 'state_dict', 'model_state_dict', 'model'; "
    "d = next((d[k] for k in keys if d.get(k)), d); "
    "d = s.save({k: v.contiguous() for k, v in d.items()}); "
    "open(sys.argv[2], 'xb').write(d)"
)
_TYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def describe(trained: PretrainedModel, *others: str) -> dict[str, str]:
    """The fields that any user of the model needs, and those `others`, each as JSON."""
    keys = ("architecture", "task", "classes", "class_names", "preprocessing", *others)
    # Not msgspec's encoder: a class is named after a folder, whose name may be any bytes.
    return {key: json.dumps(getattr(trained, key), default=dataclasses.asdict) for key in keys}


def write_weights(trained: PretrainedModel, path: Path) -> None:
    """The file appears whole or not at all. Raises `OSError`."""
    metadata = {"format": "pt", "producer": PRODUCER, "format_version": str(FORMAT_VERSION)}
    metadata |= describe(trained, "holdout", "seen")
    if any(trained.columns):
        metadata |= describe(trained, "columns")
    if trained.target_scale:
        metadata |= describe(trained, "target_scale")
    data = safetensors.numpy.save(
        names.to_tensors(binary.stored_variables(trained), trained.architecture), metadata
    )
    paths.write_bytes(path, data, durable=True)


def read_weights(
    path: Path, source: str | None = None, build: Build | None = None
) -> PretrainedModel:
    """Another library's file is described by the `config.json` beside it, if there is one."""
    source = source or str(path)
    tensors, metadata = _read(path, source)
    if metadata.get("producer") == PRODUCER:
        ours = _ours(tensors, metadata, source, build)
        return binary.as_two_classes(ours) if ours.task in ("classes", "binary") else ours
    tensors = names.as_timm(tensors, source)
    architecture, count = names.recognise(tensors)
    stated = model_config.read_config(path.parent, count, source)
    variables = names.from_tensors(tensors, architecture, architecture.model(count, build), source)
    return binary.as_two_classes(PretrainedModel(architecture, variables, **stated._asdict()))


def read_seen(path: Path) -> Seen | None:
    """From the metadata alone. What is wrong with the file is for `read_weights` to say."""
    try:
        with safetensors.safe_open(path, "np") as opened:
            return msgspec.json.decode((opened.metadata() or {})["seen"], type=Seen | None)
    except (OSError, KeyError, safetensors.SafetensorError, msgspec.DecodeError):
        return None


def refuse_pickle(path: Path | str, source: str) -> InputError:
    name = Path(Path(path).name.removesuffix(".tar")).stem  # timm's end in .pth.tar
    name = name.removeprefix("pytorch_")  # as the hub names the two
    arguments = shlex.join([str(path), str(Path(path).with_name(f"{name}.safetensors"))])
    return InputError(
        f"{source} is a pickle, which can run any code, so it is not opened. If you trust it, "
        f'convert it with PyTorch:\n  python -c "{_CONVERT}" {arguments}'
    )


def _read(path: Path, source: str) -> tuple[names.Tensors, dict[str, str]]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] != b"{" and start.startswith(_PICKLE_STARTS):
            raise refuse_pickle(path, source)
        if start[8:] != b"{" and path.suffix == ".onnx":
            raise InputError(
                f"{source} is ONNX, which is for other runtimes. Give the run's work folder, or a "
                ".safetensors export."
            )
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{source} is over the limit of {LARGEST_FILE >> 30} GiB for weights.")
        with safetensors.safe_open(path, "np") as opened:
            metadata = opened.metadata() or {}
        entries = safetensors.deserialize(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from None
    except safetensors.SafetensorError as error:
        hint = "It is a Git LFS pointer: run git lfs pull." if start == b"version h" else ""
        raise InputError(
            f"{source} is not a whole safetensors file ({error}). "
            + (hint or "Download or export it again.")
        ) from None
    tensors = {}
    for name, entry in entries:
        if name.endswith(names.COUNTER):
            tensors[name] = np.zeros(())
        elif kind := _TYPES.get(entry["dtype"]):
            values = np.frombuffer(entry["data"], kind).reshape(entry["shape"])
            tensors[name] = values.astype(np.float32, copy=False)
        else:  # never used: it is listed with the other tensors that do not fit
            tensors[name] = np.broadcast_to(np.int8(0), entry["shape"])
    return tensors, metadata


def _ours(
    tensors: names.Tensors, metadata: dict[str, str], source: str, build: Build | None
) -> PretrainedModel:
    def field(key: str, kind: Any) -> Any:
        try:
            return msgspec.convert(json.loads(metadata[key]), kind)
        except (KeyError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{source} has no valid {key} in its metadata ({error}).") from None

    refuse_newer(source, version := field("format_version", int), FORMAT_VERSION)
    if "architecture" not in metadata:
        raise InputError(f"{source} holds no image classifier.")
    architecture = field("architecture", Architecture)
    classes, class_names = (field(key, tuple[str, ...]) for key in ("classes", "class_names"))
    network = NETWORKS.get(architecture.name)
    if not network or network.detects or not classes or len(classes) != len(class_names):
        raise InputError(f"The metadata of {source} describes no classifier that this release has.")
    task: Task = field("task", Task) if version > 1 else "classes"
    outputs = 1 if (task, len(classes)) == ("binary", 2) else len(classes)
    preprocessing, holdout = field("preprocessing", Preprocessing), field("holdout", Holdout | None)
    model = architecture.model(outputs, build, preprocessing.size)
    variables = names.from_tensors(tensors, architecture, model, source)
    if version == 1:
        preprocessing = dataclasses.replace(preprocessing, pixel_range=SIXTEEN_BITS)
    seen = field("seen", Seen | None) if version > 1 else None
    scale = field("target_scale", TargetScale) if "target_scale" in metadata else None
    if scale and not len(scale.mean) == len(scale.deviation) == outputs:
        raise InputError(f"The target_scale of {source} does not fit its {outputs} outputs.")
    return PretrainedModel(
        architecture,
        variables,
        classes,
        class_names,
        preprocessing,
        holdout,
        task,
        seen,
        columns=field("columns", tuple[str | None, str | None])
        if "columns" in metadata
        else (None, None),
        build=build,
        target_scale=scale,
    )
