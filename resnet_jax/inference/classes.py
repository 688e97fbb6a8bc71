"""Finding a data set's classes among a model's, by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from input_pipeline.class_names import imagenet_classes, is_imagenet_list
from resnet_jax.errors import InputError
from resnet_jax.text import first_few
from resnet_jax.weights.pretrained import PretrainedModel

_LISTED = 8


def match_classes(
    wanted: Sequence[str], trained: PretrainedModel, listed: Sequence[str] = ()
) -> dict[str, int]:
    """Each one's output: by the exact name; else by a leading wnid, as in `n02085620-Chihuahua`;
    else by either of the model's names, in any letter case and with any separators.

    If the data has `listed` ImageNet's classes, their places give their wnids: names repeat there.
    """
    wnids = dict(zip(listed, imagenet_classes(), strict=True)) if is_imagenet_list(listed) else {}
    exact: dict[str, set[int]] = defaultdict(set)
    cased: dict[str, set[int]] = defaultdict(set)
    loose: dict[str, set[int]] = defaultdict(set)
    for index, (label, name) in enumerate(zip(trained.classes, trained.class_names, strict=True)):
        exact[label].add(index)
        cased[name].add(index)
        loose[_key(label)].add(index)
        loose[_key(name)].add(index)

    def outputs(name: str) -> set[int]:
        wnid = re.match(r"n\d{8}(?![0-9a-z])", name.lower())
        first = name.partition(",")[0]  # of a list of synonyms
        tries = [loose.get(wnid[0])] if wnid else [cased.get(name), loose.get(_key(name))]
        tries += [cased.get(first), loose.get(_key(first))]
        return (
            exact.get(name) or exact.get(wnids.get(name, name)) or next(filter(None, tries), set())
        )

    found = {name: sorted(outputs(name)) for name in wanted}
    unknown = [repr(name) for name, indices in found.items() if not indices]
    lines = [f"  The model does not know {first_few(unknown, _LISTED)}."] if unknown else []
    lines += [
        f"  {name!r} could be {' or '.join(trained.classes[index] for index in indices)}."
        for name, indices in found.items()
        if len(indices) > 1
    ][:_LISTED]
    if lines:
        known = zip(trained.classes, trained.class_names, strict=True)
        examples = [label if label == name else f"{label} ({name})" for label, name in known]
        advice = "Rename the data's classes, or fine-tune the model on them."
        if all(name.isdecimal() for name in wanted):
            advice = "If the data's numbers are the model's outputs, from 0, give --by-number."
        raise InputError(
            "The data has classes that cannot be matched to the model's:\n"
            + "\n".join(lines)
            + f"\nIt knows {first_few(examples, _LISTED)}. {advice}"
        )
    return {name: indices[0] for name, indices in found.items()}


def number_classes(wanted: Sequence[str], trained: PretrainedModel) -> dict[str, int]:
    """For labels that have no names, as in WebDataset."""
    outputs = {str(n): n for n in range(len(trained.classes))}
    if others := [repr(name) for name in wanted if _without_zeros(name) not in outputs]:
        raise InputError(
            f"--by-number needs classes from 0 to {len(outputs) - 1:,}, the model's outputs, but "
            f"the data has {first_few(others, _LISTED)}."
        )
    return {name: outputs[_without_zeros(name)] for name in wanted}


def _without_zeros(name: str) -> str:
    return name[:-1].lstrip("0") + name[-1:]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
