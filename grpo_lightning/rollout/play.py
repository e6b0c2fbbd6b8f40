"""Takes episodes through their turns, side by side."""

from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import Completion, Request
from grpo_lightning.rollout.episode import Episode, Wait


@dataclass(frozen=True)
class Episodes:
    """One rank's, of which at most `concurrency` are in a call at once."""

    members: Sequence[Episode]
    concurrency: int

    def play(self, generate: Callable[[list[Request]], list[Completion]], ranks: Ranks) -> None:
        """All ranks generate equally often, as a sharded model and vLLM need."""
        ranks.attempt(self._begin)
        while ranks.maximum(len(running := [episode for episode in self.members if episode.is_running])):
            # Episodes with the same tokens so far share one request, and so the work on those tokens.
            running.sort(key=lambda episode: _content(episode.request()))
            asked = (episode.request() for episode in running)
            alike = (list(same) for _, same in groupby(asked, key=lambda one: (_content(one), one.limit)))
            requests = [replace(same[0], seeds=[one.seeds[0] for one in same]) for same in alike]
            ranks.attempt(partial(self._answer, running, generate(requests)))
        ranks.attempt(lambda: self._together(episode.start_scoring for episode in self.members))

    def close(self) -> None:
        self._together(episode.start_closing for episode in self.members)

    def _begin(self) -> None:
        self._together(episode.start_reset for episode in self.members)
        for episode in self.members:
            episode.begin()

    def _answer(self, running: Sequence[Episode], turns: Sequence[Completion]) -> None:
        """An episode's calls are made in the order written, because one may change what the next sees."""
        for episode, turn in zip(running, turns, strict=True):
            episode.take_turn(turn)
        while calling := [episode for episode in running if episode.calls]:
            self._together(episode.start_call for episode in calling)
        for episode in running:
            if episode.is_running:
                episode.pass_results_on()

    def _together(self, starts: Iterable[Callable[[], Wait]]) -> None:
        """A failure starts no more, and is raised once those under way have ended."""
        waits: set[futures.Future[None]] = set()
        with futures.ThreadPoolExecutor(self.concurrency) as pool:
            for start in starts:
                if len(waits) == self.concurrency:
                    ended = futures.wait(waits, return_when=futures.FIRST_COMPLETED).done.pop()
                    waits.remove(ended)
                    ended.result()
                waits.add(pool.submit(start()))
        for wait in waits:
            wait.result()


def _content(request: Request) -> tuple[list[int], list[int]]:
    return request.prompt, [image.digest for image in request.images]
