"""Takes episodes through their turns, side by side."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import Completion, Request
from grpo_lightning.turns.episode import Episode, Wait


def play(episodes: Sequence[Episode], generate: Callable[[list[Request]], list[Completion]], ranks: Ranks) -> None:
    """Each rank brings its own episodes, and all generate equally often, as a sharded model and vLLM need."""
    try:
        ranks.attempt(lambda: _together(episode.start_reset for episode in episodes))
        while ranks.maximum(len(running := [episode for episode in episodes if episode.is_running])):
            # Episodes with the same tokens so far share one request, and so the work on those tokens.
            running.sort(key=lambda episode: episode.request().prompt)
            alike = groupby((episode.request() for episode in running), key=lambda one: (one.prompt, one.limit))
            requests = [Request(prompt, [one.seeds[0] for one in same], limit) for (prompt, limit), same in alike]
            ranks.attempt(partial(_answer, running, generate(requests)))
        ranks.attempt(lambda: _together(episode.start_scoring for episode in episodes))
    finally:
        for episode in episodes:
            episode.close()


def _answer(episodes: Sequence[Episode], turns: Sequence[Completion]) -> None:
    """An episode's calls are made in the order written, because one may change what the next sees."""
    for episode, turn in zip(episodes, turns, strict=True):
        episode.take_turn(turn)
    while calling := [episode for episode in episodes if episode.calls]:
        _together(episode.start_call for episode in calling)
    for episode in episodes:
        if episode.is_running:
            episode.pass_results_on()


def _together(starts: Iterable[Callable[[], Wait]]) -> None:
    for wait in [start() for start in starts]:
        wait()
