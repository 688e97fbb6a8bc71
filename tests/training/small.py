from resnet_jax.config import Config, override


def small_config(**changes):
    """A run that compiles in seconds. Write `model__name` for `model.name`."""
    base = {
        "batch_size": 8,
        "epochs": 3,
        "model.name": "resnet18",
        "model.width": 4,
        "data.image_size": 16,
        "optimizer.lr": 0.02,
    }
    return override(Config(), base | {key.replace("__", "."): v for key, v in changes.items()})
