"""Checkpoints of members on tables. Each holds one chunk, and any later chunking can read it."""

import contextlib
import functools
import logging
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from resnet_jax.cluster import slurm
from resnet_jax.storage import paths, store
from resnet_jax.storage.lock import FolderLock
from resnet_jax.sweep import records
from resnet_jax.sweep.records import MemberCheckpoint, MemberHistory
from resnet_jax.training.run_files import is_table_save

log = logging.getLogger(__name__)


class TableStates:
    def __init__(self, workdir: Path, part: Path, lock: FolderLock, own: list[int]) -> None:
        """Damaged saves of the members `own` are set aside, so that those are trained again."""
        self._part, self._lock, self._arrays = part, lock, functools.lru_cache(2)(load_file)
        whole: set[Path] = set()
        while True:
            self.saved = records.read_saved(workdir)
            folders = {self.saved[n].folder for n in own if n in self.saved}
            if not (unchecked := (folders | set(part.glob(records.STATES))) - whole):
                break
            for folder in unchecked:
                if damage := store.damage(folder):
                    _set_aside(workdir, folder, damage)
                else:
                    whole.add(folder)

    def restore(self, number: int, like: Any) -> Any:
        saved = self.saved[number]
        arrays = self._arrays(saved.folder / records.ARRAYS)
        return jax.tree.map_with_path(lambda path, _: arrays[_name(path)][saved.row], like)

    def save(self, scores: list[MemberHistory], tree: Any, **more: np.ndarray) -> None:
        """Every array has a row for each score. Saves that are then outdated are removed."""
        self._lock.require_held()
        arrays = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)} | more
        stem = f"state-{scores[0].member}-{max(score.epochs for score in scores)}"
        final = paths.first_free(self._part, lambda n: f"{stem}-{n}")
        store.remove_partials(self._part, is_table_save)
        (partial := final.with_suffix(store.PARTIAL)).mkdir()
        try:
            save_file(arrays, partial / records.ARRAYS)
            (partial / records.SCORES).write_text(
                records.encode(records.Histories(scores)), "utf-8"
            )
            shutil.copymode(partial / records.SCORES, partial / records.ARRAYS)  # it is private
            store.commit(partial)
        except SafetensorError as error:
            raise OSError(0, store.cause(error), str(partial)) from None
        finally:
            store.remove_partials(self._part, is_table_save)
        self.saved |= {
            score.member: MemberCheckpoint(score, final, row) for row, score in enumerate(scores)
        }
        current = {saved.folder for saved in self.saved.values()}
        for folder in set(self._part.glob(records.STATES)) - current:
            folder.rename(folder.with_suffix(store.PARTIAL))
        store.remove_partials(self._part, is_table_save)
        slurm.report_progress()


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _set_aside(workdir: Path, folder: Path, damage: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # another part was quicker
        place = store.set_aside(folder, workdir)
        log.warning(f"A save is damaged: {damage}. It is now {place}. Its members start again.")
