"""Which of a trace's time stamps can be true. Times are in nanoseconds."""

import numpy as np

_SECOND = 1e9
_FAR_START, _FAR_END = 600 * _SECOND, 3600 * _SECOND  # a collective may hang for half an hour
_FAR_IN_SPANS = 100
_OVERLAP = 100_000  # on an H200, a kernel starts up to 45 µs before the one ahead of it ends


def possible(
    start: np.ndarray, duration: np.ndarray, stream: np.ndarray, zero: float
) -> np.ndarray:
    """A mask. `stream` is negative on the host, and `zero` is the start of an unset stamp."""
    sound = (duration >= 0) & (duration < 2.0**63) & (np.abs(start) < 2.0**63)
    end = start + np.where(sound, duration, 0)
    on_device = stream >= 0
    unset = on_device & (start == zero)
    others = start[sound & on_device & ~unset]
    if len(others) and np.abs(others - zero).min() > _SECOND:
        sound &= ~unset
    sound[sound] = ~_far_from_the_rest(start[sound], end[sound])
    work = np.flatnonzero(sound & on_device)
    work = work[np.lexsort((end[work], start[work], stream[work]))]
    for own in np.split(work, np.flatnonzero(np.diff(stream[work])) + 1):
        sound[own] = ~_overruns(start[own], end[own])
    return sound


def _few(count: int) -> int:
    """More than these are how the program ran, and no slips of the profiler."""
    return max(1, min(count // 10, 5), count // 1000)


def _far_from_the_rest(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    if len(start) < 3:
        return np.zeros(len(start), bool)
    few = _few(len(start))
    first, last = np.sort(start)[few], np.sort(end)[-1 - few]
    reach = _FAR_IN_SPANS * (last - first)
    margin = max(reach, _FAR_START)
    return (start < first - margin) | (start > last + margin) | (end > last + max(reach, _FAR_END))


def _overruns(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Of one stream, in order. It runs one thing at a time, so none outlasts the next two."""
    second_next = np.minimum(np.arange(len(end)) + 2, len(end) - 1)
    found = end > end[second_next] + _OVERLAP
    return found & (found.sum() <= _few(len(end)))
