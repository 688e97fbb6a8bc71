"""Which files in a work folder are ours, told by name and content, and the kind of their run.

Nothing else in the folder is ever replaced, moved or deleted.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resnet_jax.errors import InputError
from resnet_jax.networks import takes_tables
from resnet_jax.storage import paths, store
from resnet_jax.storage.outputs import Recogniser

IMAGE_RUN, TABLE_RUN = "a run on images", "a run on a table"
IMAGE_SWEEP, TABLE_SWEEP = "a sweep on images", "a sweep on a table"

STEP_LOSS, TRACKERS = "step/loss", "trackers.json"

_PLAN = "sweep.json"
_HEAD_BYTES = 4096
_IN_A_CHECKPOINT = re.compile(
    r"state|run|metrics|_CHECKPOINT_METADATA|commit_success\.txt|checksums\.json|\.nfs\w+"
)
_IN_A_TABLE_SAVE = re.compile(r"arrays\.safetensors|scores\.json|checksums\.json|\.(tmp|nfs)\w+")


def _head(path: Path) -> bytes:
    """A crash can leave zeros in place of a file's end."""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).rstrip(b"\0")


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(fields := json.loads(path.read_bytes()), dict):
            return fields
    return {}


def _record(start: bytes, *keys: str) -> Recogniser:
    """Of JSON with these keys, or of what is left of it: a text that agrees with `start`."""

    def recognise(path: Path) -> bool:
        if fields := _json(path):
            return set(keys) <= set(fields)
        return start.startswith(_head(path)[: len(start)])

    return recognise


def _log(headings: bytes) -> Recogniser:
    """Also if it is cut short, or if a spreadsheet has saved it with other marks between words."""

    def recognise(path: Path) -> bool:
        head, letters = _head(path), re.compile(rb"[^a-z0-9]")
        return headings.startswith(head) or letters.sub(b"", head.lower()).startswith(
            letters.sub(b"", headings)
        )

    return recognise


is_training_log = _log(
    b"epoch,lr,train_loss,train_acc,val_loss,val_acc,epoch_time_s,images_per_sec,val_top5,"
    b"data_wait_percent,step"
)
is_system_log = _log(b"format_version,time,event,step,")
_is_config = _record(b'{\n  "format_version": ', "format_version", "resolved")
_is_plan = _record(b'{"tables":', "tables", "shared", "members")
_is_profile = _record(b'{"implementation":', "implementation", "trace", "settings")


def is_skipped_list(path: Path) -> bool:
    return b"Cannot read ".startswith(_head(path)[:12])


def is_events(path: Path) -> bool:
    """Named by the nanosecond, with one of our tags or too short to hold an epoch."""
    if not re.fullmatch(r"events\.out\.tfevents\.\d{19}", path.name) or not path.is_file():
        return False
    head = _head(path)
    if b"speed/data_wait_percent" in head or b"step/images_per_sec" in head:
        return True
    # The first record is the version alone, 24 bytes long. The first epoch ends before byte 400.
    is_young = len(head) < 400 and b"\x18\0\0\0\0\0\0\0".startswith(head[:8])
    return is_young and (len(head) < 80 or bool(re.search(b"(train|step)/loss", head[:80])))


def _is_results(path: Path) -> bool:
    letters = re.sub(rb"[^a-z]", b"", head := _head(path))
    return not head or bool(re.match(rb"member.*statusepochsbestepoch", letters))


def is_checkpoint(path: Path) -> bool:
    """However damaged. A purge of scratch space deletes the files, and leaves the folders."""
    if (path / "run" / "metadata").is_file() or (path / store.MANIFEST).is_file():
        return True
    return _holds_only(path, _IN_A_CHECKPOINT) and not any(map(Path.is_file, path.rglob("*")))


def is_partial(path: Path) -> bool:
    """What is left of a checkpoint that was being written or deleted."""
    is_orbaxs = path.is_dir() and ".partial.orbax-checkpoint-tmp" in path.name
    is_named = bool(re.fullmatch(_PARTIAL, path.name))
    return is_named and (is_orbaxs or _holds_only(path, _IN_A_CHECKPOINT) or is_checkpoint(path))


def is_table_save(path: Path) -> bool:
    return _holds_only(path, _IN_A_TABLE_SAVE)


def _is_trace(path: Path) -> bool:
    metadata = path / "profile.json"
    return _is_profile(metadata) if metadata.exists() else _holds_only(path, re.compile("plugins"))


def _holds_only(folder: Path, names: re.Pattern[str]) -> bool:
    return folder.is_dir() and all(names.fullmatch(name) for name in _names(folder))


def _names(folder: Path) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(folder))
    return []


# For each pattern of names: how to recognise the file, or else the layout of that folder.
# What makes a folder a run comes last, and so is moved last.
Layout = dict[str, "Recogniser | Layout"]
STEP = r"([0-9]+)(-unvalidated)?"
_PARTIAL = rf"{STEP}\.partial(\.orbax-checkpoint-tmp.*)?"
_CHECKPOINTS: Layout = {_PARTIAL: is_partial, STEP: is_checkpoint}
_LOGS: Layout = {
    r"training_log\.csv": is_training_log,
    re.escape(TRACKERS): _record(b'{"trackers":', "trackers"),
    "tensorboard": {r"events\..*": is_events},
    r"config\.json": _is_config,
}
_OF_A_RUN: Layout = {
    r"skipped_files\.txt": is_skipped_list,
    r"system_log\.csv": is_system_log,
    "traces": {r"step-\d+": _is_trace},
    "damaged": {rf"{STEP}(\.\d+)?": is_checkpoint},
    **_LOGS,
    "checkpoints": _CHECKPOINTS,
}
_OF_A_PART: Layout = {
    r"state-.*\d|.*\.partial": is_table_save,
    r"strategies\.json": _record(b'{"choices":', "choices"),
}
_OF_A_SWEEP: Layout = {
    "damaged": {r"state-.*": is_table_save},
    r"results\.csv": _is_results,
    "members": {r"\d+": {r"scores\.json": _record(b'{"scores":', "scores"), **_OF_A_RUN}},
    "parts": {r"\d+-of-\d+": _OF_A_PART},
    re.escape(_PLAN): _is_plan,
}
_LAYOUTS = {
    IMAGE_RUN: _OF_A_RUN,
    TABLE_RUN: _LOGS | _OF_A_SWEEP,
    IMAGE_SWEEP: _OF_A_SWEEP,
    TABLE_SWEEP: _OF_A_SWEEP,
}
_NEVER_IN_THE_WAY = (is_events, is_skipped_list)


def _plan(workdir: Path) -> dict[str, Any]:
    plan = _json(workdir / _PLAN)
    return plan if {"tables", "shared", "members"} <= set(plan) else {}


def kind_in(workdir: Path) -> str | None:
    """Of the run that the folder holds. None too for one on a table that does not say which."""
    config = _json(workdir / paths.RUN_CONFIG)
    model = config.get("model") if "resolved" in config else None
    on_a_table = isinstance(model, dict) and takes_tables(str(model.get("name")))
    if not (plan := _plan(workdir)):
        if on_a_table:
            return TABLE_RUN
        saves = _ours(workdir / "checkpoints", _CHECKPOINTS)
        return IMAGE_RUN if model or any(saves) else None
    if not plan["tables"]:
        return IMAGE_SWEEP
    if plan.get("kind") in (TABLE_RUN, TABLE_SWEEP):
        return plan["kind"]
    if on_a_table:
        return TABLE_RUN
    return TABLE_SWEEP if len(plan["members"]) > 1 else None


def require_usable(workdir: Path, kind: str, *, fresh: bool = False) -> None:
    """Raise `InputError` if the folder holds another kind of run, or a file that is in the way.

    `fresh` says that a run with a plan will be moved aside, whatever its kind.
    """
    try:
        found, has_plan = kind_in(workdir), bool(_plan(workdir))
        foreign = [
            path
            for path, recognise in _named(workdir, _LAYOUTS[kind])
            if recognise not in _NEVER_IN_THE_WAY and _is_in_the_way(path, recognise)
        ]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if found is None and has_plan and kind not in (TABLE_RUN, TABLE_SWEEP):
        found = TABLE_RUN
    if found not in (None, kind) and not (fresh and has_plan):
        raise InputError(
            f"{workdir} holds {found}, and this is {kind}. Give this one its own --workdir."
        )
    if foreign:
        raise InputError(
            f"{foreign[0]} was not written by resnet-jax, and this run needs its name. Move it "
            "away, or give another --workdir."
        )


def archive(workdir: Path, *, with_plan: bool) -> Path | None:
    """Move the folder's run to `earlier/<n>/`, which is returned. None if there is no run."""
    kind = TABLE_RUN if with_plan else IMAGE_RUN
    if not (found := list(_ours(workdir, _LAYOUTS[kind]))):
        return None
    place = paths.first_free(workdir / "earlier", lambda n: str(n + 1))
    for path in found:
        (target := place / path.relative_to(workdir)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    return place


def remove_leftovers(workdir: Path) -> None:
    """Of `paths.write_bytes`, after a kill."""
    names = (
        r"(config|scores|trackers)\.json|training_log\.csv|skipped_files\.txt|events\.out\.[\w.]+"
    )
    for path in (*workdir.glob(".*.partial"), *workdir.glob("tensorboard/.*.partial")):
        if re.fullmatch(rf"\.({names})\.\d+\.partial", path.name):
            with contextlib.suppress(OSError):
                path.unlink()


def _matches(folder: Path, layout: Layout) -> Iterator[tuple[Path, "Recogniser | Layout"]]:
    names = _names(folder)
    for pattern, rule in layout.items():
        yield from ((folder / name, rule) for name in names if re.fullmatch(pattern, name))


def _named(folder: Path, layout: Layout) -> Iterator[tuple[Path, Recogniser]]:
    """Whatever has one of the layout's names."""
    for path, rule in _matches(folder, layout):
        yield from _named(path, rule) if isinstance(rule, dict) else [(path, rule)]


def is_ours(path: Path, recognise: Recogniser) -> bool:
    """A device or a pipe is not even opened."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return (path.is_file() or path.is_dir()) and recognise(path)
    return False


def _is_in_the_way(path: Path, recognise: Recogniser) -> bool:
    """A log that is no file cannot be written, which a run outlives. A save may be pruned now."""
    if recognise in (is_training_log, is_system_log) and not path.is_file():
        return False
    return not is_ours(path, recognise) and os.path.lexists(path)


def _ours(folder: Path, layout: Layout) -> Iterator[Path]:
    """A folder that holds nothing else stands for its contents."""
    for path, rule in _matches(folder, layout):
        if not isinstance(rule, dict):
            yield from [path] if is_ours(path, rule) else []
        elif path.is_dir():
            inner = list(_ours(path, rule))
            yield from [path] if set(inner) == set(path.iterdir()) else inner
