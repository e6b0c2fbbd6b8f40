"""Measures how long each phase of an optimizer step takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# These phases are always logged. Any other phase is logged only for a step in which it ran.
PHASES = ("generate", "reward", "reference", "train", "push")


class Stopwatch:
    """Counts the time since `restart` towards the innermost open phase, or towards "train" if no phase is open."""

    def __init__(self) -> None:
        self.restart(torch.device("cpu"))

    def restart(self, device: torch.device) -> None:
        self._device = device
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase, self._since = "train", time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch_to(name)
        yield
        self._switch_to(outer)

    def reassign(self, seconds: float, source: str, target: str) -> None:
        """Moves `seconds` from one phase to another, for work that was timed elsewhere."""
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    def metrics(self, tokens: int) -> dict[str, float]:
        self._switch_to(self._phase)
        total = sum(self._seconds.values())
        phases = {f"time/{name}": seconds for name, seconds in self._seconds.items()}
        return phases | {"step_time": total, "tokens_per_second": tokens / total}

    def _switch_to(self, phase: str) -> str:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)  # Queued work belongs to the phase that queued it.
        previous, now = self._phase, time.perf_counter()
        self._seconds[previous] = self._seconds.get(previous, 0.0) + now - self._since
        self._phase, self._since = phase, now
        return previous
