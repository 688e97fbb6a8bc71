"""A run that has begun keeps its splits, and never validates on images that it has trained on."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.fingerprint import (
    COPIES,
    KNOWN_HELD_OUT,
    Seen,
    digests,
    fingerprint,
    index_fingerprint,
)
from input_pipeline.index import Dataset, Problem, Split
from input_pipeline.layouts import find_images, other_readings
from input_pipeline.layouts.classes import Found, assemble
from resnet_jax.config import Config, DataConfig
from resnet_jax.errors import InputError
from resnet_jax.training.record import RunRecord
from resnet_jax.training.selection import choose_images, label_columns, ready_to_split


def as_begun(config: Config, begun: RunRecord, folder: str | Path, cache: Path) -> Dataset:
    """The reading of `folder` that gives the run's images. If none does, the usual one."""
    data, before = config.data, begun.config()
    is_said = bool(data.splits or data.target or data.group)
    try:
        found = find_images(folder, data.splits, cache, label_columns(data))
        found = ready_to_split(found, cache, config, before) if begun.joins_identical else found
        is_same = is_said or _is_the_runs(found, begun, before, index_fingerprint)
    except DataError:
        if is_said or not (kept := _the_runs_reading(folder, cache, begun, before)):
            raise
        found = kept
    else:
        if not is_same:
            found = _the_runs_reading(folder, cache, begun, before) or found
    dataset = assemble(found, data.holdout, always_hold_out=data.always_hold_out)
    dataset = dataclasses.replace(dataset, joins_identical=begun.joins_identical)
    if dataset.held_out and dataset.classes == begun.classes and _same_holdout(config, before):
        return _with_the_runs_held_out(dataset, found, begun)
    return dataset


def after_earlier_run(dataset: Dataset, found: Found, data: DataConfig, seen: Seen) -> Dataset:
    """For a new run whose weights have `seen` images: what they were trained on is not held out."""
    scored = dataset.train if data.folds else dataset.val
    scored_digests = digests(scored)
    if not (count := seen.trained_count(scored_digests)):
        return dataset
    leak = f"model.weights were trained on {count:,} of the {len(scored):,} validation images"
    if data.folds or not dataset.held_out:
        problem = Problem("seen-by-weights", f"{leak}, which flatters the run.")
        return dataclasses.replace(dataset, problems=(*dataset.problems, problem))
    whole = found.training.numbered(dataset.classes)
    each = np.array(digests(whole))
    groups = np.arange(len(whole)) if whole.groups is None else whole.groups
    is_held = np.isin(each, seen.validated)
    if seen.trained_share == 1 or count <= COPIES * len(scored):  # so the unknown ones are new
        is_held |= np.isin(each, scored_digests)
    is_held = np.isin(groups, groups[is_held]) & ~seen.trained_groups(each, groups)
    # To be continued, the run must know every one of them.
    ranks = np.random.default_rng(0).permutation(groups.max() + 1)[groups]
    is_held &= np.bincount(ranks, is_held).cumsum()[ranks] <= KNOWN_HELD_OUT
    if not is_held.any():
        raise NotADatasetError(
            f"{leak}, and no others are known to be new to them. Start from other weights, or give "
            "a validation split of new images."
        )
    kept = assemble(found, data.holdout, always_hold_out=data.always_hold_out, is_held=is_held)
    note = "These are images that model.weights were not trained on."
    return dataclasses.replace(kept, notes=(*kept.notes, note))


def validation_differs(saved: RunRecord, wanted: RunRecord) -> bool:
    """In its labels or its images. Other names for the same files are no change."""
    parts = {"validation labels", "validation contents"} & set(saved.data)
    return any(saved.data[part] != wanted.data[part] for part in parts) or bool(
        saved.seen and wanted.seen and saved.seen.validated != wanted.seen.validated
    )


def require_unseen_validation(saved: RunRecord, wanted: RunRecord, config: Config) -> None:
    if not validation_differs(saved, wanted) and saved.train_images == wanted.train_images:
        return
    now, then = config.data, saved.config().data
    known = saved.seen and wanted.seen and saved.seen.trained_among(wanted.seen.validated)
    if (
        known
        or now.holdout > then.holdout
        or (wanted.held_out and now.group != then.group)
        or now.always_hold_out > then.always_hold_out
        or (now.folds and (now.folds, now.fold) != (then.folds, then.fold))
    ):
        raise InputError(
            "This change would validate on images that the run has already trained on, and so "
            "flatter it. Undo it, start again with --fresh, or give it its own --workdir."
        )
    is_moved = validation_differs(saved, wanted) and now.holdout == then.holdout
    if wanted.held_out and is_moved and not (saved.seen and saved.seen.validated_share == 1):
        raise InputError(
            "With these files, other images would be held out, and the run has no record of "
            "which of them it has trained on. Undo the change, or start again with --fresh."
        )


def _the_runs_reading(
    folder: str | Path, cache: Path, begun: RunRecord, before: Config
) -> Found | None:
    """Two folders may hold the same names, and then only their contents tell them apart."""
    readings = other_readings(folder, cache)
    if begun.joins_identical:
        readings = (ready_to_split(one, cache, before) for one in readings)
    alike = [one for one in readings if _is_the_runs(one, begun, before, index_fingerprint)]
    same = (one for one in alike if _is_the_runs(one, begun, before, fingerprint))
    found = next(itertools.chain(same, alike), None)
    if found:
        found.notes.append("The run keeps the images and splits that it began with.")
    return found


def _is_the_runs(
    found: Found, begun: RunRecord, before: Config, digests_of: Callable[[Split], dict[str, str]]
) -> bool:
    try:
        whole = assemble(found, before.data.holdout, always_hold_out=before.data.always_hold_out)
        dataset = choose_images(before, whole)
    except (DataError, InputError):
        return False
    splits = {"training": dataset.train, "validation": dataset.val}
    return (dataset.classes, len(dataset.train)) == (begun.classes, begun.train_images) and all(
        begun.data.get(f"{name} {part}", digest) == digest
        for name, split in splits.items()
        for part, digest in digests_of(split).items()
    )


def _same_holdout(config: Config, before: Config) -> bool:
    now, then = config.data, before.data
    same = (now.holdout, now.always_hold_out) == (then.holdout, then.always_hold_out)
    return same and now.group == then.group and not (now.folds or then.folds)


def _with_the_runs_held_out(dataset: Dataset, found: Found, begun: RunRecord) -> Dataset:
    """The holdout goes by names, so files that were added, moved or renamed would shift it."""
    if not begun.seen or begun.seen.validated_share < 1:
        return dataset
    validated = set(begun.seen.validated)
    if set(digests(dataset.val)) - {""} == validated:
        return dataset
    whole = found.training.numbered(dataset.classes)
    is_held = np.array([digest in validated for digest in digests(whole)])
    if not is_held.any():
        return dataset
    note = f"The run keeps the {is_held.sum():,} images that it held out. New ones are trained on."
    if whole.groups is not None:
        kept, is_held = is_held.sum(), np.isin(whole.groups, whole.groups[is_held])
        if more := is_held.sum() - kept:
            note = f"{note[:-1]}, except {more:,} that belong to held-out groups."
    return dataclasses.replace(
        dataset,
        train=whole.select(np.flatnonzero(~is_held)),
        val=whole.select(np.flatnonzero(is_held)),
        notes=(*found.notes, note),
    )
