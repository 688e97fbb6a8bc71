import bz2
import gzip
import lzma
import re
import tarfile

import numpy as np
import pytest

from resnet_jax.errors import InputError
from resnet_jax.workloads.align import fasta
from resnet_jax.workloads.align.fasta import Record
from resnet_jax.workloads.align.sequences import Files, totals


def read(tmp_path, data, longest=32):
    (path := tmp_path / "x.fa").write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(fasta.read(path, longest))


def test_however_a_file_is_saved_it_has_the_same_records(tmp_path):
    rng = np.random.default_rng(0)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    for _ in range(300):
        records = [
            Record(f"µ-{number}", "".join(rng.choice(list("ACGUN"), rng.integers(1, 200))))
            for number in range(rng.integers(1, 5))
        ]
        lines = one_of([], ["Our UTRs, 2026", ""], ["; a comment"])
        for name, bases in records:
            bases = bases.replace("U", one_of("U", "T")).replace("N", one_of(*"NRYKB"))
            bases, width = one_of(str.lower, str.upper, str.title)(bases), rng.integers(1, 90)
            lines.append(one_of(">", "> ", " >") + name + one_of("", " ", "\tA gene > another"))
            for start in range(0, len(bases), width):
                row = bases[start : start + width]
                lines += [one_of(row, f"{row[:10]} {row[10:]}\t"), *one_of([], [], [""])]
            lines += one_of([], [">none", "Sequence unavailable"])
        end = one_of("\n", "\r\n", "\r")
        data = (end.join(lines) + one_of("", end)).encode(one_of("utf-8", "utf-8-sig", "utf-16"))
        members = gzip.compress(data[:9]) + gzip.compress(data[9:])  # as bgzip writes
        assert read(tmp_path, one_of(data, gzip.compress(data), members), 200) == records


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "has no FASTA record"),
        ("\n \n", "has no FASTA record"),
        (b"\x89PNG\r\n\x1a\n\0\0", "has no FASTA record"),
        (">a\nSequence unavailable\n", "has no FASTA record"),
        ("ACGU\n>a\nACGU\n", "is not FASTA: line 1"),
        ("let-7 UGAGGUAGUAGGUUGU\n>a\nACGU\n", "is not FASTA: line 1"),
        (b"PK\x03\x04\n>a\nACGU\n", "is an archive"),
        (bz2.compress(b">a\nACGU\n"), "is an archive"),
        (lzma.compress(b">a\nACGU\n"), "is an archive"),
        (gzip.compress(tarfile.TarInfo("a.fa").tobuf() + b">a\nACGU\n", mtime=0), "is an archive"),
        ("@read\nACGT\n+\n>III\n", "is not FASTA: line 2"),
        (">a\nACGU\n>b c\nAC\nGZ\n", "Record 'b' (line 3 of FILE) has 'Z' in line 5"),
        (">a\nAC-GU\n", "has '-' in line 2"),
        (">a\nAC\u017fGU\n", "has '\u017f' in line 2"),  # whose capital is S
        (">a\n>b\nACGU\n", "Record 'a' (line 1 of FILE) has no sequence"),
        (">a\nACGU\n>b\n", "Record 'b' (line 3 of FILE) has no sequence"),
        (b">a caf\xe9\nACGU\n>\xb5\nACGU\n", "(line 3 of FILE) has a name that is not UTF-8"),
        (">\nACGU\n", "line 1 of FILE has no name"),
        (
            f">a\n{'A' * 32}\n>b\n{'A' * 30}\nAAA",
            "'b' (line 3 of FILE) is longer than the limit of 32",
        ),
        (gzip.compress(b">a\nACGU\n" * 9999, mtime=0)[:-20], "Cannot read FILE"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_fault_is_named_with_its_record(tmp_path, data, message):
    with pytest.raises(InputError, match=re.escape(message.replace("FILE", f"{tmp_path}/x.fa"))):
        read(tmp_path, data)


def test_a_name_that_several_records_have_is_pointed_out(tmp_path, caplog):
    (queries := tmp_path / "q.fa").write_text(">a\nACGU\n>b\nACGU\n")
    (targets := tmp_path / "t.fa").write_text(">a\nAC\n>gene 1\nACGU\n>gene 2\nACGA\n")
    assert totals(Files(queries, targets)).targets == 3
    (message,) = caplog.messages
    assert "targets are named 'gene'" in message
