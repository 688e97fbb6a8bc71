"""Saves of members on tables. Each holds one chunk, and any later chunking can read it."""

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
from resnet_jax.storage import checksums, paths
from resnet_jax.storage.lock import FolderLock
from resnet_jax.sweep import records
from resnet_jax.sweep.records import Saved, Score

_SCRAP = ".partial"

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
                if damage := checksums.damage(folder):
                    _set_aside(workdir, folder, damage)
                else:
                    whole.add(folder)

    def restore(self, number: int, like: Any) -> Any:
        saved = self.saved[number]
        arrays = self._arrays(saved.folder / records.ARRAYS)
        return jax.tree.map_with_path(lambda path, _: arrays[_name(path)][saved.row], like)

    def save(self, scores: list[Score], tree: Any, **more: np.ndarray) -> None:
        """Every array has a row for each score. Saves that are then outdated are removed."""
        self._lock.require_held()
        arrays = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)} | more
        stem = f"state-{scores[0].member}-{max(score.epochs for score in scores)}"
        final = paths.first_free(self._part, lambda n: f"{stem}-{n}")
        self._remove_scraps()
        (partial := final.with_suffix(_SCRAP)).mkdir()
        try:
            save_file(arrays, partial / records.ARRAYS)
            (partial / records.SCORES).write_text(records.encode(records.Scores(scores)), "utf-8")
            shutil.copymode(partial / records.SCORES, partial / records.ARRAYS)  # it is private
            checksums.seal_and_rename(partial, final)
        except SafetensorError as error:
            raise OSError(0, str(error), str(partial)) from None
        finally:
            self._remove_scraps()
        self.saved |= {score.member: Saved(score, final, row) for row, score in enumerate(scores)}
        for folder in set(self._part.glob(records.STATES)) - {
            s.folder for s in self.saved.values()
        }:
            folder.rename(folder.with_suffix(_SCRAP))
        self._remove_scraps()
        slurm.report_progress()

    def _remove_scraps(self) -> None:
        for folder in self._part.glob(f"*{_SCRAP}"):
            shutil.rmtree(folder, ignore_errors=True)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _set_aside(workdir: Path, folder: Path, damage: str) -> None:
    (workdir / "damaged").mkdir(exist_ok=True)
    place = paths.first_free(workdir / "damaged", lambda n: f"{folder.name}.{n}")
    with contextlib.suppress(FileNotFoundError):  # another part was quicker
        folder.rename(place)
        log.warning(f"A save is damaged: {damage}. It is now {place}. Its members start again.")
