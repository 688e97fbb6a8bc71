"""Hugging Face parquet: the columns `image`, with a file's `bytes` or `path`, and `label`."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import Read, read_file, require_small
from input_pipeline.layouts.classes import Found, Labelled, numbered_classes
from input_pipeline.layouts.scan import Scanner, first_of
from input_pipeline.layouts.shards import labelled_splits
from input_pipeline.layouts.splits import Splits

GROUP_BYTES = 2**30
"""For each split's row groups in memory. Parquet is read a group at a time, never a row."""

_IMAGE_COLUMNS = ("image.bytes", "img.bytes", "image", "img", "image.path", "image_path", "path")


def read(root: Path, shards: Splits, scanner: Scanner) -> Found:
    _pyarrow(root)  # now, since a cached index would not need it until the first batch
    found = Found("parquet", root)
    splits = labelled_splits(found, shards, lambda names: _Rows(root, names, scanner))
    lists = {shard: names for rows in splits.values() for shard, names in rows.class_names.items()}
    model, listed = next(((shard, names) for shard, names in lists.items() if names), ("", []))
    if odd := [shard for shard, names in lists.items() if names and names != listed]:
        raise DataError(
            f"{root / odd[0]} lists other classes than {model}, so their label numbers "
            "mean different things. Write all shards with one list of classes."
        )
    first = next(iter(splits.values()))
    if first.labels and isinstance(first.labels[0], str):
        names: dict[Any, str] = {name: name for name in sorted(set(first.labels))}
    else:
        infos = listed or _names_from_infos(root / next(iter(shards.values()))[0], root, found)
        names = numbered_classes(first.labels, infos)
    found.order = list(names.values())
    for split, rows in splits.items():
        found.splits[split] = Labelled(rows, [names.get(one) or str(one) for one in rows.labels])
        found.sources += rows.files.values()
    if first.total_bytes > GROUP_BYTES:
        found.notes.append(
            "Reading one image of a large parquet set reads its whole row group, which makes "
            "shuffled training very slow. Convert it once with `resnet-jax data pack`."
        )
    return found


class _Rows:
    def __init__(self, root: Path, shards: Sequence[str], scanner: Scanner) -> None:
        self.root = root
        self.names: list[str] = []
        self.labels: list[Any] = []
        self.class_names: dict[str, list[str]] = {}
        self.files: dict[int, Path] = {}
        """For each row that holds a path in place of the bytes."""
        self._groups: list[tuple[Path, str, int]] = []
        self._places: list[tuple[int, int]] = []
        sizes = []
        for shard in shards:
            index = scanner.cache.get("parquet", root / shard, _index)
            if rows := index["by_path"]:
                folder = _folder_of_paths(root / shard, index["names"][rows[0]])
                self.files |= {len(self.names) + n: folder / index["names"][n] for n in rows}
            self.names += [f"{shard}/{name}" for name in index["names"]]
            self.labels += index["labels"]
            if any(label is not None for label in index["labels"]):
                self.class_names[shard] = index["class_names"]
            for number, (count, size) in enumerate(index["groups"]):
                group = len(self._groups)
                self._places += [(group, row) for row in range(count)]
                self._groups.append((root / shard, index["column"], number))
                sizes.append(size)
        self.total_bytes = sum(sizes)
        room = len(sizes) if self.total_bytes <= GROUP_BYTES else GROUP_BYTES // max(sizes)
        self._group = functools.lru_cache(max(room, 1))(self._read_group)
        self._locks = [threading.Lock() for _ in self._groups]

    def require_labels(self) -> None:
        if None in self.labels:
            name = self.root / self.names[self.labels.index(None)]
            raise DataError(f"{name} has no label. Only a test split may be unlabelled.")

    def reader(self, index: int) -> Read:
        """The bytes are read here, or each worker would hold row groups of its own."""
        if index in self.files:
            return read_file, (str(self.files[index]),)
        group, row = self._places[index]
        with self._locks[group]:  # or every thread would read it at once
            data = self._group(group)[row].as_py() or b""
        return _checked, (data,)

    def _read_group(self, group: int) -> Any:
        path, column, number = self._groups[group]
        with _opened(path) as file:
            table = file.read_row_group(number, [column], use_threads=False)
        return table.flatten().column(0)


def _checked(data: bytes) -> bytes:
    require_small(len(data))
    return data


def _index(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        schema, leaves = file.schema_arrow, [column.path for column in file.schema]
        image = first_of(_IMAGE_COLUMNS, leaves)
        label = first_of(("label", "labels", "fine_label"), leaves)
        if not image or not label:
            raise NotADatasetError(
                f"{path} has the columns {', '.join(schema.names)}. Expected image and label."
            )
        is_text = file.schema.column(leaves.index(image)).logical_type.type == "STRING"
        paths = image if is_text else first_of([image.split(".")[0] + ".path"], leaves)
        table = file.read([label, *filter(None, [paths])]).flatten()
        names = table[paths].to_pylist() if paths else [None] * len(table)
        labels = table[label].to_pylist()
        if not all(isinstance(value, int | str | None) for value in labels):
            raise DataError(f"{path}: the column {label} must hold whole numbers or text.")
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        no_bytes = [True] * len(table) if is_text else _nulls(file, groups, leaves.index(image))
        return {
            "column": image,
            "names": [name or f"row {row}" for row, name in enumerate(names)],
            "by_path": [row for row, name in enumerate(names) if name and no_bytes[row]],
            "labels": [None if value in (-1, "") else value for value in labels],
            "groups": [[group.num_rows, group.total_byte_size] for group in groups],
            "class_names": _names_in((schema.metadata or {}).get(b"huggingface", b""), label),
        }


def _nulls(file: Any, groups: Sequence[Any], column: int) -> list[bool]:
    """A row group is read only if its statistics say that it has some, or it is tiny."""
    found = []
    for number, group in enumerate(groups):
        chunk = group.column(column)
        counted = chunk.statistics is not None and chunk.statistics.has_null_count
        if chunk.statistics.null_count if counted else chunk.total_uncompressed_size < 2**20:
            values = file.read_row_group(number, [chunk.path_in_schema]).flatten().column(0)
            found += values.is_null().to_pylist()
        else:
            found += [False] * group.num_rows
    return found


def _folder_of_paths(shard: Path, example: str) -> Path:
    """Where the paths of a shard start from: its own folder, or one of the two above."""
    for folder in shard.parents[:3]:
        if os.path.isfile(folder / example):
            return folder
    raise DataError(
        f"{shard} holds the paths of its images, not their bytes, and {example} is not there. "
        "Put the images where it says, or write it again with their bytes embedded."
    )


def _names_from_infos(shard: Path, root: Path, found: Found) -> list[str]:
    last = root.parent if root.name == "data" else root
    for folder in shard.parents[: shard.parents.index(last) + 1]:
        if (infos := folder / "dataset_infos.json").is_file():
            found.sources.append(infos)
            if names := _names_in(infos.read_bytes(), "label"):
                return names
            raise DataError(f"{infos} does not list the classes. Restore it, or remove it.")
    return []


def _names_in(document: bytes, column: str) -> list[str]:
    """Both a shard's metadata and `dataset_infos.json` have `{any key: {"features": ...}}`."""
    with contextlib.suppress(ValueError, AttributeError, TypeError):
        for info in json.loads(document).values():
            with contextlib.suppress(KeyError, TypeError):
                return [str(name) for name in info["features"][column]["names"]]
    return []


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pyarrow = _pyarrow(path.parent)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(
            f"{path} cannot be read as parquet ({error}). Download it again; in a clone, with "
            "git lfs pull."
        ) from None


def _pyarrow(root: Path) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise NotADatasetError(
            f"{root} holds parquet files, which need the parquet extra: "
            "make install EXTRAS=parquet, or pip install pyarrow."
        ) from None
    return pyarrow
