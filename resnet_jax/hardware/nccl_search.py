"""Which of NCCL's algorithms and protocols gives the fastest all-reduce here.

NCCL reads its variables once, so each choice needs new processes: every process of the command
starts one, and those meet on a port of their own.
"""

import logging
import os
import socket
import tempfile
from collections.abc import Sequence

import jax

from resnet_jax import jax_internals
from resnet_jax.cluster import preemption
from resnet_jax.cluster.child import Child, ChildDied
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu.devices import data_mesh, is_cuda
from resnet_jax.hardware.collectives import ALL_REDUCE, measure_collective
from resnet_jax.hardware.plan import plan_for
from resnet_jax.hardware.record import Collective, NcclTrial

MIN_GAIN = 0.05

_VARIABLES = ("NCCL_ALGO", "NCCL_PROTO")
_TIMEOUT_SECONDS = 180

log = logging.getLogger(__name__)


def choices(*, nvswitch: bool, several_processes: bool) -> list[dict[str, str]]:
    """NCCL's own choice comes first. The others name all-reduce: all-gather has no tree.

    LL128 is left to NCCL, since forcing it on links that do not support it corrupts data.
    """
    pairs = [(a, p) for a in ("Ring", "Tree") for p in ("LL", "Simple")]
    if nvswitch:
        pairs.append(("NVLS", "Simple"))
    if nvswitch and several_processes:
        pairs.append(("NVLSTree", "Simple"))
    scoped = [{"NCCL_ALGO": f"allreduce:{a}", "NCCL_PROTO": f"allreduce:{p}"} for a, p in pairs]
    return [{}, *scoped]


def search(cluster: Cluster, sizes: Sequence[int]) -> list[NcclTrial]:
    device = jax.local_devices()[0]
    hopper = is_cuda(device) and float(device.compute_capability) >= 9
    trials = []
    for settings in cluster.share(choices(nvswitch=hopper, several_processes=cluster.size > 1)):
        if cluster.leads:
            log.info(f"Trying {describe(settings)}...")
        trials.append(run_trial(cluster, settings, sizes))
    return trials


def describe(settings: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items()) or "NCCL's own choice"


def best_settings(trials: Sequence[NcclTrial]) -> dict[str, str] | None:
    """By the largest message. A choice must beat NCCL's own by `MIN_GAIN`, and by the noise."""
    sound = [t for t in trials if t.results and not any(r.wrong_values for r in t.results)]
    if not sound:
        return None
    best = max(sound, key=lambda t: (t.results[-1].bytes, t.results[-1].bus_gb_per_second))
    own = next((trial.results[-1] for trial in sound if not trial.settings), None)
    if own and own.bytes == best.results[-1].bytes:
        margin = max(MIN_GAIN, own.spread, best.results[-1].spread)
        if best.results[-1].bus_gb_per_second <= (1 + margin) * own.bus_gb_per_second:
            return {}
    return best.settings


def run_trial(cluster: Cluster, settings: dict[str, str], sizes: Sequence[int]) -> NcclTrial:
    """A choice that the machine cannot run may fail or hang, and takes only its processes along."""
    env: dict[str, str | None] = dict.fromkeys(_VARIABLES)
    env |= settings | _meeting(cluster) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryFile() as output:
        try:
            with Child(env, output=output) as child:
                child.submit(_trial, sizes)
                return NcclTrial(settings, child.result(_TIMEOUT_SECONDS))
        except TimeoutError:
            return NcclTrial(settings, error=f"no answer in {_TIMEOUT_SECONDS} s")
        except (InputError, RunError) as error:
            output.seek(0)
            said = output.read().decode(errors="replace").strip()[-300:]
            # Not the record: NCCL's messages name hosts.
            log.warning(f"{describe(settings)} failed: {error} {said}")
            status = error.status if isinstance(error, ChildDied) else error.exit_status
            return NcclTrial(settings, error=f"ended with status {status}")


def _meeting(cluster: Cluster) -> dict[str, str]:
    if cluster.size == 1:
        return {}
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = cluster.share(probe.getsockname()[1])
    cluster.barrier()

    def moved(address: str) -> str:
        return f"{address.rpartition(':')[0]}:{port}"

    env = {
        "JAX_COORDINATOR_ADDRESS": moved(jax_internals.coordinator_address()),
        "JAX_NUM_PROCESSES": str(cluster.size),
        "JAX_PROCESS_ID": str(cluster.rank),
    }
    if bound := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        env["JAX_COORDINATOR_BIND_ADDRESS"] = moved(bound)
    if cluster.task.gpus:
        env["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, cluster.task.gpus))
    return env


def _trial(sizes: Sequence[int]) -> list[Collective]:
    with Cluster(preemption.current(), _TIMEOUT_SECONDS // 2) as cluster:
        mesh, plan = data_mesh(batch_size=0), plan_for(jax.local_devices()[0])
        return measure_collective(mesh, ALL_REDUCE, sizes, plan, cluster.share)
