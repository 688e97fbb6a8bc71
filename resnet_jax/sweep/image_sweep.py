"""Members on images: in groups that share a step, each group by its fastest strategy."""

import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from input_pipeline.fingerprint import fingerprint
from input_pipeline.index import Dataset
from resnet_jax.cluster import preemption
from resnet_jax.config import Config
from resnet_jax.storage import paths
from resnet_jax.sweep import records, strategies
from resnet_jax.sweep.image_loops import train_here
from resnet_jax.sweep.members import Member, program_of
from resnet_jax.sweep.records import Choice, Trial
from resnet_jax.training import finetune
from resnet_jax.training.banner import describe_task
from resnet_jax.training.checkpoint import Checkpoints
from resnet_jax.training.data import (
    describe_reading,
    find_dataset,
    require_class_count,
    require_whole_batch,
)
from resnet_jax.training.selection import choose_images
from resnet_jax.training.train import objective_for, require_classifier

log = logging.getLogger(__name__)


class SweepData(NamedTuple):
    dataset: Dataset
    """Whole: `choose_images` takes a member's share."""
    fingerprint: str


def in_own_folders(members: list[Member], workdir: Path) -> list[Member]:
    folders = (str(records.member_folder(workdir, member.number)) for member in members)
    return [
        Member(member.number, dataclasses.replace(member.config, workdir=folder))
        for member, folder in zip(members, folders, strict=True)
    ]


def with_their_weights_networks(
    members: list[Member], workdir: Path, *, fresh: bool
) -> list[Member]:
    """As `train` does. Once all members with the same weights have begun, those are not read."""
    sharing = defaultdict(list)
    for member in members:
        sharing[member.config.model.weights].append(member)
    decided = {}
    for source, group in sharing.items():
        folders = [records.member_folder(workdir, member.number) for member in group]
        begun = (
            source and not fresh and all(Checkpoints(folder).newest_first() for folder in folders)
        )
        record = Checkpoints(folders[0]).newest_record() if begun else None
        decided[source] = finetune.find_weights(group[0].config, record)[0]
    return [
        Member(m.number, finetune.adopt(m.config, decided[m.config.model.weights])) for m in members
    ]


def survey(members: list[Member], workdir: Path, *, fresh: bool) -> list[SweepData]:
    """Check each member's data, before anything is written."""
    found, digests = [], {}
    for member, dataset in _with_datasets(members, None if fresh else workdir):
        require_classifier(member.config)
        require_class_count(member.config, dataset)
        objective_for(member.config, dataset)
        require_whole_batch(member.config, choose_images(member.config, dataset))
        if id(dataset) not in digests:
            paths.require_outside(workdir, dataset.root, "--workdir")
            for name, line in [("Task", describe_task(dataset)), *describe_reading(dataset)]:
                log.info(f"{name}: {line}")
            splits = (fingerprint(split).values() for split in (dataset.train, dataset.val))
            digests[id(dataset)] = "-".join(digest for split in splits for digest in split)
        found.append(SweepData(dataset, digests[id(dataset)]))
    return found


def train_images(
    own: dict[Member, SweepData],
    workdir: Path,
    part: Path,
    asked: preemption.PreemptionHandler,
    how: str,
    most: int | None,
) -> None:
    saved, groups = records.read_saved(workdir), defaultdict(list)
    for member, found in own.items():
        if member.number in saved and saved[member.number].score.is_over(member.config.epochs):
            continue
        key = (
            program_of(member.config, ["data.image_size", "data.val_image_size"]),
            objective_for(member.config, found.dataset),
            len(found.dataset.classes),
        )
        groups[key].append(member)
    if not groups:
        log.info("This sweep is over; there is nothing to do. More --epochs extends it.")
    ways = [
        (_choose(group, classes, part, asked, how, most), group)
        for (*_, classes), group in groups.items()
    ]
    # Other processes come first: once this one has started JAX, it holds the card's memory.
    for way, group in sorted(ways, key=lambda pair: pair[0].strategy != "processes"):
        count = min(way.at_once, len(group))
        log.info(f"{len(group):,} x {group[0].config.model.name}: {way.strategy}, {count} at once.")
        if way.strategy == "processes":
            calls = [functools.partial(_train_share, group[n::count], count) for n in range(count)]
            strategies.sharing_the_card(calls, asked)
        else:
            data = {member: choose_images(member.config, own[member].dataset) for member in group}
            train_here(data, asked, count, count)


def _choose(
    group: list[Member],
    classes: int,
    part: Path,
    asked: preemption.PreemptionHandler,
    how: str,
    most: int | None,
) -> Trial:
    """A sweep that is continued keeps what it measured."""
    apart = group[0].config.resizing.start or group[0].config.variables != "replicated"
    if apart and how == "vectorised":
        log.warning("With resizing.start or a parameter server, members run in a loop.")
        return Trial("loop", 1)
    if how != "auto" or len(group) == 1 or most == 1 or apart:
        strategy = "loop" if how == "auto" else how
        return Trial(strategy, strategies.at_once(strategy, len(group), most))
    choices = records.read_choices([part])
    for choice in choices:
        if group[0].number in choice.members and choice.chosen.at_once <= (most or 2**31):
            return choice.chosen
    trials = strategies.measure(group[0].config, classes, len(group), most, asked)
    choices.append(Choice([m.number for m in group], strategies.fastest(trials), trials))
    paths.write_text(part / records.STRATEGIES, records.encode(records.Choices(choices)))
    return choices[-1].chosen


def _with_datasets(members: list[Member], workdir: Path | None) -> Iterator[tuple[Member, Dataset]]:
    """Each set is indexed once, and as any member in `workdir` that has begun on it read it."""
    folders = sorted(workdir.glob(f"{records.MEMBERS}/*")) if workdir else []
    record_of, known = (
        functools.cache(lambda folder: Checkpoints(folder).newest_record()),
        dict[object, Dataset](),
    )
    for member in members:
        if (key := _reading(member.config)) not in known:
            begun = filter(None, map(record_of, folders))
            # A sweep over one set may be continued with that set in another place.
            first = 1 if len({one.config.data.path for one in members}) == 1 else 0
            same = (r for r in begun if _reading(r.config())[first:] == key[first:])
            record = next(same, None)
            seen = None if record else finetune.seen_by_weights(member.config)
            known[key] = find_dataset(member.config, record, seen)
        yield member, known[key]


def _reading(config: Config) -> tuple[object, ...]:
    data = config.data
    labels = data.target, data.task, data.group, bool(data.folds)
    holdout = data.holdout, data.always_hold_out, config.model.weights
    return data.path, *holdout, data.splits, data.pixel_range, *labels


def _train_share(members: list[Member], neighbours: int) -> None:
    workdir = Path(str(members[0].config.workdir)).parents[1]
    data = {m: choose_images(m.config, found) for m, found in _with_datasets(members, workdir)}
    train_here(data, preemption.current(), 1, neighbours)
