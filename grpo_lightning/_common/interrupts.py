"""Gets the main thread out of a user's function that does not return.

The function stays on that thread, because many need it: for `signal.alarm`, a database connection or autocast.
"""

import math
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from grpo_lightning._compat.python import current_frame

# How long a function may go on after the run was told to stop. Kubernetes kills a pod after 30 seconds.
GRACE_SECONDS = 5.0
TICK_SECONDS = 0.25


class Interrupted(BaseException):
    """No `Exception`, so that a loop that retries after every error does not swallow it."""

    def __init__(self, is_timeout: bool) -> None:
        super().__init__()
        self.is_timeout = is_timeout


class StopRequested(Exception):
    """Raised on every rank once a function was given up for a signal."""


@dataclass
class Stop:
    """Signals belong to the process, so there is one of these. `number` is that of the signal, or 0."""

    number: int = 0
    since: float = math.inf

    def request(self, number: int) -> None:
        if not self.number:
            self.number, self.since = number, time.monotonic()

    def clear(self) -> None:
        self.number, self.since = 0, math.inf


stop = Stop()


@contextmanager
def spoiled_by_stop(gather: Callable[[int], list[int]]) -> Iterator[None]:
    """Raises `StopRequested` on all ranks if a child process has ended in here and the run was told to stop.

    A terminal sends its signals to the children too. A test run that one of them kills looks like a wrong answer.
    """
    before = _work_of_ended_children()
    yield
    if number := max(gather(stop.number if _work_of_ended_children() != before else 0)):
        raise StopRequested(number)


def _work_of_ended_children() -> object:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN)


def stack_of(thread: threading.Thread, frames: int = 8) -> str:
    frame = current_frame(thread)
    return "".join(traceback.format_stack(frame, frames)).rstrip() if frame else ""


@contextmanager
def interruptible(name: str, timeout: float | None, patience: float) -> Iterator[None]:
    """Raises `Interrupted` after `timeout`, or soon after a request to stop. After `patience` it only warns.

    That reaches Python code and anything that waits, but not a computation inside compiled code.
    """
    caller, start, done = threading.current_thread(), time.monotonic(), threading.Event()
    can_interrupt = caller is threading.main_thread() and hasattr(signal, "pthread_kill")
    due: list[Interrupted] = []

    def interrupt(*_: object) -> None:
        if due and not done.is_set():
            raise due.pop()

    def watch() -> None:
        has_warned = False
        while not done.wait(TICK_SECONDS):
            now = time.monotonic()
            is_late = timeout is not None and now > start + timeout
            if now > start + patience and not has_warned:
                has_warned = True
                warnings.warn(
                    f"{name} has not returned after {patience:g} s. It is at:\n{stack_of(caller)}", stacklevel=1
                )
            if can_interrupt and (is_late or now > max(start, stop.since) + GRACE_SECONDS):
                due[:] = [Interrupted(is_timeout=is_late)]
                signal.pthread_kill(caller.ident or 0, signal.SIGURG)  # Nothing else uses it, and it ends no process.
                done.wait(1)  # Time for the function's own cleaning up.

    previous = signal.signal(signal.SIGURG, interrupt) if can_interrupt else None
    watcher = threading.Thread(target=watch, name="interrupts", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        if can_interrupt:
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
