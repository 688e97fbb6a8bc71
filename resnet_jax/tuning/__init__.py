"""Finding the tiles of our kernels on a card."""
