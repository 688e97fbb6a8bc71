"""What a config must know of each network, without building it."""

from typing import Literal, NamedTuple

Name = Literal[
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "inception3",
    "inception4",
    "vgg16",
    "alexnet",
    "ssd300",
    "mlp",
    "custom",
]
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


NETWORKS: dict[str, Network] = {
    **{f"resnet{depth}": Network(224, 8, batch_norm=True) for depth in (18, 34, 50, 101, 152)},
    "inception3": Network(299, 75, batch_norm=True, dropout=0.5, first_stride=8),
    "inception4": Network(299, 75, batch_norm=True, dropout=0.2, first_stride=8),
    "vgg16": Network(224, 32, batch_norm=False, dropout=0.5, first_stride=2),
    "alexnet": Network(224, 63, batch_norm=False, dropout=0.5),
    "ssd300": Network(300, 300, batch_norm=False, classes=91, detects=True, first_stride=2),
    CUSTOM: Network(224, 8, batch_norm=True),  # or anything else that depends on the batch
}
"""The networks for images."""

BOXES_PER_IMAGE = 16
"""The most objects in a detector's training image. COCO has 7 on average."""


def is_resnet(name: str) -> bool:
    return name.startswith("resnet")


def takes_tables(name: str) -> bool:
    return name == "mlp"
