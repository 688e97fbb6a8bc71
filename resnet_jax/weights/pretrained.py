"""A trained classifier, wherever it came from."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from input_pipeline.depth import PixelRange, describe_range
from input_pipeline.fingerprint import Seen
from input_pipeline.targets import TargetScale
from input_pipeline.transforms import Centre
from resnet_jax.config import Config, DataConfig, ModelConfig
from resnet_jax.errors import InputError
from resnet_jax.models.custom import CustomModel
from resnet_jax.models.initializers import Variables
from resnet_jax.models.registry import Model, inference_model
from resnet_jax.networks import CUSTOM, MEAN_RGB, STD_RGB

Build = Callable[[int, Any], Any]
Pixels = Annotated[int, Meta(ge=1, le=8192)]
Positive = Annotated[float, Meta(gt=0)]
Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
"""In the order in which Pillow numbers them."""
Task = Literal["classes", "binary", "multilabel", "regression"]
OUTPUTS = {
    "classes": ("class", "classes"),
    "binary": ("class", "classes"),
    "multilabel": ("label", "labels"),
    "regression": ("target", "targets"),
}
"""What each task calls one output, and several."""


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short side, crop the centre square, divide by 255, and normalise.

    The defaults are torchvision's for ImageNet.
    """

    size: Pixels = 224
    short_side: Pixels = 256
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, float, float] = MEAN_RGB
    std: tuple[Positive, Positive, Positive] = STD_RGB
    library: Literal["resnet-jax", "torchvision", "transformers"] = "resnet-jax"
    """Whose rounding to follow in resizing and cropping. timm's are torchvision's."""
    squash: bool = False
    """The long side is resized to `short_side` too."""
    pixel_range: PixelRange | None = None
    """What becomes 0 to 255 in an image of more than 8 bits. With None, each has its own."""
    letterbox: bool = False
    """In place of the crop, the long side is resized to `size`, and black fills the square."""

    def __post_init__(self) -> None:
        if self.short_side < self.size:
            raise ValueError(f"a crop of {self.size} px does not fit {self.short_side} px")

    @property
    def centre(self) -> Centre:
        return Centre(*(getattr(self, name) for name in Centre._fields))

    def __str__(self) -> str:
        side = "each side" if self.squash else "short side"
        text = f"{side} to {self.short_side} px, {self.interpolation}; centre {self.size} px"
        if self.letterbox or (self.squash and self.size == self.short_side):
            how = "letterboxed" if self.letterbox else "squashed"
            text = f"the whole image, {how} to {self.size} px, {self.interpolation}"
        return f"{text}; {describe_range(self.pixel_range)}" if self.pixel_range else text


@dataclass(frozen=True)
class Architecture:
    name: str
    stem: Literal["imagenet", "small"] = "imagenet"
    width: Annotated[int, Meta(ge=1, le=1024)] = 64

    def model(self, num_classes: int, build: Build | None = None, image_size: int = 224) -> Model:
        """For inference, in float32. A user's own network needs the recipe's `build`."""
        if self.name == CUSTOM and not build:
            raise InputError(
                "These weights are of a recipe's own model, whose code is never run from a work "
                "folder or a weights file. Give that recipe with --config RECIPE."
            )
        if build and self.name != CUSTOM:
            raise InputError(
                f"These weights are of {self.name}, but the recipe builds its own model."
            )
        name: Any = self.name
        model = ModelConfig(name, build=build, stem=self.stem, width=self.width)
        return inference_model(
            Config(model=model, data=DataConfig(image_size=image_size)), num_classes
        )


@dataclass(frozen=True)
class Holdout:
    """Lets `evaluate` know the images that validated a run whose data had no split of its own."""

    share: Annotated[float, Meta(gt=0, lt=1)]
    file_names: str
    """Their digest."""


@dataclass(frozen=True)
class PretrainedModel:
    architecture: Architecture
    variables: Variables
    """NumPy trees."""
    classes: tuple[str, ...]
    """As a data set names them, in label order."""
    class_names: tuple[str, ...]
    """As people do."""
    preprocessing: Preprocessing
    holdout: Holdout | None = None
    task: Task = "classes"
    """`binary` stands for a single output, which is here the second of two, beside a zero."""
    seen: Seen | None = None
    splits: str | None = None
    """The run's `data.splits`."""
    columns: tuple[str | None, str | None] = (None, None)
    """Its `data.target` and `data.group`."""
    data_path: str | None = None
    data_root: str | None = None
    """See `RunRecord.data_root`."""
    build: Build | None = None
    """The recipe's, for a network of the user's own."""
    target_scale: TargetScale | None = None
    """What `model` applies to the outputs of a user's own network. Ours have it in their head."""

    def model(self) -> Model:
        """With `variables`, it gives logits or, for a regression, values in the targets' units."""
        model = self.architecture.model(len(self.classes), self.build, self.preprocessing.size)
        if isinstance(model, CustomModel):
            return dataclasses.replace(model, target_scale=self.target_scale)
        return model

    def in_units(self, scale: TargetScale) -> "PretrainedModel":
        """From a network that gives standardised values."""
        if self.build:
            return dataclasses.replace(self, target_scale=scale)
        params = self.variables["params"]
        head = {
            "kernel": (params["head"]["kernel"] * scale.deviation).astype(np.float32),
            "bias": scale.in_units(params["head"]["bias"]).astype(np.float32),
        }
        return dataclasses.replace(
            self, variables=self.variables | {"params": params | {"head": head}}
        )
