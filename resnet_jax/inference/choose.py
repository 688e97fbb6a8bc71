"""Which of a data set's images `evaluate` scores: never a training split, unless asked."""

import contextlib
import logging

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.fingerprint import COPIES, Seen, digests, evenly_spaced, index_fingerprint
from input_pipeline.index import Split
from input_pipeline.layouts.classes import Found, Labelled, assemble, some
from input_pipeline.layouts.identical import with_identical_joined
from input_pipeline.layouts.splits import ALL
from resnet_jax.errors import InputError
from resnet_jax.inference.classes import match_classes, number_classes
from resnet_jax.storage import paths
from resnet_jax.weights.pretrained import PretrainedModel

_NAMES = {"train": "the training split", "val": "the validation split", "test": "the test split"}
_HELD_OUT = "the images that were held out of training"
_ANSWERS = {
    **dict.fromkeys(("classes", "binary"), "one class an image"),
    "multilabel": "several labels an image",
    "regression": "the numbers of a regression",
}

log = logging.getLogger(__name__)


def choose_images(
    found: Found, trained: PretrainedModel, asked: str | None = None, *, by_number: bool = False
) -> tuple[Split, str]:
    """Labelled with the model's outputs, and what they are in words."""
    for problem in found.problems:
        log.warning(problem.message)
    held_out = [name for name in ("val", "test") if name in found.splits and asked in (None, name)]
    if held_out:
        labelled, what = found.splits[held_out[0]], _NAMES[held_out[0]]
    elif "train" in found.splits or ALL in found.splits:
        labelled, what = found.training, ""
    else:
        raise _no_such_split(found, asked)
    if not len(labelled.records.names):
        raise InputError(f"{found.root} has no validation images.")
    labels, pixel_range = (
        _labels(found, labelled, trained, by_number),
        trained.preprocessing.pixel_range,
    )
    groups = labelled.groups if found.columns.group else None
    split = Split(labelled.records, labels, pixel_range, labelled.digests, groups)
    if held_out:
        return split, _with_its_leak(split, what, trained.seen, asked=bool(asked))
    return _without_a_split(found, split, trained, asked)


def _labels(
    found: Found, labelled: Labelled, trained: PretrainedModel, by_number: bool
) -> np.ndarray:
    """In the order of the model's outputs."""
    if found.task != trained.task and (found.task != "classes" or trained.task == "regression"):
        raise InputError(
            f"The model gives {_ANSWERS[trained.task]}, but {found.root} has "
            f"{_ANSWERS[found.task]}. Give the data and the --target of its own task."
        )
    names = sorted(set(labelled.classes)) if labelled.values is None else found.order
    if trained.task == "regression" and len(names) == len(trained.classes) == 1:
        outputs = {names[0]: 0}
    elif by_number:
        outputs = number_classes(names, trained)
    else:
        outputs = match_classes(names, trained, found.order)
    if labelled.values is None:
        return np.array([outputs[name] for name in labelled.classes], np.int32)
    places = [outputs[name] for name in names]
    # A label that no cell lists is absent. One that lacks its column is unknown.
    are_columns = ",".join(names) == found.columns.target
    if len(set(places)) < (max(len(trained.classes), len(names)) if are_columns else len(names)):
        raise InputError(
            f"The model gives {some(trained.classes)}, but {found.root} has {some(names)}. Give a "
            "column for each with --target."
        )
    values = np.zeros((len(labelled.values), len(trained.classes)), np.float32)
    values[:, places] = labelled.values
    return values


def _with_its_leak(split: Split, what: str, seen: Seen | None, *, asked: bool) -> str:
    if not seen or _is_the_runs_validation(split, seen):
        return what
    if not (count := seen.trained_count(digests(split))):
        return what
    leak = f"{'' if seen.trained_share == 1 else 'about '}{count:,} of its {len(split):,} images"
    if count > COPIES * len(split) and not asked:
        raise InputError(
            f"The model was trained on {what}: on {leak}. Name it with --split to score it."
        )
    return f"{what}, although the model was trained on {leak}"


def _without_a_split(
    found: Found, split: Split, trained: PretrainedModel, asked: str | None
) -> tuple[Split, str]:
    """`split` is a training split, or a whole folder, of which a run may have held some out."""
    called = "train" if "train" in found.splits else found.called
    has_val = len(found.splits) > 1
    if asked == "train" and has_val:
        return split, _NAMES["train"]
    if asked not in (None, "train", called) and (has_val or asked == "test"):
        raise _no_such_split(found, asked)
    unseen, what = _unseen(found, split, trained)
    if asked == "train":
        if unseen is None or not len(unseen):
            return split, "all the images, training images too"
        return split.select(np.setdiff1d(np.arange(len(split)), unseen)), "the images trained on"
    if unseen is None and called != "train":
        if asked not in (None, called):
            raise _no_such_split(found, asked)
        return split, _NAMES.get(str(called), "all the images, as there are no splits")
    if unseen is None or not len(unseen):
        whose = "a training split" if unseen is None else "images that the model was trained on"
        raise InputError(
            f"{found.root} holds {whose}, and none that are known to be held out. Give a "
            "validation set, or score these with --split train."
        )
    return split.select(unseen), what


def _unseen(found: Found, split: Split, trained: PretrainedModel) -> tuple[np.ndarray | None, str]:
    """The images that the model is known not to have trained on. None if the set is not its own."""
    seen, by_name = trained.seen, _held_out_by_name(found, trained)
    if by_name is not None and (not seen or _is_the_runs_validation(split.select(by_name), seen)):
        return by_name, _HELD_OUT
    if not seen:
        if trained.holdout and _has_its_classes(found, trained):
            log.warning(
                "These weights are from before runs recorded their images, and these are their "
                "classes. Any image here that they were trained on makes the score too high."
            )
        return None, ""
    each = np.array(digests(split))
    held = np.flatnonzero(np.isin(each, seen.validated))
    if not (count := seen.trained_among(each.tolist())):
        return None, ""
    is_whole = len(set(each[held])) == len(seen.validated)
    is_seen, group = seen.trained_groups(each, split.groups), found.columns.group
    if not is_whole and (seen.trained_share == 1 or count <= COPIES * len(split)):
        which = f"whose {group}" if group else "that"
        what = f"the images, less {is_seen.sum():,} {which} the model was trained on"
        return np.flatnonzero(~is_seen), what
    what = _HELD_OUT if seen.validated_share == 1 else f"a sample of {_HELD_OUT}"
    if shared := is_seen[held].sum():
        what += f", although at least {shared:,} share their {group} with a training image"
    return held, what


def _held_out_by_name(found: Found, trained: PretrainedModel) -> np.ndarray | None:
    """Those that the run's holdout would take here, if their names are the run's."""
    if not trained.holdout or not _has_its_classes(found, trained):
        return None
    for joined in (False, True):  # the search for identical images reads files
        with contextlib.suppress(DataError):
            images = with_identical_joined(found, paths.cache_root() / "index") if joined else found
            val = assemble(images, trained.holdout.share).val
            if index_fingerprint(val)["file names"] == trained.holdout.file_names:
                return _places(found.training, set(val.records.names))
    return None


def _has_its_classes(found: Found, trained: PretrainedModel) -> bool:
    return set(found.training.classes or found.order) == set(trained.classes)


def _places(labelled: Labelled, names: set[str]) -> np.ndarray:
    return np.flatnonzero([name in names for name in labelled.records.names])


def _is_the_runs_validation(split: Split, seen: Seen) -> bool:
    count = round(seen.validated_share * len(split))
    return set(digests(split, evenly_spaced(split, max(count, 1)))) - {""} == set(seen.validated)


def _no_such_split(found: Found, asked: str | None) -> InputError:
    present = ", ".join(name for name in found.splits if name != ALL) or "no splits"
    why = "".join(f" {path}: {reason}." for path, reason in list(found.reasons.items())[:3])
    return InputError(f"{found.root} has no labelled {asked} split. It has {present}.{why}")
