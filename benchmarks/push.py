"""Compares the time and memory that grpo-lightning and TRL need to send weights to vLLM.

Run `python -m benchmarks.push` on an idle Linux machine.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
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
from grpo_lightning.engines import VLLMEngine, VLLMServerEngine
from grpo_lightning.engines.server.command import ServeOptions
from tests.real_vllm import ON_CPU, Server, free_port

REPEATS = 5
BUCKET_MEGABYTES = 128
CACHE = 64 << 20
ENGINES = ("colocated", "server")
KINDS = ("full", "merged", "adapter")


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def cost(push: Callable[[], None]) -> tuple[float, float]:
    """The median seconds of a push, and the most MB that any push added. The first push is an untimed warm-up."""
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
    """TRL's weight sync, pointed at our engine. We skip TRL's constructor, which would start a second engine."""
    from accelerate import Accelerator
    from trl.generation import vllm_generation

    generation: Any = object.__new__(vllm_generation.VLLMGeneration)
    generation.model, generation.llm, generation.mode, generation.enable_sleep_mode = model, llm, "colocate", False
    generation.accelerator = Accelerator(cpu=True)
    generation._dist = vllm_generation.DistributedBackend(generation.accelerator)
    return generation.sync_weights


def policy(kind: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = WORKLOADS["few-shot"].peft_config()
    return model if kind == "full" or lora is None else get_peft_model(model, lora)


def measure(kind: str, url: str | None) -> list[str]:
    os.environ.update(ON_CPU | {"OMP_NUM_THREADS": str(os.cpu_count())})
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout.
    options: dict[str, Any] = {"enable_lora": kind == "adapter", "enforce_eager": True, "kv_cache_memory_bytes": CACHE}
    engine: Any = VLLMServerEngine(url) if url else VLLMEngine(max_model_len=256, **options)
    holder, sync = L.LightningModule(), VLLMWeightSync(engine, bucket_megabytes=BUCKET_MEGABYTES)
    model = holder.model = policy(kind)
    sync.on_fit_start(L.Trainer(accelerator="cpu", logger=False), holder)
    engine.takes_adapter = kind == "adapter"

    def push() -> None:
        engine.is_stale = True
        engine.refresh()

    sent = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad == (kind != "merged"))
    pushes = {"grpo-lightning": push}
    if not url and kind != "adapter":  # TRL cannot send only an adapter, or reach a server on CPUs.
        pushes["TRL"] = trl_sync(model, engine.llm)
    costs = {trainer: cost(routine) for trainer, routine in pushes.items()}
    engine.stop()
    return [
        f"| {'server' if url else 'colocated'} | {kind} | {trainer} | {seconds:.3f} | {sent / 1e6:.0f} | {extra:.0f} |"
        for trainer, (seconds, extra) in costs.items()
    ]


def report(url: str | None) -> None:
    for kind in KINDS:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(*process.submit(measure, kind, url).result(), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="The engines to time.")
    engines = parser.parse_args().engines
    print("| engine | push | trainer | seconds | MB sent | peak extra MB |\n" + "| --- " * 6 + "|")
    if "colocated" in engines:
        report(None)
    if "server" in engines:
        port, flags = free_port(), ["--enforce-eager", "--kv-cache-memory-bytes", str(CACHE)]
        options = ServeOptions(f"http://127.0.0.1:{port}", None, None, 0.3, 256, flags)
        command = options.command(policy("adapter"), torch.float32, on_gpus=False)
        with tempfile.NamedTemporaryFile() as log:
            server = Server(
                ["-m", "vllm.entrypoints.cli.main", *command.arguments], port, log.name, **command.environment
            )
            try:
                report(server.wait().url)
            finally:
                server.kill()


if __name__ == "__main__":
    main()
