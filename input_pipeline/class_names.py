"""Readable names for wnids, from the tables that come with Tiny ImageNet and ImageNet."""

import contextlib

from input_pipeline.index import Dataset

_TABLES = ("words.txt", "LOC_synset_mapping.txt")


def readable_names(dataset: Dataset) -> dict[str, str]:
    """For display only, so a missing or odd table is no fault: a class then keeps its own name."""
    names = {name: name for name in dataset.classes}
    for folder in (dataset.root, *dataset.root.parents[:4]):
        for table in _TABLES:
            with contextlib.suppress(OSError):
                for line in (folder / table).read_text("utf-8-sig", "replace").splitlines():
                    fields = line.split(maxsplit=1)
                    if len(fields) == 2 and fields[0] in names:
                        names[fields[0]] = fields[1].partition(",")[0]
                return names
    return names
