"""Python's own private names."""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType


def current_frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def before_threads_are_joined(function: Callable[[], object]) -> None:
    """Calls `function` at exit, before Python waits for other threads to end. `atexit` runs only after that wait."""
    vars(threading)["_register_atexit"](function)


def exit_at_once(status: int) -> None:
    os._exit(status)
