"""`python -m resnet_jax.main ARGS`: the train command."""

import sys

from resnet_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
