"""Exchanges Python values between the processes of a run."""

import atexit
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import lightning as L
import torch.distributed as dist

from grpo_lightning.distributed.meetings import OtherRankError, meet

T = TypeVar("T")
PAUSE_AT_EXIT_SECONDS = 0.5


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks. All ranks must call every method except `share`, in the same order.

    Attributes:
        meets: Whether the ranks wait at a meeting (see meetings.py) before each exchange, and so notice a failed rank.
            That is too slow for exchanges that happen at every token.
    """

    rank: int = 0
    size: int = 1
    meets: bool = False

    @classmethod
    def of(cls, trainer: L.Trainer) -> "Ranks":
        """The ranks of `trainer`. The process group is not asked, because it may belong to an earlier Trainer."""
        if trainer.world_size > 1:
            _pause_at_exit()
        return cls(trainer.global_rank, trainer.world_size, meets=True)

    def share(self, count: int) -> range:
        """This rank's part of `count` items: consecutive, in the order of the ranks, and perhaps empty."""
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks. Tensors in it must be on the CPU."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            self._meet()
            dist.all_gather_object(values, value)
        return values

    def of_first(self, value: T) -> T:
        """The first rank's `value`."""
        values = [value]
        if self.size > 1:
            self._meet()
            dist.broadcast_object_list(values)
        return values[0]

    def join(self, items: list[T]) -> list[T]:
        return [item for part in self.gather(items) for item in part]

    def maximum(self, value: int) -> int:
        return max(self.gather(value))

    def attempt(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all results. If it raises on any rank, all ranks raise.

        `work` must not communicate with other ranks.
        """
        result: Any = None
        error: Exception | None = None
        try:
            result = work()
        except Exception as raised:
            error = raised
        outcomes = self.gather((result, None if error is None else f"{type(error).__name__}: {error}"))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                error = OtherRankError(f"Rank {rank} failed with {failure}") if error is None else error
                mark_raised_on_every_rank(error)
                raise error
        return [result for result, _ in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Like `attempt`, but only the first rank does `work`, and all get its result."""
        results: list[Any] = self.attempt(work if self.rank == 0 else lambda: None)
        return results[0]

    def all_raised(self, error: BaseException) -> bool:
        """Whether every rank is known to be handling this failure, so that they can still act together."""
        return self.size == 1 or "raised_on_every_rank" in vars(error)

    def _meet(self) -> None:
        if self.meets:
            meet()


def mark_raised_on_every_rank(error: BaseException) -> None:
    vars(error)["raised_on_every_rank"] = True


@cache
def _pause_at_exit() -> None:
    """Sleep briefly at exit, so that Gloo's threads can finish.

    They free a collective's tensors after it has returned, and abort the process if Python is exiting by then. There is
    no way to join them: destroying the group does not end them while FSDP2 or DDP still refers to it.
    """
    atexit.register(time.sleep, PAUSE_AT_EXIT_SECONDS)
