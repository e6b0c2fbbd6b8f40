"""Completion tokens per second beside TRL, on the CPU. Run `python -m benchmarks.speed` on an idle machine."""

import argparse
import contextlib
import resource
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.trainers import TRAINERS
from benchmarks.workloads import PROMPTS_PER_STEP, WORKLOADS, Meter, gsm8k

# Each side is credited with the faster of its accumulations. On the few-shot workload TRL needs 18 GB at 4.
ACCUMULATIONS: dict[str, dict[str, tuple[int, ...]]] = {
    "few-shot": {"grpo-lightning": (2, 4), "trl": (16,)},
    "zero-shot": {"grpo-lightning": (2, 4), "trl": (4, 16)},
}


def measure(trainer: str, workload: str, rows: list[dict[str, Any]], accumulation: int) -> tuple[list[float], float]:
    """Each step's tokens per second, and the process's peak memory in GB."""
    meter = Meter()
    with contextlib.redirect_stdout(sys.stderr):
        TRAINERS[trainer](WORKLOADS[workload], rows, accumulation, meter)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return meter.tokens_per_second(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl. By default it comes from the hub.")
    parser.add_argument("--steps", type=int, default=3, help="Optimizer steps per measurement.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="Which to run.")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS), help="Which to time.")
    options = parser.parse_args()
    problems = gsm8k(options.gsm8k)

    print("| workload | trainer | accumulation | tokens/s, median | each step | peak memory |\n" + "| --- " * 6 + "|")
    verdicts = []
    for workload in options.workloads:
        rows = WORKLOADS[workload].prompts(problems, options.steps * PROMPTS_PER_STEP)
        best = dict.fromkeys(options.trainers, 0.0)
        for trainer in options.trainers:
            for accumulation in ACCUMULATIONS[workload][trainer]:
                # A new process, so that the peak memory is this measurement's alone.
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    rates, memory = process.submit(measure, trainer, workload, rows, accumulation).result()
                median, each = statistics.median(rates), ", ".join(f"{rate:.1f}" for rate in rates)
                best[trainer] = max(best[trainer], median)
                print(
                    f"| {workload} | {trainer} | {accumulation} | {median:.1f} | {each} | {memory:.1f} GB |", flush=True
                )
        if best.keys() == TRAINERS.keys():
            verdicts.append(f"{workload}: {best['grpo-lightning'] / best['trl']:.2f}x TRL")
    print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
