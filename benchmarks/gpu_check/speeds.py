"""Times GRPO steps on models with random weights, and the same generation by transformers' `generate`."""

import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM

from grpo_lightning import Sampling
from grpo_lightning._common.modes import without_cudnn_attention
from grpo_lightning.policy.paths import FAST
from tests import tiny
from tests.runs import fit, grpo, prompts

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
COLUMNS = ("Model", "Path", "Our tokens/s", "`generate`'s tokens/s", "Ratio", "Whole step, s", "Peak GB")
# The first step also checks the fast path and warms the kernels up, so it is not counted.
STEPS = 3


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    shape: dict[str, int]
    lora: bool
    prompts: int = 8
    generations: int = 8
    prompt_tokens: int = 128
    completion_tokens: int = 64


SMOLLM2: dict[str, int] = dict(zip(SIZES, (30, 576, 1536, 9, 3), strict=True), vocab_size=49152)
QWEN3: dict[str, int] = dict(zip(SIZES, (28, 1024, 3072, 16, 8), strict=True), vocab_size=151936, head_dim=128)
CASES = [
    Case("SmolLM2-135M's shape, all weights in fp32", "llama", SMOLLM2, lora=False),
    Case("Qwen3-0.6B's shape, LoRA on a 16-bit base", "qwen3", QWEN3, lora=True),
]


def table(cases: list[Case]) -> Iterator[str]:
    """Lines of Markdown, each as soon as it is measured."""
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    first = cases[0]
    yield (
        f"Random weights, under autocast to {dtype}. A step samples {first.generations} completions of"
        f" {first.completion_tokens} tokens for each of {first.prompts} prompts of {first.prompt_tokens} tokens.\n"
    )
    for cells in (COLUMNS, ["---"] * len(COLUMNS)):
        yield f"| {' | '.join(cells)} |"
    for case in cases:
        yield f"| {' | '.join(_measure(case, dtype))} |"


def _measure(case: Case, dtype: torch.dtype) -> list[str]:
    config = AutoConfig.for_model(case.family, **case.shape, tie_word_embeddings=True, eos_token_id=tiny.EOS)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype if case.lora else torch.float32)
    module = grpo(
        model,
        [_drawn_at_random],
        peft_config=LoraConfig(r=16, target_modules="all-linear") if case.lora else None,
        sampling=Sampling(num_generations=case.generations, max_completion_length=case.completion_tokens),
        optimizer=None,
    )
    texts = ["".join(random.Random(row).choices("0123456789", k=case.prompt_tokens - 1)) for row in range(case.prompts)]
    precision = "bf16-mixed" if dtype == torch.bfloat16 else "16-mixed"
    options = {"accelerator": "cuda", "devices": 1, "max_steps": STEPS, "accumulate_grad_batches": 4}
    torch.cuda.reset_peak_memory_stats()
    log = fit(module, prompts(texts, prompts_per_step=case.prompts), precision=precision, **options).logger
    peak = torch.cuda.max_memory_allocated()

    tokens = statistics.mean(log["completions/mean_length"][1:]) * case.prompts * case.generations
    ours = tokens / statistics.mean(log["time/generate"][1:])
    token_ids = module.tokenizer(texts, return_tensors="pt").input_ids.repeat_interleave(case.generations, 0)
    theirs = _rate_of_generate(module.model.cuda().eval(), token_ids.cuda(), case.completion_tokens, dtype)
    figures = f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}", f"{statistics.mean(log['step_time'][1:]):.2f}"
    return [case.name, "fast" if module._policy.path is FAST else "plain", *figures, f"{peak / 1e9:.1f}"]


def _rate_of_generate(model: Any, token_ids: torch.Tensor, length: int, dtype: torch.dtype) -> float:
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast("cuda", dtype), without_cudnn_attention():
            model.generate(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), **options).tolist()
        seconds.append(time.perf_counter() - start)
    return len(token_ids) * length / statistics.mean(seconds[1:])


def _drawn_at_random(completions: list[str]) -> list[float]:
    """No group ties, so no completion is left out of the training pass."""
    return [random.random() for _ in completions]


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w", encoding="utf-8") as file:
        for line in table(CASES):
            print(line, file=file, flush=True)
