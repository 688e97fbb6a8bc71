"""The queries and targets of a run: a user's files, or random ones with planted sites."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet_jax.errors import InputError
from resnet_jax.text import counted, shortened
from resnet_jax.workloads.align import fasta, rules
from resnet_jax.workloads.align.fasta import Record
from resnet_jax.workloads.align.packing import LONGEST_TARGET

MOST_QUERIES = 100_000
_PLANTED_IN_EVERY = 8
_COMPLEMENT = str.maketrans("ACGU", "UGCA")
_NAMES_HELD = 100_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    queries_file: Path
    targets_file: Path

    def queries(self) -> list[Record]:
        records = fasta.read(self.queries_file, rules.LONGEST_QUERY)
        if len(queries := list(itertools.islice(records, MOST_QUERIES + 1))) > MOST_QUERIES:
            raise InputError(f"{self.queries_file} has more than {MOST_QUERIES:,} queries.")
        return queries

    def targets(self) -> Iterator[Record]:
        return fasta.read(self.targets_file, LONGEST_TARGET)

    def planted(self) -> dict[str, int]:
        return {}


@dataclass(frozen=True)
class Generated:
    """By default as many and as long as the human microRNAs and the fly's UTRs."""

    query_count: int = 2656
    target_count: int = 3826

    def queries(self) -> list[Record]:
        rng = np.random.default_rng(0)
        lengths = rng.normal(21.6, 1.5, self.query_count).round().clip(17, 26)
        return [Record(f"query-{n + 1}", _bases(rng, size)) for n, size in enumerate(lengths)]

    def targets(self) -> Iterator[Record]:
        rng, queries, planted = np.random.default_rng(1), self.queries(), self.planted()
        for number, size in enumerate(rng.lognormal(5.6, 1.1, self.target_count).clip(40, 20_000)):
            name, bases = f"target-{number + 1}", _bases(rng, size)
            if name in planted:
                site = queries[planted[name]].bases[::-1].translate(_COMPLEMENT)
                start = rng.integers(len(bases) - len(site) + 1)
                bases = bases[:start] + site + bases[start + len(site) :]
            yield Record(name, bases)

    def planted(self) -> dict[str, int]:
        """The targets that hold a query's whole complement, and that query's index."""
        numbers = range(1, self.target_count + 1, _PLANTED_IN_EVERY)
        return {f"target-{n}": index % self.query_count for index, n in enumerate(numbers)}


Sequences = Files | Generated


class Totals(NamedTuple):
    queries: int
    targets: int
    query_bases: int
    target_bases: int
    digest: str
    """Of the bases alone. Records are posted, so they hold no names."""

    @property
    def cells(self) -> int:
        return self.query_bases * self.target_bases

    def __str__(self) -> str:
        return (
            f"{counted(self.queries, 'microRNA')} against {counted(self.targets, 'UTR')} of "
            f"{self.target_bases:,} bases ({self.digest})"
        )


def totals(sequences: Sequences) -> Totals:
    """Reads all of both files, so a fault in one is found before any work."""
    digest, counts, bases = hashlib.sha256(), [0, 0], [0, 0]
    for side, records in enumerate((sequences.queries(), sequences.targets())):
        names = Counter[str]()
        for record in records:
            if len(names) < _NAMES_HELD:
                names[record.name] += 1
            digest.update(f"{side}{record.bases}".encode())
            counts[side] += 1
            bases[side] += len(record.bases)
        ((name, times),) = names.most_common(1)
        if times > 1:
            log.warning(
                f"Several {('queries', 'targets')[side]} are named {shortened(name, 60)!r}, so "
                "their sites cannot be told apart. A name is its header's first word."
            )
    return Totals(counts[0], counts[1], bases[0], bases[1], digest.hexdigest()[:8])


def _bases(rng: np.random.Generator, count: float) -> str:
    return rng.choice(np.frombuffer(b"ACGU", np.uint8), int(count)).tobytes().decode()
