"""Moving batches to the devices ahead of the step that needs them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, Self

from jax import Array
from jax.sharding import Sharding

from input_pipeline.loader import Batch
from resnet_jax.gpu.devices import put
from resnet_jax.gpu.tracing import annotate

_AHEAD = 3
_POLL_SECONDS = 0.001
_WAITING_POLL_SECONDS = 0.25

DeviceBatch = tuple[Array, Array]


class Prefetcher:
    """Keeps a few batches on the devices, and counts the time for which they were without work.

    `while_waiting` is called a few times a second during a long wait, and may end it by raising.

    Loading starts at once, but nothing goes to the devices until a batch is asked for. One that
    arrived while the compiler tunes would lie amid its buffers, and cut the free memory in two.
    """

    def __init__(
        self,
        batches: Iterator[Batch],
        sharding: Sharding,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self.data_wait_seconds, self._while_waiting = 0.0, while_waiting
        self._batches, self._sharding = batches, sharding
        self._asked = threading.Event()
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._pending = deque(self._thread.submit(self._transfer) for _ in range(_AHEAD))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._asked.set()
        self._thread.shutdown()

    def next(self, latest_result: Any = None) -> DeviceBatch:
        """The next images and labels. `latest_result` is an output of the last step dispatched.

        The host runs ahead of the devices, so its own waiting costs nothing until that is ready.
        """
        self._asked.set()
        future = self._pending.popleft()
        self._pending.append(self._thread.submit(self._transfer))
        while not future.done():
            if latest_result is None or latest_result.is_ready():
                start = time.perf_counter()
                futures.wait([future], _WAITING_POLL_SECONDS)
                self.data_wait_seconds += time.perf_counter() - start
                self._while_waiting()
            else:
                futures.wait([future], _POLL_SECONDS)
        return future.result()

    def _transfer(self) -> DeviceBatch:
        batch = next(self._batches)
        self._asked.wait()
        with annotate("transfer"):
            return put(tuple(batch), self._sharding)
