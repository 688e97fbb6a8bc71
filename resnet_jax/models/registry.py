"""From a config to a network: one of ours, in the given layers, or the user's own."""

import dataclasses
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from resnet_jax.config import Config
from resnet_jax.gpu import traced
from resnet_jax.gpu.devices import PRECISIONS
from resnet_jax.models import convnext, initializers
from resnet_jax.models.classic import VGG16, AlexNet
from resnet_jax.models.convnet import TRUE_WIDTH, Classifier
from resnet_jax.models.cpu_layers import plain_conv
from resnet_jax.models.custom import CustomModel
from resnet_jax.models.fast_layers import Layers
from resnet_jax.models.fused_resnet import FusedResNet
from resnet_jax.models.inception import Inception3, Inception4
from resnet_jax.models.initializers import Variables
from resnet_jax.models.layers import MomentsNorm, ReferenceLayers
from resnet_jax.models.remat import Remat
from resnet_jax.models.resnet import BasicBlock, Bottleneck, ResNet, Stem, layout
from resnet_jax.models.ssd import SSD300
from resnet_jax.networks import CUSTOM, FROM_TIMM, NETWORKS, is_convnext, is_resnet

_CLASSIFIERS: dict[str, type[Classifier]] = {
    "inception3": Inception3,
    "inception4": Inception4,
    "vgg16": VGG16,
    "alexnet": AlexNet,
}
_BLOCKS = (Stem, BasicBlock, Bottleneck, convnext.Unit)


@dataclasses.dataclass(frozen=True)
class PlainModel:
    """A module that stands alone, behind the calls that the trainer makes of the other networks."""

    module: ResNet | convnext.ConvNeXt
    train: bool
    remat: Remat

    def init(self, key: Array, images: Array) -> Any:
        return self.module.init(key, images, train=False)

    def apply(self, variables: Any, images: Array, mutable: Any = False) -> Any:
        blocks = iter(range(self.remat.blocks))

        def recompute(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            block = context.module
            is_block = isinstance(block, _BLOCKS) and block.path
            if is_block and context.method_name == "__call__" and (n := next(blocks, -1)) >= 0:
                return self.remat.run(n, block, *args)
            return call(*args, **kwargs)

        with nn.intercept_methods(recompute):
            return self.module.apply(variables, images, train=self.train, mutable=mutable)


Model = PlainModel | FusedResNet | Classifier | SSD300 | CustomModel


def build_model(config: Config, num_classes: int, layers: Layers, remat: Remat = Remat()) -> Model:
    name, width, dtype = config.model.name, config.model.width, PRECISIONS[config.precision].dtype
    if name in _CLASSIFIERS:
        return _CLASSIFIERS[name](layers, num_classes, width, NETWORKS[name].dropout, dtype, remat)
    if build := config.model.build:
        assert isinstance(layers, ReferenceLayers)
        rest = {"image_size": config.train_size, "train": layers.train, "remat": bool(remat.blocks)}
        return CustomModel.build(build, num_classes, layers.dtype, **rest)
    if is_convnext(name):
        assert type(layers) is ReferenceLayers
        features, depths = convnext.ARCHITECTURES[name]
        net = convnext.ConvNeXt(features * width // TRUE_WIDTH, depths, num_classes, layers.dtype)
        return PlainModel(net, layers.train, remat)
    if not is_resnet(name):
        return SSD300(layers, num_classes, width, dtype, remat)
    block, depths, variant = layout(name)
    shape = (block, depths, num_classes, width, config.model.stem == "small")
    if type(layers) is ReferenceLayers:
        norm = partial(MomentsNorm, axis_name=layers.axis)
        return PlainModel(ResNet(*shape, layers.dtype, norm, variant=variant), layers.train, remat)
    fused: Any = layers
    return FusedResNet(fused, *shape, dtype, remat, variant)


def inference_model(config: Config, num_classes: int, dtype: Any = np.float32) -> Model:
    """In stock layers, whichever kernels trained it."""
    return build_model(config, num_classes, ReferenceLayers(dtype, train=False))


def for_platform(model: Model, platform: str) -> Model:
    """On a CPU, a plain model convolves its smallest maps, and its groups, in other forms."""
    if platform != "cpu" or not isinstance(model, PlainModel):
        return model
    conv = partial(nn.Conv, conv_general_dilated=partial(plain_conv, train=model.train))
    return dataclasses.replace(model, module=model.module.clone(conv=conv))


def variable_shapes(model: Model) -> Variables:
    """Of `params` and `batch_stats`. No choice of kernels affects them."""
    if isinstance(model, CustomModel):
        return jax.eval_shape(model.init, jax.random.key(0))
    images = jax.ShapeDtypeStruct((1, 300, 300, 3), np.float32)  # all of ours take this size
    shapes = jax.eval_shape(lambda x: model.init(jax.random.key(0), x), images)
    return {"params": shapes["params"], "batch_stats": shapes.get("batch_stats", {})}


def kept_shapes(config: Config, num_classes: int) -> Variables:
    """`variable_shapes` of the config's network, which for one of ours is traced only once."""
    model = inference_model(config, num_classes)
    if config.model.build:
        return variable_shapes(model)
    shapes = traced.value(
        dict[str, Any],
        lambda: jax.tree.map(lambda x: x.shape, variable_shapes(model)),
        *("shapes", config.model, num_classes),
    )
    like = partial(jax.ShapeDtypeStruct, dtype=np.float32)
    return jax.tree.map(like, shapes, is_leaf=lambda node: isinstance(node, list))


def initial_variables(config: Config, num_classes: int, shapes: Variables) -> Variables:
    """As NumPy trees, from the config's seed."""
    if isinstance(model := inference_model(config, num_classes), CustomModel):
        return jax.device_get(jax.jit(model.init)(jax.random.key(config.seed)))
    variables = initializers.init_variables(shapes, config.seed, name := config.model.name)
    if config.model.zero_init_residual or (is_resnet(name) and name in FROM_TIMM):
        variables["params"] = initializers.without_residuals(variables["params"])
    return variables


def count_blocks(name: str) -> int:
    """Those that `Remat` counts, of which a ResNet's stem is the first. A user's go all at once."""
    if is_resnet(name):
        return 1 + sum(layout(name)[1])
    if is_convnext(name):  # a stem or a downsampling before each stage
        return sum(1 + depth for depth in convnext.ARCHITECTURES[name][1])
    return 1 if name == CUSTOM else len(_CLASSIFIERS.get(name, SSD300).blocks)
