"""Calls of one function, each in a process of its own, that share the card.

This module is also those processes' program. The two sides exchange JSON files.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from resnet_jax import console, errors
from resnet_jax.benchmark.faults import summarise
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.gpu import cpu_fallback

_SHARE_OF_THE_CARD = 0.75
"""For all allocators together. Each process's libraries need room beside them."""
_POLL_SECONDS = 0.02


def in_processes(
    function: Callable[..., Any], calls: Sequence[dict[str, Any]], stop: PreemptionHandler
) -> list[Any]:
    """The results of `function(**call)`. If one fails, the others are asked to save and stop.

    The caller must not have started JAX on a GPU, whose memory it would hold.
    """
    env = dict(os.environ)
    if len(calls) > 1:
        env.pop("XLA_CLIENT_MEM_FRACTION", None)
        env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(_SHARE_OF_THE_CARD / len(calls))
    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        places = [Path(folder, str(number)) for number in range(len(calls))]
        for place, call in zip(places, calls, strict=True):
            place.mkdir()
            request = [function.__module__, function.__name__, call]
            (place / "request").write_text(json.dumps(request))
        workers = [
            # Standard output is for our JSON alone, whatever a library prints.
            subprocess.Popen([sys.executable, "-m", __name__, place], stdin=-1, stdout=2, env=env)
            for place in places
        ]
        try:
            while None in (statuses := [worker.poll() for worker in workers]):
                if stop.reason() or any(statuses):
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            for worker in workers:
                assert worker.stdin
                worker.stdin.close()
            statuses = [worker.wait() for worker in workers]
        replies = [json.loads(p.read_text()) for place in places for p in place.glob("reply")]
    for reply in replies:
        if "error" in reply:
            raise errors.RunError(reply["error"])
    if len(replies) == len(calls):
        return [reply["result"] for reply in replies]
    crashed = [status for status in statuses if status not in (0, errors.Interrupted.exit_status)]
    if crashed and not stop.reason():
        hint = " The system may have run out of memory." * (crashed[0] == -signal.SIGKILL)
        raise errors.RunError(f"A process of the sweep ended with status {crashed[0]}.{hint}")
    raise stop.error()


def meet_the_others() -> None:
    """In a worker: wait until every process of the same call has come here."""
    place = Path(sys.argv[1])
    (place / "ready").touch()
    while not all((other / "ready").exists() for other in place.parent.iterdir()):
        time.sleep(_POLL_SECONDS)


def _stop_with_the_parent() -> None:
    """It closes the pipe to ask for a stop, and so does its death."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGUSR1)


def _serve(place: Path) -> int:
    (stop := PreemptionHandler(lambda message, status: None)).watch()
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    console.outlive_the_log()
    console.show_log_messages()
    cpu_fallback.hide_missing_driver()
    module, name, call = json.loads((place / "request").read_text())
    try:
        reply = {"result": getattr(importlib.import_module(module), name)(**call)}
    except errors.Interrupted as error:
        stop.settle(error.exit_status)
        return error.exit_status
    except errors.Error as error:
        reply = {"error": str(error)}
    except Exception as error:
        reply = {"error": summarise(error)}
    (place / "partial").write_text(json.dumps(reply))
    (place / "partial").rename(place / "reply")
    stop.settle(status := int("error" in reply))
    return status


if __name__ == "__main__":
    sys.exit(_serve(Path(sys.argv[1])))
