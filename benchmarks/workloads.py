"""The two workloads, and the meter that both trainers are timed with."""

import json
import time
import zlib
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
from peft import LoraConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 2
NUM_GENERATIONS = 8
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    worked_examples: int
    max_completion_length: int
    beta: float
    lora: bool

    def peft_config(self) -> LoraConfig | None:
        return (
            LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if self.lora else None
        )

    def prompts(self, problems: list[dict[str, str]], count: int) -> list[dict[str, Any]]:
        """Problems in file order. No two prompts share an example, so there is no common prefix to exploit."""
        size, rows = self.worked_examples + 1, []
        for start in range(0, count * size, size):
            *examples, problem = problems[start : start + size]
            chat = []
            for example in examples:
                chat.append({"role": "user", "content": example["question"]})
                chat.append({"role": "assistant", "content": example["answer"]})
            rows.append({"prompt": [*chat, {"role": "user", "content": problem["question"]}]})
        return rows


WORKLOADS = {
    "few-shot": Workload(worked_examples=3, max_completion_length=64, beta=0.04, lora=True),
    "zero-shot": Workload(worked_examples=0, max_completion_length=192, beta=0.0, lora=False),
}


def gsm8k(path: Path | None) -> list[dict[str, str]]:
    """The training problems of GSM8K (OpenAI, MIT licence), from a JSONL copy or from the hub."""
    if path is None:
        return list(datasets.load_dataset("openai/gsm8k", "main", split="train"))
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


@dataclass
class Meter:
    """Counts tokens from inside the reward, and is told when training starts and when each step ends."""

    tokens: list[int] = field(default_factory=list)
    marks: list[float] = field(default_factory=list)

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        """A hash, so that no group ties and no trainer can skip work."""
        self.tokens.append(sum(map(len, completion_ids)))
        return [zlib.crc32(repr(token_ids).encode()) / 2**32 for token_ids in completion_ids]

    def mark(self) -> None:
        self.marks.append(time.perf_counter())

    def tokens_per_second(self) -> list[float]:
        return [tokens / (end - start) for tokens, (start, end) in zip(self.tokens, pairwise(self.marks), strict=True)]
