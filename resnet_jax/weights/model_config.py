"""The classes and the preprocessing that timm or transformers state beside a model's weights."""

import json
import logging
import math
import re
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from input_pipeline.class_names import imagenet_classes, is_imagenet_list
from resnet_jax.errors import InputError
from resnet_jax.models.resnet import ARCHITECTURES
from resnet_jax.networks import FROM_TIMM, is_convnext
from resnet_jax.weights.pretrained import Interpolation, Preprocessing, Task

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"

_LARGEST_FILE = 2**26
_PILLOW_FILTERS = dict(enumerate(get_args(Interpolation)))
# These change the computation and leave every tensor as it is, so only the config can tell.
_PLAIN = {
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_TASKS: dict[Any, Task] = {"multi_label_classification": "multilabel", "regression": "regression"}
_PROCESSOR_DEFAULTS = {"rescale_factor": 1 / 255, "image_mean": 0.5, "image_std": 0.5}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875},
    "ViT": {"size": 224, "resample": 2},
}

_TIMM_ALIAS = re.compile(r"^(tv|ig|ssl|swsl|gluon)_|_v1b$|_v1(?=d$)|(_384)?_in22(k|ft1k)$|\..*")
_KNOWN = (*ARCHITECTURES, *FROM_TIMM)
# Arguments of timm's models that matter only in training, or that show in the tensors.
_TIMM_HARMLESS = re.compile(
    r"drop_\w*rate|zero_init_last|bn_momentum|num_classes|layers|channels|cardinality|"
    r"(base|stem)_width|block_reduce_first|down_kernel_size|"
    r"stem_type|avg_down|depths|dims|conv_mlp|ls_init_value|head_init_scale"
)
# Any other argument must have one of these values, or be unset.
_TIMM_PLAIN: dict[str, tuple[object, ...]] = {
    "in_chans": (3,),
    "output_stride": (32,),
    "global_pool": ("avg", "fast", "fastavg"),
}
_TIMM_RESNET = _TIMM_PLAIN | {
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "bn_eps": (1e-5,),
}
_TIMM_CONVNEXT = _TIMM_PLAIN | {
    "act_layer": ("gelu",),
    "norm_layer": ("layernorm", "layernorm2d"),
    "norm_eps": (1e-6,),
}

log = logging.getLogger(__name__)


class Stated(NamedTuple):
    classes: tuple[str, ...]
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    task: Task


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
        stated = msgspec.convert({"library": "torchvision"} | preprocessing, Preprocessing)
        task = _TASKS.get(config.get("problem_type"), "classes")
        labels = msgspec.convert(labels, list[str] | None)
    except (LookupError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
        raise InputError(f"The config of {source} cannot be used: {error!r}.") from None
    if not preprocessing:
        log.info(f"{source} states no preprocessing, so it gets torchvision's: {stated}.")
    if labels is not None and len(labels) != count and (count, len(labels)) != (1, 2):
        raise InputError(f"{source} has {count} outputs, but its config names {len(labels)}.")
    return Stated(*_classes(labels, count, source), stated, task)


def _timm(config: dict[str, Any], source: str) -> tuple[Any, dict[str, Any]]:
    """As `resolve_data_config` and `transforms_imagenet_eval` read it."""
    arguments = {"global_pool": config.get("global_pool")} | (config.get("model_args") or {})
    name = config["architecture"]
    plain = _TIMM_CONVNEXT if is_convnext(name) else _TIMM_RESNET
    odd = [
        f"{key}={value}"
        for key, value in arguments.items()
        if value and value not in plain.get(key, ()) and not _TIMM_HARMLESS.fullmatch(key)
    ]
    if odd or _TIMM_ALIAS.sub("", name) not in _KNOWN:
        raise _not_plain(source, f"a {name} with {', '.join(odd)}" if odd else f"a {name}")
    # Older configs are flat.
    stated = {key: value for key, value in config.get("pretrained_cfg", config).items() if value}
    _, size, width = stated.get("input_size", (3, 224, 224))
    mode = stated.get("crop_mode", "center")
    if size != width or mode not in ("center", "squash"):
        raise ValueError("only a square crop of the centre is supported")
    labels = config.get("label_names") or stated.get("label_names") or config.get("labels")
    return _in_order(labels), {
        "size": size,
        "short_side": math.floor(size / stated.get("crop_pct", 0.875)),
        "interpolation": stated.get("interpolation", "bicubic"),
        "squash": mode == "squash",
        **{key: _per_channel(stated[key]) for key in ("mean", "std") if key in stated},
    }


def _transformers(
    config: dict[str, Any], stated: dict[str, Any], source: str
) -> tuple[Any, dict[str, Any]]:
    if config["model_type"] == "convnext":  # its last norm has another epsilon
        raise InputError(
            f"{source} is transformers' ConvNeXt, and ours is timm's. Give one of those, such as "
            "hf:timm/convnext_tiny.fb_in1k."
        )
    for key, plain in {"model_type": "resnet", **_PLAIN}.items():
        if config.get(key, plain) != plain:
            raise _not_plain(source, f"a network with {key}={config[key]}")
    labels = _in_order(config.get("id2label"))
    return labels, _image_processor(stated) if stated else {}


def _image_processor(stated: dict[str, Any]) -> dict[str, Any]:
    """As `ConvNextImageProcessor`, which is a ResNet's own, or `ViTImageProcessor` reads it."""
    name = stated.get("image_processor_type") or stated.get("feature_extractor_type") or "ConvNext"
    family = re.sub("(ImageProcessor|FeatureExtractor).*", "", name)
    if family not in _PROCESSORS:
        raise ValueError(f"only the image processors of ConvNext and ViT are supported, not {name}")
    given = {key: value for key, value in stated.items() if value is not None}
    stated = _PROCESSOR_DEFAULTS | _PROCESSORS[family] | given
    if not stated.get("do_resize", True):
        raise ValueError("do_resize is off, but images need one size")
    size = short_side = _side(stated["size"])
    squash = family == "ViT" or size >= 384
    if not squash:
        short_side = int(size / stated["crop_pct"])
    if stated.get("do_center_crop"):
        size = _side(stated.get("crop_size", size))
    # Another factor than 1 / 255 is the same as another mean and deviation.
    scale = 255 * (stated["rescale_factor"] if stated.get("do_rescale", True) else 1)
    normalises = stated.get("do_normalize", True)
    mean, std = (stated["image_mean"], stated["image_std"]) if normalises else (0, 1)
    return {
        "size": size,
        "short_side": short_side,
        "interpolation": _PILLOW_FILTERS[stated["resample"]],
        "mean": [value / scale for value in _per_channel(mean)],
        "std": [value / scale for value in _per_channel(std)],
        "library": "transformers",
        "squash": squash,
    }


def _side(size: Any) -> Any:
    """Of a square, given as a number, a pair, or by name."""
    if isinstance(size, dict):
        size = [value for value in size.values() if value is not None]
    sides = set(size) if isinstance(size, list) else {size}
    if len(sides) != 1:
        raise ValueError("only a square crop of the centre is supported")
    return sides.pop()


def _per_channel(values: Any) -> list[Any]:
    values = values if isinstance(values, list) else [values]
    return values * 3 if len(values) == 1 else values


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
        f"{source} is {what}. Only these can be loaded, unchanged: {', '.join(_KNOWN)}."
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
