"""Starts and ends vLLM in a process that it has to share with a trainer."""

import gc
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from grpo_lightning._compat.vllm import forget_model, keep_process_groups

# vLLM's warnings to hide. They are expected, because it gets only token ids, and no rotary tables or tied head.
HARMLESS = {
    "vllm.renderers.base": "Chat template warmup failed",
    "vllm.model_executor.model_loader.reload.layerwise": "(RotaryEmbedding|ParallelLMHead): Failed to load weights",
}
# vLLM's globals keep an `LLM`'s memory from being garbage collected, so the `LLM` is kept here to be shut down later.
_running: list[Any] = []


def launch(options: dict[str, Any], device: torch.device) -> Any:
    """Shut down any earlier `vllm.LLM`, and start a new one. vLLM's global process groups allow only one at a time."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The engine must be in this process to be handed tensors.
    try:
        from vllm import LLM
    except ImportError as error:
        raise ImportError("VLLMEngine needs vLLM. Install it with `pip install vllm`.") from error
    for name in HARMLESS:
        logging.getLogger(name).addFilter(_is_worth_logging)
    while _running:
        _end(_running.pop())
    _free_unused_memory()
    if device.type == "cuda":
        # Unless a stream has been set, vLLM creates its own and waits only for that stream. Sharing the trainer's
        # stream keeps the work of both in order.
        torch.cuda.set_stream(torch.cuda.current_stream(device))
    with _keeping_global_state():
        _running.append(llm := LLM(**options))
    keep_process_groups(llm)
    return llm


def _end(llm: Any) -> None:
    executor = llm.llm_engine.model_executor
    if executor.is_sleeping:  # vLLM would release a sleeping engine's memory twice, which breaks its allocator.
        _free_unused_memory()
        llm.wake_up()
    # vLLM's shutdown does not release its LoRA manager, which holds the model.
    llm.collective_rpc(lambda worker: vars(worker.model_runner).update(lora_manager=None))
    executor.shutdown()
    forget_model()


def _free_unused_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _keeping_global_state() -> Iterator[None]:
    """Undo vLLM's changes to the random seeds, the thread count, the matmul precision and the garbage collector."""
    threads, precision = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision
    set_threads = torch.set_num_threads  # Its CPU worker replaces this function.
    try:
        with isolate_rng():
            yield
    finally:
        gc.unfreeze()
        set_threads(threads)
        if precision == "tf32":
            torch.set_float32_matmul_precision("high")


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not re.search(HARMLESS[record.name], record.getMessage())
