"""An event loop in a thread of its own, so that async rewards run beside a notebook's loop, or with none."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import torch

# By process and name, because a fork has no threads. Clients and locks belong to the loop that first used them.
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


def run_in_background(awaitable: Awaitable[Any], loop: str = "rewards") -> Future[Any]:
    """Users' rewards, tools and agents all share the default `loop`."""

    async def wait() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _loop(loop))


def start_daemon(work: Callable[[], None], name: str) -> None:
    """On the caller's GPU. A new thread would take the first one, on every rank."""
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
        if _loops.setdefault(key, loop) is loop:  # Threads may race to here, and only one wins.
            start_daemon(loop.run_forever, name)
        else:
            loop.close()
    return _loops[key]
