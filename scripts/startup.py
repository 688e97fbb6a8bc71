"""Time `train` from launch to the end of its first step, with empty caches and then warm ones.

    python scripts/startup.py --config imagenet --data DIR

Each start is a new process with a new work folder. The system's page cache is left as it is.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_LAUNCHED = "RESNET_JAX_LAUNCHED"
_WARM_STARTS = 2


def first_step() -> None:
    """The train command, cut off once one step has run."""
    from resnet_jax.main import launch
    from resnet_jax.training import command

    def run(args: Any, run: Any = command.run) -> int:
        from resnet_jax.training.compile import CompiledStep  # no sooner than the command does

        def once(*arguments: Any, call: Any = CompiledStep.__call__) -> Any:
            call(*arguments).step.block_until_ready()
            print(f"{time.time() - float(os.environ[_LAUNCHED]):.1f}", flush=True)
            os._exit(0)

        CompiledStep.__call__ = once  # type: ignore[method-assign,assignment]
        return run(args)

    command.run = run
    sys.exit(launch(["train", *sys.argv[1:]]))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for start in range(1 + _WARM_STARTS):
            workdir = Path(scratch, f"run{start}")
            own = {"RESNET_JAX_CACHE": f"{scratch}/cache", _LAUNCHED: str(time.time())}
            command = [sys.executable, __file__, *sys.argv[1:], "--workdir", str(workdir)]
            done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            print(f"{'Warm' if start else 'Empty'} caches: {float(done.stdout.split()[-1])} s")


if __name__ == "__main__":
    first_step() if _LAUNCHED in os.environ else main()
