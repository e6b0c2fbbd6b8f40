"""An event loop in a thread of its own, so that async rewards run beside a notebook's loop, or with none."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import torch

# One for each process, because a fork has no threads. Clients and locks belong to the loop that first used them.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def run_in_background(awaitable: Awaitable[Any]) -> Future[Any]:
    async def wait() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _loop())


def start_daemon(work: Callable[[], None], name: str) -> None:
    """On the caller's GPU. A new thread would take the first one, on every rank."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        if device is not None:
            torch.cuda.set_device(device)
        work()

    threading.Thread(target=run, name=name, daemon=True).start()


def _loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()
    if process not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(process, loop) is loop:  # Threads may race to here, and only one wins.
            start_daemon(loop.run_forever, "rewards")
        else:
            loop.close()
    return _loops[process]
