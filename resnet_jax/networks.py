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
]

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


NETWORKS: dict[str, Network] = {
    **{f"resnet{depth}": Network(224, 8, batch_norm=True) for depth in (18, 34, 50, 101, 152)},
    "inception3": Network(299, 75, batch_norm=True, dropout=0.5),
    "inception4": Network(299, 75, batch_norm=True, dropout=0.2),
    "vgg16": Network(224, 32, batch_norm=False, dropout=0.5),
    "alexnet": Network(224, 63, batch_norm=False, dropout=0.5),
    "ssd300": Network(300, 300, batch_norm=False, classes=91, detects=True),
}
"""The networks for images."""

BOXES_PER_IMAGE = 16
"""The most objects in a detector's training image. COCO has 7 on average."""


def is_resnet(name: str) -> bool:
    return name.startswith("resnet")


def takes_tables(name: str) -> bool:
    return name == "mlp"
