"""Measures time, tokens and memory in the same way for every trainer."""

import contextlib
import os
import resource
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import Any

import psutil
import torch
from torch import nn

# Only one GPU stays visible, because TRL's Trainer would use all of them.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
ON_GPU = torch.cuda.is_available()
# A timing is unreliable if the host gave more than this share of the CPU time to other virtual machines.
DISTURBED = 0.05


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Meter:
    """Acts as the reward function, to count tokens. The trainer calls `start` once, and `end_step` after each step.

    Attributes:
        lengths: For each step, the lengths of its completions.
        logged: Each step's metrics, from grpo-lightning only.
        gigabytes: The peak memory of the process or its GPU, once `in_new_process` has run.
    """

    lengths: list[list[int]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    logged: list[dict[str, float]] = field(default_factory=list)
    gigabytes: float = 0.0

    def reward(self, completion_ids: list[list[int]], **columns: Any) -> list[float | None]:
        self.lengths.append(list(map(len, completion_ids)))
        return self.score(completion_ids, columns)

    def score(self, completion_ids: list[list[int]], columns: dict[str, Any]) -> list[float | None]:
        """Scores each completion with a hash, so that no group's rewards tie and no trainer can skip work."""
        return [zlib.crc32(repr(token_ids).encode()) / 2**32 for token_ids in completion_ids]

    def is_done(self, model: nn.Module) -> bool:
        """Whether training should stop. It is called after each step, and its time is not counted."""
        return False

    def start(self) -> None:
        self._started = now()

    def end_step(self, model: nn.Module) -> bool:
        self.seconds.append(now() - self._started)
        is_done = self.is_done(model)
        self.start()
        return is_done

    @property
    def rates(self) -> list[float]:
        """Each step's completion tokens per second."""
        return [sum(lengths) / seconds for lengths, seconds in zip(self.lengths, self.seconds, strict=True)]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def mean(self, metric: str) -> float:
        return statistics.mean(row[metric] for row in self.logged if metric in row)


def in_new_process(run: Callable[..., Meter], *arguments: Any) -> Meter:
    """Calls `run` in a new process, so that the peak memory belongs to this run alone."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_with_memory, run, *arguments).result()


def _with_memory(run: Callable[..., Meter], *arguments: Any) -> Meter:
    psutil.cpu_times_percent()
    with contextlib.redirect_stdout(sys.stderr):
        meter = run(*arguments)
    stolen = getattr(psutil.cpu_times_percent(), "steal", 0.0) / 100
    if stolen > DISTURBED:
        print(f"The next row is unreliable: other virtual machines took {stolen:.0%} of the CPU time.", flush=True)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    meter.gigabytes = (torch.cuda.max_memory_allocated() if ON_GPU else resident) / 1e9
    return meter


def print_row(*cells: object) -> None:
    texts = [f"{cell:.{1 if cell >= 10 else 2}f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
