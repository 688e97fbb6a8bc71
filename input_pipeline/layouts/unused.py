"""Every file under the data folder that no split uses, counted by folder with its reason."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline.index import Files, Problem, Unused
from input_pipeline.layouts import scan
from input_pipeline.layouts.classes import NO_LABELS, Found
from input_pipeline.layouts.file_types import CONVERT, IMAGE, OTHER
from input_pipeline.layouts.scan import Listing, Scanner, inside
from input_pipeline.layouts.splits import is_unlabelled

_FOLDERS_NAMED = 3
_NOT_READ = "files, a format that is not read"
_HIDDEN = "hidden or system files"
_REASONS = {
    OTHER: "not images",
    scan.HIDDEN: _HIDDEN,
    scan.BROKEN_LINK: "broken links",
    scan.SPECIAL: "not regular files",
    scan.IMAGE_BY_CONTENT: "images with unknown endings, which this run began without",
}


def account_for_files(found: Found, top: Path, scanner: Scanner, otherwise: str) -> Found:
    """`found` with what it leaves out of `top`. Images with no other reason get `otherwise`."""
    found.top, found.unused = top, _count(found, top, scanner, otherwise)
    for unused in found.unused:
        if unused.reason.endswith(_NOT_READ):
            message = f"{top / unused.path} has {unused.files:,} {unused.reason}."
            found.problems.append(Problem("unread-format", f"{message} {CONVERT}"))
    return found


def in_words(unused: Sequence[Unused]) -> list[str]:
    """A line for each reason, with the folders that have most of it."""
    by_reason = defaultdict(list)
    for one in sorted(unused, key=lambda one: -one.files):
        by_reason[one.reason].append(one)
    lines = []
    for reason, each in by_reason.items():
        places = [f"{one.path}/ ({one.files:,})" for one in each[:_FOLDERS_NAMED]]
        rest = f", and {len(each) - len(places):,} more folders" if each[len(places) :] else ""
        lines.append(f"{reason}: {', '.join(places)}{rest}")
    return lines


def _count(found: Found, top: Path, scanner: Scanner, otherwise: str) -> list[Unused]:
    """A folder of which nothing is used is counted as one, to any depth."""
    base = found.root.relative_to(top).as_posix()
    reasons = {os.path.normpath(f"{base}/{path}"): text for path, text in found.reasons.items()}
    sources = {os.path.relpath(path, top) for path in found.sources}
    used: Counter[str] = Counter()
    for records in (split.records for split in found.splits.values()):
        if isinstance(records, Files):
            start = os.path.relpath(records.root, top)
            used.update({os.path.normpath(f"{start}/{f}"): n for f, n in records.folders().items()})
    source_folders = {os.path.dirname(path) or "." for path in sources}
    reason_folders = {os.path.dirname(path) or "." for path in reasons}
    in_use = {place for folder in (*used, *source_folders) for place in _upwards(folder)}

    counts: Counter[tuple[str, str]] = Counter()
    seen = set()
    for folder, listing in scanner.walk(top):
        places = list(_upwards(folder))
        if sources.intersection(places):  # a folder of label files
            continue
        group = next((place for place in reversed(places) if place not in in_use), folder)
        reason = next(filter(None, map(reasons.get, places)), None)
        if listing.identity in seen and folder not in used:
            reason = "reached by another link too"
        seen.add(listing.identity)
        reason = reason or (NO_LABELS if is_unlabelled(group) else otherwise)
        for kind in listing.joined.keys() - {scan.FOLDER, scan.HIDDEN_FOLDER}:
            why = reason if kind == IMAGE else _REASONS.get(kind, f"{kind} {_NOT_READ}")
            if folder in source_folders or (kind != IMAGE and folder in reason_folders):
                for path in (inside(folder, name) for name in listing.names(kind)):
                    counts[group, reasons.get(path, why)] += path not in sources
            else:
                counts[group, why] += listing.count(kind)
        counts[group, reason] -= used.get(folder, 0)
        for path, why, count in _closed(top, folder, listing):
            counts[path if folder in in_use else group, why] += count
    return [Unused(path, count, why) for (path, why), count in counts.items() if count]


def _closed(top: Path, folder: str, listing: Listing) -> Iterator[tuple[str, str, int]]:
    """What is not looked into. A folder that cannot be listed counts as one file."""
    if listing.error:
        yield folder, f"a folder that cannot be listed ({listing.error.strerror})", 1
    for path in (inside(folder, name) for name in listing.names(scan.HIDDEN_FOLDER)):
        yield path, _HIDDEN, sum(len(files) for _, _, files in os.walk(top / path))


def _upwards(folder: str) -> Iterator[str]:
    while folder and folder != ".":
        yield folder
        folder = folder.rpartition("/")[0]
    yield "."
