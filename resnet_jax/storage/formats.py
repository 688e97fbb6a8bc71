"""Everything that is written and read back carries a format version."""

from pathlib import Path

from resnet_jax.errors import InputError


def refuse_newer(source: Path | str, version: int, newest: int) -> None:
    """Ask before reading the rest, which would otherwise be taken for damage."""
    if version > newest:
        raise InputError(
            f"{source} is of a newer format: version {version}, and this release reads up to "
            f"{newest}. Upgrade resnet-jax."
        )
