import subprocess
import sys

PROGRAM = """
import jax, os, pathlib
from resnet_jax.gpu.compiler import enable_compile_cache

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
folder = pathlib.Path(os.environ["RESNET_JAX_CACHE"], "compiled")
folder.mkdir()
(folder / "jit_killed-0-cache").write_bytes(b"x")  # with no time of access beside it
enable_compile_cache()

def triple(x):
    return 3 * x

jax.jit(triple)(2)
(entry,) = folder.glob("jit_triple-*-cache")
whole = entry.stat().st_size
for size in (0, whole // 2):
    os.truncate(entry, size)
    jax.clear_caches()
    assert jax.jit(triple)(2) == 6
    assert entry.stat().st_size > 0.9 * whole
"""


def test_an_entry_that_was_cut_off_is_written_anew(tmp_path, monkeypatch):
    """In a process of its own, since JAX takes a cache's folder only once."""
    monkeypatch.setenv("RESNET_JAX_CACHE", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", PROGRAM], check=True)
