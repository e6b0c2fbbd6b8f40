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

# Warnings that are normal when only token ids go in, and neither rotary tables nor a tied head are sent.
HARMLESS = {
    "vllm.renderers.base": "Chat template warmup failed",
    "vllm.model_executor.model_loader.reload.layerwise": "(RotaryEmbedding|ParallelLMHead): Failed to load weights",
}
# Garbage collection does not free an `LLM`'s memory, which vLLM's globals hold. So it is kept here until it is ended.
_running: list[Any] = []


def launch(options: dict[str, Any], device: torch.device) -> Any:
    """A `vllm.LLM`, in place of any earlier one: vLLM keeps its process groups in globals, so only one can run."""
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
        # Until a stream has been set, vLLM makes one of its own, and from then on waits only for that. On the
        # trainer's stream, the work of both runs in the order in which it was asked for.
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
    # vLLM's own shutdown forgets its adapters, which hold the model.
    llm.collective_rpc(lambda worker: vars(worker.model_runner).update(lora_manager=None))
    executor.shutdown()
    forget_model()


def _free_unused_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _keeping_global_state() -> Iterator[None]:
    """vLLM reseeds every generator, sets the thread count and the precision of products, and freezes the heap."""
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
