"""What `evaluate` found."""

from typing import TYPE_CHECKING

from resnet_jax.report.document import Document, Table

if TYPE_CHECKING:
    from resnet_jax.inference.evaluate import Evaluation


def evaluation_document(record: "Evaluation", weights: str) -> Document:
    verdict = f"Top-1 {record.top1:.2%}, top-5 {record.top5:.2%} and loss {record.loss:.4f}"
    verdicts = [f"{verdict} on {record.images:,} images."]
    if record.unreadable:
        verdicts.append(f"Left out, as they cannot be read: {len(record.unreadable):,} more.")
    facts = [f"Scored: {record.split}.", f"Preprocessing: {record.preprocessing}."]
    if len(record.classes) < record.model_classes:
        facts.append(
            f"The data has {len(record.classes):,} of the model's {record.model_classes:,} "
            "classes. Choosing any of the others counts as wrong."
        )
    renamed = any(score.label != score.name for score in record.classes)
    columns = {"class": "", **({"label": ""} if renamed else {}), "images": ",", "top-1": ".1%"}
    rows = [(c.name, *([c.label] if renamed else []), c.images, c.top1) for c in record.classes]
    tables = [Table("classes", "Accuracy by class, the weakest first", columns, rows)]
    if record.confused:
        columns = {"class": "", "taken for": "", "images": ",", "of the class": ".1%"}
        rows = [(c.true, c.predicted, c.images, c.share) for c in record.confused]
        tables.append(Table("confused", "The most confused pairs", columns, rows))
    return Document(f"Evaluation of {weights}", verdicts, facts, tables=tables)
