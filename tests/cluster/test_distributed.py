"""Two processes that do not compile the same programs, behind a proxy that is dead."""

import subprocess
import sys

from tests.training.small import on_cpus
from tests.training.test_processes import free_address

# With shared autotuning, whoever compiles waits for the share of one that does not. That wait is in
# the GPU's compiler, so XLA's own dump of its options must show that no compilation would have it.
UNEVEN = """
import filelock, jax, numpy as np
from jax.experimental.multihost_utils import process_allgather
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.errors import RunError
from resnet_jax.gpu.compiler import enable_compile_cache

def busy(*_, **__):
    raise filelock.Timeout("cache")

def meet(case):
    jax.clear_caches()
    print(case, process_allgather(np.float32(cluster.rank)).tolist(), flush=True)

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
with Cluster(PreemptionHandler(lambda message, _: print(message, flush=True)), 30) as cluster:
    enable_compile_cache()
    meet("cold")
    jax.monitoring.register_event_listener(lambda event, **_: print(event, flush=True))
    meet("hit")  # only the first process has written to its cache
    filelock.FileLock.acquire = busy
    meet("locked")
    cluster.barrier()  # or the error could end the first before it has printed
    if cluster.rank:
        raise RunError("Out of memory")
    meet("alone")
"""


def test_none_waits_for_a_peer_with_a_cache_hit_a_locked_cache_or_no_memory(tmp_path, capfd):
    address, dead_proxy, both = free_address(), free_address(), []
    for rank in "01":
        env = on_cpus(1) | {"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": rank}
        env |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
        env |= {"RESNET_JAX_CACHE": str(tmp_path / f"cache{rank}")}
        env |= dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), f"http://{dead_proxy}")
        env |= {"no_proxy": "", "no_grpc_proxy": ""}
        env |= {"XLA_FLAGS": f"--xla_dump_to={tmp_path / rank}"}
        both.append(subprocess.Popen([sys.executable, "-c", UNEVEN], env=env, stdout=-1, text=True))
    try:
        said = [process.communicate(timeout=90)[0] for process in both]
    finally:
        for process in both:
            process.kill()
    assert [process.returncode for process in both] == [1, 1]
    for case in ("cold", "hit", "locked"):
        assert all(f"{case} [0.0, 1.0]" in text for text in said)
    assert ["cache_hits" in text for text in said] == [True, False]
    assert "Out of memory" in said[0]
    assert "proxy" not in capfd.readouterr().err
    dumps = [[p.read_text() for p in (tmp_path / r).glob("*.debug_options")] for r in "01"]
    assert all(dumps)
    assert all("xla_gpu_shard_autotuning: false" in text for text in dumps[0] + dumps[1])
