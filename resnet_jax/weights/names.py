"""Our variables under the names and in the layouts of PyTorch's libraries."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from resnet_jax.errors import InputError
from resnet_jax.models.initializers import Variables
from resnet_jax.models.registry import Model, variable_shapes
from resnet_jax.models.resnet import ARCHITECTURES, VARIANTS, Bottleneck, layout
from resnet_jax.networks import CUSTOM, NETWORKS
from resnet_jax.text import first_few
from resnet_jax.weights import convnext_names
from resnet_jax.weights.pretrained import Architecture

COUNTER = "num_batches_tracked"
"""Each PyTorch norm has one. Nothing depends on it at a fixed momentum."""

FAMILIES = "a ResNet, ResNet-D, ResNeXt, Wide ResNet or ConvNeXt"

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_LAYERS = {"conv_skip": "downsample.0", "norm_skip": "downsample.1", "head": "fc"}
_LAYERS |= {"conv": "conv1", "norm": "bn1"}
_D_LAYERS = _LAYERS | {"conv_skip": "downsample.1", "norm_skip": "downsample.2"}
_D_STEM = {"conv1": "conv1.0", "norm1": "conv1.1", "conv2": "conv1.3", "norm2": "conv1.4"}
_D_STEM |= {"conv3": "conv1.6", "norm3": "bn1"}
# Of DDP, Lightning and torch.compile, which may also wrap single blocks.
_WRAPPERS = re.compile(r"^((module|_orig_mod|model)\.)+|\b_orig_mod\.")
_BLOCK = r"^resnet\.encoder\.stages\.(\d{1,3})\.layers\.(\d{1,3})\."
_LISTED = 12

Tensors = dict[str, np.ndarray]


def to_tensors(variables: Variables, architecture: Architecture) -> Tensors:
    """A user's own network keeps Flax's names and layouts. Any other gets PyTorch's."""
    if architecture.name == CUSTOM:
        named = _with_flax_names(variables)
        return {name: np.array(value, np.float32, order="C") for _, name, value in named}
    return convnext_names.in_timms_shapes(to_torch(variables), architecture.name)


def _with_flax_names(variables: Variables) -> list[tuple[Any, str, Any]]:
    """NNX numbers the layers of a list."""
    return [(path, "/".join(map(str, path)), x) for path, x in flatten_dict(variables).items()]


def to_torch(variables: Variables) -> Tensors:
    tensors = {}
    for _, name, value in _named(variables):
        tensors[name] = np.ascontiguousarray(np.transpose(value, _torch_axes(np.ndim(value))))
        if name.endswith(".running_var"):
            tensors[name.replace("running_var", COUNTER)] = np.zeros((), np.int64)
    return tensors


def from_tensors(
    tensors: Tensors, architecture: Architecture, model: Model, source: str
) -> Variables:
    """Every tensor must be there, with its shape, and no other."""
    like, is_custom = variable_shapes(model), architecture.name == CUSTOM
    places, axes = (
        (_with_flax_names(like), range) if is_custom else (list(_named(like)), _torch_axes)
    )
    shapes = {name: tuple(a.shape[n] for n in axes(a.ndim)) for _, name, a in places}
    counters = {name.replace("running_var", COUNTER) for name in shapes}
    faults = {
        "Missing": [name for name in shapes if name not in tensors],
        "Extra": [name for name in tensors if name not in shapes and name not in counters],
        "Misshapen": [
            f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ],
        "Quantised, or not floating point": [
            name for name in shapes if name in tensors and tensors[name].dtype.kind != "f"
        ],
        "Not finite": [name for name, value in tensors.items() if not np.isfinite(value).all()],
    }
    lines = [f"  {kind}: {first_few(of, _LISTED, '; ')}" for kind, of in faults.items() if of]
    if lines and is_custom:
        raise InputError("\n".join([f"{source} does not fit the recipe's model:", *lines]))
    if lines:
        raise InputError(
            f"{source} does not fit {architecture.name}, the nearest network:\n"
            + "\n".join(lines)
            + f"\nGive the whole weights of {FAMILIES}, from torchvision, timm or transformers."
        )
    flat = {
        path: np.transpose(tensors[name], np.argsort(axes(leaf.ndim)).tolist()).astype(
            leaf.dtype, "C"
        )
        for path, name, leaf in places
    }
    return {"batch_stats": {}, **unflatten_dict(flat)}


def as_timm(tensors: Tensors, source: str) -> Tensors:
    """Under timm's names, from those of torchvision, transformers or a wrapper."""
    renamed = {_from_transformers(_WRAPPERS.sub("", name)): t for name, t in tensors.items()}
    renamed = convnext_names.as_timm(renamed)
    if len(renamed) < len(tensors):
        raise InputError(f"{source} holds several copies of the same layers. Keep one.")
    return renamed


def recognise(tensors: Mapping[str, np.ndarray]) -> tuple[Architecture, int]:
    """The network that these tensors are nearest to, and its classes."""

    def size(names: tuple[str, ...], axis: int, usual: int) -> int:
        """What most of them say, so that one wrong tensor is the one that is reported."""
        sizes = [tensors[n].shape[axis] for n in names if n in tensors and tensors[n].ndim]
        return max(max(sizes, key=sizes.count, default=usual), 1)

    if convnext_names.is_convnext(tensors):
        features = size(("stem.1.weight", "stem.1.bias", "stages.0.blocks.0.norm.weight"), 0, 96)
        classes = size(("head.fc.weight", "head.fc.bias"), 0, 1000)
        return convnext_names.nearest(tensors, features), classes
    width = size(("bn1.weight", "bn1.bias", "conv1.weight"), 0, 64)
    small = size(("conv1.weight",), -1, 7) == 3
    known = [name for name in (*ARCHITECTURES, *VARIANTS) if not width % NETWORKS[name].width_step]
    name = min(known, key=lambda name: _distance(tensors, name, width))
    architecture = Architecture(name, "small" if small else "imagenet", width)
    return architecture, size(("fc.weight", "fc.bias"), 0, 1000)


def _distance(tensors: Mapping[str, np.ndarray], name: str, width: int) -> tuple[int, int, bool]:
    """From that ResNet: in its blocks, in the shapes of their 3x3s, and in its stem."""
    block, depths, variant = layout(name)
    found = {m[0] for key in tensors if (m := re.match(r"layer\d\.\d+\.conv\d", key))}
    own, misshapen = set(), 0
    for stage, depth in enumerate(depths):
        inner = variant.inner_width(width << stage)
        for prefix in (f"layer{stage + 1}.{index}.conv" for index in range(depth)):
            own |= {prefix + number for number in ("123" if block is Bottleneck else "12")}
            shape = np.shape(tensors.get(f"{prefix}2.weight", 0))
            misshapen += shape[:2] != (inner, inner // variant.groups)
    return len(own ^ found), misshapen, variant.d != ("conv1.0.weight" in tensors)


def _named(variables: Variables) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """A network that is neither a ResNet nor a ConvNeXt keeps our names for its layers."""
    params = variables["params"]
    is_d = "conv1" in params.get("stem", ())
    for path, value in flatten_dict(variables).items():
        _, *scopes, layer, leaf = path
        if "stem" not in params:
            layer = ".".join([*scopes, layer])
        elif "norm" in params:
            layer, leaf = convnext_names.timm_name([*scopes, layer], leaf)
        elif is_d and scopes == ["stem"]:
            layer = _D_STEM[layer]
        else:
            layer = (_D_LAYERS if is_d else _LAYERS).get(layer, layer.replace("norm", "bn"))
            if scopes[1:]:
                layer = f"layer{scopes[0][5:]}.{int(scopes[1][5:]) - 1}.{layer}"
        yield path, f"{layer}.{_LEAVES.get(leaf, leaf)}", value


def _torch_axes(ndim: int) -> tuple[int, ...]:
    return (3, 2, 0, 1) if ndim == 4 else tuple(reversed(range(ndim)))


def _from_transformers(name: str) -> str:
    name = re.sub(_BLOCK, lambda m: f"layer{int(m[1]) + 1}.{m[2]}.", name)
    name = re.sub(r"^resnet\.embedder\.embedder\.", "layer.0.", name)
    name = re.sub(r"\blayer\.(\d)\.convolution", lambda m: f"conv{int(m[1]) + 1}", name)
    name = re.sub(r"\blayer\.(\d)\.normalization", lambda m: f"bn{int(m[1]) + 1}", name)
    name = name.replace("shortcut.convolution", "downsample.0")
    name = name.replace("shortcut.normalization", "downsample.1")
    return re.sub(r"^classifier\.1\.", "fc.", name)
