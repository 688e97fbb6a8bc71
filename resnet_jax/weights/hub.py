"""`hf:NAME`: a model on the Hugging Face hub, through its own client and its own cache."""

import logging
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from resnet_jax.errors import InputError, RunError
from resnet_jax.weights.file import LARGEST_FILE, read_weights, refuse_pickle
from resnet_jax.weights.model_config import CONFIG, PREPROCESSOR
from resnet_jax.weights.pretrained import PretrainedModel

PREFIX = "hf:"
WEIGHTS = "model.safetensors"

_PICKLE = "pytorch_model.bin"
_TIMEOUT_SECONDS = 10  # a compute node's firewall often drops packets in place of refusing them

log = logging.getLogger(__name__)


def read_from_hub(source: str) -> PretrainedModel:
    """`source` is `hf:OWNER/NAME`, or that and `@REVISION`."""
    name, _, revision = source.removeprefix(PREFIX).partition("@")
    try:
        commit = _resolve(name, revision or None, source)
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise InputError(
            f"The hub has no model {source}, or none that you may read. Check the name, such as "
            "hf:timm/resnet50.a1_in1k. For a private or gated model, run hf auth login."
        ) from None
    path = _download(name, commit, source) if commit else _cached(name, revision or None, source)
    return read_weights(path, source)


def _resolve(name: str, revision: str | None, source: str) -> str | None:
    """The revision to download, or None without a network. The client would not say which."""
    url = hub.hf_hub_url(name, WEIGHTS, revision=revision)
    try:
        found = hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except errors.EntryNotFoundError:
        refusal = refuse_pickle(_PICKLE, f"Its {_PICKLE}, if it has one,")
        raise InputError(f"{source} has no {WEIGHTS}. {refusal}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as error:  # the client's HTTP library, and its errors, change between versions
        log.warning(f"Cannot reach the hub ({_cause(error)}), so {source} comes from the cache.")
        return None
    if (found.size or 0) > LARGEST_FILE:
        raise InputError(f"{source} is over the limit of {LARGEST_FILE >> 30} GiB for weights.")
    return revision or "main"


def _download(name: str, revision: str, source: str) -> Path:
    """The weights go last, so a cache that has them has all that describes them."""
    try:
        config = _if_there(name, CONFIG, revision)
        if config and b"model_type" in config.read_bytes():
            _if_there(name, PREPROCESSOR, revision)
        return Path(hub.hf_hub_download(name, WEIGHTS, revision=revision))
    except Exception as error:
        raise RunError(
            f"Cannot download {source}: {_cause(error)}. Try again; HF_HOME moves the cache."
        ) from None


def _if_there(name: str, file: str, revision: str) -> Path | None:
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError:  # the network failed
        raise
    except errors.EntryNotFoundError:
        return None


def _cached(name: str, revision: str | None, source: str) -> Path:
    """Another program may have fetched the weights without the files that describe them."""
    weights, config, preprocessor = (
        hub.try_to_load_from_cache(name, file, revision=revision)
        for file in (WEIGHTS, CONFIG, PREPROCESSOR)
    )
    needs_more = isinstance(config, str) and b"model_type" in Path(config).read_bytes()
    if not isinstance(weights, str) or config is None or (needs_more and preprocessor is None):
        raise InputError(
            f"{source} is not in the cache either. Check its name and, on a machine with a "
            f"network, such as a login node, run: resnet-jax export {source} weights.safetensors"
        )
    return Path(weights)


def _cause(error: Exception) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    first_line = str(error).strip().partition("\n")[0][:160]
    return first_line.rstrip(".").removesuffix(": None") or type(error).__name__
