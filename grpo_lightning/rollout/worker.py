"""Runs a user's code with a time limit."""

import inspect
import time
from collections.abc import Callable
from concurrent import futures
from functools import partial
from queue import SimpleQueue
from typing import Any

from grpo_lightning.rewards.background import run_in_background, start_daemon

Job = Callable[[], None]


class TimedOut(TimeoutError):
    """A time limit was exceeded. It has its own type, to tell it from a TimeoutError in the user's code."""


class Worker:
    """Runs calls on one thread, so that the caller can stop waiting, and an environment always has the same thread.

    The thread is a daemon and not part of an executor, because an executor would wait at exit for a function that
    hangs.

    Attributes:
        has_left_work_running: Whether a sync function timed out and was left running. Later calls use a new thread.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._jobs: SimpleQueue[Job | None] | None = None
        self.has_left_work_running = False

    def run(self, work: Callable[[], Any]) -> Any:
        """Return the result of `work`, which may be async. Raise `TimedOut` if it takes too long."""
        called: futures.Future[tuple[bool, Any]] = futures.Future()
        deadline = time.monotonic() + self._timeout

        def call() -> None:
            try:
                result = work()
                is_async = inspect.isawaitable(result)
                called.set_result((is_async, run_in_background(survived(result)) if is_async else result))
            except BaseException as error:
                called.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        def result_of(future: futures.Future[Any], give_up: Callable[[], Any]) -> Any:
            if not futures.wait([future], max(0.0, deadline - time.monotonic())).done:
                give_up()
                raise TimedOut(f"it took longer than {self._timeout:g} s")
            return future.result()

        if self._jobs is None:
            self._jobs = SimpleQueue()
            start_daemon(partial(_serve, self._jobs), "tools")
        self._jobs.put(call)
        is_async, result = result_of(called, self._leave_running)
        return result_of(result, result.cancel) if is_async else result

    def close(self) -> None:
        """The thread ends once its work is done."""
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None

    def _leave_running(self) -> None:
        self.has_left_work_running = True
        self.close()


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job()


async def survived(awaitable: Any) -> Any:
    """Await `awaitable`, and turn SystemExit into an ordinary error. SystemExit would stop the shared event loop."""
    try:
        return await awaitable
    except SystemExit as error:
        raise RuntimeError(repr(error)) from None
