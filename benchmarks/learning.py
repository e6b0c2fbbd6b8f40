"""Compares how long grpo-lightning and TRL take to reach a held-out reward on the quick start's task.

Run `python -m benchmarks.learning` on an idle machine.
"""

import argparse
import random
import statistics
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import AutoTokenizer
from typing_extensions import override

from benchmarks.meter import Meter, in_new_process, print_header, print_row
from benchmarks.trainers import TRAINERS
from benchmarks.workloads import QUICK_START, Rows
from grpo_lightning.data import Addition
from grpo_lightning.engines import Request, Sampling, TorchEngine
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.tokens import encode_prompt, stop_token_ids
from grpo_lightning.rewards import last_number

TARGET = 0.8
STEPS_PER_CHECK = 2
COMPLETIONS_PER_SUM = 4


def sums(seed: int) -> Rows:
    rows = Addition("train").rows()
    return random.Random(seed).sample(rows, len(rows))


class SumsMeter(Meter):
    @override
    def score(self, completion_ids: list[list[int]], columns: dict[str, Any]) -> list[float | None]:
        return last_number(columns["completions"], columns["answer"])


@dataclass
class UntilLearned(SumsMeter):
    """Stops training at the target reward. It evaluates both trainers' models with the same code and seeds."""

    held_out_reward: float = 0.0

    @override
    def is_done(self, model: nn.Module) -> bool:
        if len(self.seconds) % STEPS_PER_CHECK:
            return False
        tokenizer, engine, rows = (
            AutoTokenizer.from_pretrained(QUICK_START.model),
            TorchEngine(),
            Addition("val").rows(),
        )
        engine.connect(Policy(model))
        requests = [
            Request(
                encode_prompt(ChatTemplate(tokenizer), row["prompt"]),
                [place * COMPLETIONS_PER_SUM + n for n in range(COMPLETIONS_PER_SUM)],
            )
            for place, row in enumerate(rows)
        ]
        sampling = Sampling(max_completion_length=QUICK_START.max_completion_length)
        completions = engine.generate(requests, sampling, stop_token_ids(model, ChatTemplate(tokenizer), chat=True))
        texts = [tokenizer.decode(completion.token_ids, skip_special_tokens=True) for completion in completions]
        answers = [row["answer"] for row in rows for _ in range(COMPLETIONS_PER_SUM)]
        self.held_out_reward = statistics.mean(score or 0.0 for score in last_number(texts, answers))
        return self.held_out_reward >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Each trainer runs once per seed.")
    print_header("seed", "trainer", "steps", "held-out reward", "seconds of training")
    for seed in parser.parse_args().seeds:
        for name, train in TRAINERS.items():
            meter: Any = in_new_process(train, replace(QUICK_START, seed=seed), sums(seed), UntilLearned())
            print_row(seed, name, len(meter.seconds), meter.held_out_reward, sum(meter.seconds))


if __name__ == "__main__":
    main()
