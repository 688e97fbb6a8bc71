"""The classes and the preprocessing that timm or transformers state beside a model's weights."""

import json
import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from input_pipeline.class_names import imagenet_classes, is_imagenet_list
from resnet_jax.errors import InputError
from resnet_jax.models.portable.trained import Preprocessing
from resnet_jax.models.resnet import ARCHITECTURES

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"

_LARGEST_FILE = 2**26
_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}
# These change the computation and leave every tensor as it is, so only the config can tell.
_PLAIN = {
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}

log = logging.getLogger(__name__)


class Stated(NamedTuple):
    classes: tuple[str, ...]
    class_names: tuple[str, ...]
    preprocessing: Preprocessing


def read_config(folder: Path, count: int, source: str) -> Stated:
    """For a model with `count` outputs."""
    config = _read_json(folder / CONFIG)
    try:
        if "architecture" in config and {"pretrained_cfg", "input_size"} & set(config):
            labels, preprocessing = _timm(config, source)
        elif "model_type" in config:
            labels, preprocessing = _transformers(config, _read_json(folder / PREPROCESSOR), source)
        else:
            labels, preprocessing = None, {}
        stated = msgspec.convert(preprocessing, Preprocessing)
        labels = msgspec.convert(labels, list[str] | None)
    except (LookupError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
        raise InputError(f"The config of {source} cannot be used: {error!r}.") from None
    if not preprocessing:
        log.info(f"{source} states no preprocessing, so it gets torchvision's: {stated}.")
    if labels is not None and len(labels) != count:
        raise InputError(f"{source} has {count} outputs, but its config names {len(labels)}.")
    return Stated(*_classes(labels, count, source), stated)


def _timm(config: dict[str, Any], source: str) -> tuple[Any, dict[str, Any]]:
    stated = config.get("pretrained_cfg", config)  # older ones are flat
    if config["architecture"] not in ARCHITECTURES or config.get("model_args"):
        raise _not_plain(source, f"a {config['architecture']} {config.get('model_args') or ''}")
    _, size, width = stated["input_size"]
    if size != width or stated.get("crop_mode", "center") != "center":
        raise ValueError("only a square crop of the centre is supported")
    short_side = math.floor(size / stated.get("crop_pct", 0.875))
    preprocessing = {key: stated[key] for key in ("interpolation", "mean", "std") if key in stated}
    labels = _in_order(config.get("label_names") or config.get("labels"))
    return labels, preprocessing | {"size": size, "short_side": short_side}


def _transformers(
    config: dict[str, Any], stated: dict[str, Any], source: str
) -> tuple[Any, dict[str, Any]]:
    for key, plain in {"model_type": "resnet", **_PLAIN}.items():
        if config.get(key, plain) != plain:
            raise _not_plain(source, f"a network with {key}={config[key]}")
    labels = _in_order(config.get("id2label"))
    if not stated:
        return labels, {}
    size = stated["size"]["shortest_edge"] if isinstance(stated["size"], dict) else stated["size"]
    if size >= 384:  # from there on, transformers squashes the image in place of cropping it
        raise ValueError("only a square crop of the centre is supported")
    normalises = stated.get("do_normalize", True)
    return labels, {
        "size": size,
        "short_side": int(size / (stated.get("crop_pct") or 0.875)),
        "interpolation": _PILLOW_FILTERS[stated.get("resample", 2)],
        "mean": stated["image_mean"] if normalises else (0, 0, 0),
        "std": stated["image_std"] if normalises else (1, 1, 1),
    }


def _in_order(labels: Any) -> Any:
    return [labels[str(n)] for n in range(len(labels))] if isinstance(labels, dict) else labels


def _classes(
    labels: list[str] | None, count: int, source: str
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """ImageNet's classes go by their wnids, as in its data sets, whatever the config calls them."""
    imagenet = imagenet_classes()
    if labels is None and count == len(imagenet):
        log.info(f"{source} names no classes, so its {count:,} outputs are taken for ImageNet's.")
        return tuple(imagenet), tuple(imagenet.values())
    labels = labels or [str(index) for index in range(count)]
    if is_imagenet_list(labels):
        return tuple(imagenet), tuple(label.partition(",")[0].strip() for label in labels)
    return tuple(labels), tuple(imagenet.get(label, label) for label in labels)


def _not_plain(source: str, what: str) -> InputError:
    return InputError(
        f"{source} is {what.strip()}. Only the plain {', '.join(ARCHITECTURES)} can be loaded."
    )


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE >> 20} MiB")
        found = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Correct it, or move it away.") from None
    return found if isinstance(found, dict) else {}
