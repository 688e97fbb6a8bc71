"""The power that cards draw while they are timed."""

import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

Readers = Mapping[str, Callable[[], Any]]

_INTERVAL_SECONDS = 0.1


class PowerMeter:
    """Samples from a thread. It reads one sensor, so as not to hold up the launches."""

    def __init__(self, cards: Sequence[Readers]) -> None:
        self._cards, self._done = cards, threading.Event()
        self._samples: list[float] = []
        self._thread = threading.Thread(target=self._watch, name="power", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    @property
    def watts(self) -> float | None:
        """Over the second half of the time, since a card reports the mean of its last second."""
        late = self._samples[len(self._samples) // 2 :]
        return statistics.fmean(late) if late else None

    def sample(self) -> bool:
        """False if any card cannot be read: part of the sum would pass for all of it."""
        try:
            self._samples.append(sum(float(card["power_w"]()) for card in self._cards))
        except Exception:  # how a refusal is raised varies by card, driver and container
            self._samples.clear()
            return False
        return True

    def _watch(self) -> None:
        while self._cards and not self._done.wait(_INTERVAL_SECONDS) and self.sample():
            pass
