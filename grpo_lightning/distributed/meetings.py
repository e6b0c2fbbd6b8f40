"""Barriers at which the ranks can learn that another rank has failed or received a signal.

A rank that waits inside a collective cannot be notified of anything. So the ranks first wait at a "meeting": a barrier
built on the process group's key-value store. They meet before each of this package's own collectives, and around each
batch. A rank that has failed posts its error as the outcome of the next meeting.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from grpo_lightning._common.interrupts import stack_of, stop
from grpo_lightning._compat.torch import collectives_begun, default_store

log = logging.getLogger(__name__)

# How long a rank may keep the others waiting before a warning names it.
PATIENCE_SECONDS = 120.0
# How long a failed rank waits for the others to reach a meeting, so that they can save together.
AGREEMENT_SECONDS = 60.0
TICK_SECONDS = 1.0


class OtherRankError(RuntimeError):
    """This rank stops because another one failed."""


class Meetings:
    """The meetings of one `fit`. Each `fit` needs a new `name`, because torchrun's store survives a restart."""

    current: "Meetings | None" = None

    def __init__(self, rank: int, size: int, name: str) -> None:
        self._rank, self._size, self._number = rank, size, 0
        self._store = dist.PrefixStore(f"grpo_lightning/{name}", default_store())
        self._timeout, self._main = default_store().timeout, threading.current_thread()

    @contextmanager
    def held(self) -> Iterator[None]:
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done,), name="ranks", daemon=True)
        Meetings.current = self
        watcher.start()
        try:
            yield
        finally:
            Meetings.current = None
            done.set()
            watcher.join()

    def meet(self) -> None:
        """Wait for all ranks. Raises if one has failed."""
        self._number += 1
        key = f"outcome/{self._number}"
        if self._store.add(f"arrived/{self._number}", 1) == self._size:
            self._store.set(key, "")
            for old in ("arrived", "outcome"):
                self._store.delete_key(f"{old}/{self._number - 1}")
        if not self._wait(lambda: self._store.check([key]), self._timeout.total_seconds()):
            raise TimeoutError(
                f"Another rank did not respond within {self._timeout}. A warning earlier in the log names that rank."
            )
        if failure := self._store.get(key).decode():
            raise OtherRankError(failure)

    def agree_on(self, error: BaseException) -> bool:
        """Report a failure to the other ranks. Returns whether all of them stopped their work in time."""
        self._store.set(f"outcome/{self._number + 1}", f"Rank {self._rank} failed with {type(error).__name__}: {error}")
        self._store.add("failed", 1)
        self._wait(lambda: self._store.add("failed", 0) == self._size, AGREEMENT_SECONDS)
        # The first rank to get here decides for all, so that a late rank does not wait for a rank that has given up.
        verdict = "all" if self._store.add("failed", 0) == self._size else "some"
        return self._store.compare_set("verdict", "", verdict) == b"all"

    def _wait(self, is_over: Callable[[], bool], seconds: float) -> bool:
        """Poll `is_over` for up to `seconds`. A blocking wait in the store would keep Python from handling signals."""
        start = time.monotonic()
        while not is_over():
            if (waited := time.monotonic() - start) > seconds:
                return False
            time.sleep(min(0.05, max(1e-4, waited / 20)))
        return True

    def _watch(self, done: threading.Event) -> None:
        """In a background thread: forward stop requests to all ranks, and warn about a rank that is stuck."""
        place, since, stage = -1, 0.0, 0
        try:
            while not done.wait(TICK_SECONDS):
                if stop.number:
                    self._store.set("stop", str(stop.number))
                elif self._store.check(["stop"]):
                    stop.request(int(self._store.get("stop")))
                if place != (now := self._number + collectives_begun()):
                    place, since, stage = now, time.monotonic(), 0
                waited = time.monotonic() - since
                if stage == 0 and waited > PATIENCE_SECONDS / 2:
                    self._store.set(f"place/{self._rank}", json.dumps([place, stack_of(self._main)]))
                    stage = 1
                elif stage == 1 and waited > PATIENCE_SECONDS:
                    self._name_those_behind(place)
                    stage = 2
        except dist.DistError:  # Rank 0 has exited, and it hosted the store.
            return

    def _name_those_behind(self, own: int) -> None:
        """Warn about each rank that lags behind, with its stack if it posted one. Only one waiting rank warns."""
        keys = [f"place/{rank}" for rank in range(self._size)]
        places: list[Any] = [json.loads(self._store.get(key)) if self._store.check([key]) else [-1, ""] for key in keys]
        if max(range(self._size), key=lambda rank: places[rank][0]) != self._rank:
            return
        for rank, (place, stack) in enumerate(places):
            if place < own:
                where = f"It was last seen at:\n{stack}" if stack else "It does not answer, and may have died."
                log.warning("Rank %d has kept the others waiting for %g s. %s", rank, PATIENCE_SECONDS, where)


def meet() -> None:
    """Wait for all ranks, and raise if one has failed. Does nothing outside of a `fit` on several ranks."""
    if Meetings.current is not None:
        Meetings.current.meet()
