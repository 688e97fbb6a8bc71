"""A sweep's results, merged from all its parts: every member, and a ranking of the settings."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resnet_jax.errors import InputError
from resnet_jax.storage import paths, store
from resnet_jax.sweep import records
from resnet_jax.sweep.records import Choice, MemberHistory
from resnet_jax.text import csv_text, first_few
from resnet_jax.training.history import CRITERIA

FIGURES = {
    "train_loss": "train loss",
    "val_loss": "val loss",
    "val_acc": "top-1 %",
    "val_balanced_accuracy": "balanced accuracy %",
    "val_macro_f1": "macro F1 %",
    "val_auc": "AUC %",
    "val_mae": "MAE",
    "val_r2": "R2",
}
"""A member's columns of `training_log.csv`, and their headings."""
_REPEATS = ("seed", "data.fold")


@dataclass(frozen=True)
class MemberResult:
    member: int
    settings: dict[str, Any]
    status: str
    """`done`, `stopped early`, `diverged` or `unfinished`."""
    epochs: int
    best_epoch: int | None
    train_loss: float | None
    """At the best epoch, like the rest."""
    val_loss: float | None
    val_acc: float | None
    val_balanced_accuracy: float | None = None
    val_macro_f1: float | None = None
    val_auc: float | None = None
    val_mae: float | None = None
    val_r2: float | None = None

    @property
    def counts(self) -> bool:
        return self.status in ("done", "stopped early")


@dataclass(frozen=True)
class Rank:
    """Members that differ only in seed and fold. The means are of those that count."""

    settings: dict[str, Any]
    members: list[int]
    counted: int
    diverged: int
    means: dict[str, float | None]
    deviations: dict[str, float | None]


@dataclass(frozen=True)
class SweepResult:
    workdir: str
    tables: bool
    members: list[MemberResult]
    ranking: list[Rank]
    best_member: int | None
    strategies: list[Choice]
    curves: dict[int, dict[str, list[float | None]]] = field(repr=False)
    format_version: int = records.FORMAT_VERSION
    best_by: str = "loss"
    """What the ranking and the best member go by."""

    @property
    def figures(self) -> list[str]:
        """Both losses, and the other `FIGURES` that any member has."""
        known = {name for m in self.members for name in FIGURES if getattr(m, name) is not None}
        return [name for name in FIGURES if name in known or name.endswith("_loss")]

    def member(self, number: int | None) -> MemberResult:
        """That one, or else the best. It has weights."""
        if number is None and (number := self.best_member) is None:
            raise InputError(
                f"No member in {self.workdir} has finished an epoch and stayed finite."
            )
        if not 0 <= number < len(self.members):
            raise InputError(f"--member is {number}, but must be 0 to {len(self.members) - 1}.")
        if not (one := self.members[number]).best_epoch:
            why = "diverged in" if one.status == "diverged" else "has not finished"
            raise InputError(f"Member {number} has no weights: it {why} its first epoch.")
        return one


def read_whole_results(workdir: Path) -> SweepResult:
    """A sweep on tables keeps its scores in its saves, so a damaged one may hold any figure."""
    if damaged := store.damaged(workdir.glob(f"{records.PARTS}/*/{records.STATES}")):
        raise InputError(
            f"{first_few(damaged, 3, ' ')} No score is taken from a damaged save. Run the "
            "sweep's own command, which trains its members anew, or move the save away."
        )
    return read_results(workdir)


def read_results(workdir: Path) -> SweepResult:
    plan, saved = records.read_plan(workdir), records.read_saved(workdir)
    scores = [saved[n].score if n in saved else MemberHistory(n) for n in range(len(plan.members))]
    members = [_member(score, plan) for score in scores]
    alike = defaultdict(list)
    for member in members:
        alike[tuple(p for p in member.settings.items() if p[0] not in _REPEATS)].append(member)
    ranking = [_rank(dict(settings), group) for settings, group in alike.items()]
    sound = [member for member in members if member.best_epoch and member.status != "diverged"]
    best_by = _common_rule([scores[member.member] for member in sound])

    def badness(figures: Mapping[str, Any]) -> tuple[float, ...]:
        return tuple(-CRITERIA[rule].merit(figures) for rule in (best_by, "loss"))

    def place(rank: Rank) -> tuple[Any, ...]:
        """Settings without a mean yet go by their best member so far."""
        so_far = min(badness(vars(members[number])) for number in rank.members)
        return rank.diverged > 0, badness(rank.means), so_far

    ranking.sort(key=place)
    best = min(sound, key=lambda member: badness(vars(member))).member if sound else None
    choices = records.read_choices(sorted(workdir.glob(f"{records.PARTS}/*/")))
    curves = {score.member: score.curves for score in scores}
    return SweepResult(
        str(workdir), plan.tables, members, ranking, best, choices, curves, best_by=best_by
    )


def merge(workdir: Path) -> SweepResult:
    """Write `results.csv`. Of parts that end together, each writes until nothing has changed."""
    written = None
    while (text := _csv(result := read_results(workdir))) != written:
        paths.write_text(workdir / records.RESULTS, written := text)
    return result


def _member(score: MemberHistory, plan: records.SweepPlan) -> MemberResult:
    def at_best(name: str) -> float | None:
        curve = score.curves.get(name, [])
        return curve[score.best_epoch - 1] if 0 < score.best_epoch <= len(curve) else None

    over = score.is_over(plan.settings(score.member)["epochs"])
    return MemberResult(
        score.member,
        plan.members[score.member].settings,
        score.ended or ("done" if over else "unfinished"),
        score.epochs,
        score.best_epoch or None,
        *map(at_best, FIGURES),
    )


def _rank(settings: dict[str, Any], members: list[MemberResult]) -> Rank:
    counted = [vars(member) for member in members if member.counts]
    values = {
        name: [member[name] for member in counted if member[name] is not None] for name in FIGURES
    }
    return Rank(
        settings,
        [member.member for member in members],
        len(counted),
        sum(member.status == "diverged" for member in members),
        {name: statistics.fmean(v) if v else None for name, v in values.items()},
        {name: statistics.stdev(v) if len(v) > 1 else None for name, v in values.items()},
    )


def _common_rule(scores: list[MemberHistory]) -> str:
    """The members' own. Where they differ, the first whose figure all of them have."""
    for rule in dict.fromkeys(score.best_by for score in scores):
        if rule in CRITERIA and all(CRITERIA[rule].column in score.curves for score in scores):
            return rule
    return "loss"


def _csv(result: SweepResult) -> str:
    names = ["status", "epochs", "best_epoch", *result.figures]
    rows: list[list[Any]] = [["member", *result.members[0].settings, *names]]
    for one in result.members:
        rows.append([one.member, *one.settings.values(), *(getattr(one, name) for name in names)])
    return csv_text(rows)
