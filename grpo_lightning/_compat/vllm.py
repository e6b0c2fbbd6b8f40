"""vLLM's private names."""

import sys

from grpo_lightning._compat.library import Library

vllm = Library("vllm")


def keep_process_groups(llm: object) -> None:
    """When `llm` is collected, it would destroy every process group: the trainer's, and a later engine's."""
    vllm.get(llm, "llm_engine.engine_core._finalizer").detach()


def forget_model() -> None:
    """Global tables outlive an engine: one that keeps every reloaded layer alive, and the addresses of adapters."""
    tables = {
        "vllm.model_executor.model_loader.reload.layerwise": ["LAYERWISE_INFO"],
        "vllm.lora.ops.triton_ops.utils": ["_LORA_A_PTR_DICT", "_LORA_B_PTR_DICT"],
    }
    for module, names in tables.items():
        for name in names if module in sys.modules else ():
            vllm.get(sys.modules[module], name).clear()
