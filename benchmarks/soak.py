"""A long ZeRO-3 run on two CPU ranks, killed at random, beside an unbroken one. Run `python -m benchmarks.soak`."""

import argparse
import logging
import os
import random
import signal
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
import psutil
import torch

from grpo_lightning import Objective
from grpo_lightning.callbacks import AlignedCheckpoint, HFExport
from tests import tiny
from tests.ranks import Job, RankFailure, spread, whole_weights
from tests.runs import fit, grpo, prompts

# Memory is flat if it grows by less than this between the run's first fifth and its end.
FLAT_MEGABYTES = 20


class MemoryLog(L.Callback):
    def __init__(self) -> None:
        self.megabytes: dict[int, float] = {}

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self.megabytes[trainer.global_step] = psutil.Process().memory_info().rss / 1e6


def train(folder: Path, steps: int) -> tuple[dict[str, torch.Tensor], dict[int, float]]:
    """Full fine-tuning with a reference, reused rollouts and checkpointing. Each rollout gathers the model."""
    options = {"objective": Objective(beta=0.1, num_iterations=2), "gradient_checkpointing": True}
    module = grpo(
        tiny.model(), optimizer=None, learning_rate=1e-3, lr_scheduler_type="cosine", val_every_n_steps=25, **options
    )
    memory = MemoryLog()
    saver = AlignedCheckpoint(folder, "last", train_time_interval=timedelta(seconds=1), enable_version_counter=False)
    callbacks = [saver, memory, HFExport(folder / "model", every_n_train_steps=100)]
    run = {"callbacks": callbacks, "enable_checkpointing": True, "logger": False} | spread("zero3")
    fit(module, prompts(val=tiny.PROMPTS), ckpt_path="last", max_steps=steps, **run)
    return whole_weights(module.model), memory.megabytes


def train_under_fire(folder: Path, steps: int, chance: random.Random) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Kill both ranks, or send SIGTERM to one, every 4 to 20 seconds until a run gets to its end."""
    blows: list[str] = []
    while True:
        job, deadline = Job(lambda: train(folder, steps)), time.monotonic() + chance.uniform(4, 20)
        while job.is_running and time.monotonic() < deadline:
            time.sleep(0.01)
        if not job.is_running:
            return job.results()[0][0], blows
        blows.append(chance.choice(["SIGKILL", "SIGKILL", "SIGTERM"]))
        if blows[-1] == "SIGTERM":
            victim = chance.choice(job.processes)
            os.kill(victim.pid, signal.SIGTERM)
            try:
                job.results()
            except RankFailure:
                if victim.exitcode != -signal.SIGTERM:  # Before training starts or after it ends, it is a plain kill.
                    raise
        job.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="Optimizer steps in each of the two runs.")
    parser.add_argument("--seed", type=int, default=0, help="Decides when the kills come.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    with tempfile.TemporaryDirectory() as name:
        ranks = Job(lambda: train(Path(name, "unbroken"), options.steps)).results(timeout=5 * options.steps + 60)
        survivor, blows = train_under_fire(Path(name, "killed"), options.steps, random.Random(options.seed))

    early = options.steps // 5
    for rank, (_, memory) in enumerate(ranks):
        print(f"Rank {rank}: {memory[early]:.0f} MB at step {early}, {memory[options.steps]:.0f} MB at the end")
    is_identical = all(torch.equal(weight, survivor[name]) for name, weight in ranks[0][0].items())
    print(f"After {blows.count('SIGKILL')} SIGKILLs and {blows.count('SIGTERM')} SIGTERMs, identical: {is_identical}")
    is_flat = all(memory[options.steps] - memory[early] < FLAT_MEGABYTES for _, memory in ranks)
    raise SystemExit(0 if is_identical and is_flat else 1)


if __name__ == "__main__":
    main()
