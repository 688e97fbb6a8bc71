"""Which column of a label table names the images, and which file each of its cells means."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.layouts import refusals
from input_pipeline.layouts.classes import some
from input_pipeline.layouts.file_types import IMAGE_ENDINGS
from input_pipeline.layouts.image_names import ImageNames, unpadded
from input_pipeline.layouts.label_table.sheet import FILE_WORDS, Sheet
from input_pipeline.layouts.scan import Scanner
from input_pipeline.layouts.splits import is_unlabelled, is_wrapper, split_of, words
from input_pipeline.text_tables import name_key

_DERIVED = re.compile(r"(mask|label|annotation|segmentation|thumb|thumbnail|heatmap|overlay)s?")
"""Of folders and columns whose files are named like the images, but are made from them."""


class NoImagesError(NotADatasetError):
    """The table is about something else, or its images are elsewhere."""

    def __init__(self, message: str, *, is_about_images: bool = False) -> None:
        super().__init__(message)
        self.is_about_images = is_about_images


class ImageColumn(NamedTuple):
    place: int
    pool: list[str]
    """Absolute paths."""
    find: Callable[[str], list[int]]


def image_column(sheet: Sheet, top: Path, scanner: Scanner, split: str | None) -> ImageColumn:
    """Also settles whether the first row is a header. `split` is the whole table's."""
    places = [n for n in range(len(sheet.header)) if n not in sheet.taken]
    with_endings = [
        n for n in places if 2 * sum(map(_is_file, sheet.sample(n))) > len(sheet.sample(n))
    ]
    places, home = with_endings or places, sheet.path.parent
    matches = [match for n in places if (match := _by_path(sheet, n, scanner))]
    for base, folders in () if matches else _search(home, top, scanner):
        if matches := _by_name(sheet, places, base, _pool(base, folders, scanner, split)):
            break
    if not matches:
        example = f", such as {sheet.sample(places[0])[0]!r}" if with_endings else ""
        hint = refusals.unread_hint(home, scanner) or (
            "Put the table in the folder that holds them, or write their whole paths."
            + ("" if with_endings else " For a table of numbers, give --config mlp.")
        )
        raise NoImagesError(
            f"{sheet.path} names no image that is under {home}{example}. {hint}",
            is_about_images=bool(with_endings),
        )
    match = _best(sheet, matches)
    heading = sheet.header[match.place]
    is_usual = {"id", *FILE_WORDS} & set(words(heading)) and not re.search(r"\d", heading)
    if _is_file(heading) or (not is_usual and match.find(heading)):  # a miss costs seconds
        sheet.header_is_a_row()
    if not (last := sheet.table.rows[-1][match.place]).isalpha() or not match.find(last):
        sheet.drop_units_and_totals(match.place)
    sheet.taken.add(match.place)
    return match


def image_of_each_row(sheet: Sheet, match: ImageColumn) -> list[str]:
    cells = sheet.column(match.place)
    fits = [match.find(cell) if cell else [] for cell in cells]
    missing = [row for row, found in enumerate(fits) if not found]
    if not missing and (doubtful := [row for row, found in enumerate(fits) if len(found) > 1]):
        certain = {os.path.dirname(match.pool[found[0]]) for found in fits if len(found) == 1}
        are_most = 2 * len(doubtful) > len(fits)
        for row in doubtful:
            fits[row] = _narrowed(sheet, row, match, fits[row], certain, are_most)
        if are_most:
            missing = _namesakes(sheet, [match.pool[found[0]] for found in fits], doubtful)
    if missing:
        row, more = missing[0], [str(sheet.table.lines[n]) for n in missing[1:7]]
        what = f"names {cells[row]!r}, an image that is missing" if cells[row] else "names no image"
        if more:
            rows = ", ".join([*more[:5], *(["..."] if more[5:] else [])])
            what += f" (as do {len(missing) - 1:,} more: rows {rows})"
        raise DataError(f"{sheet.where(row)}, {what}. Add the image, or correct or remove the row.")
    return [match.pool[found[0]] for found in fits]


def _namesakes(sheet: Sheet, paths: list[str], narrowed: list[int]) -> list[int]:
    """The rows that found a name only in another patient's folder, or another split's."""
    folders = list(map(_folder, paths))
    top = len(os.path.commonpath(set(folders)).rstrip("/")) + 1
    names = {folder: folder[top:].split("/")[:-1] for folder in set(folders)}
    said = {
        folder: {*map(name_key, own), *filter(None, map(split_of, own))}
        for folder, own in names.items()
    }
    for cells in (sheet.splits, *map(sheet.column, range(len(sheet.header)))):
        if all(name_key(cells[row]) in said[folders[row]] for row in narrowed):
            keys = {cells[row]: name_key(cells[row]) for row in narrowed}  # these have folders
            rows = (row for row, cell in enumerate(cells) if cell in keys)
            return [row for row in rows if keys[cells[row]] not in said[folders[row]]]
    return []


def _narrowed(
    sheet: Sheet, row: int, match: ImageColumn, fits: list[int], certain: set[str], are_most: bool
) -> list[int]:
    """Several folders hold the name. The row's class, patient or split may say which is meant."""
    cells, split = sheet.table.rows[row], sheet.splits[row]
    name = cells[match.place]
    under = [found for cell in set(cells) - {name, ""} if (found := match.find(f"{cell}/{name}"))]
    under = [found for found in under if set(found) <= set(fits)] if len(under) > 1 else under
    if under and (agreed := set(under[0]).intersection(*under[1:])):
        fits = sorted(agreed)
    if len(fits) > 1:
        shared = os.path.commonpath([match.pool[n] for n in fits])
        folders = {n: os.path.dirname(match.pool[n]) for n in fits}
        fits = [n for n in fits if split_of(folders[n][len(shared) :]) == split] or fits
        used = [n for n in fits if folders[n] in certain] or fits
        usual = [n for n in fits if is_wrapper(os.path.basename(folders[n]))] or fits
        # These disagree if `images/` lacks a file that a copy of it has, or holds a few samples.
        fits = [n for n in used if n in usual] or (fits if are_most else used)
    if len(fits) > 1:
        raise DataError(
            f"{sheet.where(row)}: {name!r} could be {match.pool[fits[0]]} or "
            f"{match.pool[fits[1]]}. Write its folder and ending, or put the table in the folder "
            "that is meant."
        )
    return fits


def _by_path(sheet: Sheet, place: int, scanner: Scanner) -> ImageColumn | None:
    """For paths that are right as they stand, so that nothing has to be searched."""
    home, sample = sheet.path.parent, sheet.sample(place)
    have_folders = all(map(_folder, filter(None, sample)))
    # A bare name that is not here may be in a subfolder. A path that is not here is missing.
    above, enough = (home.parents[:2], len(sample) // 2 + 1) if have_folders else ((), len(sample))
    bases = (str(b) for b in (home, *above) if sum(_is_there(b, c) for c in sample) >= enough)
    if not (base := next(bases, None)):
        return None

    def whole(cell: str) -> str:
        return os.path.normpath(os.path.join(base, cell.replace("\\", "/")))

    folders = sorted(set(map(whole, set(map(_folder, sheet.column(place))))))
    pool = [
        f"{folder}/{name}"
        for folder in filter(os.path.isdir, folders)
        for name in scanner.list(Path(folder)).images
    ]
    exact = {path: n for n, path in enumerate(pool)}
    names = functools.cache(lambda: ImageNames([path[1:] for path in pool], padded=True))

    def find(cell: str) -> list[int]:
        is_plain = (path := f"{base}/{cell}") in exact or (path := whole(cell)) in exact
        return [exact[path]] if is_plain else names().find(path[1:])

    return ImageColumn(place, pool, find) if any(map(find, sample)) else None


def _is_there(base: Path, cell: str) -> bool:
    """The file, or for a name without an ending its folder."""
    path = os.path.join(base, cell.replace("\\", "/"))
    if _is_file(cell):
        return os.path.isfile(path)
    return bool(_folder(cell)) and os.path.isdir(_folder(path))


def _search(home: Path, top: Path, scanner: Scanner) -> Iterable[tuple[Path, list[str]]]:
    """Below the table; then in the folder that was given, or in `images/` beside `labels/`."""
    yield home, ["."]
    if top != home:
        yield top, ["."]
    elif home != home.parent and os.access(home.parent, os.R_OK):
        beside = scanner.list(home.parent).folders
        yield (
            home.parent,
            [
                name
                for name in beside
                if name != home.name
                and {"images", "imgs", "image", "img", "photos"} & set(words(name))
            ],
        )


def _pool(base: Path, tops: list[str], scanner: Scanner, split: str | None) -> list[str]:
    """From `base`. A missing image must not be stood in for by its mask, or by a test image."""
    found: dict[bool, list[str]] = {False: [], True: []}
    seen = set()
    for folder, listing in (step for top in tops for step in scanner.walk(base, top)):
        if listing.identity not in seen and (names := listing.images):
            seen.add(listing.identity)
            parts = folder.split("/")
            is_other = any(map(_is_derived, parts)) or (
                split == "train" and (split_of(parts[0]) == "test" or is_unlabelled(parts[0]))
            )
            found[is_other] += names if folder == "." else [f"{folder}/{name}" for name in names]
    # A class may be called mask too, so a folder gives way only if its names are also elsewhere.
    stems = set(map(_stem, found[False])) if found[True] else set()
    rivals = {_folder(name) for name in found[True] if _stem(name) in stems}
    return found[False] + [name for name in found[True] if _folder(name) not in rivals]


def _by_name(sheet: Sheet, places: list[int], base: Path, pool: list[str]) -> list[ImageColumn]:
    stems, names, matches = set(map(_stem, pool)), ImageNames(pool, padded=True), []
    paths = [f"{base}/{name}" for name in pool]
    for place in places:
        sample = [cell for cell in sheet.sample(place) if {_stem(cell), _stem(f"{cell}.x")} & stems]
        if not sample:
            continue
        finders = list(_finders(sheet.column(place), names))
        counts = [sum(bool(find(cell)) for cell in sample) for find in finders]
        if max(counts):
            first = next(n for n, count in enumerate(counts) if 2 * count > max(counts))
            matches.append(ImageColumn(place, paths, finders[first]))
    return matches


def _finders(cells: list[str], names: ImageNames) -> Iterable[Callable[[str], list[int]]]:
    """The strictest first. Paths from another machine lose the folders that all of them share."""
    yield names.find
    folders = {folder.replace("\\", "/") for folder in set(map(_folder, filter(None, cells)))}
    first, last = min(folders), max(folders)
    for cut in (n + 1 for n, sign in enumerate(first) if sign == "/"):
        if last.startswith(first[:cut]):
            yield functools.partial(lambda cut, cell: names.find(cell[cut:]), cut)
    if len(folders) > 1 and len(set(map(_file_name, cells))) == len(set(cells)):
        yield lambda cell: names.find(_file_name(cell))


def _best(sheet: Sheet, matches: list[ImageColumn]) -> ImageColumn:
    """Numbers that count the rows, or the patients, may be the names of images by chance."""
    if len(matches) == 1:
        return matches[0]
    found = {
        m.place: [[m.pool[n] for n in m.find(cell)[:1]] for cell in sheet.sample(m.place)]
        for m in matches
    }
    counts = {place: len({path for fit in fits for path in fit}) for place, fits in found.items()}

    def rank(match: ImageColumn) -> tuple[bool, ...]:
        name = sheet.header[match.place]
        said = set(words(name))
        return (
            name_key(name) == "file_name",
            not any(map(_DERIVED.fullmatch, said)),
            bool(said & {*FILE_WORDS, "imageid"}),
            2 * counts[match.place] > max(counts.values()),
            said == {"id"},
            bool(said - {"unnamed", "index", "row", "no", "nr", "x"}),
        )

    first, *others = [m for m in matches if rank(m) == max(map(rank, matches))]
    if any(found[other.place] != found[first.place] for other in others):
        columns = some([sheet.header[m.place] for m in (first, *others)])
        raise DataError(
            f"{sheet.path} has several columns that could name the images: {columns}. Name the "
            "right one file_name."
        )
    sheet.taken.update(match.place for match in matches if found[match.place] == found[first.place])
    return first


def _is_derived(folder: str) -> bool:
    return any(map(_DERIVED.fullmatch, words(folder)))


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS)


def _folder(path: str) -> str:
    """With its last slash, of either kind."""
    return path[: max(path.rfind("/"), path.rfind("\\")) + 1]


def _file_name(path: str) -> str:
    return path[max(path.rfind("/"), path.rfind("\\")) + 1 :]


def _stem(path: str) -> str:
    """The same for every spelling that could mean the file."""
    name = _file_name(path)
    return unpadded(name_key(name.rpartition(".")[0] or name))
