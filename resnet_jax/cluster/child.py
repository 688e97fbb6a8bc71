"""Call a module-level function in a fresh Python process. This module is also its program.

The child has the card, the allocator and the interpreter to itself, and a crash takes nothing else
along. Calls and replies are pickled over a socket that only the two processes hold.
"""

import contextlib
import io
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import connection
from typing import IO, Any, Literal, ParamSpec, Self, TypeVar

from input_pipeline.errors import DataError
from resnet_jax import console, recipes
from resnet_jax.cluster.preemption import SIGNALS, PreemptionHandler
from resnet_jax.config import Config
from resnet_jax.errors import Error, InputError, Interrupted, RunError, summarise

_POLL_SECONDS = 0.05
_SIGNAL_LAG_SECONDS = 1
"""A job's processes are ended one by one. If our own turn comes, the child did not fail."""
_STOPPED = (Interrupted.exit_status, -signal.SIGUSR1)

P = ParamSpec("P")
T = TypeVar("T")
Environment = Mapping[str, str | None]
"""Changes to ours. None unsets a variable."""
OnSignal = Literal["end", "save", "ignore"]


class ChildDied(RunError):
    def __init__(self, status: int) -> None:
        hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
        super().__init__(f"A subprocess ended with status {status}.{hint}")
        self.status = status


class Child:
    """Serves one call at a time until the `with` block ends, and never outlives this process.

    On the job's signals it ends, or lets its `preemption.current()` save first, or ignores them.
    It inherits the descriptors `fds`, and runs under the command `wrapper`. All that it prints goes
    to `output`: by default our standard error, since standard output is for our JSON alone.
    """

    def __init__(
        self,
        env: Environment | None = None,
        *,
        on_signal: OnSignal = "end",
        fds: Sequence[int] = (),
        wrapper: Sequence[str] = (),
        output: int | IO[bytes] = 2,
        log_level: int = logging.WARNING,
    ) -> None:
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(env or {})}
        self._on_signal = on_signal
        self._socket, theirs = connection.Pipe()
        arguments = (str(theirs.fileno()), on_signal, str(log_level))
        # The mask is inherited, so there is no moment at which the new process is unprotected.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS if on_signal == "ignore" else ())
        try:
            self._process = subprocess.Popen(
                [*wrapper, sys.executable, "-P", "-m", __name__, *arguments],
                env={name: value for name, value in variables.items() if value is not None},
                pass_fds=(theirs.fileno(), *fds),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if self._on_signal == "save" or (self._on_signal == "end" and not kind):
                if kind:
                    self.ask_to_stop()
                self.dismiss()
                self._process.wait()  # for its save, or for a wrapper's report
        finally:
            self._process.kill()
            self._process.wait()
            self._socket.close()

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self.submit(function, *args, **kwargs)
        return self.result()

    def submit(self, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
        _Pickler(request := io.BytesIO()).dump((function, args, kwargs))
        self._send(request.getvalue())

    def result(self, timeout_seconds: float | None = None) -> Any:
        """Of the call that was submitted. Raises one of our errors, or `TimeoutError`."""
        if not wait([self], timeout_seconds):
            raise TimeoutError
        try:
            reply = self._socket.recv() if self._socket.poll() else None
        except (EOFError, OSError):
            reply = None
        if reply is None:
            if (status := self._process.wait()) in (-signal.SIGKILL, *(-n for n in SIGNALS)):
                time.sleep(_SIGNAL_LAG_SECONDS)
            raise ChildDied(status)
        value, error = reply
        if error:
            raise error
        return value

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def dismiss(self) -> None:
        """It may end once it has replied."""
        self._send(b"")

    def _send(self, request: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `result` says how it ended
            self._socket.send_bytes(request)


def wait(children: Sequence[Child], timeout_seconds: float | None = None) -> list[Child]:
    """Those that have replied or died, as soon as there is one."""
    start = time.monotonic()
    while True:
        replied = connection.wait([child._socket for child in children], _POLL_SECONDS)
        # A dead child's own children may hold its socket open.
        done = [c for c in children if c._socket in replied or c._process.poll() is not None]
        if done or (timeout_seconds is not None and time.monotonic() - start >= timeout_seconds):
            return done


def call(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    with Child() as child:
        return child.call(function, *args, **kwargs)


def call_together(
    calls: Sequence[Callable[[], T]], stop: PreemptionHandler, env: Environment | None = None
) -> list[T]:
    """Each `functools.partial` in its own child. After a failure or a stop, all save and end."""
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(Child(env, on_signal="save", log_level=logging.INFO)) for _ in calls
        ]
        for child, one in zip(children, calls, strict=True):
            child.submit(one)
            child.dismiss()
        results: dict[Child, T] = {}
        faults: dict[Child, Error] = {}
        while running := [c for c in children if c not in results and c not in faults]:
            if faults or stop.reason():
                for child in running:
                    child.ask_to_stop()
            for child in wait(running, 0):
                try:
                    results[child] = child.result()
                except Error as error:
                    faults[child] = error
    for fault in faults.values():  # a failed save, for one, matters more than the stop
        if isinstance(fault, ChildDied):
            if not stop.reason() and fault.status not in _STOPPED:
                raise fault
        elif not isinstance(fault, Interrupted):
            raise fault
    if faults:
        raise stop.error()
    return [results[child] for child in children]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A user's own parts are often lambdas, so the child runs their recipe again."""
        if isinstance(value, Config):
            return recipes.rebuild, (recipes.describe(value),)
        return NotImplemented


def _reply(request: bytes) -> tuple[Any, Error | None]:
    try:
        function, args, kwargs = pickle.loads(request)
        return function(*args, **kwargs), None
    except (Error, DataError) as error:
        kind = next((k for k in (InputError, Interrupted) if isinstance(error, k)), RunError)
        return None, kind(str(error))
    except Exception as error:
        return None, RunError(summarise(error))


def _end_with_the_parent(socket: connection.Connection, on_signal: str) -> None:
    hang_up = select.poll()
    hang_up.register(socket, select.POLLHUP)
    hang_up.poll()
    os.kill(os.getpid(), signal.SIGUSR1 if on_signal == "save" else signal.SIGKILL)


def _serve(descriptor: str, on_signal: str, log_level: str) -> None:
    stop = PreemptionHandler(lambda message, status: None)  # the parent says why
    if on_signal == "save":
        stop.watch()
    socket = connection.Connection(int(descriptor))
    os.set_inheritable(socket.fileno(), False)
    threading.Thread(target=_end_with_the_parent, args=(socket, on_signal), daemon=True).start()
    console.outlive_the_log()
    console.show_log_messages(int(log_level))
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while request := socket.recv_bytes():
            socket.send(_reply(request))
    if on_signal == "save":
        stop.settle(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
