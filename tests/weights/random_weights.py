import jax
import numpy as np

from resnet_jax.models.initializers import init_variables
from resnet_jax.models.registry import variable_shapes
from resnet_jax.weights.pretrained import Preprocessing, PretrainedModel


def random_weights(architecture, classes, **preprocessing):
    """With norms and statistics that are not their defaults, so that a mix-up shows."""
    rng, shapes = np.random.default_rng(0), variable_shapes(architecture.model(len(classes)))
    variables = jax.tree.map(
        lambda v: v + np.float32(0.2) * rng.random(v.shape, np.float32) if v.ndim == 1 else v,
        init_variables(shapes, 0, architecture.name),
    )
    return PretrainedModel(
        architecture, variables, classes, classes, Preprocessing(**preprocessing)
    )
