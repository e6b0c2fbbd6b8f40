"""vLLM's private names."""

import sys

from grpo_lightning._compat.library import Library

vllm = Library("vllm")


def keep_process_groups(llm: object) -> None:
    """Stops `llm` from destroying all process groups when it is garbage-collected.

    They include the groups of the trainer and of any later engine.
    """
    vllm.get(llm, "llm_engine.engine_core._finalizer").detach()


def forget_model() -> None:
    """Clears vLLM's global tables, which outlive an engine.

    One table keeps every reloaded layer in memory. The others hold the addresses of adapters' weights.
    """
    tables = {
        "vllm.model_executor.model_loader.reload.layerwise": ["LAYERWISE_INFO"],
        "vllm.lora.ops.triton_ops.utils": ["_LORA_A_PTR_DICT", "_LORA_B_PTR_DICT"],
    }
    for module, names in tables.items():
        for name in names if module in sys.modules else ():
            vllm.get(sys.modules[module], name).clear()
