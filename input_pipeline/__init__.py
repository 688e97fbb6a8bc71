"""Image files to batches of uint8, with NumPy and Grain. Only `decode_image` is public."""

from input_pipeline.decode import decode_image

__all__ = ["decode_image"]
