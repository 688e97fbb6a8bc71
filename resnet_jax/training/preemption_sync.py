"""Deciding to stop or to save at the same step in every process."""

import itertools
from collections import deque

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet_jax.gpu.devices import DATA_AXIS, put


class PreemptionSync:
    """A vote is a tiny all-reduce in the devices' queue, so each is counted `lead` votes later."""

    def __init__(self, mesh: Mesh, lead: int) -> None:
        self._alone, self._lead = len(mesh.local_devices) == mesh.size, lead
        self._pending: deque[Array] = deque()
        if self._alone:
            return
        split = NamedSharding(mesh, PartitionSpec(DATA_AXIS))
        self._papers = {
            vote: put(np.array([vote] * len(mesh.local_devices), np.int32), split)
            for vote in itertools.product((False, True), repeat=2)
        }
        whole = NamedSharding(mesh, PartitionSpec())
        self._count = jax.jit(lambda votes: votes.max(axis=0), out_shardings=whole)
        self._count(self._papers[False, False]).block_until_ready()

    def vote(self, stop: bool, save: bool) -> tuple[bool, bool]:
        """Whether any process wants to stop, and to save. All must call this equally often."""
        if self._alone:
            return stop, save
        self._pending.append(self._count(self._papers[stop, save]))
        self._pending[-1].copy_to_host_async()
        if len(self._pending) <= self._lead:
            return False, False
        stop, save = np.asarray(self._pending.popleft()).astype(bool).tolist()
        return stop, save
