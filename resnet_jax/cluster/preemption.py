"""Being asked to stop, by a signal or by the clock.

Python runs a signal's handler only between two lines of the main thread, which may be inside the
compiler or a collective for minutes. So the command line has a thread watch for signals. It ends
the process at once while there is nothing to save, and otherwise leaves that to the loop.

This module is imported before all others, and must stay quick to import.
"""

import contextlib
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from resnet_jax.errors import Interrupted

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
SECOND_CTRL_C = 130

_MARGIN_SECONDS = 30.0
_TIDY_SECONDS = 2.0
"""Once all is saved, how long a process that was asked to stop may take to end by itself."""
_QUIT_SECONDS = 5.0
_ECHO_SECONDS = 0.02
"""A wrapper such as `timeout` passes on a Ctrl-C that the process has also had itself."""

Report = Callable[[str, int], object]


def _print(message: str, status: int) -> None:
    print(message, file=sys.stderr)


class PreemptionHandler:
    def __init__(self, report: Report = _print) -> None:
        self.outcome = "No step was lost."
        """The sentence that follows the reason."""
        self.advice = "The same command continues the run."
        self.before_quitting: list[Callable[[int, str | None], None]] = []
        """Called, last first, with the status and the message."""
        self._report, self._started, self._deadline = report, time.monotonic(), math.inf
        self._signal: int | None = None
        self._watched, self._quit_after = False, 0.0
        self._status: int | None = None
        self._quitting = threading.Lock()

    def set_limits(self, budget_seconds: float, job_seconds_left: float | None) -> None:
        """Stop early enough to save within the budget, if not 0, and within the job's time."""
        limits = ((self._started, budget_seconds), (time.monotonic(), job_seconds_left))
        for start, seconds in limits:
            if seconds:
                end = start + seconds - min(_MARGIN_SECONDS, seconds / 4)
                self._deadline = min(self._deadline, end)

    def reason(self) -> str | None:
        if self._signal:
            return "Ctrl-C" if self._signal == signal.SIGINT else signal.Signals(self._signal).name
        return "the time limit" if time.monotonic() >= self._deadline else None

    def message(self) -> str:
        reason = self.reason() or "another process of the run"
        return f"Stopped by {reason}. {self.outcome} {self.advice}"

    def error(self) -> BaseException:
        """What to raise once the run is saved. A Python program expects Ctrl-C to look as ever."""
        ctrl_c = self._signal == signal.SIGINT and not self._watched
        return (KeyboardInterrupt if ctrl_c else Interrupted)(self.message())

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """While there is work to lose. Inside, look at `reason` often."""
        borrowed = not self._watched and threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in SIGNALS if borrowed}
        self._quit_after = math.inf
        try:
            yield
        except Interrupted:  # after any other error, status 75 would be a lie
            self._quit_after = time.monotonic() + _TIDY_SECONDS
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = self._signal or number

    def watch(self) -> None:
        """Take over the process's signals for good, as the one handler that `current` gives."""
        global _watching
        _watching, self._watched = self, True
        wakeups, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._watch, args=(wakeups,), name="signals", daemon=True).start()

    def _watch(self, wakeups: int) -> None:
        first_ctrl_c = math.inf
        while True:
            arrived = os.read(wakeups, 64) if select.select([wakeups], [], [], 0.25)[0] else b""
            now = time.monotonic()
            self._signal = self._signal or next((n for n in arrived if n in SIGNALS), None)
            if signal.SIGINT in arrived:
                first_ctrl_c = min(first_ctrl_c, now)
                if now - first_ctrl_c > _ECHO_SECONDS:
                    self.quit(SECOND_CTRL_C, "Stopped without saving, by a second Ctrl-C.")
            if self.reason() and now >= self._quit_after:
                self.quit(Interrupted.exit_status, self.message())

    def settle(self, status: int) -> None:
        """The command has ended and said so. No late signal changes its status."""
        self._status, self._quit_after = status, time.monotonic() + _TIDY_SECONDS
        for number in SIGNALS:  # Python puts the defaults back, as it ends, in place of a handler
            signal.signal(number, signal.SIG_IGN)

    def quit(self, status: int, message: str | None) -> NoReturn:
        """End the process from any thread, without waiting for the others."""
        # Tidying up may hang on a file system or a peer.
        status = status if self._status is None else self._status
        alarm = threading.Timer(
            1 if status == SECOND_CTRL_C else _QUIT_SECONDS, os._exit, (status,)
        )
        with contextlib.suppress(RuntimeError):  # Python is ending already
            alarm.start()
        self._quitting.acquire()
        try:
            if message and self._status is None:
                with contextlib.suppress(OSError):  # the log may be on the disk that is full
                    self._report(message, status)
            for call in self.before_quitting[::-1]:
                call(status, message)
            sys.stdout.flush()
        finally:
            os._exit(status)


_watching: PreemptionHandler | None = None


def current() -> PreemptionHandler:
    """The command line's, or a new one that borrows the signals only while it guards."""
    return _watching or PreemptionHandler()


@contextlib.contextmanager
def signals_interrupt(outcome: str) -> Iterator[None]:
    """For a command with nothing to save: the job's signals raise, as Ctrl-C does."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(f"Stopped by {signal.Signals(number).name}. {outcome}")

    before = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
