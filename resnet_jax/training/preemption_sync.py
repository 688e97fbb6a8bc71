"""Deciding to stop or to save at the same step in every process."""

import itertools
from collections import deque

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.gpu.devices import DATA_AXIS, put


class Preempted(Exception):
    """Leaves an epoch between two steps, or between two batches of its validation."""


class PreemptionSync:
    """A vote is a tiny all-reduce in the devices' queue, so it is counted `delay` votes later."""

    def __init__(self, mesh: Mesh, delay: int, preemption: PreemptionHandler) -> None:
        self._alone, self._delay = len(mesh.local_devices) == mesh.size, delay
        self._preemption = preemption
        self._pending: deque[Array] = deque()
        if self._alone:
            return
        split = NamedSharding(mesh, PartitionSpec(DATA_AXIS))
        self._votes = {
            vote: put(np.array([vote] * len(mesh.local_devices), np.int32), split)
            for vote in itertools.product((False, True), repeat=2)
        }
        whole = NamedSharding(mesh, PartitionSpec())
        self._count = jax.jit(lambda votes: votes.max(axis=0), out_shardings=whole)
        self._count(self._votes[False, False]).block_until_ready()

    def vote(self, *, save: bool) -> tuple[bool, bool]:
        """Whether any process wants to stop, and to save. All must call this equally often."""
        stop = bool(self._preemption.reason())
        if self._alone:
            return stop, save
        self._pending.append(self._count(self._votes[stop, save]))
        self._pending[-1].copy_to_host_async()
        if len(self._pending) <= self._delay:
            return False, False
        stop, save = np.asarray(self._pending.popleft()).astype(bool).tolist()
        return stop, save

    def stop_if_asked(self) -> None:
        if self.vote(save=False)[0]:
            raise Preempted

    def stop_if_alone(self) -> None:
        """With no peer to keep in step with, a stalled file system need not hold up the save."""
        if self._alone and self._preemption.reason():
            raise Preempted
