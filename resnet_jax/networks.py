"""What a config must know of each network, without building it."""

from typing import Literal, NamedTuple, get_args

TimmName = Literal[
    "resnet18d",
    "resnet34d",
    "resnet50d",
    "resnet101d",
    "resnet152d",
    "resnext50_32x4d",
    "resnext50d_32x4d",
    "resnext101_32x4d",
    "resnext101_32x8d",
    "resnext101_32x16d",
    "resnext101_64x4d",
    "wide_resnet50_2",
    "wide_resnet101_2",
    "convnext_atto",
    "convnext_femto",
    "convnext_pico",
    "convnext_nano",
    "convnext_tiny",
    "convnext_small",
    "convnext_base",
    "convnext_large",
    "convnext_xlarge",
]
Name = Literal[
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    TimmName,
    "inception3",
    "inception4",
    "vgg16",
    "alexnet",
    "ssd300",
    "mlp",
    "custom",
]
FROM_TIMM: tuple[str, ...] = get_args(TimmName)
"""These have timm's names, layers and first weights."""
CUSTOM = "custom"
"""The name of a model or an optimizer that the recipe builds."""

# ImageNet's channel statistics on the scale of 0 to 1, as torchvision uses them.
MEAN_RGB = (0.485, 0.456, 0.406)
STD_RGB = (0.229, 0.224, 0.225)


class Network(NamedTuple):
    image_size: int
    """The size that it was published with, like `classes`."""
    smallest_image: int
    batch_norm: bool
    dropout: float = 0.0
    classes: int = 1000
    detects: bool = False
    """A detector's default boxes are laid out for `image_size`, so it takes no other."""
    first_stride: int = 4
    """Where its first stage is, for telling a small step from a large one. For networks other than
    the ResNets, estimated from their arithmetic for each kernel launch."""
    width_step: int = 4
    """`model.width` must be a multiple of it, for every layer to have whole channels."""
    fused: bool = True
    """Whether we have faster layers for it than Flax's own."""


_RESNET = Network(224, 8, batch_norm=True, width_step=1)
_FAMILIES = {
    "resnet": _RESNET._replace(width_step=2),
    "resnext": _RESNET._replace(width_step=16, fused=False),
    "wide_resnet": _RESNET._replace(width_step=2),
    "convnext": Network(224, 32, batch_norm=False, width_step=8, fused=False),
}
NETWORKS: dict[str, Network] = {
    **{f"resnet{depth}": _RESNET for depth in (18, 34, 50, 101, 152)},
    **{name: of for start, of in _FAMILIES.items() for name in FROM_TIMM if name.startswith(start)},
    "inception3": Network(299, 75, batch_norm=True, dropout=0.5, first_stride=8),
    "inception4": Network(299, 75, batch_norm=True, dropout=0.2, first_stride=8),
    "vgg16": Network(224, 32, batch_norm=False, dropout=0.5, first_stride=2),
    "alexnet": Network(224, 63, batch_norm=False, dropout=0.5),
    "ssd300": Network(300, 300, batch_norm=False, classes=91, detects=True, first_stride=2),
    CUSTOM: _RESNET._replace(fused=False),  # it may have a BatchNorm, or the like
}
"""The networks for images."""

BOXES_PER_IMAGE = 16
"""The most objects in a detector's training image. COCO has 7 on average."""


def is_resnet(name: str) -> bool:
    return name.startswith(("resnet", "resnext", "wide_resnet"))


def is_convnext(name: str) -> bool:
    return name.startswith("convnext")


def takes_tables(name: str) -> bool:
    return name == "mlp"
