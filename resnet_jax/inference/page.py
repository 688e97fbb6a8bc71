"""What `evaluate` found."""

import math
from collections.abc import Sequence

import numpy as np

from resnet_jax.inference.evaluation import Evaluation, Mistake
from resnet_jax.inference.intervals import RESAMPLES
from resnet_jax.inference.plots import confusion_matrix, curves, regression_plots
from resnet_jax.report.document import Document, Gallery, Picture, Table
from resnet_jax.text import counted, first_few, shortened, significant

_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced_accuracy": "balanced accuracy",
    "macro_precision": "macro precision",
    "macro_recall": "macro recall",
    "macro_f1": "macro F1",
    "auc": "AUC",
    "average_precision": "mean AP",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
}
_COLUMNS = {
    "images": ("images", ","),
    "recall": ("recall", ".1%"),
    "precision": ("precision", ".1%"),
    "f1": ("F1", ".1%"),
    "auc": ("AUC", ".3f"),
    "average_precision": ("AP", ".3f"),
}


def evaluation_document(
    record: Evaluation, weights: str, thumbnails: Sequence[bytes] = ()
) -> Document:
    """`thumbnails` are those of the mistakes."""
    tables = [_summary(record)]
    if record.task != "regression":
        tables.append(_by_class(record))
    elif len(record.names) > 1:
        columns = {"target": "", "MAE": ".4g", "RMSE": ".4g", "R²": ".3f"}
        each = [record.metrics.each[name].tolist() for name in ("mae", "rmse", "r2")]
        tables.append(
            Table("targets", "By target", columns, list(zip(record.names, *each, strict=True)))
        )
    if record.task == "classes" and (confused := record.confused()):
        columns = {"class": "", "taken for": "", "images": ",", "of the class": ".1%"}
        rows = [(c.true, c.predicted, c.images, c.share) for c in confused]
        tables.append(Table("confused", "The most confused pairs", columns, rows))
    if record.mistakes:
        tables.append(_mistakes(record))
    pictures = [
        Picture(jpeg, _caption(record, m))
        for jpeg, m in zip(thumbnails, record.mistakes, strict=False)
    ]
    order = "error" if record.loss is None else "loss"
    note = f"The largest {order} first. A wrong label in the data shows here too."
    return Document(
        f"Evaluation of {weights}",
        _verdicts(record),
        _facts(record),
        figures=regression_plots(record) if record.task == "regression" else curves(record),
        tables=tables,
        matrices=[confusion_matrix(record)] if record.task == "classes" else [],
        galleries=[Gallery("The worst mistakes", pictures, note)] if pictures else [],
    )


def _title(record: Evaluation, name: str) -> str:
    if record.task == "regression" and len(record.names) > 1:
        return f"mean {_TITLES[name]}"
    return "all labels right" if (record.task, name) == ("multilabel", "top1") else _TITLES[name]


def _figure(record: Evaluation, name: str, *, interval: bool = False) -> str:
    def shown(value: float) -> str:
        if name in ("mae", "rmse"):
            return significant(value)
        return f"{value:.3f}" if name in ("auc", "average_precision", "r2") else f"{value:.2%}"

    text = f"{_title(record, name)} {shown(record.metrics.overall[name])}"
    if interval and (bounds := record.intervals.bounds.get(name)):
        text += f" (95% CI {shown(bounds[0])} to {shown(bounds[1])})"
    return text


def _defined(record: Evaluation) -> list[str]:
    """Of five classes or fewer, the true one is always among the first five."""
    overall = record.metrics.overall
    names = [name for name in _TITLES if not math.isnan(overall.get(name, math.nan))]
    return [name for name in names if name != "top5" or len(record.names) > 5]


def _verdicts(record: Evaluation) -> list[str]:
    """The first figure of each has its interval."""
    if record.task == "classes":
        lines = [["top1", "top5"], ["balanced_accuracy", "macro_f1", "auc"]]
    elif record.task == "multilabel":
        lines = [["macro_f1", "auc"], ["top1", "average_precision"]]
    else:  # errors in different units have no telling mean
        lines = [["mae", "r2"] if len(record.names) == 1 else ["r2"]]
    verdicts: list[str] = []
    for line in lines:
        parts = [_figure(record, n, interval=n == line[0]) for n in line if n in _defined(record)]
        if not verdicts and record.loss is not None:
            parts.append(f"loss {record.loss:.4f}")
        *first, last = parts or [_figure(record, "mae")]
        text = f"{', '.join(first)} and {last}" if first else last
        scored = "" if verdicts else f" on {counted(len(record.true), record.unit)}"
        verdicts.append(f"{text[0].upper()}{text[1:]}{scored}.")
    if record.task == "regression" and len(record.names) > 1:
        errors = zip(record.metrics.each["mae"].tolist(), record.names, strict=True)
        verdicts.append(f"MAE {first_few([f'{significant(e)} for {n}' for e, n in errors], 4)}.")
    if record.unreadable:
        verdicts.append(f"Left out, as they cannot be read: {len(record.unreadable):,} more.")
    return verdicts


def _facts(record: Evaluation) -> list[str]:
    facts, width = [f"Scored: {record.split}."], len(record.names)
    if target := record.conditions.get("target"):
        facts.append(f"Target: {shortened(target, 200)}.")
    if preprocessing := record.conditions.get("preprocessing"):
        facts.append(f"Preprocessing: {preprocessing}.")
    groups = record.intervals.groups
    drawn = f"the {record.unit}s" if groups is None else counted(groups, "whole group")
    if group := record.conditions.get("group"):
        drawn += f" by {group}"
    if record.intervals.bounds:
        facts.append(f"Confidence intervals: a bootstrap of {drawn}, {RESAMPLES:,} times.")
    elif 1 in (groups, len(record.true)):
        facts.append(
            f"There is no confidence interval for one {'group' if groups else record.unit}."
        )
    if record.task == "regression":
        return facts
    present = np.count_nonzero(record.metrics.each["images"])
    if record.task == "multilabel":
        facts.append("A label is predicted where its probability is above 50%.")
        if present < width:
            facts.append(
                f"No image has {width - present:,} of the {width:,} labels, whose F1 counts as 0."
            )
    elif present < width:
        facts.append(
            f"The data has {present:,} of the model's {width:,} classes. Choosing any of the "
            "others counts as wrong, and adds a 0 to the macro averages."
        )
    return facts


def _summary(record: Evaluation) -> Table:
    rows = [
        (
            _title(record, name),
            record.metrics.overall[name],
            *record.intervals.bounds.get(name, (None, None)),
        )
        for name in _defined(record)
    ]
    form = ".4g" if record.task == "regression" else ".4f"
    return Table(
        "metrics", "Overall", {"metric": "", "value": form, "95% from": form, "to": form}, rows
    )


def _by_class(record: Evaluation) -> Table:
    noun, shown = "class" if record.task == "classes" else "label", record.weakest_first()
    renamed = noun == "class" and any(record.labels[n] != record.names[n] for n in shown)
    columns = {noun: "", **({"label": ""} if renamed else {}), **dict(_COLUMNS.values())}
    each = [record.metrics.each[name].tolist() for name in _COLUMNS]
    rows = [
        [record.names[n], *([record.labels[n]] if renamed else [])]
        + [None if math.isnan(values[n]) else values[n] for values in each]
        for n in shown
    ]
    note = "AUC is the area under the ROC curve, and AP the average precision."
    return Table("classes", f"By {noun}, the weakest first", columns, rows, note)


def _mistakes(record: Evaluation) -> Table:
    value = ".6g" if record.task == "regression" else ""
    forms = {"row": "d", "true": value, "predicted": value, "probability": ".1%", "loss": ".3f"}
    columns = {name: (forms | {"error": "+.4g"}).get(name, "") for name in record.mistake_columns}
    return Table("mistakes", "The worst mistakes, as a list", columns, record.mistake_rows())


def _caption(record: Evaluation, mistake: Mistake) -> list[str]:
    true, predicted = (
        (x or "no label") if isinstance(x, str) else significant(x)
        for x in (mistake.true, mistake.predicted)
    )
    sure = f", {mistake.size:.0%}" if record.task == "classes" else ""
    target = [mistake.target] if mistake.target else []
    return [str(mistake.name), *target, f"True: {true}", f"Predicted: {predicted}{sure}"]
