"""A trained classifier, wherever it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from input_pipeline.depth import PixelRange, describe_range
from input_pipeline.fingerprint import Seen
from resnet_jax.config import Config, DataConfig, ModelConfig
from resnet_jax.errors import InputError
from resnet_jax.models.initializers import Variables
from resnet_jax.models.registry import Model, inference_model
from resnet_jax.networks import CUSTOM, MEAN_RGB, STD_RGB

Build = Callable[[int, Any], Any]
Pixels = Annotated[int, Meta(ge=1, le=8192)]
Positive = Annotated[float, Meta(gt=0)]
Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
"""In the order in which Pillow numbers them."""
Task = Literal["classes", "binary", "multilabel", "regression"]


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

    def __post_init__(self) -> None:
        if self.short_side < self.size:
            raise ValueError(f"a crop of {self.size} px does not fit {self.short_side} px")

    def __str__(self) -> str:
        side = "each side" if self.squash else "short side"
        text = f"{side} to {self.short_side} px, {self.interpolation}; centre {self.size} px"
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
    build: Build | None = None
    """The recipe's, for a network of the user's own."""

    def model(self) -> Model:
        return self.architecture.model(len(self.classes), self.build, self.preprocessing.size)
