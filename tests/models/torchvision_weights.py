"""Our variables under torchvision's names and layouts."""

import numpy as np
from flax.traverse_util import flatten_dict

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_LAYERS = {"conv_skip": "downsample.0", "norm_skip": "downsample.1", "head": "fc"}
_LAYERS |= {"conv": "conv1", "norm": "bn1"}


def as_torchvision(*trees):
    named = {}
    for tree in trees:
        for (*scopes, layer, leaf), value in flatten_dict(tree).items():
            block = [f"layer{scopes[0][5:]}", str(int(scopes[1][5:]) - 1)] if scopes[1:] else []
            name = [
                *block,
                _LAYERS.get(layer, layer.replace("norm", "bn")),
                _LEAVES.get(leaf, leaf),
            ]
            value = np.asarray(value)
            named[".".join(name)] = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
    return named


def load_into(model, *trees):
    import torch

    state = {name: torch.tensor(value.copy()) for name, value in as_torchvision(*trees).items()}
    missing, unexpected = model.load_state_dict(state, strict=False)
    assert not unexpected
    assert all(name.endswith("num_batches_tracked") for name in missing)


def state_of(model):
    state = model.state_dict().items()
    return {name: value.numpy() for name, value in state if "num_batches" not in name}
