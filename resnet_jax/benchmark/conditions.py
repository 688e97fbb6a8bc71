"""What every benchmark's record states."""

from resnet_jax.timing import now

__all__ = ["FORMAT_VERSION", "now"]

FORMAT_VERSION = 1
