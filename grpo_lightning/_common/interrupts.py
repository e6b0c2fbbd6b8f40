"""Interrupts a user's function that runs on the main thread and does not return.

We do not move such a function to another thread, because `signal.alarm`, database connections and autocast may all
depend on the main thread.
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

# How long a function may keep running after a stop signal. Kubernetes kills a pod after 30 seconds.
GRACE_SECONDS = 5.0
TICK_SECONDS = 0.25


class Interrupted(BaseException):
    """Raised inside the user's function. It is not an `Exception`, so that `except Exception` does not catch it."""

    def __init__(self, is_timeout: bool) -> None:
        super().__init__()
        self.is_timeout = is_timeout


class StopRequested(Exception):
    """Raised on every rank when a stop signal has made the run abandon a rollout. Its argument is the signal number."""


@dataclass
class Stop:
    """The first stop signal that this process received: its `number` (0 if there was none) and its time.

    Signals belong to the whole process, so `stop` below is the only instance.
    """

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
    """Raises `StopRequested` on all ranks if a rank got a stop signal and one of its children ended in this block.

    A terminal sends Ctrl-C to child processes too. If that kills a child that was testing a completion, the completion
    is scored as wrong. So these scores must not be trained on.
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
    """Raises `Interrupted` in the block after `timeout` seconds, or `GRACE_SECONDS` after a stop signal.

    After `patience` seconds, it warns that `name` is still running. The interruption works in Python code and in
    blocking calls, but not during a computation inside compiled code.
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
                    f"{name} has not returned after {patience:g} s. Its stack is:\n{stack_of(caller)}", stacklevel=1
                )
            if can_interrupt and (is_late or now > max(start, stop.since) + GRACE_SECONDS):
                due[:] = [Interrupted(is_timeout=is_late)]
                # SIGURG is hardly ever used, and a process that has no handler for it ignores it.
                signal.pthread_kill(caller.ident or 0, signal.SIGURG)
                done.wait(1)  # Lets the function clean up before it is interrupted again.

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
