"""Interrupts and resumes a long ZeRO-3 run on two CPU ranks many times, and compares it with an uninterrupted run.

Run `python -m benchmarks.soak`.
"""

import argparse
import logging
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter
from datetime import timedelta
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import lightning as L
import psutil
import torch

from grpo_lightning import Objective, Reward
from grpo_lightning.callbacks import AlignedCheckpoint, HFExport
from grpo_lightning.checkpoint_io.files import checkpoints_in
from grpo_lightning.checkpoint_io.reading import read_checkpoint
from tests import tiny
from tests.ranks import Job, RankFailure, spread, whole_weights
from tests.runs import TOLERANCE, fit, grpo, hashed, prompts, update_error

# Memory is flat if it grows by less than this between the run's first fifth and its end.
FLAT_MEGABYTES = 20
# A move to another strategy changes the rounding. That soon changes a sampled token, and the two runs then diverge.
# So the moves come in the last steps.
STEPS_AFTER_A_MOVE = 10
SIGNALS = "SIGTERM", "SIGINT", "SIGHUP"
MISHAPS = "a reward raises", "a reward hangs", "a callback raises", "memory runs out"
ENDINGS = *SIGNALS, *MISHAPS, "SIGKILL", "SIGKILL, then damage"

Weights = dict[str, torch.Tensor]


class Fate(L.Callback):
    """Causes `mishap` after `after_steps` steps, and stops the run at step `last`."""

    def __init__(self, mishap: str = "", after_steps: int = 0, last: int | None = None) -> None:
        self._mishap, self._after_steps, self._last = mishap, after_steps, last

    def _is_time_for(self, mishap: str) -> bool:
        is_victim = self._trainer.global_rank == 1 or mishap == "memory runs out"
        return mishap == self._mishap and is_victim and self._trainer.global_step >= self._due

    def reward(self, completion_ids: list[list[int]]) -> list[float]:
        if self._is_time_for("a reward raises"):
            raise ConnectionError("the judge is down")
        if self._is_time_for("a reward hangs"):
            time.sleep(3600)
        return hashed(completion_ids)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._trainer, self._due = trainer, trainer.global_step + self._after_steps

    def on_before_backward(self, *_: Any) -> None:
        if self._is_time_for("memory runs out"):
            raise torch.OutOfMemoryError("out of memory")

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._last:
            signal.raise_signal(signal.SIGTERM)
        if self._is_time_for("a callback raises"):
            raise ConnectionError("the logger is down")


class Calm(Fate):
    """Causes no mishap. It records each step's memory, and the weights at step `watched`."""

    def __init__(self, watched: int) -> None:
        super().__init__()
        self._watched = watched
        self.megabytes: dict[int, float] = {}
        self.weights: Weights = {}

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        self.megabytes[trainer.global_step] = psutil.Process().memory_info().rss / 1e6
        if trainer.global_step == self._watched and not self.weights:
            self.weights = whole_weights(pl_module.model)


def train_unbroken(folder: Path, steps: int, watched: int) -> tuple[Weights, Weights, dict[int, float]]:
    return train(folder, steps, calm := Calm(watched)), calm.weights, calm.megabytes


def train(folder: Path, steps: int, fate: Fate, strategy: str = "zero3", ranks: int = 2) -> Weights:
    """Full fine-tuning with a reference, reused rollouts and checkpointing. Each rollout gathers the model."""
    options = {"objective": Objective(beta=0.1, num_iterations=2), "gradient_checkpointing": True}
    options |= {"optimizer": None, "learning_rate": 1e-3, "warmup_ratio": 0.5, "val_every_n_steps": 25}
    module = grpo(tiny.model(), [Reward(fate.reward, timeout=3)], **options)
    saver = AlignedCheckpoint(folder, "last", train_time_interval=timedelta(seconds=1), enable_version_counter=False)
    callbacks = [saver, fate, HFExport(folder / "model", every_n_train_steps=100)]
    run = {"callbacks": callbacks, "enable_checkpointing": True, "logger": False} | spread(strategy, ranks)
    fit(module, prompts(val=tiny.PROMPTS), ckpt_path="last", max_steps=steps, **run)
    return whole_weights(module.model)


def saved_weights(folder: Path) -> tuple[int, Weights]:
    checkpoint = read_checkpoint(checkpoints_in(folder)[0])
    return checkpoint["global_step"], {
        name.removeprefix("model."): weight for name, weight in checkpoint["state_dict"].items()
    }


def train_under_fire(folder: Path, steps: int, last: int, chance: random.Random) -> Counter[str]:
    """Interrupts the run with each of the `ENDINGS` in turn, and resumes it, until step `last` is saved."""
    endings: Counter[str] = Counter()
    for ending in cycle(ENDINGS):
        job = Job(partial(train, folder, steps, Fate(ending, chance.randint(5, 40), last)))
        deadline = time.monotonic() + (600 if ending in MISHAPS else chance.uniform(4, 14))
        while job.is_running and time.monotonic() < deadline:
            time.sleep(0.01)
        if ending in SIGNALS and job.is_running:
            os.kill(chance.choice(job.processes).pid, signal.Signals[ending])
        elif job.is_running:
            job.kill()
        try:
            job.results()
        except RankFailure as failure:
            is_saved = f"Step {saved_weights(folder)[0]} is safe" in str(failure) and "not be saved" not in str(failure)
            if ending in MISHAPS and not is_saved:  # A signal may come before training starts, and then saves nothing.
                raise
        if checkpoints_in(folder) and saved_weights(folder)[0] == last:
            break
        if ending.endswith("damage") and len(paths := checkpoints_in(folder)) > 1:
            with max(paths[0].rglob("*.pt"), key=lambda file: file.stat().st_size).open("r+b") as file:
                file.seek(20_000)
                file.write(bytes(4096))
        endings[ending] += 1
    return endings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="Optimizer steps in each of the two runs.")
    parser.add_argument("--seed", type=int, default=0, help="Decides when the run is interrupted.")
    options = parser.parse_args()
    steps, last = options.steps, options.steps - 2 * STEPS_AFTER_A_MOVE
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores these.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with tempfile.TemporaryDirectory() as name:
        ranks = Job(partial(train_unbroken, Path(name, "unbroken"), steps, last)).results(5 * steps + 60)
        (expected, before_the_moves, _), memories = ranks[0], [memory for *_, memory in ranks]
        troubled = Path(name, "troubled")
        endings = train_under_fire(troubled, steps, last, random.Random(options.seed))
        survivor = saved_weights(troubled)[1]
        Job(partial(train, troubled, steps, Fate(last=last + STEPS_AFTER_A_MOVE), "fsdp2", 3), 3).results()
        moved = Job(partial(train, troubled, steps, Fate(), "ddp")).results()[0]

    for rank, memory in enumerate(memories):
        print(f"Rank {rank}: {memory[steps // 5]:.0f} MB at step {steps // 5}, {memory[last]:.0f} MB at step {last}")
    is_identical = all(torch.equal(weight, survivor[name]) for name, weight in before_the_moves.items())
    print(f"After {dict(endings)}, identical at step {last}: {is_identical}")
    error = update_error(before_the_moves, moved, expected)
    print(f"After moving to FSDP2 on 3 ranks and then to DDP, off by {error:.1e} of what those steps changed")
    is_flat = all(memory[last] - memory[steps // 5] < FLAT_MEGABYTES for memory in memories)
    raise SystemExit(0 if is_identical and is_flat and error < TOLERANCE else 1)


if __name__ == "__main__":
    main()
