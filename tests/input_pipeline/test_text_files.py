import contextlib
import random

import pytest

from input_pipeline.errors import DataError
from input_pipeline.text_files import read_text

WESTERN = bytes(range(0x20, 0x100)).decode("cp1252", "ignore")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_text_comes_back_as_it_was_saved(tmp_path, encoding):
    rng = random.Random(0)
    signs = WESTERN if encoding == "cp1252" else WESTERN + "≤≥★猫😀"
    labels = ["0°,90°", "ÉTÉ,ÂGE,y", "# coding: cp1252 é"]
    labels += ["".join(rng.choices(signs, k=rng.randint(1, 9))) for _ in range(100)]
    if encoding != "cp1252":
        labels.append("≤5µm,≥5µm")
    for label in labels:
        text = "".join(f"{n}.png,{label}\n" for n in range(rng.choice([1, 40, 400])))
        (tmp_path / "labels.csv").write_bytes(data := text.encode(encoding))
        if encoding == "cp1252":
            with contextlib.suppress(UnicodeDecodeError):
                text = data.decode("utf-8")  # which wins where the bytes are both
        assert read_text(tmp_path / "labels.csv") == text


@pytest.mark.parametrize("data", [b"a,y\n\x81,2\n", "a,y\n".encode("utf-16-le")])
def test_what_is_in_none_of_the_encodings_is_refused(tmp_path, data):
    (tmp_path / "table.csv").write_bytes(data)
    with pytest.raises(DataError, match="Save it in UTF-8"):
        read_text(tmp_path / "table.csv")
