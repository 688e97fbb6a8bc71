"""From a config and a grid to the members of a sweep, and which of them can share a program."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from resnet_jax.config import Config, check, override, settings
from resnet_jax.errors import InputError
from resnet_jax.networks import takes_tables

MOST_MEMBERS = 16_384
STRATEGIES = ("loop", "vectorised", "processes")

HYPERPARAMETERS = tuple(
    f"optimizer.{name}"
    for name in ("lr", "momentum", "weight_decay", "warmup_epochs", "lr_batch_size", "schedule")
)
"""These are arguments of the compiled step."""
OF_THE_HOST = (
    "name",
    "workdir",
    "time_budget_seconds",
    "checkpoint.",
    "cluster.",
    "log.",
    "trace.",
)
_OF_THE_SWEEP = (*OF_THE_HOST, "memory.limit_gib")
_NOT_COMPILED = (*HYPERPARAMETERS, *OF_THE_HOST, "seed", "epochs", "early_stopping.", "data.")
_DECIDED_BY = {
    **{f"model.{name}": "model.build" for name in ("stem", "width", "depth")},
    **{f"optimizer.{name}": "optimizer.build" for name in ("momentum", "weight_decay")},
}
"""Settings of our own parts, in whose place a user's part has its own."""


@dataclass(frozen=True)
class Member:
    number: int
    config: Config


class Part(NamedTuple):
    """One job's share of a sweep."""

    number: int = 1
    of: int = 1

    def share(self, members: list[Member]) -> list[Member]:
        start, stop = (len(members) * n // self.of for n in (self.number - 1, self.number))
        return members[start:stop]


@dataclass(frozen=True)
class Options:
    """How to run a sweep. Its part, chunk and strategy change no member's result."""

    fresh: bool = False
    accept_changes: bool = False
    part: Part = Part()
    chunk: int | None = None
    """The most members at once. By default, as many as fit."""
    strategy: str = "auto"
    """For images."""


def expand(config: Config, over: Mapping[str, Sequence[Any]], seeds: int = 1) -> list[Member]:
    """Every combination, and of each every fold and seed."""
    if fixed := [key for key in over if key.startswith(_OF_THE_SWEEP)]:
        raise InputError(f"{fixed[0]} is the same for a whole sweep. Give it with --set.")
    if "seed" in over and seeds > 1:
        raise InputError("Give the seeds with --seeds or with --over seed=..., not both.")
    tables = takes_tables(config.model.name)
    _require_few(math.prod(map(len, over.values())) * seeds)

    configs: list[Config] = []
    for values in itertools.product(*over.values()):
        check(point := override(config, dict(zip(over, values, strict=True))))
        if takes_tables(point.model.name) != tables:
            raise InputError("One sweep cannot hold both mlp and image networks.")
        folds = [point.data.fold]
        if point.data.folds and point.data.fold is None:
            folds = list(range(point.data.folds))
        _require_few(len(configs) + len(folds) * seeds)
        for fold, seed in itertools.product(folds, range(point.seed, point.seed + seeds)):
            configs.append(override(point, {"data.fold": fold, "seed": seed}))
        check(configs[-1])
    for key in over:
        if (part := _DECIDED_BY.get(key)) and all(part in one.custom_parts for one in configs):
            raise InputError(f"{key} does not reach the recipe's {part}, so it cannot be swept.")
    if len({tuple(settings(one).values()) for one in configs}) < len(configs):
        raise InputError("--over gives one value twice, so two members would be the same.")
    return [Member(number, one) for number, one in enumerate(configs)]


def program_of(config: Config, also: Collection[str] = ()) -> tuple[Any, ...]:
    """The settings and the code in which members must agree to share a compiled step."""
    pairs = settings(config).items()
    compiled = (value for key, value in pairs if key in also or not key.startswith(_NOT_COMPILED))
    return (*compiled, *map(id, (config.model.build, config.optimizer.build, config.loss)))


def _require_few(count: int) -> None:
    if count > MOST_MEMBERS:
        raise InputError(f"This sweep has over {MOST_MEMBERS:,} members, the limit. Divide it.")
