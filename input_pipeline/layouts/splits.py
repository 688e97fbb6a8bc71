"""The names that people give to splits, and the setting `data.splits`, which overrules them."""

import fnmatch
import itertools
import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from input_pipeline.errors import NotADatasetError

SPLITS = ("train", "val", "test")
ALL = "all"
"""The one split of a set that has none."""

Splits = Mapping[str, Sequence[str]]
"""The folders or shards of each split."""
NONE: Splits = {ALL: ["."]}

_WORDS = {
    "train": "training|trainval|train",
    "val": "validation|validate|valid|val|dev|holdout|evaluation|eval",
    "test": "testing|test",
}
_FILLER = "(data)?sets?|data|images?|imgs?|pics|photos|files|samples|split|part|dir|folder|ilsvrc"
_UNLABELLED = "pred|predict|predictions?|unlabell?ed|inference|submission"


def nfc(name: str) -> str:
    """macOS writes `é` as two code points, and most else as one."""
    return unicodedata.normalize("NFC", name)


def words(name: str) -> list[str]:
    """`TrainSet_2` is `train` and `set`."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    """The split that a name such as `seg_train`, `trainset` or `valid-00.tar` speaks of."""
    found = {_split_of_word(word) for word in words(name)}
    return next((split for split in SPLITS if split in found), None)


def other_words(name: str) -> list[str]:
    """What a name says beside its split. `seg_train` may be a split, `toy_train` a class."""
    plain = f"{_FILLER}|{_UNLABELLED}"
    return [w for w in words(name) if not _split_of_word(w) and not re.fullmatch(plain, w)]


def is_plain_split(name: str) -> bool:
    return bool(split_of(name)) and not other_words(name)


def is_called_a_split(name: str) -> bool:
    """For a folder that is known to hold classes: `seg_train` too, but not `train_test`."""
    found = set(map(_split_of_word, words(name))) - {None}
    return is_plain_split(name) or (found == {"train"} and len(other_words(name)) == 1)


def is_wrapper(name: str) -> bool:
    """A name such as `images` or `Dataset`, which says nothing of what is in the folder."""
    return bool(found := words(name)) and all(re.fullmatch(_FILLER, word) for word in found)


def is_unlabelled(name: str) -> bool:
    return any(re.fullmatch(_UNLABELLED, word) for word in words(name))


def by_split(names: Mapping[str, str]) -> dict[str, list[str]]:
    """Each split's names, from each name's split. `eval` or `holdout` beside `val` tests."""
    groups = {split: [name for name in names if names[name] == split] for split in SPLITS}
    evals = [name for name in groups["val"] if {"eval", "evaluation", "holdout"} & set(words(name))]
    if not groups["test"] and len(evals) < len(groups["val"]):
        groups |= {"val": [name for name in groups["val"] if name not in evals], "test": evals}
    return {split: group for split, group in groups.items() if group}


def parse(text: str) -> Splits:
    """`none`, or as `train=A+B,val=C`. A name is split at `+` once it is known not to exist."""
    if text.strip().lower() == "none":
        return NONE
    found: dict[str, list[str]] = {}
    for item in re.split(r"[,;](?=\s*\w+\s*=)", text):
        key, _, value = (part.strip() for part in item.partition("="))
        if not value or not is_plain_split(key):
            raise NotADatasetError(
                f"data.splits is {text!r}, but must be none, or name folders as in "
                "train=A,val=B or train=A+B,val=C,test=D."
            )
        found.setdefault(str(split_of(key)), []).append(value)
    return found


def select(splits: Splits, present: Sequence[str], root: Path) -> Splits:
    """Each name as it is `present`. It may also be a pattern, or a folder of what is present."""
    spellings = {nfc(name): name for name in present}

    def matches(wanted: str) -> list[str]:
        key = nfc(wanted.strip()).removeprefix("./").rstrip("/")
        if key in spellings:
            return [spellings[key]]
        found = [name for name in spellings if name.startswith(f"{key}/")] or [
            name for name in fnmatch.filter(spellings, key) if name.count("/") == key.count("/")
        ]
        if not found and "+" in wanted:
            return [name for part in wanted.split("+") for name in matches(part)]
        if not found:
            raise NotADatasetError(f"data.splits names {wanted}, which is not in {root}.")
        return [spellings[name] for name in found]

    chosen = {
        split: [n for name in names for n in matches(name)] for split, names in splits.items()
    }
    ordered = sorted(f"{name}/" for names in chosen.values() for name in names)
    for first, second in itertools.pairwise(ordered):
        if second.startswith(first) or first == "./":
            raise NotADatasetError(f"data.splits uses {second[:-1]} twice. Name each folder once.")
    return chosen


def ambiguous(cause: str, readings: Iterable[tuple[str, Splits]]) -> NotADatasetError:
    """The refusal that gives the setting for each way to read a set."""
    lines = [f"  {meaning}: --set {shlex.quote(_setting(splits))}" for meaning, splits in readings]
    return NotADatasetError("\n".join([f"{cause} Say how to read it:", *dict.fromkeys(lines)]))


def _setting(splits: Splits) -> str:
    if splits == NONE:
        return "data.splits=none"
    named = [f"{split}={'+'.join(splits[split])}" for split in SPLITS if splits.get(split)]
    return f"data.splits={','.join(named)}"


def _split_of_word(word: str) -> str | None:
    return next((split for split, form in _FORMS.items() if form.fullmatch(word)), None)


_FORMS = {
    split: re.compile(f"({_FILLER})?({names})({_FILLER})?") for split, names in _WORDS.items()
}
