"""One pass over a split on all cores, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from input_pipeline.resources import usable_cpus

T = TypeVar("T")
_CHUNK = 32  # items a task: a task costs more than decoding a small image


def in_order(work: Callable[[int], T], count: int, workers: int = 0) -> Iterator[T]:
    """`work(0)` to `work(count - 1)`."""
    workers = workers or usable_cpus()

    def chunk(start: int) -> list[T]:
        return [work(index) for index in range(start, min(start + _CHUNK, count))]

    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[list[T]]] = deque()
    try:
        for start in range(0, count, _CHUNK):
            pending.append(pool.submit(chunk, start))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
