"""Runs episodes concurrently, and sends their calls to the engine in batches."""

import asyncio
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from grpo_lightning._common.interrupts import GRACE_SECONDS, StopRequested, stop
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import Completion, Request
from grpo_lightning.rewards.background import run_in_background
from grpo_lightning.rollout.episode import Call, Episode

# A batch waits for the next call of every episode in the previous batch. That keeps batches large and repeatable.
# It starts without the slow episodes after QUIET_SECONDS with no new call, or after LONGEST_WAIT_SECONDS in all.
QUIET_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 1.0
# A rank that has only slow episodes left makes the other ranks wait this long for each batch.
POLL_SECONDS = 0.02

Generate = Callable[[list[Request], tuple[str, ...]], list[Completion]]


class Player(Protocol):
    """Plays one episode. An error whose type is in `failures` fails the episode. Any other error stops the run."""

    episode: Episode
    failures: tuple[type[BaseException], ...]

    def play(self) -> Any: ...


class _RankState(NamedTuple):
    stop_strings: set[tuple[str, ...]]
    is_running: bool
    signal: int


class Episodes:
    """Runs one rank's episodes, at most `concurrency` at once. `changed` is the lock that the episodes share."""

    def __init__(self, players: Sequence[Player], changed: threading.Condition, concurrency: int | None) -> None:
        self._waiting, self._changed, self._concurrency = deque(players), changed, concurrency or len(players)
        self._running: list[Player] = []
        self._slow: set[Episode] = set()
        self._batch: dict[Episode, list[Call]] = {}
        self._error: BaseException | None = None

    def play(self, generate: Generate, ranks: Ranks) -> None:
        """Generate batches until every rank's episodes have ended.

        All ranks call `generate` equally often and with the same stop strings. A sharded model and vLLM need that.
        """
        try:
            while True:
                states = ranks.attempt(self._next_batch)
                if not any(state.is_running for state in states):
                    return
                kinds = sorted({strings for state in states for strings in state.stop_strings})
                if not kinds and (signal := max(state.signal for state in states)):
                    raise StopRequested(signal)
                with self._watching_the_loop() if kinds else nullcontext():
                    completions = self._generate(generate, kinds)
                with self._changed:
                    for episode, calls in self._batch.items():
                        episode.answer([completions[id(call)] for call in calls])
        finally:
            for player in self._running:
                player.episode.end()

    def _next_batch(self) -> _RankState:
        with self._changed:
            start = time.monotonic()
            while (seconds := self._deadline(start) - time.monotonic()) > 0:
                self._changed.wait(seconds)
            if self._error is not None:
                raise self._error
            episodes = [player.episode for player in self._running]
            self._batch = {one: calls for one in episodes if one.pending and (calls := one.take_calls())}
            if self._batch:
                self._slow = set(episodes) - self._batch.keys()
        stop_strings = {call.stop_strings for calls in self._batch.values() for call in calls}
        return _RankState(stop_strings, bool(episodes), stop.number * (start > stop.since + GRACE_SECONDS))

    def _deadline(self, start: float) -> float:
        """The time at which the next batch starts. It is computed again whenever an episode calls or ends."""
        episodes = self._update_running()
        awaits_some = any(not episode.pending and episode not in self._slow for episode in episodes)
        if times := [max(start, episode.pending[0].made_at) for episode in episodes if episode.pending]:
            return min(max(times) + QUIET_SECONDS, min(times) + LONGEST_WAIT_SECONDS) if awaits_some else start
        return start + (QUIET_SECONDS if awaits_some else POLL_SECONDS * bool(episodes))

    def _update_running(self) -> list[Episode]:
        for player in self._running:
            player.episode.check_time()
            if (error := player.episode.error) is not None and not isinstance(error, player.failures):
                self._error = self._error or error
        self._running = [player for player in self._running if not player.episode.is_over]
        while self._waiting and len(self._running) < self._concurrency:
            self._running.append(player := self._waiting.popleft())
            player.episode.start(player.play)
        return [player.episode for player in self._running]

    @contextmanager
    def _watching_the_loop(self) -> Iterator[None]:
        """Warn if an async agent blocks the shared event loop, and keep that time out of the episodes' timeouts."""
        episodes, start = [player.episode for player in self._running if player.episode.is_async], time.monotonic()
        heartbeat = run_in_background(asyncio.sleep(0)) if episodes else None
        yield
        if heartbeat is not None and not futures.wait([heartbeat], QUIET_SECONDS).done:
            warnings.warn(
                "An async agent blocks the event loop, so the other episodes have to wait and batches are small. Use"
                " async clients such as `AsyncOpenAI` in the agent, or make the agent a sync function.",
                stacklevel=1,
            )
            with self._changed:
                for episode in episodes:
                    episode.excuse(time.monotonic() - start)

    def _generate(self, generate: Generate, kinds: Sequence[tuple[str, ...]]) -> dict[int, Completion]:
        """Generate the batch, once for each set of stop strings. Returns the completions by the `id` of their call."""
        completions: dict[int, Completion] = {}
        for stop_strings in kinds:
            calls = [call for own in self._batch.values() for call in own if call.stop_strings == stop_strings]
            calls.sort(key=_content)
            # Calls with the same prompt share one request, so that the prompt is computed only once.
            alike = [[call.request for call in same] for _, same in groupby(calls, key=_content)]
            requests = [replace(same[0], seeds=[one.seeds[0] for one in same]) for same in alike]
            completions |= zip(map(id, calls), generate(requests, stop_strings), strict=True)
        return completions


def _content(call: Call) -> tuple[list[int], list[int], int]:
    return call.prompt_ids, [image.digest for image in call.images], call.request.limit
