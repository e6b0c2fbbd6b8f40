"""What a push to a colocated vLLM costs, beside TRL's. Run `python -m benchmarks.push` on an idle Linux machine."""

import contextlib
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import lightning as L
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.workloads import MODEL, WORKLOADS
from grpo_lightning.callbacks import VLLMWeightSync
from grpo_lightning.engines import VLLMEngine
from tests.real_vllm import ON_CPU

REPEATS = 5
BUCKET_MEGABYTES = 128
KINDS = ("full", "merged", "adapter")


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def cost(push: Callable[[], None]) -> tuple[float, float]:
    """The median seconds, and the most memory that any push added. The first is not counted: it sets things up."""
    push()
    seconds, extra = [], []
    for _ in range(REPEATS):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start = megabytes("VmRSS"), time.perf_counter()
        push()
        seconds.append(time.perf_counter() - start)
        extra.append(megabytes("VmHWM") - before)
    return statistics.median(seconds), max(extra)


def trl_sync(model: Any, llm: Any) -> Callable[[], None]:
    """TRL's own routine, pointed at the same engine. Its constructor would start a second one."""
    from accelerate import Accelerator
    from trl.generation import vllm_generation

    generation: Any = object.__new__(vllm_generation.VLLMGeneration)
    generation.model, generation.llm, generation.mode, generation.enable_sleep_mode = model, llm, "colocate", False
    generation.accelerator = Accelerator(cpu=True)
    generation._dist = vllm_generation.DistributedBackend(generation.accelerator)
    return generation.sync_weights


def measure(kind: str) -> list[str]:
    os.environ.update(ON_CPU | {"OMP_NUM_THREADS": str(os.cpu_count())})
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout.
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    size = sum(weight.nbytes for weight in model.parameters())
    if lora := kind != "full" and WORKLOADS["few-shot"].peft_config():
        model = get_peft_model(model, lora)
    options = {"enable_lora": kind == "adapter", "enforce_eager": True, "kv_cache_memory_bytes": 64 << 20}
    engine = VLLMEngine(max_model_len=256, **options)  # type: ignore[arg-type]
    holder, sync = L.LightningModule(), VLLMWeightSync(engine, bucket_megabytes=BUCKET_MEGABYTES)
    holder.model = model
    sync.on_fit_start(L.Trainer(accelerator="cpu", logger=False), holder)

    def push() -> None:
        engine.is_stale = True
        engine.refresh()

    sent = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) if kind == "adapter" else size
    pushes = {"grpo-lightning": push} | ({} if kind == "adapter" else {"TRL": trl_sync(model, engine.llm)})
    rows = []
    for trainer, routine in pushes.items():
        with contextlib.redirect_stdout(sys.stderr):
            seconds, extra = cost(routine)
        rows.append(f"| {kind} | {trainer} | {seconds:.3f} | {sent / 1e6:.0f} | {extra:.0f} |")
    return rows


def main() -> None:
    print("| push | trainer | seconds | MB sent | peak extra MB |\n" + "| --- " * 5 + "|")
    for kind in KINDS:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(*process.submit(measure, kind).result(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
