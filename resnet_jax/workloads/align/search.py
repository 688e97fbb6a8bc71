"""From sequences in host memory to their sites there, with the queries shared among the devices."""

import concurrent.futures
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from input_pipeline.resources import usable_cpus
from resnet_jax.workloads.align import packing
from resnet_jax.workloads.align.fasta import Record
from resnet_jax.workloads.align.scan import Scanner


class Search:
    """Call it for each batch of targets. Nothing is prepared beforehand, where it is not timed."""

    def __init__(self, queries: Sequence[Record], scanner: Scanner, devices: Sequence[Any]) -> None:
        self._scanner, self._devices = scanner, devices
        self._lengths = np.array([len(query.bases) for query in queries])
        self._bases = [query.bases for query in queries]

    def __call__(self, targets: list[Record]) -> tuple[np.ndarray, float]:
        """`packing.sites` by query and diagonal, and the seconds of those that the scan took."""
        batch, found, seconds = packing.join(targets), [], 0.0
        codes = [jax.device_put(batch.codes, device) for device in self._devices]
        waiting = self._waves()
        while waiting:
            wave = waiting.pop()
            length, shares = int(self._lengths[wave[0]]), self._shares(wave, len(self._devices))
            profiles = [
                jax.device_put(packing.profiles([self._bases[n] for n in share]), device)
                for share, device in zip(shares, self._devices, strict=False)
            ]
            jax.block_until_ready((codes, profiles))
            start = time.perf_counter()
            started = [
                self._scanner.start(length, *both) for both in zip(profiles, codes, strict=False)
            ]
            jax.block_until_ready(started)
            seconds += time.perf_counter() - start
            for share, one in zip(shares, started, strict=True):
                if ends := self._scanner.fetch(one):
                    found.append((*ends, share, batch))
                else:
                    waiting += self._shares(share, 2)
        with concurrent.futures.ThreadPoolExecutor(usable_cpus()) as pool:
            sites = np.concatenate(list(pool.map(lambda one: packing.sites(*one), found)))
        return sites[np.argsort(sites[:, 0], kind="stable")], seconds

    def _waves(self) -> list[np.ndarray]:
        """Queries of one length, as many as all the devices take at once."""
        most = self._scanner.most_queries * len(self._devices)
        alike = (np.flatnonzero(self._lengths == length) for length in np.unique(self._lengths))
        return [wave for group in alike for wave in self._shares(group, -(-len(group) // most))]

    @staticmethod
    def _shares(queries: np.ndarray, most: int) -> list[np.ndarray]:
        return np.array_split(queries, min(most, len(queries)))
