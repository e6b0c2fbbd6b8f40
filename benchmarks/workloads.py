"""What the benchmarks train."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from peft import LoraConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    worked_examples: int
    max_completion_length: int
    beta: float
    lora: bool
    model: str = MODEL
    prompts_per_step: int = 2
    num_generations: int = 8
    accumulation: int = 2
    learning_rate: float = 1e-6
    seed: int = 0
    shares_examples: bool = False

    def peft_config(self) -> LoraConfig | None:
        return (
            LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if self.lora else None
        )

    def prompts(self, problems: list[dict[str, str]], steps: int) -> Rows:
        """Problems in file order. Unless it `shares_examples`, no two prompts have one in common."""
        size, rows = self.worked_examples + 1, []
        for start in range(0, steps * self.prompts_per_step * size, size):
            *examples, problem = problems[start : start + size]
            chat = []
            for example in problems[: size - 1] if self.shares_examples else examples:
                chat.append({"role": "user", "content": example["question"]})
                chat.append({"role": "assistant", "content": example["answer"]})
            rows.append({"prompt": [*chat, {"role": "user", "content": problem["question"]}]})
        return rows


WORKLOADS = {
    "few-shot": Workload(worked_examples=3, max_completion_length=64, beta=0.04, lora=True),
    "zero-shot": Workload(worked_examples=0, max_completion_length=192, beta=0.0, lora=False),
    "preamble": Workload(3, 32, 0.04, lora=True, prompts_per_step=4, num_generations=4, shares_examples=True),
}
QUICK_START = Workload(0, 12, beta=0.0, lora=True, prompts_per_step=4, accumulation=1, learning_rate=2e-4)


def option_parser(description: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl. By default it comes from the hub.")
    parser.add_argument("--steps", type=int, default=steps, help="Optimizer steps per measurement.")
    return parser


def gsm8k(path: Path | None) -> list[dict[str, str]]:
    """The training problems of GSM8K (OpenAI, MIT licence), from a JSONL copy or from the hub."""
    if path is None:
        return list(datasets.load_dataset("openai/gsm8k", "main", split="train"))
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
