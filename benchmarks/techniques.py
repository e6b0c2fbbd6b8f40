"""Measures what each speed-up saves, by timing a step with that speed-up switched off.

Run `python -m benchmarks.techniques` on an idle machine.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.learning import SumsMeter, sums
from benchmarks.meter import Meter, in_new_process, print_header, print_row
from benchmarks.trainers import run_grpo_lightning
from benchmarks.workloads import QUICK_START, WORKLOADS, Rows, Workload, gsm8k, option_parser

SHARED_PROMPTS = "The fast path"
DECODING = "Decoding from merged, joined, laid-out copies"
DROPPING = "Dropping finished rows"
PRODUCTS = "oneDNN and in-place adapters in training"
ATTENTION = "Attention in blocks"
SKIPPING = "Skipping zero advantages"
# For each technique: the functions to patch, and the replacement that switches the technique off.
SWITCHES: dict[str, tuple[list[str], Callable[..., Any]]] = {
    DECODING: (["policy.decoding.decoding_linears"], lambda *_: {}),
    DROPPING: (["engines.sampler.Sampler.finished"], lambda _, rows: torch.zeros_like(rows).bool()),
    PRODUCTS: (["policy.packed.training_linears"], lambda _: {}),
    ATTENTION: (["policy.tree_attention.has_cpu_kernel"], lambda *_: False),
    SKIPPING: (["training.micro_batches.without_zero_advantages"], lambda lengths, _: lengths),
}
TRIED = {"few-shot": (SHARED_PROMPTS, DECODING, PRODUCTS, ATTENTION), "zero-shot": (DECODING, DROPPING, PRODUCTS)}
QUICK_START_STEPS = 15


def run_without(technique: str | None, workload: Workload, rows: Rows, meter: Meter) -> Meter:
    if technique == SHARED_PROMPTS:  # Without shared prompts, micro-batches must be smaller to fit.
        return run_grpo_lightning(replace(workload, accumulation=16), rows, meter, fast_path=False)
    if technique is None:
        return run_grpo_lightning(workload, rows, meter)
    names, stand_in = SWITCHES[technique]
    with ExitStack() as patches:
        for name in names:
            patches.enter_context(patch(f"grpo_lightning.{name}", stand_in))
        return run_grpo_lightning(workload, rows, meter)


def compare(name: str, techniques: tuple[str, ...], workload: Workload, rows: Rows, meter: Meter) -> None:
    print_header(f"{name}, without", "generate, s", "reference, s", "train, s", "step, s", "tied groups")
    for technique in (None, *techniques):
        result = in_new_process(run_without, technique, workload, rows, meter)
        metrics = "time/generate", "time/reference", "time/train", "step_time", "frac_reward_zero_std"
        print_row(technique or "Nothing", *map(result.mean, metrics))


def main() -> None:
    options = option_parser(__doc__, steps=1).parse_args()
    problems = gsm8k(options.gsm8k)
    for name, tried in TRIED.items():
        compare(name, tried, WORKLOADS[name], WORKLOADS[name].prompts(problems, options.steps), Meter())
    rows = sums(QUICK_START.seed)[: QUICK_START_STEPS * QUICK_START.prompts_per_step]
    compare("quick start", (SKIPPING,), QUICK_START, rows, SumsMeter())


if __name__ == "__main__":
    main()
