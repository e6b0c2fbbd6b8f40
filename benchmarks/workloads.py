"""The models, prompts and settings that the benchmarks train with."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from grpo_lightning.data import CountDots

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Each image becomes one tile. The default is 17 tiles, and on a CPU the vision tower takes seconds for each tile.
PROCESSOR_OPTIONS = {"do_image_splitting": False}
# Qwen3.5's layers at about the size of `MODEL`, with its tokenizer. The weights are random, which changes no timing.
HYBRID = "a random Qwen3.5"
HYBRID_SHAPE = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 24, "tie_word_embeddings": True},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128},
    **{"linear_num_key_heads": 8, "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
}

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
    has_images: bool = False
    tools: list[Any] | None = None
    max_tool_calling_iterations: int | None = None

    def peft_config(self) -> LoraConfig | None:
        targets = r".*text_model.*_proj" if self.has_images else "all-linear"
        return LoraConfig(r=16, lora_alpha=32, target_modules=targets, task_type="CAUSAL_LM") if self.lora else None

    @contextmanager
    def with_its_model(self) -> Iterator["Workload"]:
        """Yields this workload with a `model` that can be loaded by name. The random hybrid model is saved first."""
        if self.model != HYBRID:
            yield self
            return
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        torch.manual_seed(self.seed)
        with tempfile.TemporaryDirectory() as folder:
            config = AutoConfig.for_model("qwen3_5_text", **HYBRID_SHAPE, **ids)
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            yield replace(self, model=folder)

    def prompts(self, problems: list[dict[str, str]], steps: int) -> Rows:
        """Builds prompts from the problems in file order. They share worked examples only with `shares_examples`."""
        if self.has_images:
            question = [{"role": "user", "content": "Describe this picture in detail."}]
            pictures = CountDots().rows()[: steps * self.prompts_per_step]
            return [{"prompt": question, "image": row["image"]} for row in pictures]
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
    "hybrid": Workload(worked_examples=3, max_completion_length=64, beta=0.04, lora=True, model=HYBRID),
    "images": Workload(0, 32, 0.04, lora=True, model=VISION_MODEL, has_images=True),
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
