"""Times decoding and whole steps beside transformers' `generate`, and beside vLLM and TRL if they are installed."""

import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check import contenders
from benchmarks.gpu_check.contenders import Case, Timing
from grpo_lightning.policy.capacity import bytes_per_token
from tests import tiny

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
COLUMNS = ("Model", "Who", "Decoding, tokens/s", "Of the limit", "Ours is", "Whole step, s", "Ours is", "Note")
COPIED_BYTES = 2**28

SMOLLM2: dict[str, int] = dict(zip(SIZES, (30, 576, 1536, 9, 3), strict=True), vocab_size=49152)
QWEN3: dict[str, int] = dict(zip(SIZES, (28, 1024, 3072, 16, 8), strict=True), vocab_size=151936, head_dim=128)
CASES = [
    Case("SmolLM2-135M's shape, all weights in fp32", "llama", SMOLLM2, lora=False),
    Case("Qwen3-0.6B's shape, LoRA on a 16-bit base", "qwen3", QWEN3, lora=True),
]

Contenders = dict[str, Callable[[Case, str], Timing]]


def installed_peers() -> Contenders:
    has_vllm = find_spec("vllm") is not None
    peers: Contenders = {"grpo-lightning with vLLM": contenders.ours_with_vllm} if has_vllm else {}
    peers |= {"TRL": partial(contenders.trl, with_vllm=has_vllm)} if find_spec("trl") else {}
    return {name: partial(_in_new_process, peer) for name, peer in peers.items()}


def table(cases: list[Case], peers: Contenders) -> Iterator[str]:
    """Yields each line of Markdown as soon as it is measured. The `peers` start slowly, and run only the last case."""
    first, bandwidth = cases[0], _bytes_per_second(cases[0].device)
    yield (
        f"Random weights, under autocast to {first.dtype}. A step samples {first.generations} completions of"
        f" {first.completion_tokens} tokens for each of {first.prompts} prompts of {first.prompt_tokens} tokens. The"
        " limit is the fastest decoding that the memory bandwidth allows, since each token must read the weights, keys"
        f" and values once. A copy on this device reaches {bandwidth / 1e9:.0f} GB/s.\n"
    )
    for cells in (COLUMNS, ["---"] * len(COLUMNS)):
        yield f"| {' | '.join(cells)} |"
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            limit, own = bandwidth / _save_model(case, folder), contenders.ours(case, folder)
            yield _row(case, "grpo-lightning", own, own, limit)
            for name, contender in ({"`generate`": contenders.generate} | (peers if case is cases[-1] else {})).items():
                gc.collect()
                torch.cuda.empty_cache()
                yield _row(case, name, contender(case, folder), own, limit)


def _save_model(case: Case, folder: str) -> float:
    """Saves a random model, and returns the bytes that decoding must read for each token that it samples."""
    config = AutoConfig.for_model(case.family, **case.shape, tie_word_embeddings=True, eos_token_id=tiny.EOS)
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(config, dtype=case.dtype)
    tiny.saved(model, folder)
    rows = case.prompts * case.generations
    cached = case.prompts * case.prompt_tokens + rows * case.completion_tokens / 2
    return (sum(weight.nbytes for weight in model.parameters()) + cached * bytes_per_token(model)) / rows


def _bytes_per_second(device: str) -> float:
    source, target = torch.zeros(2, COPIED_BYTES, dtype=torch.uint8, device=device)
    fastest = float("inf")
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(8):
            target.copy_(source)
        target[0].item()  # Waits for the device.
        fastest = min(fastest, (time.perf_counter() - start) / 8)
    return 2 * COPIED_BYTES / fastest


def _row(case: Case, name: str, timing: Timing, own: Timing, limit: float) -> str:
    decoding, step = ["", "", ""], ["", ""]
    if (rate := timing.tokens_per_second) and own.tokens_per_second:
        decoding = [f"{rate:.0f}", f"{rate / limit:.1%}", f"{own.tokens_per_second / rate:.2f}x as fast"]
    if (seconds := timing.step_seconds) and own.step_seconds:
        step = [f"{seconds:.2f}", f"{seconds / own.step_seconds:.2f}x as fast"]
    return f"| {' | '.join([case.name, name, *decoding, *step, timing.note])} |"


def _in_new_process(contender: Callable[[Case, str], Timing], case: Case, folder: str) -> Timing:
    """Runs another library in a new process, because vLLM never releases all of its memory.

    An error in that library is noted in the table, and does not fail the check.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(contender, case, folder).result()
        except Exception as error:
            return Timing(None, None, f"It raised {type(error).__name__}: {' '.join(str(error).split())[:120]}")


if __name__ == "__main__":
    # Only one GPU stays visible, because TRL's Trainer would use all of them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with Path(sys.argv[1]).open("w", encoding="utf-8") as file:
        for line in table(CASES, installed_peers()):
            print(line, file=file, flush=True)
