"""The processes of one run, side by side, and the one that the others wait for."""

from collections.abc import Sequence
from dataclasses import dataclass

from resnet_jax.profiling import idle
from resnet_jax.profiling.devices import Device

_ALIKE = 0.9
_STARVED = 0.8


@dataclass(frozen=True)
class Rank:
    name: str
    trace: str
    steps: int
    device: Device | None
    """Its least busy one."""

    @property
    def own_ms(self) -> float:
        """The span, less the collectives that nothing overlaps: in those it waits for others."""
        device = self.device
        return device.kernel_span_ms - device.idle_ms[idle.COMMUNICATION] if device else 0


def slowest(ranks: Sequence[Rank]) -> Rank:
    """The one that takes longest on its own. Of those that take about as long, a starved one."""
    per_step = all(rank.steps for rank in ranks)

    def own_ms(rank: Rank) -> float:
        return rank.own_ms / (rank.steps if per_step else 1)

    def computing(rank: Rank) -> float:
        return rank.device.compute_ms / max(rank.own_ms, 1e-9) if rank.device else 1

    longest = max(ranks, key=own_ms)
    idlest = min((r for r in ranks if own_ms(r) >= _ALIKE * own_ms(longest)), key=computing)
    return idlest if computing(idlest) < _STARVED * computing(longest) else longest
