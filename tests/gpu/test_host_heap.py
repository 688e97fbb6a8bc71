import os
import subprocess
import sys

import pytest

# As XLA does it: a thread takes a large block, fills it and frees it, again and again.
PROGRAM = """
import ctypes, resource, sys, threading
from resnet_jax.gpu import host_heap

host_heap.gpu_is_expected = lambda: sys.argv[1] == "gpu"
host_heap.keep_freed_memory()
host_heap.allow_for(0.5 if sys.argv[1] == "a large step" else 0.01)
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # no huge pages

def steps():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 2**27
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

threading.Thread(target=steps).start()
"""


@pytest.mark.parametrize(
    ("device", "own", "kept"),
    [
        ("cpu", {}, True),
        ("gpu", {}, False),
        ("a large step", {}, False),
        ("cpu", {"MALLOC_ARENA_MAX": "4"}, False),
    ],
)
def test_only_a_cpus_second_step_faults_no_pages(device, own, kept):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    faults = subprocess.check_output([sys.executable, "-c", PROGRAM, device], env=env | own)
    assert (int(faults) < 100) == kept
