"""Our variables under the names and in the layouts of PyTorch's libraries."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from resnet_jax.errors import InputError
from resnet_jax.models.initializers import Variables
from resnet_jax.models.registry import Model, variable_shapes
from resnet_jax.models.resnet import ARCHITECTURES, Bottleneck
from resnet_jax.networks import CUSTOM
from resnet_jax.text import first_few
from resnet_jax.weights.pretrained import Architecture

COUNTER = "num_batches_tracked"
"""Each PyTorch norm has one. Nothing depends on it at a fixed momentum."""

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_LAYERS = {"conv_skip": "downsample.0", "norm_skip": "downsample.1", "head": "fc"}
_LAYERS |= {"conv": "conv1", "norm": "bn1"}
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
    return to_torch(variables)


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
            + "\nGive the whole weights of a plain ResNet, from torchvision, timm or transformers."
        )
    flat = {
        path: np.transpose(tensors[name], np.argsort(axes(leaf.ndim)).tolist()).astype(
            leaf.dtype, "C"
        )
        for path, name, leaf in places
    }
    return {"batch_stats": {}, **unflatten_dict(flat)}


def as_torchvision(tensors: Tensors, source: str) -> Tensors:
    """Under torchvision's names, which are timm's too, from those of transformers or a wrapper."""
    renamed = {_from_transformers(_WRAPPERS.sub("", name)): t for name, t in tensors.items()}
    if len(renamed) < len(tensors):
        raise InputError(f"{source} holds several copies of the same layers. Keep one.")
    return renamed


def recognise(tensors: Mapping[str, np.ndarray]) -> tuple[Architecture, int]:
    """The ResNet that these tensors are nearest to, and its classes."""
    found = {m[0] for name in tensors if (m := re.match(r"layer\d\.\d+\.conv\d", name))}

    def distance(name: str) -> int:
        block, depths = ARCHITECTURES[name]
        own = {
            f"layer{stage}.{index}.conv{conv + 1}"
            for stage, depth in enumerate(depths, start=1)
            for index in range(depth)
            for conv in range(3 if block is Bottleneck else 2)
        }
        return len(own ^ found)

    def size(names: tuple[str, ...], axis: int, usual: int) -> int:
        """What most of them say, so that one wrong tensor is the one that is reported."""
        sizes = [tensors[n].shape[axis] for n in names if n in tensors and tensors[n].ndim]
        return max(max(sizes, key=sizes.count, default=usual), 1)

    width = size(("bn1.weight", "bn1.bias", "conv1.weight"), 0, 64)
    small = size(("conv1.weight",), -1, 7) == 3
    architecture = Architecture(
        min(ARCHITECTURES, key=distance), "small" if small else "imagenet", width
    )
    return architecture, size(("fc.weight", "fc.bias"), 0, 1000)


def _named(variables: Variables) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """A network that is no ResNet keeps our names for its layers."""
    is_resnet = "stem" in variables["params"]
    for path, value in flatten_dict(variables).items():
        _, *scopes, layer, leaf = path
        if is_resnet:
            layer = _LAYERS.get(layer, layer.replace("norm", "bn"))
            scopes = [f"layer{scopes[0][5:]}", str(int(scopes[1][5:]) - 1)] if scopes[1:] else []
        yield path, ".".join([*scopes, layer, _LEAVES.get(leaf, leaf)]), value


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
