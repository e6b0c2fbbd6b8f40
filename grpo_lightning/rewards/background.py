"""Event loops in background threads. Async code runs there whether or not the caller has a loop, as a notebook has."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import torch

# Loops are kept, because async clients and locks only work on the loop that first used them. The key includes the
# process id, because a forked process does not inherit the threads that run the loops.
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


def run_in_background(awaitable: Awaitable[Any], loop: str = "rewards") -> Future[Any]:
    """Start `awaitable` on the loop with this name. Users' rewards, tools and agents all share the default loop."""

    async def wait() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _loop(loop))


def start_daemon(work: Callable[[], None], name: str) -> None:
    """Run `work` in a daemon thread on the caller's GPU. By default, a new thread would use GPU 0 on every rank."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        if device is not None:
            torch.cuda.set_device(device)
        work()

    threading.Thread(target=run, name=name, daemon=True).start()


def _loop(name: str) -> asyncio.AbstractEventLoop:
    key = os.getpid(), name
    if key not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(key, loop) is loop:  # If threads race, only the winner's loop is started.
            start_daemon(loop.run_forever, name)
        else:
            loop.close()
    return _loops[key]
