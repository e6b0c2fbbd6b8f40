"""Starts vLLM in a process that it has to share with a trainer."""

import gc
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

# Warnings that are normal when only token ids go in, and neither rotary tables nor a tied head are sent.
HARMLESS = {
    "vllm.renderers.base": "Chat template warmup failed",
    "vllm.model_executor.model_loader.reload.layerwise": "(RotaryEmbedding|ParallelLMHead): Failed to load weights",
}


def launch(options: dict[str, Any]) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The engine must be in this process to be handed tensors.
    try:
        from vllm import LLM
    except ImportError as error:
        raise ImportError("VLLMEngine needs vLLM. Install it with `pip install vllm`.") from error
    for name in HARMLESS:
        logging.getLogger(name).addFilter(_is_worth_logging)
    gc.collect()
    torch.cuda.empty_cache()
    with _keeping_global_state():
        llm = LLM(**options)
    # When it is collected, it would destroy every process group: the trainer's, and a later engine's.
    llm.llm_engine.engine_core._finalizer.detach()
    gc.unfreeze()  # It has exempted all of the trainer's objects from collection.
    return llm


@contextmanager
def _keeping_global_state() -> Iterator[None]:
    """vLLM reseeds every generator, and sets the thread count, the precision of products and the current stream."""
    threads, precision = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision
    set_threads = torch.set_num_threads  # Its CPU worker replaces this function.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    with isolate_rng():
        yield
    set_threads(threads)
    if precision == "tf32":
        torch.set_float32_matmul_precision("high")
    if stream is not None:
        torch.cuda.synchronize()
        torch.cuda.set_stream(stream)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not re.search(HARMLESS[record.name], record.getMessage())
