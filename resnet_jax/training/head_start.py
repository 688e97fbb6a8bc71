"""Compiling the step while a data set is indexed for the first time, which can take minutes.

A process does the indexing: in a thread, each name that it lists would wait for the GIL behind the
tracing. Both leave their work in the cache, where the run then finds it.
"""

import contextlib
import logging
import os
from pathlib import Path

from input_pipeline import index_cache
from input_pipeline.index import LabelColumns
from input_pipeline.layouts import find_images
from input_pipeline.layouts.val_labels import KAGGLE_LEVELS
from input_pipeline.table_files import ENDINGS
from resnet_jax.cluster import child
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.config import DEMO_DATA, Config
from resnet_jax.errors import Error
from resnet_jax.gpu import devices
from resnet_jax.gpu.allocator import card_bytes, limited_mesh
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.storage import paths
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.objective import Objective
from resnet_jax.training.record import RunRecord
from resnet_jax.training.resizing import sizes_from
from resnet_jax.training.selection import label_columns

_PATIENCE_SECONDS = 3
"""The classes are a guess, so a set that is indexed this soon is waited for."""

log = logging.getLogger(__name__)


def compile_while_indexing(config: Config, cluster: Cluster, begun: RunRecord | None) -> None:
    """Every process calls it. On its own, one leaves a fault for the run to meet and explain.

    One of several must not: the others would wait for it, to agree on a memory plan.
    """
    root, cache = _root(config), paths.cache_root() / "index"
    classes = len(begun.classes) if begun else None
    with contextlib.ExitStack() as stack:
        indexer = None
        if root and cluster.leads and card_bytes() and _is_new(root, cache):
            classes = classes or _likely_classes(config, root)
            if classes:
                indexer = stack.enter_context(child.Child(on_signal="ignore"))
                indexer.submit(_index, root, config.data.splits, cache)
        if not (classes := cluster.share(indexer and classes)):
            return
        mesh = limited_mesh(config)
        enable_compile_cache()
        passed_over = (Error,) if cluster.size == 1 else ()
        with contextlib.suppress(*passed_over), devices.memory_advice(config):
            objective = Objective.of(config, begun.task if begun else "classes")
            step = TrainStep(config, classes, mesh, objective=objective)
            if cluster.share(indexer and not child.wait([indexer], _PATIENCE_SECONDS)):
                log.info(f"Compiling while {root} is indexed...")
                sizes = sizes_from(config, len(begun.history) if begun else 0)
                step.compile_run(step.shard(step.initial_state()), sizes.values())
        if indexer:
            child.wait([indexer])


def _root(config: Config) -> Path | None:
    """None if the step does not follow from the recipe alone, or could not be kept."""
    path = config.data.path
    has_table = label_columns(config.data) != LabelColumns()  # whose outputs cannot be guessed
    if path in (None, DEMO_DATA) or config.model.weights or config.custom_parts or has_table:
        return None
    return Path(os.path.abspath(os.path.expanduser(str(path))))


def _is_new(root: Path, cache: Path) -> bool:
    """With a cache that cannot be written, the run would do both again."""
    file = index_cache.file_for(root, cache)
    if file is None or not root.is_dir() or os.path.exists(file):
        return False
    return paths.cache_folder(cache.name) is not None


def _index(root: Path, splits: str | None, cache: Path) -> None:
    logging.disable()  # the run says it all again
    find_images(root, splits, cache)


def _likely_classes(config: Config, root: Path) -> int | None:
    if config.model.num_classes:
        return config.model.num_classes
    with contextlib.suppress(OSError):
        folder = root / "train" if (root / "train").is_dir() else root
        if (count := sum(path.is_dir() for path in folder.glob("[!.]*"))) > 1:
            return count
        is_imagenet = any((root / name).is_dir() for name in KAGGLE_LEVELS)  # which has tables too
        if not is_imagenet and any(path.suffix.lower() in ENDINGS for path in root.iterdir()):
            return None
    return config.data.synthetic_classes
