"""A sweep's ranking, members and curves, as a document."""

import dataclasses
import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from resnet_jax.report.document import COLOURS, Document, Figure, Series, Table
from resnet_jax.sweep.records import Choice
from resnet_jax.sweep.results import FIGURES, SweepResult
from resnet_jax.text import printable
from resnet_jax.training.history import CRITERIA

_MOST_POINTS = 1000
_FIGURES = {
    "val_acc": ("Validation top-1", "%"),
    "val_balanced_accuracy": ("Validation balanced accuracy", "%"),
    "val_macro_f1": ("Validation macro F1", "%"),
    "val_auc": ("Validation AUC", "%"),
    "val_mae": ("Validation MAE", ""),
    "val_loss": ("Validation loss", ""),
    "train_loss": ("Training loss", ""),
}


def sweep_document(result: SweepResult, *, every_member: bool = True) -> Document:
    document = Document("Sweep", [_verdict(result)], facts=[f"The results are in {result.workdir}"])
    document.tables.append(_ranking(result))
    if every_member:
        document.tables.append(_members(result))
    if result.strategies:
        document.tables.append(strategies_table(result.strategies))
    drawn = (CRITERIA[result.best_by].column, "val_acc", "val_mae", "val_loss", "train_loss")
    document.figures.extend(filter(None, (_figure(result, key) for key in dict.fromkeys(drawn))))
    return document


def with_sweeps(document: Document | None, sweeps: Sequence[SweepResult]) -> Document:
    """One page for them all. Each sweep's tables and figures then carry its name."""
    if not document and len(sweeps) == 1:
        return sweep_document(sweeps[0])
    document = document or Document("Sweeps", [])
    verdicts = list(document.verdicts)
    for number, sweep in enumerate(sweeps, start=1):
        one, name = sweep_document(sweep), printable("/".join(PurePath(sweep.workdir).parts[-2:]))
        verdicts += [f"{name}: {verdict}" for verdict in one.verdicts]
        pairs: Any = ((document.figures, one.figures), (document.tables, one.tables))
        for into, parts in pairs:
            into += [
                dataclasses.replace(part, key=f"{part.key}-{number}", title=f"{part.title}: {name}")
                for part in parts
            ]
    return dataclasses.replace(document, verdicts=verdicts)


def strategies_table(choices: Sequence[Choice]) -> Table:
    columns = {"members": ",", "strategy": "", "at once": "d", "images/s": ",.0f", "note": ""}
    rows = [
        (
            *(len(choice.members), trial.strategy, trial.at_once, trial.images_per_second),
            "chosen" if trial == choice.chosen else trial.problem,
        )
        for choice in choices
        for trial in choice.trials
    ]
    note = "All members' images together, on synthetic batches."
    return Table("strategies", "Strategies", columns, rows, note)


def _verdict(result: SweepResult) -> str:
    counts = Counter(member.status for member in result.members)
    text = "Members: " + ", ".join(f"{count:,} {status}" for status, count in counts.items()) + "."
    if result.best_member is None:
        return text
    best = result.members[result.best_member]
    figure = CRITERIA[result.best_by].describe(vars(best)).replace(":", "")
    return (
        f"{text} The best is member {best.member} ({_label(best.settings)}): validation {figure} "
        f"at epoch {best.best_epoch}."
    )


def _short(key: str) -> str:
    return {"data.path": "data", "model.name": "model"}.get(key, key.removeprefix("optimizer."))


def _shown(key: str, value: Any) -> str:
    return printable("/".join(PurePath(value).parts[-2:]) if key == "data.path" else value)


def _label(settings: dict[str, Any]) -> str:
    return ", ".join(f"{_short(key)}={_shown(key, value)}" for key, value in settings.items())


def _column(key: str) -> tuple[str, str]:
    return FIGURES[key], ".2f" if FIGURES[key].endswith("%") else "#.4g"


def _ranking(result: SweepResult) -> Table:
    first = CRITERIA[result.best_by].column
    beside = [key for key in ("val_acc", "val_mae", "val_r2") if key in result.figures]
    figures = {key: _column(key) for key in (first, *beside, "val_loss", "train_loss")}
    columns = {"rank": "d"} | {_short(key): "" for key in result.ranking[0].settings}
    for key, (heading, form) in figures.items():
        columns |= {heading: form} | ({"deviation": "#.2g"} if key == first else {})
    rows = [
        (
            place if rank.counted else None,
            *itertools.starmap(_shown, rank.settings.items()),
            *(rank.means[first], rank.deviations[first]),
            *(rank.means[key] for key in figures if key != first),
            f"{rank.counted} of {len(rank.members)}"
            + (f", {rank.diverged} diverged" if rank.diverged else ""),
        )
        for place, rank in enumerate(result.ranking, start=1)
    ]
    note = "At each member's best epoch: the mean and standard deviation over seeds and folds."
    if not all(rank.counted for rank in result.ranking):
        note += " Settings have a rank once one of their members has finished."
    if result.tables:
        note += " A loss is the mean squared error, in the target's units."
    return Table("ranking", "Ranking", columns | {"members": ""}, rows, note)


def _members(result: SweepResult) -> Table:
    columns = {"member": "d"} | {_short(key): "" for key in result.members[0].settings}
    columns |= {"status": "", "best epoch": "d"} | dict(map(_column, figures := result.figures))
    rows = [
        (
            *(one.member, *itertools.starmap(_shown, one.settings.items()), one.status),
            *(one.best_epoch, *(getattr(one, key) for key in figures)),
        )
        for one in result.members
    ]
    return Table("members", "Members", columns, rows)


def _figure(result: SweepResult, key: str) -> Figure | None:
    series = []
    for rank, colour in zip(result.ranking, COLOURS, strict=False):
        sound = [n for n in rank.members if result.members[n].status != "diverged"]
        curves = [curve for n in sound if (curve := result.curves[n].get(key))]
        epochs = [[v for v in values if v is not None] for values in itertools.zip_longest(*curves)]
        stride = 1 + len(epochs) // _MOST_POINTS
        x = [number for number in range(1, len(epochs) + 1, stride) if epochs[number - 1]]
        if x:
            y = [statistics.fmean(epochs[number - 1]) for number in x]
            series.append(Series(_label(rank.settings) or "all members", "line", colour, x, y))
    title, unit = _FIGURES[key]
    note = f"The best {len(COLOURS)} settings. " if len(result.ranking) > len(COLOURS) else ""
    note += "Each line is the mean of its members that reached that epoch and did not diverge."
    key = key.replace("_", "-")
    if not series:
        return None
    return Figure(key, title, "epoch", unit, series, (), (), result.tables, note, linear_x=True)
